"""The `broker` and `connect` fixtures: Apache Kafka, and a Kafka Connect worker that has Debezium, on loopback.

Each takes a while to start, so mark their tests with `on_kafka`, which keeps them in one process.
"""

import json
import os
import re
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from types import MappingProxyType
from uuid import uuid4

import pytest
from confluent_kafka import Consumer, IsolationLevel, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from tests.support import TOOLS

HOST = "127.0.0.1"
USER, PASSWORD, KEY_PASSWORD = "ada", "sesame-1", "sesame-2"
SCRAM_MECHANISMS = ("SCRAM-SHA-256", "SCRAM-SHA-512")
_JARS = TOOLS / "kafka"
_CLUSTER_ID = "cXVldWUtdGFibGVzLXRlc3"
_WAIT_SECONDS = 240

on_kafka = pytest.mark.xdist_group("kafka-broker")


def _free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


class _JavaServer:
    main_class = ""
    jvm_flags = ("-Xmx384m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")

    def __init__(self, folder, settings):
        self._folder, self._process = folder, None
        self._settings_file = folder / "settings.properties"
        self._settings_file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))

    def start(self):
        self._process = self._spawn(self.main_class, self._settings_file)
        self.wait_until(self._answers)

    def stop(self):
        """As in a crash."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def wait_until(self, condition):
        deadline = time.monotonic() + _WAIT_SECONDS
        while not condition():
            if self._process.poll() is not None or time.monotonic() > deadline:
                log = (self._folder / "log").read_text()[-6000:]
                raise ChildProcessError(f"Waited in vain on {self.main_class}:\n{log}")
            time.sleep(0.1)

    def _spawn(self, *arguments):
        java = Path(home, "bin", "java") if (home := os.environ.get("JAVA_HOME")) else "java"
        options = [*self.jvm_flags, "-Duser.timezone=UTC"]
        options += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", f"{_JARS}/*"]
        with (self._folder / "log").open("ab") as log:
            return subprocess.Popen([java, *options, *arguments], stdout=log, stderr=log, cwd=self._folder)


def _make_certificates(folder):
    """NAME.pem and NAME.key, for an authority, the broker and client that it signed, and a stranger."""
    signed = "-CA authority.pem -CAkey authority.key -addext basicConstraints=CA:FALSE"
    for name, flags in {
        "authority": "-nodes -addext keyUsage=keyCertSign",
        "stranger": "-nodes",
        "broker": f"-nodes {signed} -addext subjectAltName=IP:{HOST}",
        "client": f"-passout pass:{KEY_PASSWORD} {signed}",
    }.items():
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 2 -subj /CN={name} {flags}"
        )
        files = "-out", f"{name}.pem", "-keyout", f"{name}.key"
        subprocess.run([*command.split(), *files], cwd=folder, check=True, capture_output=True)
    (folder / "keystore.pem").write_text(
        "".join((folder / f"broker.{end}").read_text() for end in ("key", "pem"))
    )


class Broker(_JavaServer):
    """One node. `address` takes anyone, and `scram_address` only USER with PASSWORD.

    `tls_address` takes the same login over TLS, and `mutual_address` only the client in `certificates`.
    `misdirecting_address` advertises a port at which nothing listens.
    """

    main_class = "kafka.Kafka"
    tuning = MappingProxyType(
        {
            "log.cleaner.dedupe.buffer.size": 2**21,
            "log.cleaner.backoff.ms": 500,
            "log.index.size.max.bytes": 2**16,
        }
    )

    def __init__(self, folder):
        self.address, self.scram_address, controller = (f"{HOST}:{_free_port()}" for _ in range(3))
        self.tls_address, self.mutual_address, self.misdirecting_address, nowhere = (
            f"{HOST}:{_free_port()}" for _ in range(4)
        )
        self.certificates = folder
        _make_certificates(folder)
        listeners = {
            "PLAINTEXT": self.address,
            "SASL_PLAINTEXT": self.scram_address,
            "SASL_SSL": self.tls_address,
            "SSL": self.mutual_address,
            "MISDIRECTING": self.misdirecting_address,
            "CONTROLLER": controller,
        }
        protocols = ",".join(f"{name}:{name if name.startswith('S') else 'PLAINTEXT'}" for name in listeners)
        advertised = listeners | {"MISDIRECTING": nowhere}
        login = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        settings = {
            "node.id": 1,
            "process.roles": "broker,controller",
            "listeners": ",".join(f"{name}://{address}" for name, address in listeners.items()),
            "advertised.listeners": ",".join(f"{name}://{address}" for name, address in advertised.items()),
            "listener.security.protocol.map": protocols,
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": folder / "keystore.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": folder / "authority.pem",
            "listener.name.ssl.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": ",".join(SCRAM_MECHANISMS),
            **{
                f"listener.name.{listener}.{one.lower()}.sasl.jaas.config": login
                for listener in ("sasl_plaintext", "sasl_ssl")
                for one in SCRAM_MECHANISMS
            },
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"1@{controller}",
            "log.dirs": folder / "data",
            "log.retention.ms": -1,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "group.initial.rebalance.delay.ms": 0,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            **self.tuning,
        }
        super().__init__(folder, settings)
        self._client = {"bootstrap.servers": self.address, "enable.metrics.push": False, "log_level": 0}
        self._admin = AdminClient(self._client | {"reconnect.backoff.max.ms": 200})
        formatting = ("format", "--cluster-id", _CLUSTER_ID, "--config", self._settings_file)
        users = [f"--add-scram={one}=[name={USER},password={PASSWORD}]" for one in SCRAM_MECHANISMS]
        if self._spawn("kafka.tools.StorageTool", *formatting, *users).wait():
            raise ChildProcessError((folder / "log").read_text())

    def url(self, topic):
        return f"kafka://{self.address}/{topic}"

    def scram_url(self, topic, mechanism):
        return f"kafka://{USER}@{self.scram_address}/{topic}?security_protocol=SASL_PLAINTEXT&sasl_mechanism={mechanism}"

    def topics(self):
        """Through a new client, as an old one may keep asking another broker that has stopped."""
        admin = AdminClient(self._client)
        return admin.list_topics(timeout=_WAIT_SECONDS).topics

    def create_topic(self, topic, partitions=1, settings=None):
        self._admin.create_topics([NewTopic(topic, partitions, config=settings or {})])[topic].result()
        self._wait_for_partitions(topic, partitions)

    def set_password(self, user, password):
        """For SCRAM-SHA-256. Connections that are open stay so."""
        how = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_256, 4096)
        change = UserScramCredentialUpsertion(user, how, password.encode())
        self._admin.alter_user_scram_credentials([change])[user].result()

    def setting_of(self, topic, name):
        (described,) = self._admin.describe_configs([ConfigResource("topic", topic)]).values()
        return described.result()[name].value

    def add_partitions(self, topic, total):
        self._admin.create_partitions([NewPartitions(topic, total)])[topic].result()
        self._wait_for_partitions(topic, total)

    def delete_topic(self, topic):
        self._admin.delete_topics([topic])[topic].result()
        self.wait_until(lambda: topic not in self.topics())

    def remove_records(self, topic, before, partition=0):
        """As retention does."""
        (removal,) = self._admin.delete_records([TopicPartition(topic, partition, before)]).values()
        removal.result()

    def send(self, topic, records):
        """Each record is a dict of `value`, and perhaps `key`, `partition`, `timestamp` and `headers`."""
        producer = Producer(self._client | {"enable.idempotence": True})
        for record in records:
            producer.produce(topic, **record)
        assert producer.flush(_WAIT_SECONDS) == 0

    def begin_transaction(self, topic, records):
        """Send the records in a transaction, and return its producer, for the caller to commit or abort."""
        producer = Producer(self._client | {"transactional.id": uuid4().hex, "retry.backoff.ms": 10})
        producer.list_topics(topic, _WAIT_SECONDS)
        producer.init_transactions(_WAIT_SECONDS)
        producer.begin_transaction()
        for record in records:
            producer.produce(topic, **record)
        assert producer.flush(_WAIT_SECONDS) == 0
        return producer

    def wait_for_transactions(self, topic):
        """A transaction's markers reach its partitions only after its producer has been answered."""
        partitions = [TopicPartition(topic, one) for one in self.topics()[topic].partitions]

        def ends(level):
            found = self._admin.list_offsets(
                dict.fromkeys(partitions, OffsetSpec.latest()), isolation_level=level
            )
            return [found[one].result().offset for one in partitions]

        self.wait_until(lambda: ends(IsolationLevel.READ_COMMITTED) == ends(IsolationLevel.READ_UNCOMMITTED))

    def records(self, topic):
        """All that the topic has now, one partition after another."""
        if (found := self.topics().get(topic)) is None:
            return []
        settings = {"group.id": "tests", "enable.auto.commit": False, "enable.partition.eof": True}
        consumer, records = Consumer(self._client | settings | {"fetch.wait.max.ms": 10}), []
        for partition in sorted(found.partitions):
            consumer.assign([TopicPartition(topic, partition, 0)])
            while not (record := consumer.poll(_WAIT_SECONDS)).error():
                records.append(record)
        consumer.close()
        return records

    def _wait_for_partitions(self, topic, count):
        self.wait_until(lambda: topic in (topics := self.topics()) and len(topics[topic].partitions) == count)

    def _answers(self):
        with suppress(KafkaException):
            return bool(self._admin.list_topics(timeout=1).brokers)
        return False


