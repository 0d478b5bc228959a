"""Deleting the consumer IDs of Kafka groups that never committed, and whose gateway has died.

A gateway deletes such an ID when its last member leaves. One left behind would hold retention back for ever.
No clock is trusted here: an ID is abandoned if it stands still for longer than a gateway's lease on it lasts.
"""

import asyncio
from contextlib import suppress

from queue_async.threads import off_loop
from queue_gateway._errors import logging_failure
from queue_gateway._tables import ServedTables
from queue_gateway.kafka._group_lease import SESSION_SECONDS, is_gateway
from queue_tables import NotFoundError, Table
from queue_tables.engine import GroupState, KafkaConsumerGroup, store_of

SILENCE_SECONDS = 2 * SESSION_SECONDS


async def delete_abandoned_groups(tables: ServedTables) -> None:
    found: dict[str, list[tuple[KafkaConsumerGroup, GroupState]]] = {}
    with logging_failure("Abandoned Kafka groups could not be looked for"):
        found, _ = await tables.for_each(_uncommitted_groups)  # maintenance reports unreadable tables
    await asyncio.sleep(SILENCE_SECONDS)
    for table, groups in found.items():
        for group, state in groups:
            with (
                logging_failure(f"An abandoned Kafka group of {table} could not be deleted"),
                suppress(NotFoundError),
            ):
                await off_loop(group.delete_if_still, state)


def _uncommitted_groups(table: Table) -> list[tuple[KafkaConsumerGroup, GroupState]]:
    return [
        (group, state)
        for group in KafkaConsumerGroup.all_in(store_of(table))
        if (state := group.if_never_committed()) is not None and _is_unused_by_python(group, state)
    ]


def _is_unused_by_python(group: KafkaConsumerGroup, state: GroupState) -> bool:
    """False if a Python consumer has the ID or had it last, as it counts on the rows being kept."""
    return all(map(is_gateway, state.members.values())) if state.members else not group.has_had_members(state)
