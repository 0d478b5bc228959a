"""The requests and versions that the gateway advertises. Later versions name topics by ID, or add features."""

from collections.abc import Awaitable, Callable
from enum import IntEnum
from functools import partial

from queue_gateway._tables import ServedTables
from queue_gateway.kafka._coordinator import Coordinator, find_coordinator
from queue_gateway.kafka._fetch import fetch, list_offsets
from queue_gateway.kafka._offsets import OffsetRequests
from queue_gateway.kafka._produce import init_producer_id
from queue_gateway.kafka._session import Session
from queue_gateway.kafka._topics import Topics
from queue_gateway.kafka._wire import Message

Handler = Callable[[Session, Message], Awaitable[Message]]


class Api(IntEnum):
    """The keys of the requests that the gateway answers."""

    PRODUCE = 0
    FETCH = 1
    LIST_OFFSETS = 2
    METADATA = 3
    OFFSET_COMMIT = 8
    OFFSET_FETCH = 9
    FIND_COORDINATOR = 10
    JOIN_GROUP = 11
    HEARTBEAT = 12
    LEAVE_GROUP = 13
    SYNC_GROUP = 14
    DESCRIBE_GROUPS = 15
    LIST_GROUPS = 16
    SASL_HANDSHAKE = 17
    API_VERSIONS = 18
    CREATE_TOPICS = 19
    DELETE_TOPICS = 20
    INIT_PRODUCER_ID = 22
    DESCRIBE_CONFIGS = 32
    SASL_AUTHENTICATE = 36
    DELETE_GROUPS = 42
    DESCRIBE_CLUSTER = 60


VERSIONS: dict[int, tuple[int, int]] = {
    Api.PRODUCE: (3, 11),
    Api.FETCH: (4, 12),
    Api.LIST_OFFSETS: (1, 6),
    # librdkafka parses this response into 4 times its size. Version 9 with short names is too small for that.
    Api.METADATA: (0, 10),
    Api.OFFSET_COMMIT: (2, 8),
    Api.OFFSET_FETCH: (1, 8),
    Api.FIND_COORDINATOR: (0, 4),
    Api.JOIN_GROUP: (0, 8),
    Api.HEARTBEAT: (0, 4),
    Api.LEAVE_GROUP: (0, 5),
    Api.SYNC_GROUP: (0, 5),
    Api.DESCRIBE_GROUPS: (0, 5),
    Api.LIST_GROUPS: (0, 5),
    Api.SASL_HANDSHAKE: (0, 1),
    Api.API_VERSIONS: (0, 4),
    Api.CREATE_TOPICS: (2, 6),
    Api.DELETE_TOPICS: (1, 5),
    Api.INIT_PRODUCER_ID: (0, 4),
    Api.DESCRIBE_CONFIGS: (1, 4),
    Api.SASL_AUTHENTICATE: (0, 2),
    Api.DELETE_GROUPS: (0, 2),
    Api.DESCRIBE_CLUSTER: (0, 0),
}
ADVERTISED: Message = {
    "api_keys": [
        {"api_key": key, "min_version": low, "max_version": high} for key, (low, high) in VERSIONS.items()
    ]
}


def handlers(tables: ServedTables, coordinator: Coordinator, create_topics: bool) -> dict[int, Handler]:
    """For all but Produce and the requests that open a connection."""
    topics, offsets = Topics(tables, create_topics), OffsetRequests(tables, coordinator)
    return {
        Api.FETCH: partial(fetch, tables),
        Api.LIST_OFFSETS: partial(list_offsets, tables),
        Api.METADATA: topics.metadata,
        Api.OFFSET_COMMIT: offsets.offset_commit,
        Api.OFFSET_FETCH: offsets.offset_fetch,
        Api.FIND_COORDINATOR: find_coordinator,
        Api.JOIN_GROUP: coordinator.join_group,
        Api.HEARTBEAT: coordinator.heartbeat,
        Api.LEAVE_GROUP: coordinator.leave_group,
        Api.SYNC_GROUP: coordinator.sync_group,
        Api.DESCRIBE_GROUPS: offsets.describe_groups,
        Api.LIST_GROUPS: offsets.list_groups,
        Api.CREATE_TOPICS: topics.create_topics,
        Api.DELETE_TOPICS: topics.delete_topics,
        Api.INIT_PRODUCER_ID: init_producer_id,
        Api.DESCRIBE_CONFIGS: topics.describe_configs,
        Api.DELETE_GROUPS: offsets.delete_groups,
        Api.DESCRIBE_CLUSTER: topics.describe_cluster,
    }
