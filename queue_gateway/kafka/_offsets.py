"""Committing and fetching a group's offsets, and listing, describing and deleting groups."""

from collections.abc import Iterable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

from kio.schema.errors import ErrorCode

from queue_async.threads import off_loop
from queue_gateway._tables import ServedTables
from queue_gateway.kafka._coordinator import Coordinator
from queue_gateway.kafka._errors import RefusalError, failure, group_failure, outcome
from queue_gateway.kafka._fetched import check_commit
from queue_gateway.kafka._group import Group, State
from queue_gateway.kafka._names import consumer_id_name, group_name, table_name
from queue_gateway.kafka._partitions import readable_bucket
from queue_gateway.kafka._positions import commit_if_idle, committed_offsets
from queue_gateway.kafka._session import Session
from queue_gateway.kafka._topics import by_topic
from queue_gateway.kafka._wire import Message
from queue_tables import InvalidArgumentError, NotFoundError, QueueTablesError
from queue_tables.engine import CommittedOffset, ConsumerGroup, TableStore, store_of

MAX_METADATA_BYTES = 4096
_NONE = CommittedOffset(-1)
_ASKED = itemgetter("name", "partition_indexes")  # of a topic in an OffsetFetch


class OffsetRequests:
    """The handlers of the requests that read or change what groups have stored."""

    def __init__(self, tables: ServedTables, coordinator: Coordinator) -> None:
        self._tables, self._coordinator = tables, coordinator

    async def offset_commit(self, session: Session, request: Message) -> Message:
        topics = []
        for topic in request["topics"]:
            try:
                session.require_group_access()
                refusals = await self._commit(session, request, topic)
            except QueueTablesError as error:
                refusals = {part["partition_index"]: group_failure(error) for part in topic["partitions"]}
            answers = [{**part, **refusals.get(part["partition_index"], {})} for part in topic["partitions"]]
            topics.append({"name": topic["name"], "partitions": answers})
        return {"topics": topics}

    async def offset_fetch(self, session: Session, request: Message) -> Message:
        answers = []
        for group in request.get("groups", [request]):
            try:
                answer: Message = {"topics": await self._committed(group["group_id"], group["topics"])}
            except QueueTablesError as error:
                answer = refusal = group_failure(error)
                if session.version < 2:  # which has no error for the whole group
                    asked = map(_ASKED, group["topics"])
                    answer = {"topics": [_topic(name, indexes, {}, **refusal) for name, indexes in asked]}
            answers.append({"group_id": group["group_id"], **answer})
        return {"groups": answers} if "groups" in request else answers[0]

    async def list_groups(self, session: Session, request: Message) -> Message:
        groups = {name: Group() for name in await self._stored_groups()} | self._coordinator.active()
        states = {state.lower() for state in request.get("states_filter", ())}
        is_wanted_type = "classic" in map(str.lower, request.get("types_filter") or ["classic"])
        return {
            "groups": [
                {**_description(name, group), "group_type": "classic"}
                for name, group in sorted(groups.items())
                if is_wanted_type and (not states or group.state.value.lower() in states)
            ]
        }

    async def describe_groups(self, session: Session, request: Message) -> Message:
        known = set(self._coordinator.active())
        if not known.issuperset(request["groups"]):
            known |= await self._stored_groups()
        return {
            "groups": [
                _description(name, self._coordinator.group(name))
                if name in known
                else {"group_id": name, "group_state": "Dead"}
                for name in request["groups"]
            ]
        }

    async def delete_groups(self, session: Session, request: Message) -> Message:
        results = [
            {"group_id": name, **await outcome(self._delete(session, name), group_failure)}
            for name in request["groups_names"]
        ]
        return {"results": results}

    async def _commit(self, session: Session, request: Message, topic: Message) -> dict[int, Message]:
        """Commit one topic's offsets. Returns the refusals of single partitions, by index."""
        name, table = request["group_id"], table_name(topic["name"])
        store = store_of(await self._tables.table(table))
        commits, refusals = {}, {}
        for part in topic["partitions"]:
            try:
                commits[part["partition_index"]] = _checked_commit(store, part)
            except RefusalError as error:
                refusals[part["partition_index"]] = failure(error)
        is_member = self._check_may_commit(request)
        if commits and is_member and (lease := self._coordinator.lease(name, table)):
            await lease.commit(commits)
        elif commits:
            await self._commit_without_members(session, name, table, commits)
        return refusals

    async def _commit_without_members(
        self, session: Session, group: str, table: str, commits: Mapping[int, CommittedOffset]
    ) -> None:
        """Commit for a client with no lease. Only its own fetches show if the table has been replaced."""
        feed, _ = await self._tables.latest(table)
        connections = session.fetched_by_client()
        for partition, commit in commits.items():
            await check_commit(connections, feed, readable_bucket(feed.store, partition), commit.offset)
        await off_loop(commit_if_idle, feed.store, consumer_id_name(group), commits)

    def _check_may_commit(self, request: Message) -> bool:
        """False for a client outside the group, which may commit only while the group has no members."""
        group = self._coordinator.group(request["group_id"])
        generation = request["generation_id_or_member_epoch"]
        if generation < 0 and not group.members:
            return False
        group.heard_from(request["member_id"], request.get("group_instance_id"), generation)
        if group.state is State.SYNCING:
            raise RefusalError(ErrorCode.rebalance_in_progress)
        return True

    async def _committed(self, group: str, topics: list[Message] | None) -> list[Message]:
        read = partial(committed_offsets, name=consumer_id_name(group))
        if topics is None:
            found = await by_topic(self._tables, read)
            return [_topic(name, offsets, offsets) for name, offsets in found.items() if offsets]
        answers = []
        for name, partitions in map(_ASKED, topics):
            try:
                store = store_of(await self._tables.table(table_name(name), fresh=True))
            except (NotFoundError, RefusalError):
                answers.append(_topic(name, partitions, {}))
            else:
                answers.append(_topic(name, partitions, await off_loop(read, store)))
        return answers

    async def _stored_groups(self) -> set[str]:
        names = await by_topic(self._tables, ConsumerGroup.names)
        return {group_name(name) for in_table in names.values() for name in in_table}

    async def _delete(self, session: Session, name: str) -> Message:
        session.require_group_access()
        if self._coordinator.group(name).members:
            raise RefusalError(ErrorCode.non_empty_group)
        await self._coordinator.release_unused_leases(name)
        found = await by_topic(self._tables, partial(_if_stored, consumer_id_name(name)))
        if not (groups := [group for group in found.values() if group is not None]):
            raise RefusalError(ErrorCode.group_id_not_found)
        try:
            for group in groups:
                await off_loop(partial(group.delete, force=False))
        except InvalidArgumentError:  # it has members elsewhere
            raise RefusalError(ErrorCode.non_empty_group) from None
        return {}


