"""Reaching a Kafka cluster as its client."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from producers.kafka._cluster import Cluster
from queue_tables import QueueTablesError


class ClusterError(QueueTablesError):
    """The Kafka cluster refused a request, or could not be reached."""


@asynccontextmanager
async def connected(cluster: Cluster, client_type: Any, **settings: Any) -> AsyncIterator[Any]:
    """One of aiokafka's clients. Its errors inside the block become ClusterError."""
    client = client_type(client_id="qtab-mirror", **cluster.settings, **settings)
    try:
        await client.start()
        yield client
    except KafkaError as error:
        raise ClusterError(
            f"Kafka at {cluster.servers} failed with {cluster.address.without_secrets(error)}. Check the address, "
            "TLS and credentials, and run the mirror again: it goes on where it stopped."
        ) from error
    finally:
        await (client.close() if client_type is AIOKafkaAdminClient else client.stop())


async def cluster_id(cluster: Cluster, admin: Any) -> str:
    """The same at whichever address the cluster is reached."""
    return str((await admin.describe_cluster()).get("cluster_id") or cluster.servers)


async def partition_count(admin: Any, topic: str) -> int:
    """0 if there is no such topic. Asking for it by name could create it."""
    return sum(len(one["partitions"]) for one in await admin.describe_topics() if one["topic"] == topic)
