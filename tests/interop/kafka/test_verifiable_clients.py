"""Kafka's VerifiableProducer and VerifiableConsumers, on gateways that are killed, frozen and stopped."""

import json
import signal
import subprocess
import time
from contextlib import ExitStack, closing

import pytest

from queue_gateway.kafka._apis import Api
from tests.queue_gateway.kafka.serving import PATIENCE_SECONDS, wait_until
from tests.queue_gateway.kafka.wire import Wire, records_in
from tests.support.gateway import Gateway
from tests.support.kafka import on_kafka

pytestmark = [pytest.mark.full, on_kafka]

PARTITIONS = range(3)
RECONNECTING = {"reconnect.backoff.max.ms": 200, "retry.backoff.max.ms": 200, "enable.metrics.push": "false"}
PRODUCING = {"enable.idempotence": "true", "retries": 2**31 - 1, "delivery.timeout.ms": 300_000}
CONSUMING = {"heartbeat.interval.ms": 500, "fetch.max.wait.ms": 100}


class Tool:
    """One of the two programs. Each prints what it does as lines of JSON."""

    def __init__(self, java, kind, path, gateway, settings, arguments):
        self._path, self._events, self._read_bytes = path, [], 0
        properties = path.with_suffix(".properties")
        properties.write_text("".join(f"{key}={value}\n" for key, value in (RECONNECTING | settings).items()))
        command = [*java, f"org.apache.kafka.tools.Verifiable{kind}", "--topic", "t", *arguments.split()]
        command += ["--bootstrap-server", gateway.kafka_address, "--command-config", properties]
        with path.open("wb") as output:
            self.process = subprocess.Popen(command, stdout=output)

    def events(self, name):
        data = self._path.read_bytes()
        lines, self._read_bytes = data[self._read_bytes : data.rfind(b"\n") + 1], data.rfind(b"\n") + 1
        self._events += [json.loads(line) for line in lines.splitlines() if line.startswith(b"{")]
        return [event for event in self._events if event["name"] == name]

    def stop(self):
        self.process.terminate()
        self.process.wait(PATIENCE_SECONDS)

    def close(self):
        self.process.kill()
        self.process.wait()


class Run:
    """A producer at each gateway, and two members of one group, which are spread over the gateways."""

    def __init__(self, topic, gateways, start_tool):
        self._topic, self._gateways = topic, gateways
        sending = "--acks -1 --throughput 150 --repeating-keys 20 --value-prefix"
        self.producers = [
            start_tool("Producer", one, PRODUCING, f"{sending} {n}") for n, one in enumerate(gateways)
        ]
        reading = "--group-id g --group-protocol classic --reset-policy earliest --verbose"
        self.consumers = [start_tool("Consumer", gateways[n], CONSUMING, reading) for n in (0, -1)]

    def ends(self):
        return self._topic.offsets()["end_offset"].to_pylist()

    def committed(self):
        """The stored offsets. Whenever they are looked at, all that is before them must have been consumed."""
        time.sleep(0.1)  # a look takes time from the processes that it waits for
        stored = {row["bucket"]: row["offset"] for row in self._topic.lag().to_pylist()}
        consumed = {(one["partition"], one["offset"]) for one in events(self.consumers, "record_data")}
        assert {(bucket, n) for bucket, offset in stored.items() for n in range(offset)} <= consumed
        assert [consumer.process.poll() for consumer in self.consumers] == [None, None]
        return [stored.get(partition, 0) for partition in PARTITIONS]

    def wait_for_new_commits(self):
        ends = self.ends()
        wait_until(lambda: all(offset > end for offset, end in zip(self.committed(), ends, strict=False)))

    def wait_until_all_are_busy(self):
        for producer in self.producers:
            count = len(producer.events("producer_send_success"))
            wait_until(lambda one=producer, count=count: len(one.events("producer_send_success")) > count)
        self.wait_for_new_commits()

    def coordinator(self):
        def has_members(gateway):
            with closing(Wire(gateway.kafka_port)) as wire:
                return wire.ask(Api.DESCRIBE_GROUPS, groups=["g"]).groups[0].members

        return wait_until(lambda: next(filter(has_members, self._gateways), None))

    def kill(self, gateway):
        gateway.kill()
        gateway.start()

    def freeze(self, gateway):
        """Until its lease has run out, and any other gateway has taken the group."""
        gateway.process.send_signal(signal.SIGSTOP)
        if len(self._gateways) > 1:
            self.wait_for_new_commits()
        else:
            wait_until(lambda: self.committed() and self._topic.consumers()["members"].to_pylist() == [0])
        gateway.process.send_signal(signal.SIGCONT)

    def terminate(self, gateway):
        assert gateway.stop() == 0
        gateway.start()


