"""When tags expire, also those that were dated by a wrong clock.

A tag's time of creation is believed if it lies between its snapshot's and now. Otherwise its lifetime counts from
when maintenance first met it, which a file beside the tag remembers. So no tag goes early, or stays for years.
"""

import hashlib
from contextlib import suppress

from queue_tables.core.metadata.clock import SKEW_MS, timeline_of
from queue_tables.core.metadata.documents import decode_document, encode_document
from queue_tables.core.metadata.local_times import LocalTimes
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.pins.tags import read_tags, tag_path
from queue_tables.errors import CorruptFileError
from queue_tables.format.tag import Tag
from queue_tables.paimon_options import is_on

_FOLDER = "queue/tag-lifetimes"


class TagLifetimes:
    """The times at which a table's tags expire."""

    def __init__(self, store: TableStore) -> None:
        self._store, self._timeline = store, timeline_of(store)
        self._local_times = LocalTimes(store.storage)  # not the table's, as a tag's name can be used again
        self._is_enabled = is_on(store.definition.schema.options, "tag.time-expire-enabled", "true")

    def created_ms(self, tag: Tag) -> int | None:
        if tag.created_ms is None or not tag.has_local_time:
            return tag.created_ms
        return self._local_times.utc_ms(tag_path(tag.name), tag.created_ms)

    def expires_ms(self, tag: Tag) -> int | None:
        if tag.created_ms is None or tag.lifetime_ms is None or not self._is_enabled:
            return None
        return (self._start_ms(tag) or self._timeline.now_ms) + tag.lifetime_ms

    def is_outlived(self, tag: Tag) -> bool:
        """Whether a tag has expired. If its own time cannot be believed, its lifetime begins now."""
        if tag.created_ms is None or tag.lifetime_ms is None or not self._is_enabled:
            return False
        now_ms = self._timeline.now_ms
        if (start_ms := self._start_ms(tag)) is None:
            self._store.storage.replace(
                lifetime_path(tag), encode_document({"start_ms": now_ms}), durable=False
            )
        return (start_ms or now_ms) + tag.lifetime_ms <= now_ms

    def _start_ms(self, tag: Tag) -> int | None:
        if self._is_believable(tag, (created_ms := self.created_ms(tag)) or 0):
            return created_ms
        if data := self._store.storage.read(path := lifetime_path(tag)):
            with suppress(CorruptFileError):  # by a power cut, which only begins the lifetime again
                start_ms = decode_document(data, path, lambda body: int(body["start_ms"]))
                return start_ms if self._is_believable(tag, start_ms) else None
        return None

    def _is_believable(self, tag: Tag, time_ms: int) -> bool:
        committed_ms = self._timeline.snapshot_ms(tag.snapshot)
        is_fast_commit = committed_ms < tag.snapshot.time_ms  # then only the latest that it can be is known
        return time_ms <= self._timeline.now_ms + SKEW_MS and (
            is_fast_commit or time_ms >= committed_ms - SKEW_MS
        )


def stray_lifetime_paths(store: TableStore) -> list[str]:
    """The files of tags that are gone, as after a crash between the two deletions."""
    stored = {f"{_FOLDER}/{name}" for name in store.storage.names(_FOLDER) if not name.startswith(".")}
    return sorted(stored.difference(map(lifetime_path, read_tags(store)))) if stored else []


def lifetime_path(tag: Tag) -> str:
    identity = repr((tag.name, tag.snapshot.id, tag.created_ms)).encode()
    return f"{_FOLDER}/v1-{hashlib.sha256(identity).hexdigest()[:32]}"
