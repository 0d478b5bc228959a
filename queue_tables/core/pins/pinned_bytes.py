"""The size of the data that only a pin keeps: files that later snapshots removed, and changelogs.

A long outage pins millions of snapshots, so beyond `MAX_SAMPLE` of them this is an estimate. The sample hardly
changes as the table grows, and is remembered, so a monitor that asks again and again reads little.
"""

from contextlib import suppress
from random import Random
from typing import NamedTuple
from weakref import WeakKeyDictionary

from queue_tables.core.metadata.cache import Cache
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import CorruptFileError, MissingFileError

MAX_SAMPLE = 256


class _Sizes(NamedTuple):
    """The bytes of the data files that one snapshot removed, and of its changelog."""

    removed: int = 0
    changelog: int = 0


_known: WeakKeyDictionary[TableStore, Cache[int, _Sizes]] = WeakKeyDictionary()


def pinned_bytes(store: TableStore, pinned_id: int, head_id: int) -> int:
    if pinned_id > head_id:
        return 0
    known = _known.setdefault(store, Cache(16 * MAX_SAMPLE))
    later, stride = range(pinned_id + 1, head_id + 1), 1
    while len(later) > stride * MAX_SAMPLE:
        stride *= 2
    # One from each block, at random: merges come at regular intervals, which even steps could always miss.
    blocks = range(later.start - later.start % stride, later.stop, stride)
    sample = [one for start in blocks if (one := start + Random(start).randrange(stride)) in later]

    def sizes_of(snapshot_id: int) -> _Sizes:
        return known.get(snapshot_id) or known.put(snapshot_id, _read_sizes(store, snapshot_id))

    sizes = store.runtime.map(sizes_of, sample, store.storage.read_width)
    return sizes_of(pinned_id).changelog + sum(map(sum, sizes)) * len(later) // max(1, len(sample))


def _read_sizes(store: TableStore, snapshot_id: int) -> _Sizes:
    with suppress(MissingFileError, CorruptFileError):  # naming damage is the job of `verify`
        if snapshot := store.snapshots.peek(snapshot_id):
            entries = [] if snapshot.commit_kind == "APPEND" else store.manifests.delta(snapshot)
            added = {entry.file.name for entry in entries if not entry.is_delete}
            return _Sizes(
                sum(entry.file.size_bytes for entry in entries if entry.file.name not in added),
                sum(entry.file.size_bytes for entry in store.manifests.changelog(snapshot)),
            )
    return _Sizes()
