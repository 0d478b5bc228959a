"""Kafka's transactions beside purges, compaction, backups and damage, and on an object store."""

import errno
import itertools
import shutil
from datetime import UTC, datetime
from pathlib import Path

import confluent_kafka
import pytest

from consumers import BlockingConsumer
from producers import BlockingProducer
from queue_tables import Catalog, CorruptFileError, runtime
from queue_tables.backup import copying
from queue_tables.backup.capture import choose_head
from queue_tables.backup.whole_transactions import KafkaDecisions, Pause
from queue_tables.core.commit import verdicts
from queue_tables.core.commit.protocol import CommitDeadline, commit
from queue_tables.engine import storage_of, store_of
from tests.queue_gateway.kafka.clients import confluent_settings
from tests.queue_gateway.kafka.serving import PATIENCE_SECONDS
from tests.queue_gateway.kafka.test_transactions import fetched, values_in
from tests.queue_gateway.kafka.transactional import Transactional
from tests.queue_gateway.kafka.wire import batch


def files_with(catalog, value):
    return [
        path for path in Path(catalog.location).rglob("*") if path.is_file() and value in path.read_bytes()
    ]


@pytest.mark.parametrize("is_abandoned", [False, True])
def test_a_purge_clears_aborted_and_abandoned_rows(wire, catalog, is_abandoned):
    table = catalog.create_table("t", {"user": str}, buckets=1, options={"file.compression": "none"})
    producer = Transactional(wire, timeout_ms=1500 if is_abandoned else 60_000)
    wire.produce("t", batch([b'{"user": "a"}']))
    producer.send("t", b'{"user": "m-secret"}', key=b"m-secret")
    wire.produce("t", batch([b'{"user": "z"}']))
    if not is_abandoned:
        producer.end(commit=False)
    assert files_with(catalog, b"m-secret")

    assert table.delete(filter="user = 'm-secret'", purge=True) == 0

    assert files_with(catalog, b"m-secret") == []
    assert table.read()["user"].to_pylist() == ["a", "z"]


def test_an_aborted_record_replaces_none_in_a_compacted_topic(wire, catalog):
    topic = catalog.create_topic("t", 1, compact=True)
    producer = Transactional(wire)
    for value, commits in ((b"old", True), (b"kept", True), (b"x", False), (None, False)):
        producer.send("t", value, key=b"k")
        producer.end(commit=commits)

    topic.compact(full=True)

    assert values_in(topic) == [b"kept"]
    assert fetched(wire) == [(1, b"kept")]
    topic.verify()


@pytest.mark.full
def test_a_group_of_the_new_protocol_copies_each_record_once(serve, any_catalog):
    catalog = any_catalog
    catalog.create_topic("in", 2).write([{"value": b"%d" % number} for number in range(6)])
    output, address = catalog.create_topic("out", 1), serve(catalog).address
    producer = confluent_kafka.Producer(confluent_settings(address, transactional_id="copier"))
    producer.init_transactions(PATIENCE_SECONDS)

    for count, commits in ((2, True), (3, False), (4, True)):
        settings = {"group.id": "g", "group.protocol": "consumer", "auto.offset.reset": "earliest"}
        consumer = confluent_kafka.Consumer(
            confluent_settings(address) | settings | {"enable.auto.commit": False}
        )
        consumer.subscribe(["in"])
        producer.begin_transaction()
        for message in consumer.consume(count, PATIENCE_SECONDS):
            producer.produce("out", message.value())
        offsets = consumer.position(consumer.assignment())
        producer.send_offsets_to_transaction(offsets, consumer.consumer_group_metadata(), PATIENCE_SECONDS)
        producer.flush(PATIENCE_SECONDS)
        (producer.commit_transaction if commits else producer.abort_transaction)(PATIENCE_SECONDS)
        consumer.close()

    assert sorted(values_in(output)) == [b"%d" % number for number in range(6)]


def test_only_committed_rows_move_the_watermark(gateway, wire, catalog):
    table = catalog.create_table("t", {"at": int}, buckets=1, event_time="at")
    producer, seen = Transactional(wire), []
    for seconds, commits in ((9, False), (2, True), (8, False), (1, True), (3, True)):
        producer.send("t", b'{"at": %d000}' % seconds)
        producer.send("t", b'{"at": 1}')
        producer.end(commit=commits)
        seen.append(table.watermark() and table.watermark().timestamp())
    assert seen == [None, 2, 2, 2, 3]

    gateway.close()  # which then holds it back no longer
    table.write([{"at": 5000}])
    assert catalog.table("t").watermark() == datetime.fromtimestamp(5, UTC)


@pytest.mark.full
@pytest.mark.parametrize("writer", ["commit", "named producer", "new consumer ID"])
def test_a_commit_with_a_snapshot_outlasts_an_abandoned_transaction(wire, topic, monkeypatch, writer):
    monkeypatch.setattr(runtime, "DEFAULT_TIMEOUT_SECONDS", 1)
    topic.set_options({"queue.retention-time": "1 d"})  # so that a new consumer ID commits
    Transactional(wire, timeout_ms=2500).send("t", b"x")

    if writer == "commit":
        commit(store_of(topic), lambda draft: None, CommitDeadline(store_of(topic), 1))
    elif writer == "named producer":
        with BlockingProducer(topic, producer_id="p", timeout=1):
            pass
    else:
        with BlockingConsumer(topic, "g", follow=False, timeout=1) as consumer:
            assert list(consumer) == []

    assert not store_of(topic).head().has_undecided_rows
    assert values_in(topic) == []