def events(tools, name):
    return [event for tool in tools for event in tool.events(name)]


def placed(records):
    return {(one["partition"], one["offset"], one["value"]) for one in records}


def stored_values(gateway, partition, end):
    values = []
    with closing(Wire(gateway.kafka_port)) as wire:
        while len(values) < end:
            records = records_in(wire.fetch("t", len(values), partition=partition).records)
            values += [one.value.decode() for one in records if one.offset >= len(values)]
    return values


def check_commits_follow_consumption(consumers):
    first_consumed_ms = {}
    for one in sorted(events(consumers, "record_data"), key=lambda one: one["timestamp"]):
        first_consumed_ms.setdefault((one["partition"], one["offset"]), one["timestamp"])
    checked = dict.fromkeys(PARTITIONS, 0)
    for commit in sorted(events(consumers, "offsets_committed"), key=lambda one: one["timestamp"]):
        for partition, offset in ((one["partition"], one["offset"]) for one in commit["offsets"]):
            passed = range(checked[partition], offset)
            assert all(first_consumed_ms[partition, n] <= commit["timestamp"] for n in passed)
            checked[partition] = max(offset, checked[partition])
    assert all(checked.values())


@pytest.mark.timeout(900)
@pytest.mark.parametrize("gateway_count", [1, 2])
def test_nothing_is_lost_doubled_or_skipped(java_with_kafka, catalog, tmp_path_factory, gateway_count):
    def start_tool(kind, *arguments):
        path = tmp_path_factory.mktemp(kind) / "events"
        return stack.enter_context(closing(Tool(java_with_kafka, kind, path, *arguments)))

    topic = catalog.create_topic("t", len(PARTITIONS))
    with ExitStack() as stack:
        gateways = [
            stack.enter_context(Gateway(catalog.location, "--kafka-port", "0")) for _ in range(gateway_count)
        ]
        run = Run(topic, gateways, start_tool)
        run.wait_until_all_are_busy()

        for fault in (run.kill, run.freeze, run.terminate):
            fault(run.coordinator())
            run.wait_until_all_are_busy()

        for producer in run.producers:
            producer.stop()
        wait_until(lambda: run.committed() == run.ends())
        stored = [stored_values(gateways[0], *one) for one in enumerate(run.ends())]

    rows = {(bucket, *row) for bucket, values in enumerate(stored) for row in enumerate(values)}
    acknowledged = events(run.producers, "producer_send_success")
    assert events(run.producers, "producer_send_error") == []
    assert placed(acknowledged) == placed(events(run.consumers, "record_data")) == rows
    assert sorted(one["value"] for one in acknowledged) == sorted(
        map(bytes.decode, topic.read()["value"].to_pylist())
    )
    for values in stored:
        sent = [
            tuple(map(int, value.split("."))) for value in values
        ]  # a producer's number, and the record's
        assert sorted(sent, key=lambda one: one[0]) == sorted(set(sent))
    check_commits_follow_consumption(run.consumers)
    assert not any("Traceback" in gateway.log for gateway in gateways)
    topic.verify()
