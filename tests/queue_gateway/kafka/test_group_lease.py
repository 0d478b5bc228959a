"""A group has one lease for all its topics, and that alone shows that it is alive."""

import asyncio
import errno

import pytest
from kio.schema.errors import ErrorCode

from consumers import Consumer
from queue_gateway.kafka import _coordinator, _group_lease
from queue_gateway.kafka._apis import Api
from queue_tables import InvalidArgumentError
from queue_tables.engine import ConsumerGroup, GroupLease, storage_of, store_of
from tests.producers.faults import MovableClock, catalog_with
from tests.queue_gateway.http.backups import backed_up
from tests.queue_gateway.kafka.serving import wait_until
from tests.queue_gateway.kafka.wire import joining

NAMES = ["a", "b", "c"]
LEASE = ".queue-groups/g"


def create_topics(catalog, **options):
    tables = [catalog.create_topic(name, options={"write-only": True, **options}) for name in NAMES]
    for table in tables:
        table.write([{"value": b"%d" % n} for n in range(5)])
    return tables


@pytest.fixture
def topics(catalog):
    return create_topics(catalog)


@pytest.fixture
def short_sessions(monkeypatch):
    monkeypatch.setattr(_group_lease, "SESSION_SECONDS", 1.5)


@pytest.fixture
def no_rounds(monkeypatch):
    """As in a group so wide that its tables' turns never come."""
    monkeypatch.setattr(_group_lease, "TABLES_PER_TICK", 0)


def join(wire, group="g", topics=NAMES):
    def joined():
        answer = wire.ask(Api.JOIN_GROUP, **joining(group, topics, session_ms=600_000))
        assert answer.error_code in (0, ErrorCode.coordinator_load_in_progress)
        return answer.error_code == 0 and answer

    answer = wait_until(joined)
    member = {"group_id": group, "member_id": answer.member_id, "generation_id": answer.generation_id}
    assert wire.ask(Api.SYNC_GROUP, **member).error_code == 0
    return member


def wait_until_sent_back(wire, member):
    wait_until(lambda: wire.ask(Api.HEARTBEAT, **member).error_code == ErrorCode.unknown_member_id)


def wait_for_beats(catalog, count):
    def beat():
        lease.dead_among({"nobody"})
        return lease.holding.beat

    lease = GroupLease(storage_of(catalog), "g")
    last = beat() + count
    wait_until(lambda: beat() >= last)


def state_in(table):
    return ConsumerGroup(store_of(table), "g").read()


def members_in(table):
    return table.consumers()["members"].to_pylist()


def test_of_two_gateways_that_start_together_one_gets_all_the_topics(serve, connect, topics):
    wires = [connect(serve()) for _ in range(2)]

    for wire in wires:
        wire.send(Api.JOIN_GROUP, **joining("g", NAMES))

    assert ErrorCode.coordinator_load_in_progress in [wire.receive().error_code for wire in wires]
    wait_until(lambda: all(state and state.leases for state in map(state_in, topics)))
    assert len({name for table in topics for name in state_in(table).members}) == 1


def test_an_idle_group_writes_in_no_table_and_is_known_to_be_alive(
    serve, connect, any_catalog, short_sessions
):
    topics, wire = create_topics(any_catalog), connect(serve(any_catalog))
    member = join(wire)
    assert [wire.commit(name, 2, **member) for name in NAMES] == [0] * 3
    before = list(map(state_in, topics))

    wait_for_beats(any_catalog, 4)

    assert [wire.commit(name, 2, **member) for name in NAMES] == [0] * 3
    assert list(map(state_in, topics)) == before
    wait_until(lambda: members_in(topics[2]) == [1])


def test_an_id_is_in_use_for_as_long_as_its_lease_is_renewed(serve, connect, tmp_path, disk, topics):
    clock = MovableClock()
    clock.ahead_seconds = -3600
    catalog = catalog_with(tmp_path, disk, clock)
    join(connect(serve(catalog)))
    table = catalog_with(tmp_path).table("c")
    assert members_in(table) == [0]

    clock.ahead_seconds = 0

    wait_until(lambda: members_in(table) == [1])
    with pytest.raises(InvalidArgumentError, match="in use"):
        table.reset_consumer("g", "latest")
    with pytest.raises(InvalidArgumentError, match="in use"):
        table.delete_consumer("g")


def test_only_a_commit_that_repeats_the_last_is_passed_over(wire, topics):
    member = join(wire)

    for commit in [(2, ""), (2, "note"), (3, ""), (2, ""), (2, ""), (-1, ""), (2, "")]:
        assert wire.commit("a", commit[0], metadata=commit[1], **member) == 0
        assert wire.committed("g", "a") == commit
    assert wire.commit("a", 2, **{**member, "generation_id": 0}) == ErrorCode.illegal_generation


def test_a_frozen_gateway_commits_nothing_over_its_successor(
    serve, connect, tmp_path, disk, topics, short_sessions
):
    frozen, successor = connect(serve()), connect(serve(catalog_with(tmp_path)))
    old = join(frozen)
    frozen.commit("a", 1, **old)

    with disk.hanging("create", LEASE):
        new = join(successor)
        assert successor.commit("a", 3, **new) == 0
        assert frozen.commit("a", 5, **old) == ErrorCode.unknown_member_id

    wait_until(lambda: all(len(state_in(table).members) == 1 for table in topics))
    assert successor.committed("g", "a") == (3, "")
    assert [successor.commit(name, 4, **new) for name in NAMES] == [0] * 3


