"""Requests that name a topic by its ID."""

import re
import shutil
import uuid

from queue_gateway.kafka._apis import Api
from tests.queue_gateway.kafka.wire import batch, fetching, producing, records_in, with_topic_id

COMMIT = {"partitions": [{"partition_index": 0, "committed_offset": 0}]}
BY_ID = {
    Api.PRODUCE: producing("", batch([b"x"])),
    Api.FETCH: fetching("", 0),
    Api.METADATA: {"topics": [{"name": None}]},
    Api.OFFSET_COMMIT: {"group_id": "g", "topics": [COMMIT]},
    Api.OFFSET_FETCH: {"groups": [{"group_id": "g", "topics": [{"partition_indexes": [0]}]}]},
    Api.DELETE_TOPICS: {"topics": [{"name": None}]},
}


def ask(wire, api, topic_id):
    return wire.ask(api, api.versions[1], **with_topic_id(BY_ID[api], topic_id))


def test_a_gateway_finds_an_id_that_another_gave_out(serve, connect, wire, catalog, topic):
    topic_id, other = wire.topic_id("t"), connect(serve())

    assert ask(other, Api.PRODUCE, topic_id).responses[0].topic_id == topic_id
    (fetched,) = ask(other, Api.FETCH, topic_id).responses
    assert (fetched.topic_id, len(records_in(fetched.partitions[0].records))) == (topic_id, 1)
    assert ask(other, Api.METADATA, topic_id).topics[0].name == "t"
    ask(other, Api.OFFSET_COMMIT, topic_id)
    (group,) = other.ask(Api.OFFSET_FETCH, 10, groups=[{"group_id": "g", "topics": None}]).groups
    assert [one.topic_id for one in group.topics] == [topic_id]
    assert ask(other, Api.DELETE_TOPICS, topic_id).responses[0].name == "t"
    assert catalog.tables() == []


def test_the_id_of_a_deleted_topic_does_not_reach_its_namesake(wire, catalog, topic):
    old = wire.topic_id("t")
    wire.ask(Api.DELETE_TOPICS, topic_names=["t"])
    new = catalog.create_topic("t")

    for topic_id in (old, uuid.uuid4()):
        for api in BY_ID:
            codes = set(re.findall(r"ErrorCode\.(\w+)", repr(ask(wire, api, topic_id))))
            assert codes - {"none"} == {"unknown_topic_id"}, api
    assert (len(new.read()), len(new.consumers())) == (0, 0)


def test_a_copy_of_a_table_under_another_name_has_another_id(wire, topic):
    shutil.copytree(topic.location, f"{topic.location}2")

    assert len({None, wire.topic_id("t"), wire.topic_id("t2")}) == 3
