from tests.interop.kafka.cluster import START_MS, numbered, offsets_of, outcome, poll_until
from tests.queue_gateway.kafka.serving import wait_until


def seeking(kafka):
    kafka.create()
    kafka.send(numbered(10), {"linger.ms": 10_000})
    yield "into a batch", offsets_of(kafka.reader(7).take(3))
    committed_only = {"isolation.level": "read_committed"}
    yield "committed records only", offsets_of(kafka.reader(0, committed_only).take(10))
    waiting = kafka.reader(10)
    yield "at the end", waiting.poll()
    kafka.send(numbered(1))
    yield "after waiting", offsets_of(waiting.take(1))


def offsets_out_of_range(kafka):
    kafka.create()
    kafka.send(numbered(3))
    no_reset = {"auto.offset.reset": kafka.by_client("none", "error")}
    yield "with no reset", outcome(kafka.reader(4, no_reset).take, 1)
    yield "with a reset", offsets_of(kafka.reader(4).take(3))
    at_the_end = kafka.reader(None, {"auto.offset.reset": "latest"})
    poll_until(lambda: kafka.send(numbered(1)) and at_the_end.has_records(), at_the_end)
    yield "the latest skips what was there", at_the_end.take(1)[0]["offset"] >= 3
    yield "with no commit and no reset", outcome(kafka.reader(None, no_reset).take, 1)


def records_larger_than_a_fetch(kafka):
    kafka.create()
    kafka.send([{"value": str(n) * 50_000} for n in range(4)], {"batch.size": 1000})
    small = {"max.partition.fetch.bytes": 1000, "fetch.max.bytes": 1000}
    fetched = kafka.reader(0, small | kafka.by_client({}, {"message.max.bytes": 1000})).take(4)
    yield "records", [[one["offset"], len(one["value"])] for one in fetched]


def subscribing_before_the_topic_exists(kafka):
    refresh = kafka.by_client("metadata.max.age.ms", "topic.metadata.refresh.interval.ms")
    member = kafka.member(settings={"allow.auto.create.topics": False, refresh: 100})
    if kafka.is_java:
        poll_until(member.rebalances, member)
    else:
        yield "error", outcome(member.take, 1)
    yield "is created", kafka.name in kafka.topics()
    kafka.create()
    kafka.send(numbered(2))
    yield "records", offsets_of(member.take(2))


def offsets_by_time(kafka):
    topic = kafka.create(2)
    for times in ([10, 30, 20], [50, 50, 40]):
        kafka.send([{"value": "v", "partition": 0, "timestamp": START_MS + time} for time in times])
    consumer = kafka.consumer()
    for time in (-START_MS, 10, 11, 20, 30, 31, 45, 50, 51, 2**62):
        yield f"listed at {time}", kafka.list_offset(topic, 0, START_MS + time)
        yield f"sought at {time}", consumer.offset_for_time(topic, 0, START_MS + time)
    java_only = kafka.by_client(["earliest_local", "latest_tiered"], [])
    for which in ("earliest", "latest", "max_timestamp", START_MS, *java_only):
        yield f"{which}", outcome(kafka.list_offset, topic, 0, which)
        yield f"{which}, when empty", outcome(kafka.list_offset, topic, 1, which)
    if not kafka.is_java:  # which retries for a minute
        yield "in a missing partition", outcome(kafka.list_offset, topic, 2, "latest")


def a_topic_that_is_created_again(kafka):
    topic = kafka.create()
    kafka.send(numbered(5))
    kafka.alter_group_offsets(kafka.name, [[topic, 0, 4]])
    old_id = kafka.describe_topic(topic)["id"]
    kafka.delete()
    wait_until(lambda: not kafka.committed())
    kafka.create()
    yield "has the same ID", kafka.describe_topic(topic)["id"] == old_id
    yield "offsets", kafka.send(numbered(2))
    yield "what the group gets", offsets_of(kafka.member().take(2))
