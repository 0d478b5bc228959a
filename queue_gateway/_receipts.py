"""What a table remembers of the requests that must be stored only once.

Invariant: a receipt becomes visible in the same snapshot as its rows. The snapshot holds the newest receipts
and names immutable files with the rest, so every server on the warehouse sees the same ones, whatever was
killed. A file carries the id of the snapshot that was to name it first: once the head has reached that id and
does not name the file, no later snapshot will.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from queue_tables.core.commit.draft import Draft
from queue_tables.core.metadata.documents import decode_document, encode_document
from queue_tables.core.metadata.state import ProducerState, QueueState
from queue_tables.core.metadata.tiers import crowded_runs
from queue_tables.engine import TableStore

PRODUCER_ID = "gateway-receipts"
KEPT_MS = 26 * 3_600_000  # a day, even if the clock takes the longest step that is believed
KEPT_BYTES = 32 * 2**20

_VERSION = 1  # also of the values that the protocols store: idempotency keys' answers and Kafka's sequences
_FOLDER = "queue/receipts"
_INLINE_BYTES = 2048
_FULL_FILE_BYTES = 2**20  # merging larger ones would hold a commit up
_FAN_IN = 8
_LONGEST_STEP_MS = 2 * 3_600_000

Texts = dict[str, str]  # values stay JSON text, which takes a fraction of the memory


class _File(NamedTuple):
    name: str
    size_bytes: int
    newest_ms: int


class _Marker(NamedTuple):
    recent: Texts
    files: list[_File]  # oldest first


class Receipts:
    """For one thread at a time."""

    def __init__(self, store: TableStore) -> None:
        self._store = store
        self._loaded: dict[str, Texts] = {}
        self.has_garbage = False

    def find(self, state: QueueState, keys: set[str]) -> dict[str, Any]:
        """The stored values of those keys that have one."""
        marker = self._marker(state)
        missing = [file.name for file in marker.files if file.name not in self._loaded]
        loaded = self._loaded | dict(zip(missing, self._store.runtime.map(self._read, missing), strict=True))
        self._loaded = {file.name: loaded[file.name] for file in marker.files}
        found: Texts = {}
        for texts in (*self._loaded.values(), marker.recent):
            found.update({key: texts[key] for key in keys if key in texts})
        return {key: json.loads(text) for key, text in found.items()}

    def store(self, draft: Draft, values: Mapping[str, Any], unwritten: dict[str, bytes]) -> None:
        """Add receipts to a draft, after `find` on its state."""
        recent, files = self._marker(draft.state)
        recent = recent | {key: json.dumps(value, separators=(",", ":")) for key, value in values.items()}
        if sum(len(key) + len(text) for key, text in recent.items()) > _INLINE_BYTES:
            newest, recent = self._new_file(draft, recent, draft.time_ms, unwritten), {}
            files = self._merged(draft, [*_redated(files, draft.time_ms), newest], unwritten)
        kept = _still_kept(files)
        self.has_garbage |= len(kept) < len(files)
        marker = {"version": _VERSION, "recent": recent, "files": [list(file) for file in kept]}
        draft.editor.put("producers", PRODUCER_ID, ProducerState("", draft.id, 0, marker))

    def delete_garbage(self) -> None:
        self.has_garbage = False
        head, state = self._store.latest()
        named = {file.name for file in self._marker(state).files}
        self._store.storage.discard(
            [
                f"{_FOLDER}/{name}"
                for name in self._store.storage.names(_FOLDER)
                if (first_id := name.partition("-")[0]).isdecimal()
                and int(first_id) <= head.id
                and name not in named
            ]
        )

    def _marker(self, state: QueueState) -> _Marker:
        marker = state.marker_of(PRODUCER_ID, _VERSION)
        return _Marker(marker.get("recent", {}), [_File(*file) for file in marker.get("files", ())])

    def _read(self, name: str) -> Texts:
        storage, path = self._store.storage, f"{_FOLDER}/{name}"
        return decode_document(storage.require(path), storage.describe(path), dict)

    def _new_file(self, draft: Draft, texts: Texts, newest_ms: int, unwritten: dict[str, bytes]) -> _File:
        name, data = f"{draft.id}-{self._store.runtime.token()}", encode_document(texts)
        unwritten[f"{_FOLDER}/{name}"], self._loaded[name] = data, texts
        return _File(name, len(data), newest_ms)

    def _merged(self, draft: Draft, files: list[_File], unwritten: dict[str, bytes]) -> list[_File]:
        first = max(
            (at + 1 for at, file in enumerate(files) if file.size_bytes >= _FULL_FILE_BYTES), default=0
        )
        sizes = [file.size_bytes for file in files[first:]]
        run = (
            range(len(sizes)) if sum(sizes) >= _FULL_FILE_BYTES else next(crowded_runs(sizes, _FAN_IN), None)
        )
        if run is None or len(run) < 2:
            return files
        start, stop = first + run.start, first + run.stop
        texts: Texts = {}
        for file in files[start:stop]:
            texts.update(self._loaded[file.name])
            unwritten.pop(f"{_FOLDER}/{file.name}", None)
        self.has_garbage = True
        merged = self._new_file(draft, texts, files[stop - 1].newest_ms, unwritten)
        return [*files[:start], merged, *files[stop:]]


def _redated(files: list[_File], now_ms: int) -> list[_File]:
    """Move the files' times along with a large step of the clock, so that a wrong clock ages no receipt.

    A long pause between requests looks the same, and only keeps receipts for longer.
    """
    step_ms = now_ms - files[-1].newest_ms if files else 0
    if abs(step_ms) <= _LONGEST_STEP_MS:
        return files
    return [file._replace(newest_ms=file.newest_ms + step_ms) for file in files]


def _still_kept(files: list[_File]) -> list[_File]:
    kept: list[_File] = []
    size_bytes = 0
    for file in reversed(files):
        if size_bytes >= KEPT_BYTES or file.newest_ms < files[-1].newest_ms - KEPT_MS:
            break
        kept.insert(0, file)
        size_bytes += file.size_bytes
    return kept
