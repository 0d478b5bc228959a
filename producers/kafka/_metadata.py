"""What aiokafka has no public call for: a topic's ID, why a login failed, and never creating a topic by asking.

Its Metadata request ends at version 5, and the ID came with version 10, in Kafka 2.8. This module, and no other,
uses its undocumented protocol classes, connections and `AIOKafkaClient`.
"""

from io import BytesIO
from typing import Any, NamedTuple

from aiokafka import AIOKafkaClient
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import KafkaConnectionError, KafkaError, UnknownTopicOrPartitionError, for_code
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest_v4
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Schema

from producers.kafka._cluster import Cluster
from queue_tables.engine import undocumented_part_of

_METADATA, _WITH_IDS = 3, 10
_NO_ID = bytes(16)
_PROBE_MS = 5000
_TEXT, _NODES = CompactString("utf-8"), CompactArray(Int32)


async def start_client(client: Any, cluster: Cluster) -> None:
    """Start a consumer, producer, admin client or `MetadataClient`."""
    with undocumented_part_of("aiokafka"):
        # A broker may create a missing topic that is asked for by name. Without names, a client asks for all.
        inner = getattr(client, "client", None) or client._client
        inner.add_topic = inner.set_topics = lambda _: inner.force_metadata_update()
    try:
        await client.start()
    except KafkaConnectionError as error:
        raise await _connection_failure(cluster) or error from None


async def _connection_failure(cluster: Cluster) -> KafkaError | None:
    """Why a client could not connect. It only logs that, and raises the same for a wrong password as for an "
    "outage."""
    settings, failure = dict(cluster.settings), None
    with undocumented_part_of("aiokafka"):
        for host, port, _ in collect_hosts(settings.pop("bootstrap_servers")):
            try:
                (await create_conn(host, port, request_timeout_ms=_PROBE_MS, **settings)).close()
            except (OSError, KafkaError) as error:
                if isinstance(error, KafkaError) and not error.retriable:
                    return error
                failure = KafkaConnectionError(f"no connection to {host}:{port}: {str(error) or 'no answer'}")
    return failure


class TopicMetadata(NamedTuple):
    """A topic as its brokers describe it. `id` is None if they are too old to have one."""

    id: str | None
    partitions: int


class MetadataClient:
    """A connection for metadata alone, on which no request waits behind a fetch."""

    def __init__(self, cluster: Cluster) -> None:
        self._topic = cluster.topic
        with undocumented_part_of("aiokafka"):
            self._client = AIOKafkaClient(**cluster.settings)
            self.start, self.close = self._client.bootstrap, self._client.close

    async def describe_topic(self) -> TopicMetadata | None:
        """None if there is no such topic. Asking does not create it."""
        with undocumented_part_of("aiokafka"):
            request = _TopicRequest(self._topic)
            response = await self._client.send(self._client.get_random_node(), request)
            (found,) = response.to_object()["topics"]
        if found["error_code"] == UnknownTopicOrPartitionError.errno:
            return None
        if found["error_code"]:
            raise for_code(found["error_code"])(self._topic)
        identity = found.get("topic_id", _NO_ID)
        return TopicMetadata(None if identity == _NO_ID else identity.hex(), len(found["partitions"]))


class _Uuid:
    """The protocol's UUID, as a field type of aiokafka's."""

    encode = staticmethod(bytes)

    @staticmethod
    def decode(data: BytesIO) -> bytes:
        return data.read(len(_NO_ID))


def _struct(**fields: Any) -> Any:
    return Schema(*fields.items(), tagged_fields=())


class _MetadataResponse(Response):  # type: ignore[misc]
    """Version 10 of the Metadata response."""

    API_KEY, API_VERSION = _METADATA, _WITH_IDS
    _BROKER = _struct(node_id=Int32, host=_TEXT, port=Int32, rack=_TEXT)
    _PARTITION = _struct(
        error_code=Int16, index=Int32, leader=Int32, epoch=Int32, replicas=_NODES, isr=_NODES, offline=_NODES
    )
    _TOPIC = _struct(
        error_code=Int16,
        name=_TEXT,
        topic_id=_Uuid,
        is_internal=Boolean,
        partitions=CompactArray(_PARTITION),
        operations=Int32,
    )
    SCHEMA = _struct(
        throttle_time_ms=Int32,
        brokers=CompactArray(_BROKER),
        cluster_id=_TEXT,
        controller_id=Int32,
        topics=CompactArray(_TOPIC),
        operations=Int32,
    )


class _MetadataRequest(RequestStruct):  # type: ignore[misc]
    """Version 10 of the Metadata request."""

    API_KEY, API_VERSION, RESPONSE_TYPE = _METADATA, _WITH_IDS, _MetadataResponse
    SCHEMA = _struct(
        topics=CompactArray(_struct(topic_id=_Uuid, name=_TEXT)),
        allow_auto_topic_creation=Boolean,
        include_cluster_operations=Boolean,
        include_topic_operations=Boolean,
    )


class _TopicRequest(Request[MetadataRequest_v4 | _MetadataRequest]):  # type: ignore[misc]
    """A Metadata request for one topic. aiokafka builds the latest of these versions that the broker has."""

    API_KEY = _METADATA

    def __init__(self, topic: str) -> None:
        self._topic = topic

    def build(self, version: Any) -> Any:
        if version is _MetadataRequest:
            return _MetadataRequest([(_NO_ID, self._topic)], False, False, False)
        return version([self._topic], False)
