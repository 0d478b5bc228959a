"""Whose turn it is to maintain a table. It only saves duplicate work: every step is safe without it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from queue_tables.core.metadata.documents import decode_document, encode_document
from queue_tables.core.metadata.versioned_document import VersionedDocument
from queue_tables.errors import CorruptFileError, QueueTablesError
from queue_tables.runtime import Deadline
from queue_tables.storage import Storage
from queue_tables.storage.base import DiskFullError

_LEASE_MS = 15_000


class _Turn(NamedTuple):
    holder: str = ""
    taken_ms: int = 0
    swept_ms: int = 0  # when orphans were last cleaned up


class MaintenanceLease:
    def __init__(self, storage: Storage) -> None:
        self._runtime = storage.runtime
        self._register = VersionedDocument(storage, "queue/maintenance")
        self._name = self._runtime.token()
        self._renewed_at: float | None = None
        self._renewing = threading.Lock()
        self.swept_ms = 0

    @contextmanager
    def held(self) -> Iterator[bool]:
        """Gives False, without waiting, if another process is at work."""
        self._register.refresh()
        try:
            may_work = is_ours = self._write(self._name)
        except DiskFullError:  # the work may be what frees the disk
            may_work, is_ours = True, False
        try:
            yield may_work
        finally:
            self._renewed_at = None
            if is_ours:
                with suppress(QueueTablesError):  # then it runs out by itself
                    self._write("", Deadline(self._runtime, 0))

    def renew(self) -> None:
        """Call this often during long work, from any thread."""
        with self._renewing:
            if (
                self._renewed_at is not None
                and self._runtime.monotonic() - self._renewed_at > _LEASE_MS / 3000
            ):
                self._write(self._name)

    def _write(self, holder: str, deadline: Deadline | None = None) -> bool:
        def change(value: bytes | None) -> bytes | None:
            turn, now_ms = self._decode(value), self._runtime.now_ms()
            # The nearest to now, and not the highest, which may be from a clock that was fast.
            self.swept_ms = min(self.swept_ms, turn.swept_ms, key=lambda time_ms: abs(now_ms - time_ms))
            if turn.holder not in ("", self._name) and abs(now_ms - turn.taken_ms) < _LEASE_MS:
                return None
            return encode_document(_Turn(holder, now_ms, self.swept_ms)._asdict())

        self._register.update(change, deadline or Deadline(self._runtime, 5))
        is_ours = self._decode(self._register.value).holder == self._name
        self._renewed_at = self._runtime.monotonic() if is_ours else None
        return is_ours

    def _decode(self, value: bytes | None) -> _Turn:
        def build(body: dict[str, Any]) -> _Turn:
            return _Turn(**body)

        if value is not None:
            with suppress(CorruptFileError):  # it holds nothing that cannot be done without
                return decode_document(value, self._register.path, build)
        return _Turn()
