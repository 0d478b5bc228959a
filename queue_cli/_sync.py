"""`sync` and `mirror`, which keep tables in step with a database or with Kafka."""

from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from queue_cli._arguments import catalog_of
from queue_cli._changes import create_keyed
from queue_cli._layout import Buckets, Layout, Options
from queue_cli._output import print_report, print_result, tell_note
from queue_cli._signals import StopSignals
from queue_cli._text import counted
from queue_tables import InvalidArgumentError

_SCHEME = "kafka://"
_FORM = "kafka://HOST:PORT/TOPIC"


def sync(
    context: typer.Context,
    url: Annotated[
        str,
        typer.Argument(
            metavar="URL",
            envvar="QTAB_SOURCE",
            help="postgresql://, mysql:// or mongodb://, then user@host:port/database.",
        ),
    ],
    tables: Annotated[
        list[str] | None,
        typer.Option("--table", "-t", metavar="A,B", help="Names or patterns; by default, all tables."),
    ] = None,
    database: Annotated[
        str | None, typer.Option(metavar="NAME", help="Where the tables go; by default, the source's name.")
    ] = None,
    follow: Annotated[
        bool, typer.Option(help="Keep following, or end once the tables have caught up.")
    ] = True,
    recopy: Annotated[
        bool,
        typer.Option("--recopy", help="Forget the stored positions, and compare every row with the source."),
    ] = False,
    slot: Annotated[
        str | None, typer.Option(metavar="NAME", help="PostgreSQL's replication slot and publication.")
    ] = None,
    chunk_rows: Annotated[
        int, typer.Option(metavar="N", help="The most rows to copy with one query.")
    ] = 50_000,
    buckets: Buckets = None,
    options: Options = None,
) -> None:
    """Mirror a MySQL, PostgreSQL or MongoDB database.

    It copies the rows without locking, then follows the database's log. Stopped or killed, it goes on where it
    was. The password is read from QTAB_SOURCE_PASSWORD, or from the URL.
    """
    from producers import cdc  # slow to import, and only this command needs it

    catalog = catalog_of(context)
    with StopSignals() as signals:
        results = cdc.sync(
            catalog,
            url,
            [name.strip() for names in tables or () for name in names.split(",")],
            database=database,
            follow=follow,
            recopy=recopy,
            slot=slot,
            chunk_rows=chunk_rows,
            create=partial(create_keyed, Layout(buckets, options=options), catalog),
            should_stop=lambda: signals.is_requested,
            on_notice=tell_note,
        )
        signals.raise_if_cut_short(follow=follow)
    print_report([asdict(result) for result in results], "The source has no table to sync.")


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
