"""Topic IDs, by which the later versions of most requests name a topic.

An ID is a hash of the table's name and identity. So it is the same at every gateway, and a table that is created
again, or copied under another name, has another.
"""

import asyncio
import math
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar
from weakref import WeakKeyDictionary

from kio.schema.errors import ErrorCode

from queue_gateway._tables import TRUSTED_SECONDS, ServedTables
from queue_gateway.kafka._errors import RefusalError
from queue_gateway.kafka._names import table_name, topic_name
from queue_gateway.kafka._wire import Message
from queue_tables import DeadlineExceededError, NotFoundError, StorageError
from queue_tables.engine import TableReader, TableStore, store_of

T = TypeVar("T")


async def by_topic(tables: ServedTables, look: Callable[[TableStore], T]) -> dict[str, T]:
    """What `look` gives for each topic. Unreadable tables are left out.

    If a retry may help, their error is raised instead, as a client would take them for deleted.
    """
    found, failed = await tables.for_each(lambda table: (topic_name(store_of(table)), look(store_of(table))))
    for error in failed.values():
        if isinstance(error, DeadlineExceededError) or (isinstance(error, StorageError) and error.retriable):
            raise error
    return {name: result for name, result in found.values() if name is not None}


class TopicIds:
    """The table of each ID that has been given out. It is a cache: an ID that it lacks is looked for."""

    def __init__(self, tables: ServedTables) -> None:
        self._tables = tables
        self._names: dict[uuid.UUID, str] = {}
        self._ids = WeakKeyDictionary[TableStore, uuid.UUID]()  # as each Produce needs one
        self._searching, self._searched_at = asyncio.Lock(), -math.inf

    def id_of(self, store: TableStore) -> uuid.UUID:
        """Any thread may call it."""
        if (topic_id := self._ids.get(store)) is None:
            identity = TableReader(store).table_identity
            topic_id = self._ids[store] = uuid.uuid5(uuid.NAMESPACE_OID, f"{store.name}/{identity}")
        self._names[topic_id] = store.name
        return topic_id

    def known_table_of(self, topic: Message) -> str:
        """Like `table_of`, but from memory. It is empty for an ID that has not been given out."""
        return self._names.get(topic["topic_id"], "") if "topic_id" in topic else table_name(topic["name"])

    async def table_of(self, topic: Message, *, fresh: bool = False) -> str:
        """The name of the table that a part of a request is about, whichever way its version names a topic."""
        if "topic_id" not in topic:
            return table_name(topic["name"] if "name" in topic else topic["topic"])
        return (await self.store_of(topic["topic_id"], fresh=fresh)).name

    async def store_of(self, topic_id: uuid.UUID | None, *, fresh: bool = False) -> TableStore:
        if topic_id is not None and topic_id not in self._names:
            await self._search()
        if topic_id is not None and (name := self._names.get(topic_id)) is not None:
            for is_fresh in (True,) if fresh else (False, True):
                with suppress(NotFoundError):
                    store = store_of(await self._tables.table(name, fresh=is_fresh))
                    if self.id_of(store) == topic_id:
                        return store
            self._names.pop(topic_id, None)
        raise RefusalError(ErrorCode.unknown_topic_id, "No topic has this ID.")

    async def _search(self) -> None:
        """Open every table, but not again at once: a client may ask for thousands of IDs that are gone."""
        async with self._searching:
            if time.monotonic() - self._searched_at > TRUSTED_SECONDS:
                await by_topic(self._tables, self.id_of)
                self._searched_at = time.monotonic()
