"""The record of a streaming query's batches that had no rows. They make no commit, so no marker tells of them."""

from queue_tables.core.metadata.documents import decode_document, encode_document
from queue_tables.core.metadata.table_store import TableStore

_FOLDER = "queue/spark"


class EmptyBatches:
    """A small file in the table that names one query's last empty batch."""

    def __init__(self, store: TableStore, query_id: str) -> None:
        self._storage, self._path = store.storage, f"{_FOLDER}/{query_id}"

    def last_id(self) -> int | None:
        """None if nothing has been recorded."""
        if (data := self._storage.read(self._path)) is None:
            return None
        return decode_document(
            data, self._storage.describe(self._path), lambda body: int(body["empty_batch"])
        )

    def record(self, batch_id: int) -> None:
        self._storage.replace(self._path, encode_document({"empty_batch": batch_id}), durable=True)
