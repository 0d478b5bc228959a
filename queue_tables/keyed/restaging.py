"""Staging a primary-key table's temporary files anew, after a change of its schema or buckets."""

from collections.abc import Sequence

from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.write.staged import Staged
from queue_tables.core.write.staging import Stager
from queue_tables.format.manifest import DataFile
from queue_tables.keyed.record_reader import RecordReader
from queue_tables.keyed.records import Sorted


def restage_records(store: TableStore, stager: Stager, files: Sequence[DataFile], fresh: Staged) -> None:
    reader = RecordReader(store)
    for file in files:
        for records, _ in reader.read_run([file]):
            _, shares = stager.router.split(records.rows, None)
            fresh.held = [(key, Sorted(records.at(rows), records.keys[rows])) for key, rows in shares]
            stager.write_out(fresh)
