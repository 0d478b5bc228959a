"""Telling a reset that moves a consumer ID from one that creates it, perhaps by a typing mistake."""

from queue_tables.core.groups.consumer_ids import ConsumerId
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import CorruptFileError, NotFoundError


def check_creation(store: TableStore, consumer_id: ConsumerId, *, is_allowed: bool) -> bool:
    """Whether a reset would create the ID. Raises NotFoundError if it would and must not."""
    try:
        is_new = consumer_id.read() is None and consumer_id.read_pin() is None
    except CorruptFileError:  # a forced reset mends it
        return False
    if is_new and not is_allowed:
        store.schemas.check_identity()
        raise NotFoundError(
            f"Table {store.name} has no consumer ID {consumer_id.name!r}. `qtab consumers` lists those that it "
            "has. To start a new one, pass --create, or `create` in Python and over HTTP."
        )
    return is_new