class SecondBroker(_JavaServer):
    """Node 2 of a broker's cluster."""

    main_class = Broker.main_class

    def __init__(self, folder, first):
        self._first, theirs = first, first._settings_file.read_text()
        settings = {
            "node.id": 2,
            "process.roles": "broker",
            "listeners": f"PLAINTEXT://{HOST}:{_free_port()}",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": re.search(r"controller.quorum.voters=(.*)", theirs)[1],
            "log.dirs": folder / "data",
            **Broker.tuning,
        }
        super().__init__(folder, settings)
        formatting = "format", "--cluster-id", _CLUSTER_ID, "--config", self._settings_file
        if self._spawn("kafka.tools.StorageTool", *formatting).wait():
            raise ChildProcessError((folder / "log").read_text())

    def create_topic(self, topic, replicas):
        """`replicas` has the nodes of each partition, its leader first."""
        wanted = NewTopic(topic, len(replicas), replica_assignment=replicas)
        self._first._admin.create_topics([wanted])[topic].result()

    def _answers(self):
        return len(self._first._admin.list_topics(timeout=_WAIT_SECONDS).brokers) == 2


class Connect(_JavaServer):
    main_class = "org.apache.kafka.connect.cli.ConnectStandalone"
    tuning = MappingProxyType({"offset.storage.file.filename": "offsets"})

    def __init__(self, folder, broker):
        self.broker, self._port = broker, _free_port()
        settings = {
            "bootstrap.servers": broker.address,
            "listeners": f"http://{HOST}:{self._port}",
            "plugin.discovery": "service_load",
            **self.tuning,
            "key.converter": "org.apache.kafka.connect.json.JsonConverter",
            "value.converter": "org.apache.kafka.connect.json.JsonConverter",
        }
        super().__init__(folder, settings)

    @contextmanager
    def running(self, name, settings):
        """A connector, for the length of the block."""
        status, answer = self._call("PUT", f"/connectors/{name}/config", settings)
        assert status == 201, answer
        try:
            yield
        finally:
            self._call("DELETE", f"/connectors/{name}")

    def check(self, name):
        """A worker outlives a task that has failed, so ask."""
        for task in json.loads(self._call("GET", f"/connectors/{name}/status")[1]).get("tasks", ()):
            assert task["state"] != "FAILED", task["trace"]

    def _call(self, method, path, body=None):
        connection = HTTPConnection(HOST, self._port, timeout=_WAIT_SECONDS)
        try:
            connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def _answers(self):
        with suppress(ConnectionError):
            return self._call("GET", "/health")[0] == 200
        return False


