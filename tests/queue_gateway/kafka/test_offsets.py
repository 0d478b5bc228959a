"""Taking a group's offsets back, and asking for a partition's special offsets."""

import pytest
from kio.schema.errors import ErrorCode

from queue_gateway.kafka import _positions
from queue_gateway.kafka._apis import Api
from queue_tables.engine import CommittedOffset
from tests.queue_gateway.kafka.wire import batch


def delete(wire, topic, *partitions):
    topics = [{"name": topic, "partitions": [{"partition_index": one} for one in partitions]}]
    answer = wire.ask(Api.OFFSET_DELETE, group_id="g", topics=topics)
    return answer.error_code or [one.error_code for one in answer.topics[0].partitions]


@pytest.mark.parametrize("is_member", [False, True])
@pytest.mark.parametrize("offset", [-1, -2, -5])
def test_a_negative_commit_comes_back_and_leaves_the_rows_unread(wire, topic, offset, is_member):
    wire.produce("t", batch([b"a", b"b"]))
    who = wire.become_sole_member("g", "t") if is_member else {"group_id": "g"}
    wire.commit("t", 2, **who)

    assert wire.commit("t", offset, **who) == 0

    assert wire.committed("g", "t") == (offset, "")
    assert sum(topic.lag()["rows_behind"].to_pylist()) == 2
    assert wire.commit("t", 0, **who) == 0
    assert wire.committed("g", "t") == (0, "")


def test_offsets_are_deleted_one_by_one_and_the_consumer_id_with_the_last(wire, topic):
    for partition in (0, 1):
        wire.produce("t", batch([b"a"]), partition)
        wire.commit("t", 1, partition, group_id="g")

    assert delete(wire, "t", 0, 7) == [0, ErrorCode.unknown_topic_or_partition]
    assert [wire.committed("g", "t", one)[0] for one in (0, 1)] == [-1, 1]
    assert delete(wire, "missing", 0) == [ErrorCode.unknown_topic_or_partition]
    assert delete(wire, "t", 0, 1) == [0, 0]
    assert len(topic.consumers()) == 0
    assert delete(wire, "t", 0) == ErrorCode.group_id_not_found


def test_deleting_an_offset_that_was_taken_back_deletes_the_consumer_id(wire, topic):
    for offset in (0, -1):
        wire.commit("t", offset, group_id="g")

    assert (delete(wire, "t", 0), len(topic.consumers())) == ([0], 0)


def test_a_commit_that_races_the_deletion_of_the_last_offset_is_kept(wire, topic, monkeypatch):
    def read_before_a_commit(store, name):
        found = committed_offsets(store, name)
        _positions.commit_if_idle(store, name, {1: CommittedOffset(1)})
        return found

    wire.produce("t", batch([b"a"]), 1)
    wire.commit("t", 0, group_id="g")
    committed_offsets = _positions.committed_offsets
    monkeypatch.setattr(_positions, "committed_offsets", read_before_a_commit)

    assert delete(wire, "t", 0) == [0]

    assert [wire.committed("g", "t", one)[0] for one in (0, 1)] == [-1, 1]


def test_a_group_keeps_its_offsets_in_a_topic_that_it_subscribes_to(wire, catalog, topic):
    catalog.create_topic("old")
    for name in ("t", "old"):
        wire.commit(name, 0, group_id="g")
    wire.become_sole_member("g", "t")

    assert (delete(wire, "t", 0), delete(wire, "old", 0)) == ([ErrorCode.group_subscribed_to_topic], [0])
    assert (wire.committed("g", "t")[0], wire.committed("g", "old")[0]) == (0, -1)


def test_the_highest_timestamp_and_the_offsets_of_tiered_storage_are_listed(wire, topic):
    assert wire.offset_at("t", -3).offset == -1
    for time_ms in (5000, 9000, 9000, 7000):
        wire.produce("t", batch([b"x"], timestamp=time_ms))

    assert (wire.offset_at("t", -3).offset, wire.offset_at("t", -3).timestamp) == (1, 9000)
    assert [wire.offset_at("t", special).offset for special in (-4, -5, -6)] == [0, -1, -1]
    topics = [{"name": "t", "partitions": [{"partition_index": 0, "timestamp": -3}]}]
    (old,) = wire.ask(Api.LIST_OFFSETS, 6, topics=topics).topics[0].partitions
    assert old.error_code == ErrorCode.unsupported_version
