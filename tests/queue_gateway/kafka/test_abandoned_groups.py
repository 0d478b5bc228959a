"""A group that never committed leaves no consumer ID behind, wherever its gateway dies."""

import asyncio
from unittest.mock import Mock

import pytest

from consumers import Consumer
from queue_gateway import _maintenance
from queue_gateway.kafka import _abandoned, _group_lease
from queue_gateway.kafka._apis import Api
from queue_tables import AccessDeniedError, StorageError
from queue_tables.core.groups.consumer_ids import ConsumerId
from queue_tables.core.metadata.versioned_document import VersionedDocument
from queue_tables.engine import KafkaConsumerGroup
from queue_tables.runtime import Deadline
from queue_tables.table import store_of
from tests.queue_gateway.kafka.serving import wait_until


@pytest.fixture
def topic(topic):
    for bucket in range(2):
        topic.write([{"value": b"%d" % n} for n in range(5)], bucket=bucket)
    return topic


def beat(wire, member):
    return wire.ask(Api.HEARTBEAT, **member).error_code


def sweep_at_once(serve, monkeypatch):
    monkeypatch.setattr(_maintenance, "FIRST_ROUND_SECONDS", 0)
    monkeypatch.setattr(_abandoned, "SILENCE_SECONDS", 0)
    serve()


def test_only_a_group_that_never_committed_is_deleted_after_its_gateway_dies(
    serve, connect, topic, monkeypatch
):
    def names():
        return set(topic.consumers()["consumer_id"].to_pylist())

    async def use_from_python():
        async with Consumer(topic, "adopted", auto_commit=False) as consumer:
            await anext(aiter(consumer))

    monkeypatch.setattr(_group_lease, "SESSION_SECONDS", 1.0)
    doomed = serve()
    wire = connect(doomed)
    wire.commit("t", 0, **wire.become_sole_member("committed", "t"))
    for name in ("unused", "adopted"):
        wire.become_sole_member(name, "t")
    with monkeypatch.context() as patch:
        patch.setattr(
            KafkaConsumerGroup, "if_never_committed", Mock(side_effect=StorageError("The gateway is gone."))
        )
        doomed.close()
    asyncio.run(use_from_python())
    member = (wire := connect(serve())).become_sole_member("alive", "t")
    monkeypatch.setattr(_maintenance, "FIRST_ROUND_SECONDS", 0)
    monkeypatch.setattr(_abandoned, "SILENCE_SECONDS", 3)
    assert "unused" in names()

    sweeper = serve()
    wait_until(lambda: "unused" not in names())
    sweeper.close()

    assert (names(), beat(wire, member)) == ({"adopted", "alive", "committed"}, 0)


@pytest.mark.parametrize("is_name_reused", [False, True], ids=["a new name", "a name that was used before"])
def test_a_group_whose_gateway_dies_just_after_creating_its_id_is_deleted(
    serve, connect, topic, monkeypatch, is_name_reused
):
    def open_and_die(*arguments):
        open_id(*arguments)
        raise StorageError("The gateway is gone.")

    open_id, wire = ConsumerId.open, connect(serve())
    if is_name_reused:
        wire.ask(Api.LEAVE_GROUP, 2, **wire.become_sole_member("g", "t"))
    with monkeypatch.context() as patch:
        patch.setattr(ConsumerId, "open", open_and_die)
        with pytest.raises(StorageError):
            KafkaConsumerGroup(store_of(topic), "g").create_if_missing()
    assert (len(topic.consumers()), wire.committed("g", "t")) == (1, (-1, ""))

    sweep_at_once(serve, monkeypatch)

    wait_until(lambda: not len(topic.consumers()))


def test_a_group_whose_gateway_dies_while_releasing_its_id_is_deleted(serve, connect, topic, monkeypatch):
    doomed = serve()
    connect(doomed).become_sole_member("g", "t")
    with monkeypatch.context() as patch:
        patch.setattr(ConsumerId, "delete", Mock(side_effect=StorageError("The gateway is gone.")))
        doomed.close()
    assert len(topic.consumers()) == 1

    sweep_at_once(serve, monkeypatch)

    wait_until(lambda: not len(topic.consumers()))


@pytest.mark.full
def test_notes_that_a_dead_gateway_left_do_not_fit_an_id_that_another_client_creates(
    wire, topic, monkeypatch
):
    def create_only_notes(path, *arguments):
        if path.startswith("queue/consumers/"):
            raise AccessDeniedError("The gateway is gone.")
        return create(path, *arguments)

    store = store_of(topic)
    create = store.storage.create
    with monkeypatch.context() as patch:
        patch.setattr(store.storage, "create", create_only_notes)
        with pytest.raises(StorageError):
            KafkaConsumerGroup(store, "g").create_if_missing()
    assert ([group.name for group in KafkaConsumerGroup.all_in(store)], len(topic.consumers())) == (["g"], 0)

    ConsumerId(store, "g").open("earliest", "snapshot", lambda same: same, Deadline(store.runtime))

    assert wire.committed("g", "t") == (0, "")


def test_a_group_that_committed_only_the_start_of_an_empty_partition_is_kept(wire, catalog):
    catalog.create_topic("empty", 2)
    member = wire.become_sole_member("g", "empty")
    wire.commit("empty", 0, **member)

    wire.ask(Api.LEAVE_GROUP, 2, **member)

    assert wire.committed("g", "empty") == (0, "")


def test_no_pin_file_outlives_a_deleted_id_if_its_gateway_dies_at_once(serve, connect, topic, monkeypatch):
    def update_and_die(register, *arguments):
        update(register, *arguments)
        if b'"is_deleted":true' in register.value:
            raise StorageError("The gateway is gone.")

    update, doomed = VersionedDocument.update, serve()
    connect(doomed).become_sole_member("g", "t")
    monkeypatch.setattr(VersionedDocument, "update", update_and_die)

    doomed.close()

    assert len(topic.consumers()) == 0


def test_a_group_that_a_gateway_of_the_first_release_left_is_deleted(serve, topic, monkeypatch):
    group = KafkaConsumerGroup(store_of(topic), "g")
    group.create_if_missing()
    group.member(6.0, (0, 1), timeout=60).join("latest", "snapshot")

    sweep_at_once(serve, monkeypatch)

    wait_until(lambda: not len(topic.consumers()))
