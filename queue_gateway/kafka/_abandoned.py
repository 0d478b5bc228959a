"""Deleting the consumer IDs of Kafka groups that never committed, and whose gateway has died.

A gateway deletes such an ID when its last member leaves. One left behind would hold retention back for ever.
No clock is trusted here: an ID is abandoned if it and its group's lease stand still for longer than that lasts.
"""

import asyncio
from contextlib import suppress

from queue_async.threads import off_loop
from queue_gateway._errors import logging_failure
from queue_gateway._tables import ServedTables
from queue_gateway.kafka._group_lease import SESSION_SECONDS
from queue_tables import NotFoundError, Table
from queue_tables.engine import GroupState, KafkaConsumerGroup, Member, store_of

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
                await off_loop(_delete_unless_held, group, state)


def _uncommitted_groups(table: Table) -> list[tuple[KafkaConsumerGroup, GroupState]]:
    found = [
        (group, state)
        for group in KafkaConsumerGroup.all_in(store_of(table))
        if (state := group.if_never_committed()) is not None and _is_unused_by_python(group, state)
    ]
    for group, state in found:
        group.is_held(state)  # the silence counts from here
    return found


def _delete_unless_held(group: KafkaConsumerGroup, state: GroupState) -> None:
    if not group.is_held(state):
        group.delete_if_still(state)


def _is_unused_by_python(group: KafkaConsumerGroup, state: GroupState) -> bool:
    """False if a Python consumer has the ID or had it last, as it counts on the rows being kept."""
    if not state.members:
        return not group.has_had_members(state)
    return all(name in state.holders or _is_earlier_gateway(one) for name, one in state.members.items())


def _is_earlier_gateway(member: Member) -> bool:
    """Whether a member asks for what release 0.1.0's gateway did: its lease time, and all the buckets."""
    buckets = member.fixed_buckets or ()
    return member.timeout_ms == SESSION_SECONDS * 1000 and buckets == tuple(range(len(buckets) or 1))
