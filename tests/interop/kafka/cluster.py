"""What a scenario works with: one client, on one server."""

import json
from functools import partial

from tests.interop.kafka.clients import JavaClient, RefusedError
from tests.queue_gateway.kafka.serving import wait_until

START_MS = 1_700_000_000_000
OK = "ok"


def outcome(action, *arguments, **keywords):
    """What the action returns, `OK` if that is nothing, or the name of the error with which it is refused."""
    try:
        result = action(*arguments, **keywords)
    except RefusedError as refusal:
        return refusal.name
    return OK if result is None else result


def java_only(scenario):
    """Marks a scenario that confluent-kafka cannot run."""
    scenario.clients = ("java",)
    return scenario


def numbered(count, partition=0):
    return [{"value": f"v{n}", "partition": partition, "timestamp": START_MS + n} for n in range(count)]


def offsets_of(records):
    return [record["offset"] for record in records]


class Cluster:
    """Has the client's methods. `name` is the scenario's own, for its topic and its group.

    A broker answers a change before all its parts know of it, so the methods here wait until it shows.
    """

    def __init__(self, client, name):
        self._client, self.name, self.address = client, name, client.address
        self.is_java = isinstance(client, JavaClient)
        self.open_consumers = []

    def __getattr__(self, command):
        return partial(self._client.call, command)

    def plain(self, answer):
        """The answer without what depends on the scenario's name or the server's address."""
        text = json.dumps(answer).replace(self.name, "NAME").replace(self.address, "ADDRESS")
        return json.loads(text)

    def by_client(self, java, confluent):
        return java if self.is_java else confluent

    def create(self, partitions=1, configs=None, topic=None):
        topic = topic or self.name
        self.create_topic(topic, partitions, configs or {}, {})
        self.wait_for_partitions(partitions, topic)
        return topic

    def try_to_create(self, topic, partitions=1, configs=None, **options):
        return outcome(lambda: self.create_topic(topic, partitions, configs or {}, options) and None)

    def wait_for_partitions(self, count, topic=None):
        def has_them():
            found = outcome(self.describe_topic, topic or self.name)
            return isinstance(found, dict) and len(found["partitions"]) == count

        wait_until(has_them)
        wait_until(
            lambda: isinstance(outcome(self.list_offset, topic or self.name, count - 1, "latest"), list)
        )

    def delete(self):
        self.delete_topic(self.name)
        wait_until(lambda: self.name not in self.topics())

    def send(self, records, settings=None, topic=None):
        return self.produce(topic or self.name, records, settings or {})

    def committed(self):
        return sorted(self.group_offsets(self.name))

    def consumer(self, client_id="a", settings=None):
        """One that starts at the earliest offsets, and commits only when it is told to."""
        quick = {"heartbeat.interval.ms": 100, self.by_client("fetch.max.wait.ms", "fetch.wait.max.ms"): 50}
        plain = {"group.id": self.name, "auto.offset.reset": "earliest", "enable.auto.commit": False}
        chosen = quick | plain | {"client.id": client_id} | (settings or {})
        return Consumer(self, {name: value for name, value in chosen.items() if value is not None})

    def reader(self, offset=None, settings=None, partition=0, topic=None):
        """A consumer that assigns itself a partition."""
        consumer = self.consumer("reader", settings)
        consumer.assign(topic or self.name, partition, offset)
        return consumer

    def member(self, client_id="a", settings=None):
        consumer = self.consumer(client_id, settings)
        consumer.subscribe(self.name)
        return consumer

    def close(self):
        for consumer in list(self.open_consumers):
            consumer.close()


class Consumer:
    """Has the client's methods for a consumer, and keeps the records that polling has brought."""

    def __init__(self, cluster, settings):
        self._cluster, self._handle, self._records = cluster, str(id(self)), []
        cluster.open(self._handle, settings)
        cluster.open_consumers.append(self)

    def __getattr__(self, command):
        return partial(self._cluster.__getattr__(command), self._handle)

    def keep_polling(self):
        self._records += self.poll()

    def has_records(self):
        return bool(self._records)

    def take(self, count):
        poll_until(lambda: len(self._records) >= count, self)
        taken, self._records = self._records[:count], self._records[count:]
        return taken

    def close(self):
        self._cluster.open_consumers.remove(self)
        self.__getattr__("close")()


def poll_until(condition, *consumers):
    def poll_and_look():
        for consumer in consumers:
            consumer.keep_polling()
        return condition()

    wait_until(poll_and_look)


def share(partitions, *members):
    """Polls until each member has some of the partitions, and they have all. Returns what each has."""

    def is_shared():
        shares = [member.assignment() for member in members]
        return all(shares) and sorted(n for one in shares for n in one) == list(range(partitions))

    poll_until(is_shared, *members)
    return [member.assignment() for member in members]
