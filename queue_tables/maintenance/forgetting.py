"""Forgetting the partitions that have no rows left, and removing their folders.

A partition is forgotten once the earliest snapshot has it as it is now, with nothing to read, and every consumer ID
has passed its end. So no kept snapshot needs its offsets, and a search of the history can pass over it. Any other
position is checked when it is next used (`horizons.py`).
"""

import posixpath
from collections.abc import Iterable, Iterator
from contextlib import suppress

from queue_tables.core.commit.draft import Draft
from queue_tables.core.commit.protocol import commit
from queue_tables.core.groups.consumer_pins import read_consumer_pins
from queue_tables.core.metadata.state import QueueState
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.search import Offsets, earliest_offsets, earliest_snapshot, surviving_expiry
from queue_tables.errors import MissingFileError, QueueTablesError
from queue_tables.format.snapshot import Snapshot


class _NothingToForgetError(QueueTablesError):
    """Raised inside a commit to call it off."""


def forget_partitions(store: TableStore) -> bool:
    """Call it after expiry. True if it has made a commit."""

    def forget(draft: Draft) -> None:
        if not (partitions := _forgettable(store, draft.parent, draft.state)):
            raise _NothingToForgetError
        buckets = [key for key in draft.state.offsets if key.partition in partitions]
        draft.other_files = store.forgotten.forget(draft.editor, buckets, draft.commit_number)
        if index_files := store.manifests.index_files(draft.parent):
            draft.index_files = [file for file in index_files if file.bucket_id.partition not in partitions]

    if _may_forget(store):
        with suppress(_NothingToForgetError):
            if surviving_expiry(store, lambda: _forgettable(store, *store.latest())):
                commit(store, forget)
                return True
    return False


def remove_emptied_folders(store: TableStore, deleted_paths: Iterable[str]) -> None:
    """Remove the partitions' folders in which these were the last files."""
    if _may_forget(store):
        folders = {posixpath.dirname(path) for path in deleted_paths if "=" in path.partition("/")[0]}
        store.storage.remove_empty_folders(sorted(folders))


def sweep_empty_folders(store: TableStore) -> None:
    """Remove all empty folders of partitions, whatever left them. An object store has none."""

    def innermost(folder: str) -> Iterator[str]:
        names = store.storage.folders(folder)
        for name in names:
            if "=" in name or (folder and name.startswith("bucket-")):
                yield from innermost(posixpath.join(folder, name))
        if folder and not names:
            yield folder

    if _may_forget(store) and not store.storage.remote:
        store.storage.remove_empty_folders(sorted(innermost("")))


def _may_forget(store: TableStore) -> bool:
    """Release 0.1.0 would use a forgotten partition's offsets again, and counts on its folders to stay."""
    definition = store.definition
    return bool(definition.schema.partition_keys) and definition.options.format_version >= 2


def _forgettable(store: TableStore, head: Snapshot, state: QueueState) -> set[bytes]:
    """`state` is the latest, so it may also have partitions whose first rows are in the journal."""
    empty = {key.partition for key in store.state(head).offsets}
    empty -= {key.partition for key in store.files(head).by_bucket}
    if not empty or not state.has_offsets:
        return set()
    earliest = earliest_snapshot(store)
    if earliest.id > head.id:
        raise MissingFileError(f"Snapshot {head.id}")  # which makes the caller start again from the latest
    then, starts = store.state(earliest), earliest_offsets(store)

    def hold_back_unless_at_end(offsets: Offsets) -> None:
        for key, (_, end) in state.offsets.items():
            if key.partition in empty and state.past_gaps(key, offsets.get(key, 0)) < end:
                empty.discard(key.partition)

    empty -= {key.partition for key, now in state.offsets.items() if then.offsets.get(key) != now}
    hold_back_unless_at_end(starts)
    if empty:
        empty -= {key.partition for key in store.files(earliest).by_bucket}
    for pin in read_consumer_pins(store) if empty else ():
        hold_back_unless_at_end(pin.offsets(store))
    return empty
