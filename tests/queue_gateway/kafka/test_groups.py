"""The group protocol's edges, and sharing a consumer ID with Python consumers and other gateways."""

import asyncio

import pytest
from kio.schema.errors import ErrorCode

from consumers import Consumer
from queue_gateway.kafka import _group, _group_lease
from queue_gateway.kafka._apis import Api
from queue_tables import InvalidArgumentError, StorageError
from queue_tables.engine import GroupMember
from tests.queue_gateway.kafka.serving import wait_until
from tests.queue_gateway.kafka.wire import joining, records_in


@pytest.fixture
def topic(topic):
    for bucket in range(2):
        topic.write([{"value": b"%d" % n} for n in range(5)], bucket=bucket)
    return topic


def beat(wire, member):
    return wire.ask(Api.HEARTBEAT, **member).error_code


def positions(table):
    return table.lag()["offset"].to_pylist()


def test_a_partition_has_no_offset_until_it_is_committed_and_then_keeps_its_metadata(serve, connect, topic):
    first = serve()
    wire = connect(first)
    member = wire.become_sole_member("g", "t")
    assert (positions(topic), wire.committed("g", "t")) == ([0, 0], (-1, ""))

    assert wire.commit("t", 0, metadata="née", **member) == 0
    first.close()

    wire = connect(serve())
    assert [wire.committed("g", "t", partition) for partition in (0, 1)] == [(0, "née"), (-1, "")]
    topic.reset_consumer("g", "earliest")
    assert [wire.committed("g", "t", partition) for partition in (0, 1)] == [(0, ""), (0, "")]


@pytest.mark.parametrize("buckets", [2, 3])
def test_a_group_that_leaves_without_a_commit_pins_nothing(wire, topic, buckets):
    member = wire.become_sole_member("g", "t")
    assert topic.consumers()["members"].to_pylist() == [1]
    topic.rescale(buckets, force=True)
    wire.offset_at("t", -1)

    wire.ask(Api.LEAVE_GROUP, 2, **member)

    assert len(topic.consumers()) == 0


@pytest.mark.parametrize("is_member", [True, False])
async def test_a_partition_that_is_never_committed_keeps_its_rows_but_not_their_snapshots(
    wire, topic, is_member
):
    member = wire.become_sole_member("g", "t") if is_member else {"group_id": "g"}
    unfinished = topic.write([{"value": b"5"}], bucket=0)
    topic.write([{"value": b"6"}], bucket=0)

    assert wire.commit("t", 5, **member) == 0
    topic.expire_snapshots(retain=1)

    assert topic.snapshots()[0][0].as_py() == unfinished
    assert (positions(topic), wire.committed("g", "t", 1)) == ([5, 0], (-1, ""))
    assert len(records_in(wire.fetch("t", 0, partition=1).records)) == 5
    wire.ask(Api.LEAVE_GROUP, 2, **member)
    async with Consumer(topic, "g", follow=False) as consumer:
        assert sorted([record.offset async for record in consumer]) == list(range(7))


def test_a_keyed_table_keeps_the_snapshots_of_a_partition_that_is_never_committed(wire, catalog):
    table = catalog.create_table("k", {"id": int}, primary_key="id", buckets=2)
    for _ in range(2):
        table.write([{"id": n} for n in range(20)])
    member, ends = wire.become_sole_member("g", "k"), [wire.offset_at("k", -1, n).offset for n in range(2)]

    assert wire.commit("k", ends[0], **member) == 0
    table.expire_snapshots(retain=1)

    assert len(records_in(wire.fetch("k", 0, partition=1).records)) == ends[1] > 0


def test_a_client_outside_the_group_commits_only_while_it_has_no_members(wire, topic):
    assert [wire.commit("t", offset, group_id="g") for offset in (4, 2)] == [0, 0]
    wire.become_sole_member("g", "t")

    assert wire.commit("t", 5, group_id="g") == ErrorCode.unknown_member_id
    assert positions(topic) == [2, 0]


def test_a_passing_storage_fault_does_not_make_a_group_look_unknown(wire, topic, monkeypatch):
    def fail(*_):
        raise StorageError("The store is busy.")

    wire.commit("t", 1, group_id="g")
    monkeypatch.setattr("queue_tables.engine.ConsumerGroup.read", fail)

    (result,) = wire.ask(Api.DELETE_GROUPS, groups_names=["g"]).results

    assert result.error_code == ErrorCode.coordinator_not_available


def test_a_bad_commit_is_refused(wire, topic):
    assert wire.commit("t", 1, 2, group_id="g") == ErrorCode.unknown_topic_or_partition
    assert wire.commit("t", 1, metadata="x" * 5000, group_id="g") == ErrorCode.offset_metadata_too_large
    assert wire.commit("t", 1, group_id="") == ErrorCode.invalid_group_id
    assert len(topic.consumers()) == 0


