"""Connecting aiokafka's clients to a cluster, and the errors of doing so."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError, TopicAlreadyExistsError, for_code

from producers.kafka._cluster import Cluster
from queue_tables import QueueTablesError
from queue_tables.engine import undocumented_part_of

MIRROR_CLIENT_ID = "qtab-mirror"
_DEFAULT_REPLICATION = -1
_CLOSE_SECONDS = 5.0  # a producer would wait for ever to deliver what it still has

logging.getLogger("aiokafka").addHandler(logging.NullHandler())  # its failures reach us as errors too


class ClusterError(QueueTablesError):
    """A failure to copy from or to a Kafka cluster."""


class KafkaRequestError(ClusterError):
    """A request that the cluster refused or did not answer. `reason` is the driver's message, without secrets."""

    def __init__(self, cluster: Cluster, error: KafkaError) -> None:
        self.reason = cluster.address.without_secrets(error)
        super().__init__(
            f"Kafka at {cluster.servers} failed with {self.reason}. Check the address, TLS and credentials, and "
            "run the mirror again: it goes on where it stopped."
        )


@asynccontextmanager
async def connected(cluster: Cluster, client_type: Any, **settings: Any) -> AsyncIterator[Any]:
    """One of aiokafka's clients, for a mirror. Its errors inside the block become KafkaRequestError."""
    with undocumented_part_of("aiokafka"):  # imported here, so that a change to it does not stop the gateway
        from producers.kafka._metadata import start_client
    client = client_type(client_id=MIRROR_CLIENT_ID, **cluster.settings, **settings)
    try:
        await start_client(client, cluster)
        yield client
    except KafkaError as error:
        raise KafkaRequestError(cluster, error) from error
    finally:
        with suppress(TimeoutError):
            await asyncio.wait_for(
                client.close() if client_type is AIOKafkaAdminClient else client.stop(), _CLOSE_SECONDS
            )


async def find_topic(
    cluster: Cluster, *, create_with: int = 0, settings: Mapping[str, str] | None = None
) -> tuple[str, int]:
    """The cluster's ID, which is the same at any of its addresses, and the topic's number of partitions.

    A missing topic has 0, unless `create_with` gives the number to create it with, and `settings` its own.
    """
    async with connected(cluster, AIOKafkaAdminClient) as admin:
        partitions = await _partition_count(admin, cluster.topic)
        if create_with and not partitions:
            wanted = NewTopic(
                cluster.topic,
                create_with,
                _DEFAULT_REPLICATION,
                replica_assignments={},
                topic_configs=settings,
            )
            for _, code, *message in (await admin.create_topics([wanted])).topic_errors:
                if code and for_code(code) is not TopicAlreadyExistsError:
                    raise for_code(code)(*message)
            partitions = await _partition_count(admin, cluster.topic) or create_with
        return str((await admin.describe_cluster()).get("cluster_id") or cluster.servers), partitions


async def topic_settings(cluster: Cluster) -> dict[str, str]:
    """Such as `retention.ms`. There are none for a user who may not see them."""
    async with connected(cluster, AIOKafkaAdminClient) as admin:
        (response,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, cluster.topic)])
    return {name: value for *_, entries in response.resources for name, value, *_ in entries if value}


async def _partition_count(admin: Any, topic: str) -> int:
    """This lists all topics, because asking for one by name could create it."""
    return sum(len(one["partitions"]) for one in await admin.describe_topics() if one["topic"] == topic)
