"""Keep the file loader's receipts true when rows are removed on request.

A receipt is a producer's mark that says how many rows of an input are stored (see `producers/files`).
Invariant: it changes in the commit that removes those rows. Retention changes none, as its rows were delivered.
"""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

from queue_tables.core.commit.draft import Draft
from queue_tables.core.metadata.state import ProducerState, QueueState

ALL_PARTITIONS = "*"


def partition_key(partition: bytes) -> str:
    """A partition's short name in a receipt."""
    return hashlib.sha256(partition).hexdigest()[:12]


def last_place(marker: Mapping[str, Any]) -> int:
    """The number of the input's last stored row."""
    return int(marker.get("place", marker.get("rows", 0)))


def listed_partitions(marker: Mapping[str, Any]) -> list[str] | None:
    """Those of the input's stored rows, if known. An earlier version stores more rows without listing theirs."""
    return marker.get("partitions") if marker.get("partitions_place") == last_place(marker) else None


def note_removal(draft: Draft, partitions: Collection[bytes] | None, *, is_table_emptied: bool) -> None:
    """Mark the receipts that count rows of these partitions, or with None of any.

    A marker's `removed` maps a partition to the place up to which the input's rows in it are gone.
    """
    keys = set(map(partition_key, partitions or ()))

    def noted(marker: Mapping[str, Any]) -> dict[str, Any]:
        listed = listed_partitions(marker)
        if partitions is None or (is_table_emptied and listed is None):
            return {**marker, "removed": {ALL_PARTITIONS: last_place(marker)}}
        if not (hit := keys.intersection(listed or ())):
            return dict(marker)
        return {
            **marker,
            "removed": marker.get("removed", {}) | dict.fromkeys(sorted(hit), last_place(marker)),
        }

    for name, mark in _receipts(draft.state).items():
        marker = noted(mark.marker)
        if "former" in marker:
            marker["former"] = list(map(noted, marker["former"]))
        if marker != mark.marker:
            draft.editor.put("producers", name, mark._replace(marker=marker))


def restore_load_markers(draft: Draft, then: QueueState) -> None:
    """Go back to the receipts of an earlier state. Which columns a file chose is kept, as the columns are."""
    now, earlier = _receipts(draft.state), _receipts(then)
    for name in sorted(now.keys() | (earlier.keys() - draft.state.producers.keys())):
        mark = earlier.get(name)
        if name in now and (inferred := now[name].marker.get("inferred")):
            no_file = {
                "version": now[name].marker["version"],
                "rows": 0,
                "last": None,
                "size": 0,
                "sha256": "",
            }
            mark = mark or ProducerState("", draft.id, 0, no_file)
            mark = mark._replace(marker={**mark.marker, "inferred": inferred})
        if mark != now.get(name):
            draft.editor.put("producers", name, mark)


def _receipts(state: QueueState) -> dict[str, ProducerState]:
    return {
        name: mark
        for name, mark in state.producers.items()
        if not mark.owner
        and isinstance(mark.marker, dict)
        and mark.marker.keys() >= {"version", "rows", "last"}
    }
