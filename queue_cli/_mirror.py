"""`mirror`."""

from functools import partial
from typing import Annotated

import typer

from queue_cli._arguments import catalog_of
from queue_cli._output import print_result
from queue_cli._signals import StopSignals
from queue_cli._text import counted
from queue_tables import InvalidArgumentError

_SCHEME = "kafka://"
_FORM = "kafka://HOST:PORT/TOPIC"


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
) -> None:
    """Copy a Kafka topic into a table exactly once, or a table out to Kafka.

    A run goes on where the last one stopped. The URL may have a user, whose password is read from
    QTAB_SOURCE_PASSWORD, and the parameters security_protocol, sasl_mechanism and ssl_cafile.
    """
    # Slow to import, and only this command needs them.
    import asyncio

    from producers.kafka import Cluster, mirror_from_kafka
    from queue_gateway.kafka import mirror_to_kafka

    is_inward = source.startswith(_SCHEME)
    if is_inward == destination.startswith(_SCHEME) or "://" in (destination if is_inward else source):
        raise InvalidArgumentError(f"Give one table, and one topic as {_FORM}.")
    if is_inward and consumer_id is not None:
        raise InvalidArgumentError(
            "A copy from Kafka keeps its position in the table. Leave --consumer-id out."
        )
    cluster, catalog = Cluster(source if is_inward else destination), catalog_of(context)
    if is_inward:
        source, copy = str(cluster.address), partial(mirror_from_kafka, cluster, catalog, destination)
    else:
        destination = str(cluster.address)
        copy = partial(mirror_to_kafka, catalog.table(source), cluster, consumer_id=consumer_id)
    with StopSignals() as signals:
        count = asyncio.run(copy(follow=follow, should_stop=lambda: signals.is_requested))
        signals.raise_if_cut_short(follow=follow)
    sentence = f"Copied {counted(count, 'row')} from {source} to {destination}."
    print_result(sentence, source=source, destination=destination, rows=count)
