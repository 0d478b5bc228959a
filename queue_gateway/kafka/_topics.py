"""Describing the cluster and its topics, and creating and deleting topics."""

import base64
import hashlib
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from kio.schema.errors import ErrorCode

from queue_async.threads import off_loop
from queue_gateway._tables import ServedTables
from queue_gateway._tokens import Permission
from queue_gateway.kafka._configs import configs_of, options_from
from queue_gateway.kafka._errors import RefusalError, outcome
from queue_gateway.kafka._names import table_name, topic_name
from queue_gateway.kafka._session import NODE_ID, Session
from queue_gateway.kafka._wire import Message
from queue_tables import (
    AlreadyExistsError,
    DeadlineExceededError,
    InvalidArgumentError,
    NotFoundError,
    StorageError,
)
from queue_tables.engine import MAX_BUCKETS, TableReader, TableStore, check_new_topic, store_of

T = TypeVar("T")

_DEFAULT = -1
_TOPIC_RESOURCE, _BROKER_RESOURCE = 2, 4
_SET_ON_THE_TOPIC, _SET_ON_THE_BROKER = 1, 4


async def by_topic(tables: ServedTables, look: Callable[[TableStore], T]) -> dict[str, T]:
    """What `look` gives for each topic. Unreadable tables are left out.

    If a retry may help, their error is raised instead, as a client would take them for deleted.
    """
    found, failed = await tables.for_each(lambda table: look(store_of(table)))
    for error in failed.values():
        if isinstance(error, DeadlineExceededError) or (isinstance(error, StorageError) and error.retriable):
            raise error
    return {topic_name(name): result for name, result in found.items()}


class Topics:
    """The handlers of the requests about the cluster and its topics."""

    def __init__(self, tables: ServedTables, create_topics: bool) -> None:
        self._tables, self._creates_topics = tables, create_topics
        digest = hashlib.sha256(tables.catalog.location.encode()).digest()
        self._cluster_id = base64.urlsafe_b64encode(digest[:16]).decode().rstrip("=")

    async def metadata(self, session: Session, request: Message) -> Message:
        asked = request["topics"]
        if asked is None or (not asked and session.version == 0):
            found = await by_topic(self._tables, _present_description)
            topics = [{"name": name, **topic} for name, topic in found.items() if topic["partitions"]]
        else:
            may_create = self._creates_topics and request.get("allow_auto_topic_creation", True)
            describe = partial(self._describe, may_create and session.permission is Permission.WRITE)
            names = dict.fromkeys(one["name"] or "" for one in asked)  # a request by ID needs version 12
            topics = [{"name": name, **await outcome(describe(name))} for name in names]
        return {"brokers": [session.broker], **self._cluster(), "topics": topics}

    async def describe_cluster(self, session: Session, request: Message) -> Message:
        return {"brokers": [{"broker_id": NODE_ID, **session.broker}], **self._cluster()}

    async def create_topics(self, session: Session, request: Message) -> Message:
        create = partial(self._create, session, request["validate_only"])
        return {"topics": [{"name": one["name"], **await outcome(create(one))} for one in request["topics"]]}

    async def delete_topics(self, session: Session, request: Message) -> Message:
        async def delete(topic: str) -> Message:
            session.require_write()
            await self._tables.drop(table_name(topic))
            return {}

        return {"responses": [{"name": one, **await outcome(delete(one))} for one in request["topic_names"]]}

    async def describe_configs(self, session: Session, request: Message) -> Message:
        return {"results": [one | await outcome(self._configs(one)) for one in request["resources"]]}

    def _cluster(self) -> Message:
        return {"cluster_id": self._cluster_id, "controller_id": NODE_ID}

    async def _describe(self, may_create: bool, topic: str) -> Message:
        name = table_name(topic)
        try:
            table = await self._tables.table(name, fresh=True)
        except NotFoundError:
            if not may_create:
                raise
            with suppress(AlreadyExistsError):
                await off_loop(self._tables.catalog.create_topic, name)
            table = await self._tables.table(name, fresh=True)
        await (await self._tables.feed(name)).latest()  # which finds new dynamic buckets
        return _description(store_of(table))

    async def _create(self, session: Session, only_validates: bool, topic: Message) -> Message:
        session.require_write()
        name, buckets = table_name(topic["name"]), len(topic["assignments"]) or topic["num_partitions"]
        buckets = 1 if buckets == _DEFAULT else buckets
        if not 1 <= buckets <= MAX_BUCKETS:
            raise RefusalError(
                ErrorCode.invalid_partitions, f"A topic has from 1 to {MAX_BUCKETS} partitions."
            )
        options = options_from({config["name"]: config["value"] for config in topic["configs"]}, buckets)
        try:
            if only_validates:
                await self._validate(name, buckets, options)
            else:
                await off_loop(partial(self._tables.catalog.create_topic, name, buckets, options=options))
        except InvalidArgumentError as error:
            raise RefusalError(ErrorCode.invalid_config, str(error)) from None
        return {"num_partitions": buckets, "replication_factor": 1}

    async def _validate(self, name: str, buckets: int, options: dict[str, str]) -> None:
        check_new_topic(buckets, options)
        with suppress(NotFoundError):
            await self._tables.table(name, fresh=True)
            raise AlreadyExistsError(f"Table {name} exists.")

    async def _configs(self, resource: Message) -> Message:
        if resource["resource_type"] == _TOPIC_RESOURCE:
            table = await self._tables.table(table_name(resource["resource_name"]), fresh=True)
            configs, source = await off_loop(configs_of, store_of(table)), _SET_ON_THE_TOPIC
        elif resource["resource_type"] == _BROKER_RESOURCE:
            configs = {"auto.create.topics.enable": str(self._creates_topics).lower(), "num.partitions": "1"}
            source = _SET_ON_THE_BROKER
        else:
            raise RefusalError(ErrorCode.invalid_request, "Only topics and brokers have settings.")
        found = [
            {"name": name, "value": value, "read_only": True, "config_source": source}
            for name, value in configs.items()
            if name in (resource["configuration_keys"] or configs)
        ]
        return {"configs": found}


def _present_description(store: TableStore) -> Message:
    if store.definition.is_dynamic:
        TableReader(store).head()  # which finds new buckets
    return _description(store)


def _description(store: TableStore) -> Message:
    """A topic's metadata. Its ID is the same at every gateway, and changes if its table is created again."""
    reader = TableReader(store)
    here = {"leader_id": NODE_ID, "replica_nodes": [NODE_ID], "isr_nodes": [NODE_ID]}
    return {
        "topic_id": uuid.uuid5(uuid.NAMESPACE_OID, reader.table_identity),
        "partitions": [{"partition_index": index, **here} for index in range(reader.bucket_count())],
    }
