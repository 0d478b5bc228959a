"""Deleting a tag's file without taking a later tag of the same name.

No store can delete a file only if it is unchanged. So a deleter leaves a notice, and then looks at the tag. A
creator writes its tag, waits until there is no notice for that name, and then looks whether its tag is still there.
Notices are kept among the snapshot leases, whose clean-up takes those of deleters that died.
"""

import hashlib
from collections.abc import Callable

from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.pins.snapshot_leases import LEASE_FOLDER
from queue_tables.errors import DeadlineExceededError
from queue_tables.runtime import Deadline

_LAPSES_AFTER_MS = 10 * 60_000
_LONGEST_LOOK_SECONDS = 120.0  # well within that


def delete_if(store: TableStore, path: str, is_meant: Callable[[], bool]) -> bool:
    """Delete a tag's file if `is_meant`, which reads it, says so."""
    notice, started, may_yet_land = _prefix(path) + store.runtime.token(), store.runtime.monotonic(), False
    try:
        with store.storage.freeing_space():
            store.storage.replace(notice, b"", durable=False)
        if not is_meant():
            return False
        if store.runtime.monotonic() - started > _LONGEST_LOOK_SECONDS:
            raise DeadlineExceededError(f"Deleting {path} stalled for too long to be safe. Try again.")
        may_yet_land = store.storage.remote  # a request can arrive after its caller has given up
        store.storage.delete([path])
        may_yet_land = False
        return True
    finally:
        if not may_yet_land:
            store.storage.discard([notice])


def wait_for_deleters(store: TableStore, path: str, deadline: Deadline) -> None:
    """Returns once nobody can delete a tag's file for what it held before this call."""
    while any(
        file.path.startswith(_prefix(path))
        and abs(store.runtime.now_ms() - file.modified_ms) < _LAPSES_AFTER_MS
        for file in store.storage.walk(LEASE_FOLDER)
    ):
        if not deadline.remaining:
            raise DeadlineExceededError(
                f"Another process is still deleting {store.storage.describe(path)}, and could take a new tag of "
                "that name with it. Try again. If it has died, the name is free after ten minutes."
            )
        deadline.back_off()


def _prefix(path: str) -> str:
    return f"{LEASE_FOLDER}/v1-deleting-{hashlib.sha256(path.encode(errors='surrogateescape')).hexdigest()[:16]}-"
