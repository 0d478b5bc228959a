"""`mirror`."""

import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from queue_cli._arguments import catalog_of
from queue_cli._output import print_result
from queue_cli._signals import StopSignals
from queue_cli._text import counted
from queue_tables import InvalidArgumentError

if TYPE_CHECKING:
    import ssl

_SCHEME = "kafka://"
_SERVER = r"(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?"
_ADDRESS = re.compile(rf"{_SCHEME}({_SERVER}(?:,{_SERVER})*)/([A-Za-z0-9._-]{{1,249}})")
_FORM = "kafka://HOST:PORT/TOPIC"
_PASSWORD_VARIABLE = "QTAB_KAFKA_PASSWORD"
_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")


def mirror(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="FROM", help=f"{_FORM}, or a table.")],
    destination: Annotated[str, typer.Argument(metavar="TO", help=f"A table, or {_FORM}.")],
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Wait for new records, until Ctrl-C.")
    ] = False,
    consumer_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Where a copy to Kafka keeps its position.")
    ] = None,
    tls: Annotated[bool, typer.Option("--tls", help="Connect with TLS.")] = False,
    tls_ca: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Connect with TLS, trusting this certificate.")
    ] = None,
    username: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"Log in, with the password in {_PASSWORD_VARIABLE}.")
    ] = None,
    sasl_mechanism: Annotated[str, typer.Option(metavar="NAME", help=", ".join(_MECHANISMS) + ".")] = "PLAIN",
) -> None:
    """Copy a Kafka topic into a table exactly once, or a table out to Kafka.

    A run goes on where the last one stopped.
    """
    # Slow to import, and only this command needs them.
    import asyncio

    from queue_gateway.kafka import Cluster, mirror_from_kafka, mirror_to_kafka

    is_inward = source.startswith(_SCHEME)
    address = _ADDRESS.fullmatch(source if is_inward else destination)
    if address is None or (is_inward and destination.startswith(_SCHEME)):
        raise InvalidArgumentError(f"Give one table, and one topic as {_FORM}.")
    if is_inward and consumer_id is not None:
        raise InvalidArgumentError(
            "A copy from Kafka keeps its position in the table. Leave --consumer-id out."
        )
    if sasl_mechanism not in _MECHANISMS:
        raise InvalidArgumentError(f"--sasl-mechanism must be one of {', '.join(_MECHANISMS)}.")
    servers, topic = address.groups()
    cluster = Cluster(servers, _ssl_context(tls, tls_ca), username or "", _password(username), sasl_mechanism)
    catalog = catalog_of(context)
    logging.getLogger("aiokafka").addHandler(logging.NullHandler())  # what matters reaches us as an error
    with StopSignals() as signals:

        def is_stopping() -> bool:
            return signals.is_requested

        if is_inward:
            copy = mirror_from_kafka(
                cluster, topic, catalog, destination, follow=follow, is_stopping=is_stopping
            )
        else:
            copy = mirror_to_kafka(
                catalog.table(source),
                cluster,
                topic,
                consumer_id=consumer_id,
                follow=follow,
                is_stopping=is_stopping,
            )
        count = asyncio.run(copy)
        signals.raise_if_cut_short(follow=follow)
    sentence = f"Copied {counted(count, 'row')} from {source} to {destination}."
    print_result(sentence, source=source, destination=destination, rows=count)


def _password(username: str | None) -> str | None:
    if username is not None and not os.environ.get(_PASSWORD_VARIABLE):
        raise InvalidArgumentError(f"--username needs a password. Put it in {_PASSWORD_VARIABLE}.")
    return None if username is None else os.environ[_PASSWORD_VARIABLE]


def _ssl_context(tls: bool, trusted: Path | None) -> "ssl.SSLContext | None":
    import ssl

    try:
        return ssl.create_default_context(cafile=trusted) if tls or trusted else None
    except OSError as error:
        raise InvalidArgumentError(f"--tls-ca must be a certificate in PEM form: {error}") from None
