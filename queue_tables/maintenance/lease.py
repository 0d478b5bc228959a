"""Whose turn it is to maintain a table. It only saves duplicate work: every step is safe without it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from queue_tables.core.metadata.documents import decode_document, encode_document
from queue_tables.core.metadata.versioned_document import VersionedDocument
from queue_tables.errors import CorruptFileError, QueueTablesError
from queue_tables.runtime import Deadline
from queue_tables.storage import Storage
from queue_tables.storage.base import DiskFullError

_LEASE_MS = 15_000


class _LeaseState(NamedTuple):
    """The stored document."""

    holder: str = ""
    taken_ms: int = 0
    swept_ms: int = 0  # when orphans were last cleaned up


class MaintenanceLease:
    """One process's use of the lease. `swept_ms` is stored with it, so that others need not sweep again."""

    def __init__(self, storage: Storage) -> None:
        self._runtime = storage.runtime
        self._document = VersionedDocument(storage, "queue/maintenance")
        self._name = self._runtime.token()
        self._renewed_at: float | None = None
        self._renewing = threading.Lock()
        self.swept_ms = 0

    @contextmanager
    def held(self) -> Iterator[bool]:
        """Gives False, without waiting, if another process is at work."""
        self._document.refresh()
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
            state, now_ms = self._decode(value), self._runtime.now_ms()
            # The nearest to now, and not the highest, which may be from a clock that was fast.
            self.swept_ms = min(self.swept_ms, state.swept_ms, key=lambda time_ms: abs(now_ms - time_ms))
            if state.holder not in ("", self._name) and abs(now_ms - state.taken_ms) < _LEASE_MS:
                return None
            return encode_document(_LeaseState(holder, now_ms, self.swept_ms)._asdict())

        self._document.update(change, deadline or Deadline(self._runtime, 5))
        is_ours = self._decode(self._document.value).holder == self._name
        self._renewed_at = self._runtime.monotonic() if is_ours else None
        return is_ours

    def _decode(self, value: bytes | None) -> _LeaseState:
        if value is not None:
            with suppress(CorruptFileError):  # it holds nothing that cannot be done without
                return decode_document(value, self._document.path, lambda body: _LeaseState(**body))
        return _LeaseState()