def _if_stored(consumer_id: str, store: TableStore) -> ConsumerGroup | None:
    group = ConsumerGroup(store, consumer_id)
    return None if group.read() is None else group


def _checked_commit(store: TableStore, part: Message) -> CommittedOffset:
    readable_bucket(store, part["partition_index"])
    commit = CommittedOffset(part["committed_offset"], part["committed_metadata"] or "")
    if commit.offset < 0:
        raise RefusalError(ErrorCode.offset_out_of_range)
    if len(commit.metadata.encode()) > MAX_METADATA_BYTES:
        raise RefusalError(ErrorCode.offset_metadata_too_large)
    return commit


def _topic(name: str, asked: Iterable[int], stored: Mapping[int, CommittedOffset], **refusal: Any) -> Message:
    found = {index: stored.get(index, _NONE) for index in asked}
    partitions = [
        {"partition_index": index, "committed_offset": offset, "metadata": metadata, **refusal}
        for index, (offset, metadata) in found.items()
    ]
    return {"name": name, "partitions": partitions}


def _description(name: str, group: Group) -> Message:
    is_stable = group.state is State.STABLE
    members = [
        {
            "member_id": member.id,
            "group_instance_id": member.instance_id,
            "client_id": member.client_id,
            "client_host": member.client_host,
            "member_metadata": member.protocols[group.protocol] if is_stable else b"",
            "member_assignment": member.assignment if is_stable else b"",
        }
        for member in group.members.values()
    ]
    return {
        "group_id": name,
        "group_state": group.state.value,
        "protocol_type": group.protocol_type or "consumer",
        "protocol_data": group.protocol if is_stable else "",
        "members": members,
    }
