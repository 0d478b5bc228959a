"""Deleting the consumer IDs of Kafka groups that never committed, and whose gateway has died.

A gateway deletes such an ID when its last member leaves. One left behind would hold retention back for ever.
No clock is trusted here: an ID is abandoned if it stands still for longer than a gateway's lease on it lasts.
"""

import asyncio
from contextlib import suppress

from queue_async.threads import off_loop
from queue_gateway._errors import logging_failure
from queue_gateway._tables import ServedTables
from queue_gateway.kafka._group_lease import SESSION_SECONDS, is_seat
from queue_gateway.kafka._positions import GroupPosition, noted_names
from queue_tables import NotFoundError, Table
from queue_tables.core.groups.group_state import GroupState
from queue_tables.engine import store_of

_FIRST_ROUND_SECONDS = 10.0  # clients that come back after a restart go first
_BETWEEN_ROUNDS_SECONDS = 300.0
_SILENCE_SECONDS = 2 * SESSION_SECONDS


async def keep_deleting_abandoned_groups(tables: ServedTables) -> None:
    await asyncio.sleep(_FIRST_ROUND_SECONDS)
    while True:
        with logging_failure("Abandoned Kafka groups could not be looked for"):
            await _delete_abandoned_groups(tables)
        await asyncio.sleep(_BETWEEN_ROUNDS_SECONDS)


async def _delete_abandoned_groups(tables: ServedTables) -> None:
    found, _ = await tables.for_each(
        _uncommitted_groups
    )  # maintenance reports the tables that cannot be read
    await asyncio.sleep(_SILENCE_SECONDS)
    for table, groups in found.items():
        for group, position in groups:
            with (
                logging_failure(f"An abandoned Kafka group of {table} could not be deleted"),
                suppress(NotFoundError),
            ):
                await off_loop(group.delete_if_still, position)


def _uncommitted_groups(table: Table) -> list[tuple[GroupPosition, GroupState]]:
    store = store_of(table)
    groups = (GroupPosition(store, name) for name in noted_names(store))
    return [
        (group, position)
        for group in groups
        if (position := group.if_never_committed()) is not None and _is_only_kafkas(group, position)
    ]


def _is_only_kafkas(group: GroupPosition, position: GroupState) -> bool:
    """False if a Python consumer has the ID or had it last, as it counts on the rows being kept."""
    return (
        all(map(is_seat, position.members.values()))
        if position.members
        else not group.has_had_members(position)
    )
