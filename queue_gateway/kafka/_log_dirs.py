"""DescribeLogDirs, from which Kafka's consoles take a topic's size. The warehouse is the one log folder."""

from contextlib import suppress

from queue_gateway._shared_calls import side_by_side
from queue_gateway._tables import ServedTables
from queue_gateway.kafka._errors import RefusalError
from queue_gateway.kafka._names import table_name
from queue_gateway.kafka._session import Session
from queue_gateway.kafka._topic_ids import by_topic
from queue_gateway.kafka._wire import Message
from queue_tables import NotFoundError
from queue_tables.engine import TableReader, TableStore, store_of


async def describe_log_dirs(tables: ServedTables, session: Session, request: Message) -> Message:
    """As with a broker, topics and partitions that do not exist are left out."""
    wanted: dict[str, set[int]] = {}
    for topic in request["topics"] or ():
        wanted.setdefault(topic["topic"], set()).update(topic["partitions"])

    async def describe(topic: str) -> list[Message]:
        with suppress(NotFoundError, RefusalError):
            parts = await tables.call_with(table_name(topic), lambda table: _partitions(store_of(table)))
            return [part for part in parts if part["partition_index"] in wanted[topic]]
        return []

    if request["topics"] is None:
        found = await by_topic(tables, _partitions)
    else:
        found = dict(zip(wanted, await side_by_side(describe, list(wanted)), strict=True))
    topics = [{"name": name, "partitions": parts} for name, parts in found.items() if parts]
    return {"results": [{"log_dir": tables.catalog.location, "topics": topics}]}


def _partitions(store: TableStore) -> list[Message]:
    reader = TableReader(store)
    sizes = reader.bucket_sizes()
    return [
        {"partition_index": index, "partition_size": sizes[index]} for index in range(reader.bucket_count())
    ]
