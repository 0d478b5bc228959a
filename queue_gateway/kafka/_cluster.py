"""Reaching a Kafka cluster as its client."""

import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from producers.cdc._address import PASSWORD_VARIABLE, Address
from queue_tables.errors import InvalidArgumentError, QueueTablesError

_URL_FORM = "kafka://HOST:PORT/TOPIC"
_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")
_PARAMETERS = ("security_protocol", "sasl_mechanism", "ssl_cafile")
_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")


class ClusterError(QueueTablesError):
    """The Kafka cluster refused a request, or could not be reached."""


class Cluster:
    """From a URL as change events take it: `kafka://user@host:port,host:port/topic?security_protocol=...`."""

    def __init__(self, url: str) -> None:
        self.address = address = Address.parse(url, _URL_FORM)
        self.servers, self.topic = address.hosts, address.name
        if address.parameters.keys() - _PARAMETERS or not address.hosts or not _TOPIC.fullmatch(self.topic):
            raise InvalidArgumentError(
                f"A URL like {_URL_FORM} names brokers and a topic, and may set only {', '.join(_PARAMETERS)}."
            )
        protocol = self._choice("security_protocol", "SASL_SSL" if address.user else "PLAINTEXT", _PROTOCOLS)
        if protocol.startswith("SASL") and not (address.user and address.password):
            raise InvalidArgumentError(
                f"{protocol} needs a user in the URL, and a password in {PASSWORD_VARIABLE}."
            )
        self.settings = {
            "bootstrap_servers": self.servers.split(","),
            "security_protocol": protocol,
            "ssl_context": self._ssl_context(protocol),
            "sasl_mechanism": self._choice("sasl_mechanism", "PLAIN", _MECHANISMS),
            "sasl_plain_username": address.user,
            "sasl_plain_password": address.password,
        }

    def _choice(self, name: str, default: str, choices: tuple[str, ...]) -> str:
        if (chosen := self.address.parameters.get(name, default).upper()) not in choices:
            raise InvalidArgumentError(f"The URL's {name} must be one of {', '.join(choices)}.")
        return chosen

    def _ssl_context(self, protocol: str) -> ssl.SSLContext | None:
        trusted = self.address.parameters.get("ssl_cafile")
        if not protocol.endswith("SSL"):
            if trusted is not None:
                raise InvalidArgumentError("The URL's ssl_cafile needs security_protocol=SSL or SASL_SSL.")
            return None
        try:
            return ssl.create_default_context(cafile=trusted)
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(
                f"The URL's ssl_cafile must be a certificate in PEM form: {error}"
            ) from None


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
