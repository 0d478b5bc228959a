"""Fetches that go on from the last one, which look at no table, and the limit on topics."""

import time

import pytest
from kio.schema.errors import ErrorCode

from queue_gateway import _feed, _tables
from queue_gateway.kafka._apis import Api
from queue_tables.core.read import head_watcher
from queue_tables.engine import TableReader
from tests.queue_gateway.http.backups import backed_up
from tests.queue_gateway.kafka.serving import wait_until
from tests.queue_gateway.kafka.wire import batch, records_in

LONG_MS = 30_000


def fetching_all(offsets, max_wait, partitions=1):
    def parts(offset):
        return [
            {"partition": n, "fetch_offset": offset, "partition_max_bytes": 2**20} for n in range(partitions)
        ]

    topics = [{"topic": name, "partitions": parts(offset)} for name, offset in offsets.items()]
    return {"max_wait": max_wait, "min_bytes": 1, "topics": topics}


def values(response):
    return {
        (topic.topic, part.partition_index): [(one.offset, one.value) for one in records_in(part.records)]
        for topic in response.responses
        for part in topic.partitions
        if part.records
    }


@pytest.fixture
def calls(monkeypatch):
    """Each look at a table and each read of its rows, with the table's name."""

    def note(name):
        method = getattr(TableReader, name)

        def noted(reader, *given, **named):
            made.append((name, reader.store.name))
            return method(reader, *given, **named)

        monkeypatch.setattr(TableReader, name, noted)

    made = []
    for name in ("head", "check_is_current", "read", "anchor_for"):
        note(name)
    return made


def test_a_commit_to_one_of_many_topics_ends_the_wait_and_no_other_is_looked_at(
    wire, catalog, calls, monkeypatch
):
    monkeypatch.setattr(head_watcher, "LOCAL_POLL_SECONDS", 3600)
    monkeypatch.setattr(_tables, "TRUSTED_SECONDS", 0)
    topics = {name: catalog.create_topic(name, 1) for name in "abcde"}
    offsets = dict.fromkeys(topics, 0)
    wire.ask(Api.FETCH, **fetching_all(offsets, 1))
    calls.clear()

    for name in "cac":
        wire.send(Api.FETCH, **fetching_all(offsets, LONG_MS))
        topics[name].write({"value": b"new"})
        response = wire.receive()

        assert values(response) == {(name, 0): [(offsets[name], b"new")]}
        offsets[name] += 1
        assert {one.topic: one.partitions[0].high_watermark for one in response.responses} == offsets
    assert {table for _, table in calls} == {"default.a", "default.c"}


def test_a_consumer_that_keeps_up_gets_the_journals_rows_without_a_read(gateway, connect, wire, topic, calls):
    producer = connect(gateway)
    for partition in range(2):
        producer.produce("t", batch([b"first"]), partition)
    wire.ask(Api.FETCH, **fetching_all({"t": 0}, 1, partitions=2))
    for partition, sent in [(0, [b"a"]), (1, [b"b", b"c"]), (0, [b"d"])]:
        producer.produce("t", batch(sent), partition)
    calls.clear()

    response = wire.ask(Api.FETCH, **fetching_all({"t": 1}, LONG_MS, partitions=2))

    assert values(response) == {("t", 0): [(1, b"a"), (2, b"d")], ("t", 1): [(1, b"b"), (2, b"c")]}
    assert calls == []


def test_a_record_from_the_journal_is_the_same_as_from_a_file(gateway, connect, wire, topic):
    def fetched():
        found = records_in(wire.fetch("t", 0, partition=1).records)
        return [(one.offset, one.key, one.value, one.headers, one.timestamp) for one in found]

    wire.produce("t", batch([b"other"]))
    wire.produce("t", batch([b"one", None], key=b"key", timestamp=1234, headers=[("trace", b"7")]), 1)
    from_the_journal = fetched()
    topic.write({"value": b"which cuts the journal"}, bucket=0)

    expected = [(n, b"key", value, [("trace", b"7")], 1234) for n, value in enumerate([b"one", None])]
    assert from_the_journal == fetched() == expected


