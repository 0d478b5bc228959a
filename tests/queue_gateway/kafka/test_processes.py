"""`qtab serve --kafka-port` as a process that is killed or stopped."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import confluent_kafka
import pytest

from queue_gateway.kafka._apis import Api
from tests.queue_gateway.kafka.clients import QUICK, Confluent, confluent_settings, numbers
from tests.queue_gateway.kafka.serving import PATIENCE_SECONDS, wait_until
from tests.queue_gateway.kafka.wire import Wire, batch, fetching, joining, producing
from tests.support.gateway import Gateway

RECONNECTING = {"reconnect_backoff_max_ms": 100, "retry_backoff_max_ms": 100}


def stored(topic):
    return sum(topic.offsets()["end_offset"].to_pylist())


def test_an_idempotent_producers_records_are_stored_once_and_in_order_however_often_the_server_dies(
    catalog, topic, cleanup
):
    gateway = cleanup.enter_context(Gateway(catalog.location, "--kafka-port", "0"))
    settings = {"enable_idempotence": True, "batch_num_messages": 20, **RECONNECTING}
    producer = confluent_kafka.Producer(confluent_settings(gateway.kafka_address, **settings))
    reports, count = [], 4000

    for start in (0, count // 2):
        for n in range(start, start + count // 2):
            producer.produce(
                "t", b"%d" % n, partition=n % 2, on_delivery=lambda *report: reports.append(report)
            )
        wait_until(lambda start=start: stored(topic) > start + 100)
        gateway.kill()
        gateway.start()

    assert producer.flush(PATIENCE_SECONDS) == 0
    assert {error for error, _ in reports} == {None}
    assert all(message.offset() == int(message.value()) // 2 for _, message in reports)
    assert list(map(int, topic.read()["value"].to_pylist())) == [*range(0, count, 2), *range(1, count, 2)]
    topic.verify()


@pytest.mark.full
def test_after_a_kill_an_unanswered_batch_is_not_stored_again_and_a_group_goes_on(catalog, topic, cleanup):
    gateway = cleanup.enter_context(Gateway(catalog.location, "--kafka-port", "0"))
    first, second = batch([b"0", b"1"], producer=(7, 0, 0)), batch([b"2"], producer=(7, 0, 2))
    reader = cleanup.enter_context(Confluent(gateway.kafka_address, "t", "g", **QUICK, **RECONNECTING))
    with closing(Wire(gateway.kafka_port)) as wire:
        wire.send(Api.PRODUCE, **producing("t", first))
        assert numbers(reader.take(2)) == [0, 1]
        reader.commit()

        gateway.kill()
    gateway.start()

    with closing(Wire(gateway.kafka_port)) as wire:
        wait_until(lambda: reader.poll() or wire.ask(Api.DESCRIBE_GROUPS, groups=["g"]).groups[0].members)
        assert [wire.produce("t", data).base_offset for data in (first, second)] == [0, 2]
    assert numbers(reader.take(1)) == [2]
    assert stored(topic) == 3


def test_a_gateway_that_stops_answers_what_it_has_begun_and_takes_nothing_more(
    gateway, connect, topic, held_commits
):
    producer, waiter, joiner = (connect(gateway) for _ in range(3))
    waiter.become_sole_member("g", "t")
    joiner.send(Api.JOIN_GROUP, **joining("g", "t"))
    waiter.send(Api.FETCH, **fetching("t", 0, partition=1, max_wait=30_000))
    waiter.send(Api.PRODUCE, **producing("t", batch([b"0"])))
    wait_until(lambda: held_commits.submitted == 1)
    producer.send(Api.PRODUCE, **producing("t", batch([b"1"])))
    wait_until(lambda: held_commits.submitted == 2)
    wait_until(lambda: len(connect(gateway).ask(Api.DESCRIBE_GROUPS, groups=["g"]).groups[0].members) == 2)

    with ThreadPoolExecutor() as threads:
        closed = threads.submit(gateway.close)
        assert (joiner.receive().error_code.name, waiter.receive().responses) == ("not_coordinator", ())
        producer.send(Api.PRODUCE, **producing("t", batch([b"too late"])))
        held_commits.released.set()

        assert [wire.produced().base_offset for wire in (waiter, producer)] == [0, 1]
        assert [wire.next_frame() for wire in (waiter, producer, joiner)] == [None] * 3
        closed.result()
    assert topic.read()["value"].to_pylist() == [b"0", b"1"]


def test_sigterm_makes_a_plain_producer_store_nothing_twice(catalog, topic, cleanup):
    gateway = cleanup.enter_context(Gateway(catalog.location, "--kafka-port", "0"))
    producer = confluent_kafka.Producer(
        confluent_settings(gateway.kafka_address, linger_ms=0, **RECONNECTING)
    )
    sent = itertools.count()

    def send_until(condition):
        wait_until(lambda: [producer.produce("t", b"%d" % next(sent)) for _ in range(5)] and condition())

    send_until(lambda: stored(topic) > 100)
    gateway.process.terminate()
    send_until(lambda: gateway.process.poll() is not None)
    assert gateway.wait() == 0
    gateway.start()

    assert producer.flush(PATIENCE_SECONDS) == 0
    assert sorted(map(int, topic.read()["value"].to_pylist())) == list(range(next(sent)))
