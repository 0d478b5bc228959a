"""Connecting aiokafka's clients to a cluster, and asking it about topics."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError, TopicAlreadyExistsError, for_code

from producers.kafka._cluster import Cluster
from producers.kafka._errors import DiagnosedError, KafkaRequestError
from queue_tables.engine import undocumented_part_of

MIRROR_CLIENT_ID = "qtab-mirror"
_DEFAULT_REPLICATION = -1
_CLOSE_SECONDS = 5.0  # a producer would wait for ever to deliver what it still has

logging.getLogger("aiokafka").addHandler(logging.NullHandler())  # its failures reach us as errors too


def _hides_logins(record: logging.LogRecord) -> bool:
    """At the DEBUG level aiokafka logs each request whole, and a login's has the password."""
    return not any(type(one).__name__.startswith("SaslAuthenticate") for one in record.args or ())


logging.getLogger("aiokafka.conn").addFilter(_hides_logins)


async def explained(cluster: Cluster, error: KafkaError) -> KafkaRequestError:
    """Our error for the driver's. What looks like an outage may be a password or certificate that has changed."""
    failure = KafkaRequestError(cluster, error)
    if isinstance(error, DiagnosedError) or not (failure.is_outage or type(error) is KafkaError):
        return failure
    with undocumented_part_of("aiokafka"):
        from producers.kafka._diagnosis import connection_failure

        return KafkaRequestError(cluster, await connection_failure(cluster) or error)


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
        raise await explained(cluster, error) from None  # the driver's error may show a password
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
