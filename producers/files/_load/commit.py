"""Commit rows together with their receipts, unless another load has changed one since it was read."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from producers.files._load.input_state import InputState
from producers.files._load.marker_search import MarkerSearch
from producers.files._load.partitions import partition_of_each, partitions_of
from producers.files._load.versions import FILE_PREFIX, path_in
from queue_tables import FencedError, InvalidArgumentError, InvalidRecordError, Table
from queue_tables.core.commit.draft import Draft
from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.core.commit.rewrites import Rewrites
from queue_tables.core.metadata.state import ProducerState
from queue_tables.core.write.writer import Writer
from queue_tables.engine import maintenance_of, store_of
from queue_tables.maintenance.removal import remove_rows

_REMEMBERED_FILES = 10_000
_COMMITS_BETWEEN_FORGETTING = 64


class Overwrite(NamedTuple):
    """The rows that a commit replaces: all, or those of a partition."""

    partition: Mapping[str, Any] | None
    force: bool


class LoadCommit:
    """One commit of rows and their receipts."""

    def __init__(self, table: Table) -> None:
        self._table, self._writer = table, Writer(store_of(table))
        self.rows = 0
        self.has_begun_commit = False

    def checked(self, data: Any) -> Iterator[pa.Table]:
        return self._writer.stager.conform(data)

    def noting_partitions(self, pieces: Iterator[pa.Table], receipt: InputState) -> Iterator[pa.Table]:
        definition = self._writer.stager.definition
        for piece in pieces:
            if receipt.file and definition.schema.partition_keys:
                receipt.partitions = (receipt.partitions or set()).union(partitions_of(piece, definition)[0])
            yield piece

    def store(
        self, pieces: Iterable[pa.Table], receipts: Sequence[InputState], overwrite: Overwrite | None = None
    ) -> int | None:
        """`pieces` come from `checked`. Returns the snapshot's id, or None if there was nothing to store."""
        store, partition = store_of(self._table), overwrite.partition if overwrite else None
        scope = None if partition is None else store.definition.partition_test(partition)
        staged = self._writer.stager.stage(pieces)
        self.rows = staged.row_count
        if overwrite and not self.rows:
            raise InvalidArgumentError("The input has no rows, so it replaces none. Check its source.")
        if not self.rows and not any(receipt.file for receipt in receipts):
            return None
        named = {one.id: one for one in receipts if one.id}
        for receipt in named.values():  # a marker needs its file's hashes, which must not hold up the commit
            receipt.marker(receipt.mark.marker if receipt.mark else {})
        marks: dict[str, ProducerState] = {}

        def record(draft: Draft) -> None:
            if scope is not None and not all(map(scope, staged.buckets)):
                raise InvalidRecordError(
                    None, f"lies outside the partition {partition} that is being overwritten."
                )
            now = MarkerSearch(draft.state.producers)
            for name, receipt in named.items():
                if now.have_overtaken(receipt):
                    raise FencedError(
                        f"Another load has stored rows of {name.removeprefix(FILE_PREFIX)} in {self._table.name} "
                        "meanwhile, or its rows were removed. Run this one again to store what is left."
                    )
            if overwrite:
                remove_rows(store, draft, rewrites, scope, force=overwrite.force)
            if draft.id % _COMMITS_BETWEEN_FORGETTING == 0:
                _forget_old_files(draft)
            for name, receipt in named.items():
                replaced = draft.state.producers.get(name)
                marker = receipt.marker(replaced.marker if replaced else {})
                marks[name] = ProducerState("", draft.id, marker["rows"], marker)
                draft.editor.put("producers", name, marks[name])

        self.has_begun_commit = True
        deadline = CommitDeadline(store)
        with Rewrites(store, deadline) as rewrites:
            snapshot_id = self._writer.commit(staged, deadline, prepare=record, is_last=True).snapshot_id
        for name, receipt in named.items():
            receipt.mark = marks[name]
        return snapshot_id

    def maintain(self) -> None:
        maintenance_of(self._table).after_write()


def partitions_in(table: Table, batch: pa.RecordBatch) -> list[str]:
    """The key of each row's partition."""
    return partition_of_each(LoadCommit(table).checked(batch), store_of(table).definition)


def _forget_old_files(draft: Draft) -> None:
    """Beyond the newest, only files that are still there, or that chose columns' types, are remembered."""
    files = [
        (mark.snapshot_id, name)
        for name, mark in draft.state.producers.items()
        if name.startswith(FILE_PREFIX)
    ]
    for _, name in sorted(files, reverse=True)[_REMEMBERED_FILES:]:
        marker = draft.state.producers[name].marker
        if not os.path.exists(path_in(name)) and not (isinstance(marker, dict) and "inferred" in marker):
            draft.editor.put("producers", name, None)
