"""What a table's consumer IDs keep from clean-up, read for all of them at once."""

from dataclasses import replace
from typing import NamedTuple

from queue_tables.core.groups.consumer_ids import ConsumerId, stored_names
from queue_tables.core.groups.group_state import GroupState
from queue_tables.core.groups.pinning import pin_file_times
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.anchors import is_in_history
from queue_tables.core.read.horizons import with_returned
from queue_tables.core.read.search import Offsets, offsets_before


class ConsumerPin(NamedTuple):
    """The snapshots and rows that one consumer ID keeps. An ID of Paimon's own readers has no `state`."""

    consumer_id: ConsumerId
    state: GroupState | None
    pinned_snapshot: int | None
    updated_ms: int

    def offsets(self, store: TableStore) -> Offsets:
        offsets = self._stored_offsets(store)
        return (
            with_returned(store.known_state(), offsets) if store.definition.schema.partition_keys else offsets
        )

    def _stored_offsets(self, store: TableStore) -> Offsets:
        if self.state is not None:
            return self.state.offsets
        head = store.head_at(store.snapshots.refresh())  # Paimon's readers know nothing of the journal
        if (self.pinned_snapshot or 0) > head.snapshot_id:
            return head.ends()
        snapshot = store.snapshots.get(self.pinned_snapshot or 0)
        return {} if snapshot is None else offsets_before(store, snapshot)


def consumer_id_names(store: TableStore) -> list[str]:
    """Ours and Paimon's, also those that have been deleted."""
    return sorted({*pin_file_times(store), *stored_names(store)})


def read_consumer_pins(store: TableStore) -> list[ConsumerPin]:
    pin_times = pin_file_times(store)

    def read(name: str) -> ConsumerPin:
        consumer_id = ConsumerId(store, name)
        state = consumer_id.read()
        pin = consumer_id.pin_file.read() if name in pin_times else None
        if state and (pin or 0) > state.next_snapshot and consumer_id.pin_file.read_if_ahead(state):
            state = None  # one of Paimon's readers has the ID now
        if state is not None and not is_in_history(store, state.anchor):
            state = replace(state, offsets={}, next_snapshot=1)  # it may have consumed none of the rows
        lowest = min(filter(None, [pin, state.pinned_snapshot if state else None]), default=None)
        used_ms = state.last_used_ms(store.runtime.now_ms()) if state else pin_times.get(name, 0)
        return ConsumerPin(consumer_id, state, lowest, used_ms)

    names = sorted({*pin_times, *stored_names(store)})
    pins = store.runtime.map(read, names, store.storage.read_width)
    return [pin for pin in pins if pin.state is not None or pin.pinned_snapshot is not None]