@pytest.mark.parametrize("consumer_id", [None, "g"])
def test_a_consumer_that_does_not_follow_gets_the_records_behind_an_expired_transaction(
    gateway, wire, topic, monkeypatch, consumer_id
):
    with BlockingConsumer(topic, "g", follow=False):  # so that joining needs no commit later
        pass
    Transactional(wire).send("t", b"x")
    wire.produce("t", batch([b"a"]))
    gateway.close()
    monkeypatch.setattr(verdicts, "has_expired", lambda *_: True)

    with BlockingConsumer(topic, consumer_id, follow=False) as consumer:
        assert [record.value["value"] for record in consumer] == [b"a"]


def pipeline(wire, catalog):
    """Returns the function that commits the next number to two topics, and as the offset of a third."""
    for name in "ab":
        catalog.create_topic(name, 1)
    catalog.create_topic("t", 1).write([{"value": b""}] * 100)
    producer, numbers = Transactional(wire), itertools.count(1)

    def step(*, ends=True):
        number = next(numbers)
        for name in "ab":
            producer.send(name, b"%d" % number)
        producer.commit_offset("t", number, group_id="g")
        return producer.end(commit=True) if ends else producer

    step()
    return step


def progress_in(wire, catalog):
    return {*(len(values_in(catalog.table(name))) for name in "ab"), wire.committed("g", "t")[0]}


def is_paused(catalog):
    now_ms = storage_of(catalog).runtime.now_ms()
    return any(one.is_paused(now_ms) for one in KafkaDecisions(storage_of(catalog)).by_key.values())


@pytest.mark.parametrize("can_pause", [True, False])
def test_a_backup_has_each_transaction_with_its_offsets_or_warns(
    serve, connect, wire, catalog, tmp_path_factory, monkeypatch, can_pause
):
    def after_a_transaction(store):
        if not is_paused(catalog):
            step()
        return choose_head(store)

    step, copy = pipeline(wire, catalog), Catalog(tmp_path_factory.mktemp("copy"))
    monkeypatch.setattr(copying, "choose_head", after_a_transaction)
    if not can_pause:
        monkeypatch.setattr(Pause, "begin", lambda *_: None)
        monkeypatch.setattr(copying, "KAFKA_SECONDS", 0)

    warnings = [one for report in catalog.backup(copy) for one in report.warnings]

    assert not is_paused(catalog)
    assert (len(progress_in(connect(serve(copy)), copy)), len(warnings)) == ((1, 0) if can_pause else (3, 3))


def test_a_commit_waits_for_a_backups_pause(wire, catalog, topic, monkeypatch):
    producer, pause, seen = Transactional(wire), Pause(storage_of(catalog)), []
    producer.send("t", b"a")
    pause.begin(KafkaDecisions(storage_of(catalog)).busy_keys())
    monkeypatch.setattr(runtime.Deadline, "back_off", lambda _: (seen.append(values_in(topic)), pause.end()))

    assert producer.end(commit=True) == 0
    assert (seen[0], values_in(topic)) == ([], [b"a"])


def test_a_backup_finishes_a_commit_that_its_gateway_left_in_one_table(
    serve, connect, gateway, wire, disk, catalog, tmp_path_factory
):
    producer, copy = pipeline(wire, catalog)(ends=False), Catalog(tmp_path_factory.mktemp("copy"))
    with disk.failing("create", "/default.db/b/", errno.EROFS):
        assert producer.end(commit=True) != 0
        gateway.close()

    catalog.backup(copy)

    assert progress_in(connect(serve(copy)), copy) == {2}


def test_a_restore_in_place_does_not_commit_the_start_of_a_later_transaction(
    gateway, wire, catalog, topic, tmp_path_factory
):
    producer, copy = Transactional(wire), Catalog(tmp_path_factory.mktemp("copy"))
    producer.send("t", b"first half")
    wire.produce("t", batch([b"plain"]))
    catalog.backup(copy)
    producer.send("t", b"second half")
    producer.end(commit=True)
    gateway.close()
    catalog.drop_table("t")

    copy.backup(catalog)

    catalog.table("t").maintain()
    assert values_in(catalog.table("t")) == [b"plain"]


def test_a_damaged_decision_document_is_named_and_stops_no_backup(
    gateway, wire, catalog, topic, tmp_path_factory
):
    catalog.create_topic("u")
    Transactional(wire, timeout_ms=1500).send("t", b"x")
    (folder,) = Path(catalog.location).glob(".queue-transactions/kafka-*")
    for path in folder.iterdir():
        path.write_bytes(b"damaged")
    gateway.close()

    with pytest.raises(CorruptFileError, match=folder.name):
        topic.maintain()
    assert all("damaged" in one.warnings[0] for one in catalog.backup(tmp_path_factory.mktemp("copy")))

    shutil.rmtree(folder)
    topic.write([{"value": b"a"}])
    assert values_in(topic) == [b"a"]