def test_a_backlog_in_the_first_partition_does_not_starve_the_second(wire, topic):
    for partition in range(2):
        topic.write([{"value": bytes(100_000)}] * 9, bucket=partition)

    fetches = (wire.ask(Api.FETCH, **fetching_all({"t": 0}, 1, partitions=2)) for _ in range(20))

    assert any(("t", 1) in values(response) for response in fetches)


@pytest.mark.parametrize("change", ["dropped", "created again", "restored"])
def test_a_client_that_only_waits_hears_of_another_history(wire, catalog, tmp_path, change):
    topic = catalog.create_topic("t", options={"write-only": True})
    topic.write({"value": b"0"})
    restore = backed_up(topic, tmp_path)
    topic.write({"value": b"1"})
    for offset in (0, 2, 2):
        wire.fetch("t", offset, max_wait=1)

    restore() if change == "restored" else catalog.drop_table("t")
    for _ in range(3 * (change != "dropped")):
        catalog.create_topic("t", exist_ok=True).write({"value": b"new"})

    answer = wait_until(
        lambda: (one := wire.fetch("t", 2, max_wait=20)) and (one.error_code or one.records) and one
    )
    gone = ErrorCode.unknown_topic_or_partition if change == "dropped" else ErrorCode.offset_out_of_range
    assert (answer.error_code, answer.records) == (gone, b"")


@pytest.mark.parametrize("any_catalog", ["s3"], indirect=True)
def test_topics_that_nobody_reads_any_more_are_left_alone(serve, connect, any_catalog, monkeypatch):
    monkeypatch.setattr(_tables, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(_feed, "WATCH_ON_SECONDS", 0.05)
    polls, poll_head = [time.monotonic()], TableReader.poll_head
    monkeypatch.setattr(
        TableReader, "poll_head", lambda one: polls.append(time.monotonic()) or poll_head(one)
    )
    table, wire = any_catalog.create_topic("t"), connect(serve(any_catalog))
    wire.produce("t", batch([b"0"]))
    wire.fetch("t", 0, max_wait=1)

    wait_until(lambda: len(table.snapshots()) and time.monotonic() - polls[-1] > 0.6)
    table.write({"value": b"1"})

    assert [one.value for one in records_in(wire.fetch("t", 1, max_wait=LONG_MS).records)] == [b"1"]


def test_a_topic_past_the_limit_is_refused_and_the_others_are_served(
    serve, connect, catalog, monkeypatch, caplog
):
    monkeypatch.setattr(_tables, "MAX_OPEN_TABLES", 2)
    for name in "abc":
        catalog.create_topic(name, 1).write({"value": b"0"})
    wire = connect(serve())
    wire.ask(Api.FETCH, **fetching_all(dict.fromkeys("ab", 0), 1))

    response = wire.ask(Api.FETCH, **fetching_all(dict.fromkeys("abc", 0), 1))

    assert [one.partitions[0].error_code for one in response.responses] == [0, 0, ErrorCode.policy_violation]
    assert list(values(response)) == [("a", 0), ("b", 0)]
    assert "second gateway" in caplog.text


def test_a_partitions_size_counts_its_files_and_its_rows_in_the_journal(wire, catalog, topic):
    def sizes(topics):
        (folder,) = wire.ask(Api.DESCRIBE_LOG_DIRS, topics=topics).results
        return {
            (one.name, p.partition_index): p.partition_size for one in folder.topics for p in one.partitions
        }

    topic.write({"value": b"in a file"}, bucket=0)
    wire.produce("t", batch([bytes(5000)]), 1)

    every = sizes(None)
    assert (every["t", 0], every["t", 1] // 5000) == (topic.files()["size_bytes"][0].as_py(), 1)
    asked = [{"topic": name, "partitions": [1, 7]} for name in ("t", "missing", "not a name")]
    assert sizes(asked) == {("t", 1): every["t", 1]}
