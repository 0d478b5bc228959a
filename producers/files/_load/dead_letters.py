"""Bad rows on their way to a dead-letter table.

Invariant: a bad row is committed before the good rows around it, under a marker of its own. So a load that
dies between the two commits loses none, and its next run repeats none. Which rows are bad depends on the
flags, so the marker only says where to look: a row is left out if the table has its line and its text.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import pyarrow.compute as pc

from producers._ingest.chunks import explaining_lack_of_room, spool
from producers._ingest.dead_letters import dead_letter, escaped, open_dead_letter_table
from producers.files._load.commit import LoadCommit
from producers.files._load.input_state import InputState
from producers.files._load.marker_search import MarkerSearch
from producers.files._load.versions import path_in
from producers.files._read.bad_rows import BadRow
from queue_tables import Catalog, Table
from queue_tables.engine import maintenance_of


class RejectedRows:
    """The bad rows of one input. They wait in a temporary file; the table is created for the first."""

    def __init__(self, catalog: Catalog, name: str, origin: InputState, cleanup: ExitStack) -> None:
        self._catalog, self._name, self._origin = catalog, name, origin
        self._waiting = spool((), cleanup)
        self._table: Table | None = None
        self._state: InputState | None = None
        self._recorded: Counter[bytes] | None = None

    def add(self, place: int, row: BadRow) -> None:
        if self._origin.note_bad_row(place):
            with explaining_lack_of_room():
                self._waiting.write(json.dumps(row).encode() + b"\n")

    def store(self, origin_table: str) -> int:
        """Commit the rows that wait, and return how many were new."""
        if not self._waiting.tell():
            return 0
        table = self._table = self._table or open_dead_letter_table(self._catalog, self._name)
        if self._state is None:
            name, again = self._origin.id and f"{self._origin.id}#{origin_table}", self._origin.is_again
            self._state = MarkerSearch.read(table).state_of(name, self._origin.file, again=again)
        commit = LoadCommit(table)
        commit.store(commit.checked(self._new_records(table, self._state, origin_table)), [self._state])
        maintenance_of(table).after_write()
        self._waiting.seek(0)
        self._waiting.truncate()
        return commit.rows

    def _new_records(self, table: Table, state: InputState, origin_table: str) -> Iterator[dict[str, Any]]:
        file = str(state.file.path.absolute()) if state.file else None
        reached = state.reached = state.reached or {
            "rows": state.rows_before,
            "last": state.earlier.get("last") or 0,
            "paths": _paths(state),
        }
        with explaining_lack_of_room():
            self._waiting.seek(0)
        for text in self._waiting:
            record = dead_letter(origin_table, file, json.loads(text))
            if record["_line"] <= (state.earlier.get("last") or 0):
                if self._recorded is None:
                    self._recorded = _recorded(table, state, origin_table, record["_line"])
                if self._recorded[key := _key(record)]:
                    self._recorded[key] -= 1
                    continue
            reached.update(rows=reached["rows"] + 1, last=max(reached["last"], record["_line"]))
            yield record


def _paths(state: InputState) -> list[str]:
    """What `_file` may say in this input's records."""
    if state.file is None:
        return []
    earlier = state.earlier.get("paths") or ([path_in(state.earlier_id)] if state.earlier_id else [])
    return sorted(set(map(escaped, [*earlier, str(state.file.path.absolute())])))


def _recorded(table: Table, state: InputState, origin_table: str, first_line: int) -> Counter[bytes]:
    """The rows that earlier loads of this input have set aside, from that line on."""
    file, line = pc.field("_file"), pc.field("_line")
    wanted = (pc.field("_origin_table") == origin_table) & (line >= first_line)
    wanted &= file.isin(_paths(state)) if state.file else file.is_null()
    with table.scan(columns=["_line", "_text"], filter=wanted & (line <= state.earlier["last"])) as batches:
        return Counter(_key(record) for batch in batches for record in batch.to_pylist())


def _key(record: dict[str, Any]) -> bytes:
    return hashlib.sha256(f"{record['_line']} {record['_text']}".encode()).digest()[:16]
