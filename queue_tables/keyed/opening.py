"""Opening a table of either kind. The log's factories learn here what to make for a primary-key table."""

from queue_tables.core.metadata.schemas import Schemas
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.row_source import new_row_source
from queue_tables.core.read.scan import new_scan
from queue_tables.core.write.restaging import restage_files
from queue_tables.core.write.staging import new_stager
from queue_tables.keyed.change_source import ChangeSource
from queue_tables.keyed.keyed_store import KeyedStore
from queue_tables.keyed.restaging import restage_records
from queue_tables.keyed.scan import KeyedScan
from queue_tables.keyed.staging import KeyedStager
from queue_tables.storage import Storage

# Each keeps the definition that it was made with, while the table's may change.
new_row_source.register(KeyedStore, lambda store, names: ChangeSource(store.frozen(store.definition), names))
new_scan.register(
    KeyedStore, lambda store, definition, *rest: KeyedScan(store.frozen(definition), definition, *rest)
)
new_stager.register(KeyedStore, lambda store: KeyedStager(store.frozen(store.definition)))
restage_files.register(KeyedStore, restage_records)


def open_log(storage: Storage, name: str) -> TableStore:
    schemas = Schemas(storage, name)
    return (KeyedStore if schemas.definition.is_keyed else TableStore)(storage, name, schemas)
