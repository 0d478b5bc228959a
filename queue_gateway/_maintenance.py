"""Maintenance for the tables that no client has asked for, so that their retention and expiry go on too."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from queue_async.threads import off_loop
from queue_gateway._errors import logging_failure
from queue_gateway._tables import ServedTables
from queue_tables import Catalog, NotFoundError
from queue_tables.engine import TableReader, maintenance_of, store_of

FIRST_ROUND_SECONDS = 10.0  # clients that come back after a restart go first
_BETWEEN_ROUNDS_SECONDS = 300.0


async def in_rounds(work: Callable[[ServedTables], Awaitable[None]], tables: ServedTables) -> None:
    """Repeat some background work on the whole warehouse, until cancelled."""
    await asyncio.sleep(FIRST_ROUND_SECONDS)
    while True:
        await work(tables)
        await asyncio.sleep(_BETWEEN_ROUNDS_SECONDS)


async def visit_every_table(tables: ServedTables) -> None:
    with logging_failure("The tables could not be listed for maintenance"):
        names = await off_loop(tables.catalog.tables)
        for name in [*set(tables.open_names).difference(names), *names]:
            with (
                logging_failure(f"Maintenance of {name} failed and will be tried again"),
                suppress(NotFoundError),
            ):
                if name in tables.open_names:
                    await tables.close_if_dropped(name)
                else:
                    await off_loop(_maintain, tables.catalog, name)


def _maintain(catalog: Catalog, name: str) -> None:
    table = catalog.table(name)
    if TableReader(store_of(table)).latest_snapshot_id() and maintenance_of(table).is_written_by_us:
        maintenance_of(table).after_write()
