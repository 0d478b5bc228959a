"""Reading records from files, and merging sorted runs in about one row group of memory per run."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from queue_tables.core.datafiles.file_opener import FileOpener
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.evolution import project, stored_names
from queue_tables.format.file_names import written_ms
from queue_tables.format.manifest import DataFile
from queue_tables.keyed.caches import codec_of, rules_of, stored_schema
from queue_tables.keyed.deletion_vectors import without_deleted
from queue_tables.keyed.engines import merge_stored
from queue_tables.keyed.records import KIND, SEQUENCE, Sorted
from queue_tables.keyed.retractions import without_placeholders
from queue_tables.keyed.runs import Run, sections, sorted_runs

STEP_BYTES = 4 * 2**20
LEAST_SHARE_BYTES = 256 * 2**10


class RecordReader:
    """A reader of the columns `names`, and of those that merging needs. It skips the copies in `_KEY_`."""

    def __init__(self, store: TableStore, names: Iterable[str] | None = None) -> None:
        self._store, self._definition = store, store.definition
        self.codec, self.rules = codec_of(store), rules_of(store)
        every = self._definition.visible.names
        needed = self.rules.columns_needed({*(every if names is None else names), *self.codec.names})
        self._names = [name for name in every if name in needed]
        self.schema = pa.schema([*self._definition.change_schema_of(self._names), SEQUENCE, KIND])
        self.opener = FileOpener(store.storage, self._definition)

    def row_group(
        self, file: DataFile, opened: pq.ParquetFile, index: int, names: Sequence[str] | None = None
    ) -> pa.Table:
        """Its records that no deletion vector marks. With `names`, only those columns, of all its records."""
        written, current = self._store.schemas.get(file.schema_id), self._definition.schema
        wanted = self._names if names is None else names
        columns = [*stored_names(written, current, wanted), *(() if names else (SEQUENCE.name, KIND.name))]
        count = len(stored_schema(self._store, written))
        stored = self.opener.read_row_group(file, opened, index, columns, out_of=count)
        rows = project(stored, written, current, wanted)
        if names:
            return rows
        rows = pa.Table.from_arrays(
            [*rows.columns, stored[SEQUENCE.name], stored[KIND.name]], schema=self.schema
        )
        if self.rules.required_in_deletes and written_ms(file.name) is not None and not file.folder:
            rows = without_placeholders(rows, self.rules)
        return (
            without_deleted(self._store, rows, file.vector, opened.metadata, index) if file.vector else rows
        )

    def sorted(self, rows: pa.Table) -> Sorted:
        records = Sorted(rows, self.codec.of_rows(rows))
        return records.where(records.is_added()) if self._definition.options.ignore_delete else records

    def read_run(self, run: Run, data: bytes | None = None) -> Iterator[tuple[Sorted, bool]]:
        """A row group at a time, and whether it is the last. `data` is the first file's content, if at hand."""
        for file in run:
            with self.opener.opened(file, data) as opened:
                count, data = opened.metadata.num_row_groups, None
                for index in range(count):
                    is_last = file is run[-1] and index == count - 1
                    yield self.sorted(self.row_group(file, opened, index)), is_last

    def streams(self, runs: Sequence[Run]) -> list[Iterator[tuple[Sorted, bool]]]:
        firsts = self.opener.with_small_contents([run[0] for run in runs])
        return [self.read_run(run, data) for run, (_, data) in zip(runs, firsts, strict=True)]

    def read_rows(self, files: Iterable[DataFile]) -> Iterator[pa.Table]:
        """The records that stand for the rows of some of a bucket's files, in key order."""
        for section in sections(self._store, files):
            for parts in self.steps(section):
                merged = merge_stored(parts, self.rules).main
                if len(rows := merged.where(merged.is_added()).table()):
                    yield rows

    def steps(self, files: Iterable[DataFile]) -> Iterator[list[tuple[int, Sorted]]]:
        """For one range of keys after another, each run's level and records, the oldest run first."""
        runs = sorted_runs(self._store, files)
        for parts in in_step(self.streams(runs)):
            yield [(runs[index][0].level, part) for index, part in parts.items()]


def in_step(streams: Sequence[Iterator[tuple[Sorted, bool]]]) -> Iterator[dict[int, Sorted]]:
    """Cut sorted streams at the same keys. Each step has all the records of its keys, by stream, in order.

    A key must not go on from one piece of a stream to the next.
    """
    held: dict[int, tuple[Sorted, bool]] = {}
    row_bytes: dict[int, int] = {}
    wanting: Iterable[int] = range(len(streams))
    while True:
        for index in wanting:
            if piece := next((piece for piece in streams[index] if len(piece[0].keys)), None):
                held[index], row_bytes[index] = piece, 1 + piece[0].rows.nbytes // len(piece[0].rows)
        if not held:
            return
        ends: list[Any] = [part.keys[-1] for part, is_last in held.values() if not is_last]
        share_bytes = max(STEP_BYTES // len(held), LEAST_SHARE_BYTES)  # merging copies a step's rows twice
        for index, (part, _) in held.items() if len(held) > 1 else ():
            if 1.5 * (share := share_bytes // row_bytes[index]) < len(part.keys):
                ends.append(part.keys[share])
        step, wanting, end = {}, [], min(ends, default=None)
        for index in sorted(held):
            part, is_last = held[index]
            count = len(part.keys) if end is None else int(np.searchsorted(part.keys, end, "right"))
            if count == len(part.keys):
                step[index] = held.pop(index)[0]
                wanting.append(index)
            elif count:
                rows = part.table()
                step[index] = Sorted(rows.slice(0, count), part.keys[:count])
                held[index] = Sorted(rows.slice(count), part.keys[count:]), is_last
        yield step
