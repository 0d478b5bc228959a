"""`consume`.

Invariant: the position never passes a row that was not written and flushed. A batch is done only when the
next is asked for or the consumer closes without an error, and printing returns only after the flush.
"""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from queue_cli._arguments import (
    START_FORMS,
    AsJson,
    Columns,
    TableName,
    catalog_of,
    column_names,
    parse_start,
)
from queue_cli._output import OutputStalledError, RowPrinter, check_reader
from queue_cli._signals import StopSignals
from queue_tables import InvalidArgumentError

if TYPE_CHECKING:
    from consumers import Consumer

_ROWS_AT_ONCE = 1000  # at most this many are printed again after a failed write
_POLL_SECONDS = 0.25  # how soon an idle consumer notices a signal or a closed pipe; rows wake it at once


def consume(
    context: typer.Context,
    name: TableName,
    consumer_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Resume from this ID's position, and store the new one.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for new rows, until Ctrl-C.")] = False,
    start: Annotated[
        str, typer.Option(metavar="WHERE", help=f"Unless the ID has a position: {START_FORMS}.")
    ] = "earliest",
    columns: Columns = None,
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", min=0, metavar="N", help="Stop after N rows.")
    ] = None,
    offsets: Annotated[bool, typer.Option("--offsets", help="Add the columns _bucket and _offset.")] = False,
    pin: Annotated[
        str,
        typer.Option(metavar="WHAT", help="What the ID protects from expiry: snapshot, or only its rows."),
    ] = "snapshot",
    as_json: AsJson = False,
) -> None:
    """Print a table's rows as a consumer gets them."""
    # Slow to import, and only this command needs them.
    import asyncio

    from consumers import Consumer

    if pin not in ("snapshot", "rows"):
        raise InvalidArgumentError(f"--pin must be snapshot or rows, not {pin!r}.")
    table = catalog_of(context).table(name)
    consumer = Consumer(
        table,
        consumer_id,
        parse_start("--start", start),
        columns=column_names(columns, table.schema.names),
        follow=follow,
        pin="rows" if pin == "rows" else "snapshot",
    )
    most = sys.maxsize if limit is None else limit
    with StopSignals() as signals:
        with suppress(OutputStalledError):
            asyncio.run(_print_rows(consumer, most, signals, offsets=offsets, as_json=as_json))
        signals.raise_if_cut_short(follow=follow)


async def _print_rows(
    consumer: "Consumer", limit: int, signals: StopSignals, *, offsets: bool, as_json: bool
) -> None:
    printer, schema = None, None
    async with consumer:
        while limit and not consumer.finished and not signals.is_requested:
            batch = await consumer.poll(_POLL_SECONDS, min(limit, _ROWS_AT_ONCE))
            if not len(batch):
                check_reader()
                continue
            rows = batch.to_arrow(offsets=offsets)
            if printer is None or rows.schema != schema:  # a terminal's heading follows the table's columns
                printer, schema = RowPrinter(rows.schema, as_json, lambda: signals.is_requested), rows.schema
            printer.print(rows)
            limit -= len(rows)
