"""Running a gateway for `qtab serve`: its listeners over one set of tables, from starting to draining."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from queue_gateway._addresses import address_of, authority, is_loopback
from queue_gateway._maintenance import in_rounds, visit_every_table
from queue_gateway._tables import ServedTables
from queue_gateway._tokens import Tokens
from queue_gateway.http import HttpServer, Limits
from queue_tables import Catalog, InvalidArgumentError

if TYPE_CHECKING:
    from queue_gateway.kafka import KafkaServer

__all__ = ["GatewaySettings", "Limits", "Tokens", "serving", "tls_context"]

_RELEASE_SECONDS = 5.0


@dataclass(frozen=True)
class GatewaySettings:
    """The flags of `qtab serve`, parsed."""

    host: str
    port: int
    tokens: Tokens
    ssl_context: ssl.SSLContext | None
    allowed_hosts: Sequence[str]
    limits: Limits
    kafka_port: int | None
    kafka_advertised_host: str | None
    create_topics: bool


def tls_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key is not None:
            raise InvalidArgumentError("--tls-key needs --tls-cert.")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password=lambda: "")  # or OpenSSL would ask for one
    except OSError as error:
        raise InvalidArgumentError(
            f"The certificate {certificate} or its key cannot be used ({error}). Give PEM files, and a key "
            "with no password."
        ) from None
    return context


@asynccontextmanager
async def serving(catalog: Catalog, settings: GatewaySettings) -> AsyncIterator[list[str]]:
    """Serve during the block, which gets the lines to print. Leaving it lets begun requests finish."""
    address = address_of(settings.host)
    if not is_loopback(address) and not settings.tokens.are_required:
        raise InvalidArgumentError(
            f"Other machines can reach {settings.host}, so it needs a token. Set QTAB_TOKEN, or pass --token-file."
        )
    tables = ServedTables(catalog)
    listeners = _listeners(tables, address, settings)
    started: list[HttpServer | KafkaServer] = []
    maintenance = asyncio.create_task(in_rounds(visit_every_table, tables))
    releasing = asyncio.create_task(_release_freed_memory())
    try:
        for listener in listeners:
            await _start(listener, address)
            started.append(listener)
        yield _announcement(catalog, address, [listener.port for listener in listeners], settings)
    finally:
        maintenance.cancel()
        releasing.cancel()
        await asyncio.gather(*(listener.close() for listener in started))
        await tables.close()


async def _release_freed_memory() -> None:
    """An allocator keeps what a burst of large records has freed, unless it is told to give it back."""
    while True:
        await asyncio.sleep(_RELEASE_SECONDS)
        pa.default_memory_pool().release_unused()


def _listeners(
    tables: ServedTables, address: str, settings: GatewaySettings
) -> list["HttpServer | KafkaServer"]:
    http = HttpServer(
        tables,
        host=address,
        port=settings.port,
        tokens=settings.tokens,
        ssl_context=settings.ssl_context,
        allowed_hosts=[settings.host, *settings.allowed_hosts],
        limits=settings.limits,
    )
    if settings.kafka_port is None:
        return [http]
    from queue_gateway.kafka import KafkaServer  # needs an extra

    kafka = KafkaServer(
        tables,
        host=address,
        port=settings.kafka_port,
        tokens=settings.tokens,
        ssl_context=settings.ssl_context,
        advertised_host=settings.kafka_advertised_host,
        create_topics=settings.create_topics,
    )
    return [http, kafka]


async def _start(listener: "HttpServer | KafkaServer", address: str) -> None:
    try:
        await listener.start()
    except OSError as error:
        raise InvalidArgumentError(
            f"Cannot listen on {address}: {error.strerror}. Choose another port, or 0 for any free one."
        ) from None


def _announcement(catalog: Catalog, address: str, ports: list[int], settings: GatewaySettings) -> list[str]:
    scheme = "https" if settings.ssl_context else "http"
    lines = [f"Kafka clients connect to {authority(address, port)}" for port in ports[1:]]
    if not is_loopback(address) and settings.ssl_context is None:
        lines.append("Warning: Without --tls-cert, tokens and records cross the network unencrypted.")
    return [*lines, f"Serving {catalog.location} at {scheme}://{authority(address, ports[0])}"]
