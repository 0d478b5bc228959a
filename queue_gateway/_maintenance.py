"""Maintenance for the tables that the server is not writing, so that their retention and expiry go on too."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from queue_gateway._errors import logging_failure
from queue_gateway._tables import ServedTables
from queue_tables import NotFoundError, Table
from queue_tables.engine import TableReader, maintenance_of, store_of

FIRST_ROUND_SECONDS = 10.0  # clients that come back after a restart go first
_ROUND_SECONDS = 300.0
_BETWEEN_TABLES_SECONDS = 0.3  # on a disk, so that a round takes a small part of a core
_REMOTE_SECONDS_PER_TABLE = 15.0


def round_seconds(table_count: int, *, is_remote: bool) -> float:
    """An object store charges for each request. There more tables make the rounds rarer, and not dearer."""
    return max(_ROUND_SECONDS, table_count * _REMOTE_SECONDS_PER_TABLE if is_remote else 0)


async def in_rounds(work: Callable[[ServedTables], Awaitable[None]], tables: ServedTables) -> None:
    """Repeat some background work on the whole warehouse, until cancelled."""
    await asyncio.sleep(FIRST_ROUND_SECONDS)
    while True:
        began = time.monotonic()
        await work(tables)
        await asyncio.sleep(
            began + round_seconds(tables.listed_count, is_remote=tables.is_remote) - time.monotonic()
        )


async def visit_every_table(tables: ServedTables) -> None:
    with logging_failure("The tables could not be listed for maintenance"):
        names = await tables.names()
        for name in [*set(tables.open_names).difference(names), *names]:
            with (
                logging_failure(f"Maintenance of {name} failed and will be tried again"),
                suppress(NotFoundError),
            ):
                if tables.is_maintained(name):
                    await tables.close_if_dropped(name)
                elif await tables.call_with(name, _maintain):
                    # An open table's delayed records are released on time.
                    await tables.latest(name, fresh=True)
            await asyncio.sleep(0 if tables.is_remote else _BETWEEN_TABLES_SECONDS)


def _maintain(table: Table) -> bool:
    """True if delayed records are waiting."""
    reader = TableReader(store_of(table))
    if reader.latest_snapshot_id() and maintenance_of(table).is_written_by_us:
        maintenance_of(table).after_write()
    return reader.head_at_hand is not None and reader.head_at_hand.waiting_rows > 0
