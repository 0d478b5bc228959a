"""Opening a table of either kind. The log's factories learn here what to make for a primary-key table."""

from queue_tables.core.metadata.schemas import Schemas
from queue_tables.core.metadata.table_store import Log
from queue_tables.core.read.row_source import new_row_source
from queue_tables.core.read.scan import new_scan
from queue_tables.core.write.restaging import restage_files
from queue_tables.core.write.staging import new_stager
from queue_tables.keyed.change_source import ChangeSource
from queue_tables.keyed.keyed_store import KeyedLog
from queue_tables.keyed.restaging import restage_records
from queue_tables.keyed.scan import KeyedScan
from queue_tables.keyed.staging import KeyedStager
from queue_tables.storage import Storage

# Each keeps the definition that it was made with, while the table's may change.
new_row_source.register(KeyedLog, lambda log, names: ChangeSource(log.frozen(log.definition), names))
new_scan.register(
    KeyedLog, lambda log, definition, *rest: KeyedScan(log.frozen(definition), definition, *rest)
)
new_stager.register(KeyedLog, lambda log: KeyedStager(log.frozen(log.definition)))
restage_files.register(KeyedLog, restage_records)


def open_log(storage: Storage, name: str) -> Log:
    schemas = Schemas(storage, name)
    return (KeyedLog if schemas.definition.is_keyed else Log)(storage, name, schemas)
