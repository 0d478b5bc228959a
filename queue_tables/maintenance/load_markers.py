"""Keep the file loader's markers true when rows are removed on request.

A load marker says how many rows of an input file are stored (see `producers/files`).
Invariant: it changes in the commit that removes those rows. Retention changes none, as its rows were delivered.
"""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from queue_tables.core.commit.draft import Draft
from queue_tables.core.metadata.definition import Definition
from queue_tables.core.metadata.state import ProducerState, QueueState
from queue_tables.core.write.routing import Integers, shares_of

ALL_PARTITIONS = "*"


def _partition_key(partition: bytes) -> str:
    """A partition's short name in a marker."""
    return hashlib.sha256(partition).hexdigest()[:12]


def rows_by_partition_key(rows: pa.Table, definition: Definition) -> dict[str, Integers]:
    """The indexes of checked rows, under their partitions' short names."""
    shares = shares_of(rows, np.zeros(len(rows), np.int32), definition) if len(rows) else []
    return {_partition_key(share.bucket_id.partition): share.rows for share in shares}


def last_place(marker: Mapping[str, Any]) -> int:
    """The number of the input's last stored row."""
    return int(marker.get("place", marker.get("rows", 0)))


def listed_partitions(marker: Mapping[str, Any]) -> list[str] | None:
    """The partitions of the input's stored rows. None if an earlier release stored rows without listing them."""
    return marker.get("partitions") if marker.get("partitions_place") == last_place(marker) else None


def is_all_removed(marker: Mapping[str, Any]) -> bool:
    """Whether the table has none of the marker's rows left."""
    removed, place = marker.get("removed", {}), last_place(marker)
    listed = listed_partitions(marker)
    is_each_gone = listed is not None and all(removed.get(key) == place for key in listed)
    return bool(removed) and (removed.get(ALL_PARTITIONS) == place or is_each_gone)


def note_removal(draft: Draft, partitions: Collection[bytes] | None, *, is_table_emptied: bool) -> None:
    """Note a removal in the markers that count rows of these partitions, or with None of any.

    A marker's `removed` maps a partition to the place up to which the input's rows in it are gone.
    """
    keys = set(map(_partition_key, partitions or ()))

    def noted(marker: Mapping[str, Any]) -> dict[str, Any]:
        listed = listed_partitions(marker)
        if partitions is None or (is_table_emptied and listed is None):
            return {**marker, "removed": {ALL_PARTITIONS: last_place(marker)}}
        if not (hit := keys.intersection(listed or ())):
            return dict(marker)
        removed = marker.get("removed", {}) | dict.fromkeys(sorted(hit), last_place(marker))
        return {**marker, "removed": removed}

    for name, stored in _load_markers(draft.state).items():
        marker = noted(stored.marker)
        if "former" in marker:
            marker["former"] = list(map(noted, marker["former"]))
        if marker != stored.marker:
            draft.editor.put("producers", name, stored._replace(marker=marker))


def restore_load_markers(draft: Draft, then: QueueState) -> None:
    """Go back to the markers of an earlier state. Which columns a file chose is kept, as the columns are."""
    now, earlier = _load_markers(draft.state), _load_markers(then)
    for name in sorted(now.keys() | (earlier.keys() - draft.state.producers.keys())):
        stored = earlier.get(name)
        if name in now and (inferred := now[name].marker.get("inferred")):
            version = now[name].marker["version"]
            no_file = {"version": version, "rows": 0, "last": None, "size": 0, "sha256": ""}
            stored = stored or ProducerState("", draft.snapshot_id, 0, no_file)
            stored = stored._replace(marker={**stored.marker, "inferred": inferred})
        if stored != now.get(name):
            draft.editor.put("producers", name, stored)


def _load_markers(state: QueueState) -> dict[str, ProducerState]:
    return {
        name: stored
        for name, stored in state.producers.items()
        if not stored.owner
        and isinstance(stored.marker, dict)
        and stored.marker.keys() >= {"version", "rows", "last"}
    }
