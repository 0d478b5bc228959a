"""Kafka's console tools, kcat and kafkajs on the gateway, each as its users run it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import TOOLS
from tests.support.kafka import on_kafka

pytestmark = on_kafka


def run(command, text="", environment=None):
    finished = subprocess.run(
        command, input=text, env=environment, capture_output=True, text=True, timeout=120
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished


def give_up(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def kafka_tool(java_with_kafka, gateway):
    """Returns the words of each line that a tool prints. The tools exit with 0 after many errors."""

    def run_tool(main_class, arguments, text=""):
        command = [f"org.apache.kafka.tools.{main_class}", "--bootstrap-server", gateway.kafka_address]
        finished = run([*java_with_kafka, *command, *arguments.split()], text)
        assert "Error" not in finished.stderr
        assert "Exception" not in finished.stderr
        return [line.split() for line in finished.stdout.splitlines() if line.strip()]

    return run_tool


@pytest.fixture
def kcat(gateway):
    if shutil.which("kcat") is None:
        give_up("kcat is not on PATH. On Debian, `sh scripts/install_debian_packages.sh` installs it.")
    # Without a file of its own, it would read the user's.
    return lambda *flags, text="": run(["kcat", "-F", os.devnull, "-b", gateway.kafka_address, *flags], text)


@pytest.fixture
def kafkajs():
    if not (TOOLS / "kafkajs/ready.stamp").exists():
        give_up("kafkajs is not installed. Put npm on PATH, and `make test-full` will install it.")
    environment = os.environ | {"NODE_PATH": str(TOOLS / "kafkajs/node_modules")}
    return lambda *arguments: run(
        ["node", Path(__file__).with_name("kafkajs.js"), *arguments], "", environment
    )


def test_the_console_tools_create_change_and_delete_a_topic(kafka_tool, served_catalog):
    def topics(arguments):
        return kafka_tool("TopicCommand", f"--topic managed {arguments}")

    def configs(arguments):
        return kafka_tool("ConfigCommand", f"--topic managed {arguments}")

    assert topics("--create --partitions 2 --config retention.ms=60000") == [["Created", "topic", "managed."]]
    assert topics("--alter --partitions 3") == []
    assert configs("--alter --add-config retention.ms=120000")[0][:3] == ["Completed", "updating", "config"]

    assert "retention.ms=120000" in [words[0] for words in configs("--describe")]
    summary, *partitions = topics("--describe")
    assert summary[4:8] == ["PartitionCount:", "3", "ReplicationFactor:", "1"]
    assert [words[2:4] for words in partitions] == [["Partition:", number] for number in "012"]
    assert topics("--delete") == []
    assert "default.managed" not in served_catalog.tables()


def test_the_console_tools_produce_consume_and_reset_a_group(kafka_tool):
    def groups(arguments):
        return kafka_tool("consumer.group.ConsumerGroupCommand", arguments)

    def consume(count):
        arguments = "--topic console --group console --from-beginning --formatter-property print.key=true"
        return kafka_tool("consumer.ConsoleConsumer", f"{arguments} --max-messages {count}")

    lines = "a\tone\nb\ttwo\nc\tthree\n"
    assert kafka_tool("ConsoleProducer", "--topic console --reader-property parse.key=true", lines) == []

    assert kafka_tool("GetOffsetShell", "--topic console") == [["console:0:3"]]
    assert consume(2) == [["a", "one"], ["b", "two"]]
    assert groups("--group console --describe")[-1][:6] == ["console", "console", "0", "2", "3", "1"]
    reset = groups("--group console --topic console --reset-offsets --shift-by -1 --execute")
    assert reset[-1] == ["console", "console", "0", "1"]
    assert consume(2) == [["b", "two"], ["c", "three"]]
    assert groups("--group console --topic console --delete-offsets")[-1][-1] == "Successful"


def test_kcat_produces_lists_queries_and_consumes(kcat, served_catalog):
    served_catalog.create_topic("kcat", 2)
    consuming = ("-e", "-q", "-Z", "-X", "fetch.wait.max.ms=50", "-f", r"%p %o %k %s %h\n")
    as_a_group = ("-G", "kcat", "-X", "auto.offset.reset=earliest", *consuming, "kcat")

    kcat("-P", "-t", "kcat", "-p", "1", "-K", ":", "-Z", "-H", "trace=t", text="a:one\nb:\n")

    (topic,) = json.loads(kcat("-L", "-J", "-t", "kcat").stdout)["topics"]
    assert [one["partition"] for one in topic["partitions"]] == [0, 1]
    assert kcat("-Q", "-t", "kcat:1:1000").stdout == "kcat [1] offset 0\n"
    assert kcat("-C", "-t", "kcat", "-o", "-1", *consuming).stdout == "1 1 b NULL trace=t\n"
    assert kcat(*as_a_group).stdout == "1 0 a one trace=t\n1 1 b NULL trace=t\n"
    assert kcat(*as_a_group).stdout == ""


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_kcat_compresses(kcat, served_catalog, codec):
    """Its librdkafka sends plain batches to a broker whose versions it takes for too old."""
    topic = served_catalog.create_topic(f"kcat-{codec}")

    log = kcat("-P", "-t", f"kcat-{codec}", "-z", codec, "-d", "msg", text="x" * 1000).stderr

    assert f", {codec})" in log
    assert topic.read()["value"].to_pylist() == [b"x" * 1000]


def test_kafkajs_takes_a_topic_and_a_group_through_their_lives(kafkajs, gateway):
    assert json.loads(kafkajs(gateway.kafka_address, "kafkajs").stdout) == {
        "created": [True, False],
        "ends": [2, 1],
        "byTime": [1, 0],
        "records": [[0, 0, "a", "one", "t"], [0, 1, "b", None, None], [1, 0, None, "three", None]],
        "committed": [2, 1],
        "afterReset": 3,
        "partitions": 3,
        "retention": "-1",
        "isListed": False,
    }
