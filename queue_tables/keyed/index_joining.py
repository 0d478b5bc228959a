"""Joining split hash indexes, so that Paimon's writers can have their turn. `hash_index.py` explains them."""

from collections.abc import Sequence
from contextlib import suppress

from queue_tables.core.commit.draft import Draft
from queue_tables.core.commit.protocol import commit
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.search import surviving_expiry
from queue_tables.errors import QueueTablesError
from queue_tables.format.file_names import written_ms
from queue_tables.format.index_manifest import IndexFile
from queue_tables.keyed.hash_index import HashIndex


class _NothingToJoinError(QueueTablesError):
    """Raised inside a commit to call it off."""


def join_indexes(store: TableStore, quiet_ms: int) -> None:
    """Join those of each partition whose index has gained no part for this long."""

    def due(files: Sequence[IndexFile]) -> list[bytes]:
        now_ms, parts = store.runtime.now_ms(), [file for file in files if file.part]
        busy = (file for file in parts if abs(now_ms - (written_ms(file.name) or 0)) < quiet_ms)
        return sorted(
            {file.bucket_id.partition for file in parts} - {file.bucket_id.partition for file in busy}
        )

    def join(draft: Draft) -> None:
        files, unwritten = store.manifests.index_files(draft.parent), dict[str, bytes]()
        for partition in due(files):
            draft.put_index_files(HashIndex(store, partition, files).joined_files(unwritten))
        if not unwritten:
            raise _NothingToJoinError
        draft.kind, draft.other_files = "COMPACT", unwritten

    def is_due() -> bool:
        return bool(due(store.manifests.index_files(store.known_head().snapshot)))

    if (
        store.definition.is_dynamic
        and not store.definition.unwritable_option
        and surviving_expiry(store, is_due)
    ):
        with suppress(_NothingToJoinError):
            commit(store, join)