def test_a_silent_member_is_dropped_and_can_commit_no_more(gateway, connect, wire, topic):
    silent = wire.become_sole_member("g", "t", session_ms=500)

    member = connect(gateway).become_sole_member("g", "t")

    assert wire.commit("t", 5, **silent) == ErrorCode.unknown_member_id
    assert wire.commit("t", 5, **{**member, "generation_id": 0}) == ErrorCode.illegal_generation
    assert positions(topic) == [0, 0]


def test_a_member_commits_during_a_rebalance_and_then_joins_the_next_generation(
    gateway, connect, wire, topic
):
    first, other = wire.become_sole_member("g", "t"), connect(gateway)
    other.send(Api.JOIN_GROUP, **joining("g", "t"))
    wait_until(lambda: beat(wire, first) == ErrorCode.rebalance_in_progress)

    assert wire.commit("t", 3, **first) == 0
    leader, follower = wire.ask(Api.JOIN_GROUP, **joining("g", "t", first["member_id"])), other.receive()

    assert [(one.generation_id, len(one.members)) for one in (leader, follower)] == [(2, 2), (2, 0)]
    assert wire.commit("t", 4, **{**first, "generation_id": 2}) == ErrorCode.rebalance_in_progress


def test_members_that_start_together_form_one_generation(gateway, connect, topic, monkeypatch):
    monkeypatch.setattr(_group, "GATHERING_SECONDS", 1.0)
    wires = [connect(gateway) for _ in range(3)]

    for wire in wires:
        wire.send(Api.JOIN_GROUP, **joining("g", "t"))

    assert [wire.receive().generation_id for wire in wires] == [1, 1, 1]


def test_a_member_that_hangs_up_before_it_has_joined_does_not_hold_the_group_up(
    gateway, connect, wire, topic
):
    member, quitter = wire.become_sole_member("g", "t"), connect(gateway)
    quitter.send(Api.JOIN_GROUP, **joining("g", "t", session_ms=1_000_000))
    wait_until(lambda: beat(wire, member))

    quitter.close()

    wait_until(lambda: len(wire.ask(Api.DESCRIBE_GROUPS, groups=["g"]).groups[0].members) == 1)


def test_a_newcomer_gets_its_id_first_so_that_joining_twice_makes_one_member(wire, topic):
    def join(member_id, subscribed="t"):
        return wire.ask(Api.JOIN_GROUP, 5, **joining("g", subscribed, member_id, session_ms=1_000_000))

    offer = join("")
    assert offer.error_code == ErrorCode.member_id_required

    join(offer.member_id, "another")
    assert [one.member_id for one in join(offer.member_id).members] == [offer.member_id]

    wire.ask(Api.LEAVE_GROUP, 2, group_id="g", member_id=offer.member_id)
    assert join(offer.member_id).error_code == ErrorCode.unknown_member_id


def test_a_static_member_that_comes_back_fences_its_old_self_at_once(wire, topic):
    old = wire.become_sole_member("g", "t", session_ms=1_000_000, group_instance_id="pod-1")

    wire.become_sole_member("g", "t", group_instance_id="pod-1")

    assert beat(wire, {**old, "group_instance_id": "pod-1"}) == ErrorCode.fenced_instance_id


@pytest.mark.parametrize(
    ("subscribed", "partitions", "is_kept"), [("t", 2, True), ("t", 3, False), ("u", 2, False)]
)
def test_a_static_member_that_comes_back_keeps_its_assignment_unless_that_is_outdated(
    wire, topic, subscribed, partitions, is_kept
):
    def join(subscribed, assignment):
        joined = wire.ask(Api.JOIN_GROUP, **joining("g", subscribed, group_instance_id="pod-1"))
        assert joined.leader == joined.member_id
        member = {"group_id": "g", "member_id": joined.member_id, "generation_id": joined.generation_id}
        assignments = [{"member_id": joined.member_id, "assignment": assignment}]
        return wire.ask(Api.SYNC_GROUP, **member, assignments=assignments).assignment

    join("t", b"old")
    topic.rescale(partitions, force=True)

    assert join(subscribed, b"new") == (b"old" if is_kept else b"new")


def test_a_member_that_does_not_fit_the_group_is_refused(wire, topic):
    wire.become_sole_member("g", "t")

    def join(**changes):
        return wire.ask(Api.JOIN_GROUP, **{**joining("g", "t"), **changes}).error_code

    assert join(protocol_type="connect") == join(protocols=[]) == ErrorCode.inconsistent_group_protocol
    assert join(session_timeout=1) == ErrorCode.invalid_session_timeout
    assert join(member_id="stranger") == ErrorCode.unknown_member_id


