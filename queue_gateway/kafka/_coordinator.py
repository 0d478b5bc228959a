"""The requests by which consumers form groups."""

import asyncio
import uuid
from contextlib import suppress
from functools import partial

from kio.schema.errors import ErrorCode

from queue_gateway._tables import ServedTables
from queue_gateway.kafka._errors import NO_TRANSACTIONS, RefusalError, failure
from queue_gateway.kafka._group import Group, KafkaMember, State
from queue_gateway.kafka._group_lease import GroupLease
from queue_gateway.kafka._names import consumer_id_name, table_name
from queue_gateway.kafka._session import Session
from queue_gateway.kafka._wire import Message, subscribed_topics
from queue_tables import NotFoundError, UnsupportedFeatureError

MIN_SESSION_MS, MAX_SESSION_MS = 100, 1_800_000
_GROUP_KEY = 0
_TAKES_ID_FIRST_FROM_VERSION = 4
_MAX_OFFERED_IDS = 10_000


async def find_coordinator(session: Session, request: Message) -> Message:
    found = session.broker
    if request.get("key_type", _GROUP_KEY) != _GROUP_KEY:
        found = {"node_id": -1, "port": -1, **NO_TRANSACTIONS}
    return {**found, "coordinators": [{"key": key, **found} for key in request.get("coordinator_keys", ())]}


class Coordinator:
    """The gateway's Kafka groups, and its lease on each one's consumer ID in each table."""

    def __init__(self, tables: ServedTables) -> None:
        self._tables = tables
        self._groups: dict[str, Group] = {}
        self._leases: dict[tuple[str, str], GroupLease] = {}  # by group and table
        self._offered_ids: dict[str, None] = {}  # that no member has joined under yet, oldest first

    def active(self) -> dict[str, Group]:
        """The groups that have members."""
        self._groups = {name: group for name, group in self._groups.items() if group.members}
        return self._groups

    def group(self, name: str) -> Group:
        """The group of this name, or an empty one."""
        return self._groups.get(name) or Group()

    def lease(self, group: str, table: str) -> GroupLease | None:
        return self._leases.get((group, table))

    async def join_group(self, session: Session, request: Message) -> Message:
        name, session_ms = request["group_id"], request["session_timeout"]
        session.require_group_access()
        consumer_id_name(name)
        if not MIN_SESSION_MS <= session_ms <= MAX_SESSION_MS:
            raise RefusalError(ErrorCode.invalid_session_timeout)
        member_id, instance_id = request["member_id"], request.get("group_instance_id")
        if not member_id and instance_id is None and session.version >= _TAKES_ID_FIRST_FROM_VERSION:
            return {"error_code": ErrorCode.member_id_required, "member_id": self._offer_id(session)}
        protocols = {protocol["name"]: protocol["metadata"] for protocol in request["protocols"]}
        member = KafkaMember(
            member_id or _new_member_id(session),
            session.client_id,
            f"/{session.client_host}",  # as a broker prints an address
            instance_id,
            session_ms / 1000,
            max(session_ms, request.get("rebalance_timeout", 0)) / 1000,
            protocols,
            _tables_in(protocols) if request["protocol_type"] == "consumer" else frozenset(),
        )
        leases = [lease for table in sorted(member.tables) if (lease := await self._take_lease(name, table))]
        for lease in leases:
            await lease.wait_until_held()
        for lease in leases:
            lease.check_is_held()
        group = self.active().setdefault(name, Group())
        if member_id in self._offered_ids:
            del self._offered_ids[member_id]
            member_id = ""
        return await group.join(member_id, request["protocol_type"], member)

    async def sync_group(self, session: Session, request: Message) -> Message:
        group, member = self._heard_from(session, request)
        assignments = {one["member_id"]: one["assignment"] for one in request["assignments"]}
        return await group.sync(member, assignments)

    async def heartbeat(self, session: Session, request: Message) -> Message:
        group, _ = self._heard_from(session, request)
        return {"error_code": ErrorCode.rebalance_in_progress} if group.state is State.JOINING else {}

    async def leave_group(self, session: Session, request: Message) -> Message:
        name, answers = request["group_id"], []
        for member in request.get("members", [request]):
            try:
                session.require_group_access()
                self.group(name).leave(member["member_id"], member.get("group_instance_id"))
                answers.append(member)
            except RefusalError as error:
                answers.append({**member, **failure(error)})
        if any("error_code" not in answer for answer in answers):
            await self.release_unused_leases(name)  # now, so that whoever comes next need not wait
        return {"members": answers} if "members" in request else answers[0]

    async def release_unused_leases(self, name: str) -> None:
        unused = [
            lease for key, lease in self._leases.items() if key[0] == name and not self._has_members(*key)
        ]
        await asyncio.gather(*(lease.release() for lease in unused))

    async def close(self) -> None:
        for group in self._groups.values():
            group.dissolve()
        await asyncio.gather(*(lease.release() for lease in self._leases.values()))

    def _heard_from(self, session: Session, request: Message) -> tuple[Group, KafkaMember]:
        session.require_group_access()
        group, instance_id = self.group(request["group_id"]), request.get("group_instance_id")
        return group, group.heard_from(request["member_id"], instance_id, request["generation_id"])

    def _offer_id(self, session: Session) -> str:
        """An ID for a newcomer to join under.

        A client may give up on a join and send another. Without an ID it would then be two members, and the
        group would wait for the first until its session ran out.
        """
        if len(self._offered_ids) >= _MAX_OFFERED_IDS:
            del self._offered_ids[next(iter(self._offered_ids))]
        member_id = _new_member_id(session)
        self._offered_ids[member_id] = None
        return member_id

    async def _take_lease(self, group: str, table: str) -> GroupLease | None:
        """The group's lease in a table. None if the table cannot be read, which members learn as they fetch."""
        try:
            feed, _ = await self._tables.latest(table, fresh=True)
        except (NotFoundError, UnsupportedFeatureError):
            return None
        if feed.store.definition.schema.partition_keys:
            return None
        while (lease := self.lease(group, table)) is not None:
            if not lease.is_ending and lease.is_for(feed.reader):
                return lease
            lease.lose()
            await lease.release()
        name, has_members = consumer_id_name(group), partial(self._has_members, group, table)
        lease = GroupLease(feed.store, name, has_members, lambda: self.group(group).dissolve())
        self._leases[group, table] = lease
        lease.task.add_done_callback(lambda _: self._leases.pop((group, table)))
        return lease

    def _has_members(self, group: str, table: str) -> bool:
        return any(table in member.tables for member in self.group(group).members.values())


def _new_member_id(session: Session) -> str:
    return f"{session.client_id[:200]}-{uuid.uuid4()}"


def _tables_in(protocols: dict[str, bytes]) -> frozenset[str]:
    tables = set()
    for topic in subscribed_topics(next(iter(protocols.values()))) if protocols else ():
        with suppress(RefusalError):
            tables.add(table_name(topic))
    return frozenset(tables)