async def test_a_python_consumer_takes_over_only_from_a_gateway_that_has_lost_the_lease(
    wire, catalog, tmp_path, disk, topics, no_rounds
):
    member = join(wire)
    wire.commit("b", 3, **member)

    async with Consumer(catalog_with(tmp_path).table("b"), "g", session_timeout=1) as consumer:
        await asyncio.to_thread(wait_for_beats, catalog, 1)
        assert (len(await consumer.poll(0.05)), consumer.assignment) == (0, set())

        with disk.hanging("create", LEASE):
            assert [record.offset for record in await consumer.poll(None)] == [3, 4]

        await asyncio.to_thread(wait_until_sent_back, wire, member)


@pytest.mark.parametrize("is_deleted", [False, True], ids=["reset", "deleted"])
def test_members_that_commit_nothing_learn_that_their_id_was_taken_by_force(
    wire, topics, short_sessions, no_rounds, is_deleted
):
    member = join(wire)

    if is_deleted:
        topics[1].delete_consumer("g", force=True)
    else:
        topics[1].reset_consumer("g", "latest", force=True)

    wait_until_sent_back(wire, member)
    assert wire.commit("b", 1, **join(wire)) == 0


@pytest.mark.parametrize("subscribed", [["a"], NAMES])
def test_a_member_that_was_sent_back_cannot_undo_a_reset_as_an_outsider(wire, topics, subscribed):
    member = join(wire, topics=subscribed)
    assert wire.commit("a", 4, **member) == 0
    topics[0].reset_consumer("g", "earliest", force=True)
    wait_until_sent_back(wire, member)

    assert {wire.commit(name, 5, group_id="g") for name in subscribed} == {ErrorCode.unknown_member_id}

    member = join(wire, topics=subscribed)
    assert wire.committed("g", "a") == (0, "")
    wire.ask(Api.LEAVE_GROUP, 2, group_id="g", member_id=member["member_id"])
    assert wire.commit("a", 5, group_id="g") == 0


def test_a_member_whose_gateway_lost_the_lease_cannot_commit_as_an_outsider(
    serve, connect, tmp_path, disk, topics, short_sessions
):
    frozen, successor = connect(serve()), connect(serve(catalog_with(tmp_path)))
    old = join(frozen)
    with disk.hanging("create", LEASE):
        new = join(successor)
        assert successor.commit("a", 3, **new) == 0
    wait_until_sent_back(frozen, old)
    successor.ask(Api.LEAVE_GROUP, 2, group_id="g", member_id=new["member_id"])

    assert frozen.commit("a", 1, group_id="g") == ErrorCode.unknown_member_id
    assert successor.committed("g", "a") == (3, "")


def test_a_lease_that_may_not_be_written_is_named_in_the_log(wire, disk, topics, caplog):
    with disk.failing("create", LEASE, errno.EACCES):
        assert (
            wire.ask(Api.JOIN_GROUP, **joining("g", NAMES)).error_code == ErrorCode.topic_authorization_failed
        )

    assert LEASE in caplog.text


def test_members_that_commit_nothing_learn_of_a_restore_once_the_table_is_read(
    wire, catalog, tmp_path, topics, no_rounds
):
    member = join(wire)
    restore = backed_up(topics[1], tmp_path)
    topics[1].write({"value": b"lost"})
    wire.fetch("b", 0)

    restore()
    wire.fetch("b", 0)

    wait_until_sent_back(wire, member)


def test_a_topic_that_no_member_reads_any_more_is_handed_on(wire, topics, short_sessions):
    member = join(wire)
    wire.commit("c", 1, **member)

    wire.ask(Api.JOIN_GROUP, **joining("g", ["a"], member["member_id"]))

    wait_until(lambda: (members_in(topics[1]), members_in(topics[2])) == ([], [0]))
    assert state_in(topics[0]).leases


def test_an_idle_group_renews_an_id_that_would_expire(wire, catalog, short_sessions):
    table, *_ = create_topics(catalog, **{"consumer.expiration-time": "2 s"})
    join(wire)
    joined_ms = state_in(table).updated_ms

    wait_until(lambda: state_in(table).updated_ms > joined_ms)


def test_a_damaged_lease_is_replaced(wire, catalog, topics, short_sessions):
    member = join(wire)

    storage_of(catalog).replace(f"{LEASE}/1000", b"{", durable=False)

    wait_until_sent_back(wire, member)
    assert wire.commit("a", 1, **join(wire)) == 0


def test_a_group_past_the_limit_is_refused_until_another_has_left(wire, topics, monkeypatch, caplog):
    monkeypatch.setattr(_coordinator, "MAX_GROUPS", 1)
    member = join(wire)

    assert wire.ask(Api.JOIN_GROUP, **joining("h", "a")).error_code == ErrorCode.policy_violation
    assert "at most 1 Kafka groups" in caplog.text

    wire.ask(Api.LEAVE_GROUP, 2, **member)
    assert wire.commit("a", 1, **join(wire, "h")) == 0