def test_any_text_can_name_a_group(wire, topic):
    names = ["../my group: ü", "kafka--a-20b", "a b"]
    for offset, name in enumerate(names):
        wire.commit("t", offset, group_id=name)

    assert [wire.committed(name, "t")[0] for name in names] == [0, 1, 2]
    assert [group.group_id for group in wire.ask(Api.LIST_GROUPS).groups] == sorted(names)


async def test_a_python_consumer_stands_by_while_a_group_has_members_and_then_goes_on(wire, topic):
    async with Consumer(topic, "g") as consumer:
        before = list(await consumer.poll(None, 2))
        joined = asyncio.create_task(asyncio.to_thread(join_when_free, wire))
        while not joined.done():
            before += await consumer.poll(0.02, 1)
        member = joined.result()
        done = [sum(record.bucket == bucket for record in before) for bucket in range(2)]
        assert ([wire.committed("g", "t", bucket)[0] for bucket in range(2)], consumer.assignment) == (
            done,
            set(),
        )

        topic.write([{"value": b"for Kafka"}, {"value": b"for Python"}], bucket=0)
        assert [wire.commit("t", offset, bucket, **member) for bucket, offset in enumerate([6, 5])] == [0, 0]
        wire.ask(Api.LEAVE_GROUP, 2, **member)

        assert [record.value["value"] for record in await consumer.poll(None)] == [b"for Python"]


async def test_a_group_waits_for_a_python_consumer_that_has_fixed_its_buckets(wire, topic, monkeypatch):
    monkeypatch.setattr(_group_lease, "WAIT_SECONDS", 0.2)
    async with Consumer(topic, "g", buckets=[1]) as consumer:
        assert (
            wire.ask(Api.JOIN_GROUP, **joining("g", "t")).error_code == ErrorCode.coordinator_load_in_progress
        )
        assert len(await consumer.poll(None)) == 5

    join_when_free(wire)

    assert wire.committed("g", "t", 1) == (5, "")


def join_when_free(wire):
    joined = wait_until(
        lambda: (one := wire.ask(Api.JOIN_GROUP, **joining("g", "t"))).error_code == 0 and one
    )
    member = {"group_id": "g", "member_id": joined.member_id, "generation_id": joined.generation_id}
    wire.ask(Api.SYNC_GROUP, **member)
    return member


def test_a_second_gateway_serves_a_group_only_once_the_first_has_let_it_go(
    serve, connect, topic, monkeypatch
):
    first, second = connect(serve()), connect(serve())
    member = first.become_sole_member("g", "t")
    first.commit("t", 3, **member)
    monkeypatch.setattr(_group_lease, "WAIT_SECONDS", 0.2)

    assert (
        second.ask(Api.JOIN_GROUP, **joining("g", "t")).error_code == ErrorCode.coordinator_load_in_progress
    )
    assert second.commit("t", 5, group_id="g") == ErrorCode.unknown_member_id
    assert first.commit("t", 4, **member) == 0
    first.ask(Api.LEAVE_GROUP, 2, **member)

    join_when_free(second)
    assert second.committed("g", "t") == (4, "")


def test_a_forced_reset_sends_the_members_back_to_the_stored_offsets(wire, topic):
    member = wire.become_sole_member("g", "t")
    wire.commit("t", 4, **member)
    with pytest.raises(InvalidArgumentError, match="in use"):
        topic.reset_consumer("g", "earliest")

    topic.reset_consumer("g", "earliest", force=True)

    assert wire.commit("t", 5, **member) != 0
    assert beat(wire, member) == ErrorCode.unknown_member_id
    assert wire.commit("t", 1, 1, **join_when_free(wire)) == 0
    assert positions(topic) == [0, 1]


def test_a_group_follows_a_table_that_gets_more_buckets(wire, topic):
    member = wire.become_sole_member("g", "t")
    for bucket in range(2):
        wire.commit("t", 5, bucket, **member)

    topic.rescale(3)

    assert len(wire.ask(Api.METADATA, topics=[{"name": "t"}]).topics[0].partitions) == 3
    wire.ask(Api.JOIN_GROUP, **joining("g", "t", member["member_id"]))
    wire.ask(Api.LEAVE_GROUP, 2, **member)
    assert wire.commit("t", 0, 2, **join_when_free(wire)) == 0


def test_members_must_join_again_after_any_failure_to_keep_their_leases(wire, topic, monkeypatch, caplog):
    def fail(_):
        raise RuntimeError("can't start new thread")

    member = wire.become_sole_member("g", "t")
    with monkeypatch.context() as patch:
        patch.setattr(GroupMember, "tick", fail)
        wait_until(lambda: beat(wire, member) == ErrorCode.unknown_member_id)
        wait_until(lambda: "can't start new thread" in caplog.text)
    caplog.clear()

    assert wire.commit("t", 1, **wire.become_sole_member("g", "t")) == 0