class DistributedConnect(Connect):
    """A worker that keeps its connectors, offsets and statuses in compacted topics."""

    main_class = "org.apache.kafka.connect.cli.ConnectDistributed"
    tuning = MappingProxyType(
        {
            "group.id": "connect",
            "offset.flush.interval.ms": 500,
            "offset.storage.partitions": 2,
            "scheduled.rebalance.max.delay.ms": 0,
            **{f"{kind}.storage.topic": f"connect-{kind}" for kind in ("config", "offset", "status")},
        }
    )


@contextmanager
def _running(kind, *arguments):
    if not (_JARS / "ready.stamp").exists():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("Kafka is not installed. Put mvn on PATH, and `make test-full` will install it.")
    server = kind(*arguments)
    try:
        server.start()
        yield server
    finally:
        server.stop()


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    with _running(Broker, tmp_path_factory.mktemp("broker")) as server:
        yield server


@pytest.fixture
def two_brokers(tmp_path_factory):
    """A cluster for one test, which may stop the second."""
    with (
        _running(Broker, tmp_path_factory.mktemp("first")) as first,
        _running(SecondBroker, tmp_path_factory.mktemp("second"), first) as second,
    ):
        yield first, second


@pytest.fixture(scope="session")
def connect(tmp_path_factory, broker):
    with _running(Connect, tmp_path_factory.mktemp("connect"), broker) as server:
        yield server
