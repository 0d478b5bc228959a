from tests.interop.kafka.cluster import java_only, numbered, offsets_of, outcome, share


def committing_and_resuming(kafka):
    topic = kafka.create(2)
    kafka.send(numbered(6))
    member = kafka.member()
    member.take(6)
    yield "before any commit", kafka.committed()
    member.commit([[topic, 0, 5, "a note, é"]])
    yield "with metadata", kafka.committed()
    member.commit([[topic, 0, 2], [topic, 1, 0]])
    yield "backwards", kafka.committed()
    member.close()
    member = kafka.member(settings={"enable.auto.commit": True})
    yield "resumed", offsets_of(member.take(4))
    member.close()
    yield "after closing", kafka.committed()


def unusual_commits(kafka):
    topic = kafka.create()
    kafka.send(numbered(3))
    member = kafka.member()
    member.take(3)
    for question, offset in {
        "the longest metadata": [topic, 0, 1, "m" * kafka.by_client(4096, 4095)],  # librdkafka adds a byte
        "longer metadata": [topic, 0, 2, "m" * 4097],
        "past the end": [topic, 0, 100],
    }.items():
        yield question, outcome(member.commit, [offset])
        yield f"after {question}", [one[:3] for one in kafka.committed()]
    if not kafka.is_java:  # which retries for a minute
        yield "in a missing partition", outcome(member.commit, [[topic, 0, 2], [topic, 7, 1]])
        yield "in a missing topic", outcome(member.commit, [[f"{topic}-missing", 0, 1]])
        yield "after those", kafka.committed()
    other = kafka.create(topic=f"{topic}-other")
    yield "in a topic that it has not subscribed to", outcome(member.commit, [[topic, 0, 3], [other, 0, 0]])
    yield "at last", kafka.committed()


def commits_from_outside_the_group(kafka):
    topic = kafka.create()
    kafka.send(numbered(5))
    reader = kafka.reader(0)
    reader.commit([[topic, 0, 1]])
    yield "by a consumer that assigns", kafka.committed()
    yield "description", kafka.describe_group(kafka.name)
    yield "where another starts", offsets_of(kafka.reader().take(4))
    kafka.alter_group_offsets(kafka.name, [[topic, 0, 3]])
    member = kafka.member()
    yield "where a member starts after a reset", offsets_of(member.take(2))
    yield "a reset while it is there", outcome(kafka.alter_group_offsets, kafka.name, [[topic, 0, 0]])
    yield "a commit while it is there", outcome(reader.commit, [[topic, 0, 0]])
    yield "after those", kafka.committed()
    member.close()
    yield "a reset past the end", outcome(kafka.alter_group_offsets, kafka.name, [[topic, 0, 100]])
    yield "after that", kafka.committed()
    yield "where a member starts then", offsets_of(kafka.member().take(1))


def deleting_a_group(kafka):
    topics = [kafka.create(), kafka.create(topic=f"{kafka.name}-other")]
    kafka.send(numbered(2))
    kafka.alter_group_offsets(kafka.name, [[topics[0], 0, 1], [topics[1], 0, 0]])
    yield "before", kafka.committed()
    kafka.delete_group(kafka.name)
    yield "after", kafka.committed()
    yield "listed", kafka.name in kafka.groups()
    yield "where a member starts", offsets_of(kafka.member().take(2))


@java_only
def deleting_offsets(kafka):
    topic, other = kafka.create(2), kafka.create(topic=f"{kafka.name}-other")

    def delete(topic, partition):
        return [outcome(kafka.delete_group_offset, kafka.name, topic, partition), kafka.committed()]

    yield "of a missing group", delete(topic, 0)
    kafka.send(numbered(2) + numbered(2, 1))
    kafka.alter_group_offsets(kafka.name, [[topic, 0, 1], [topic, 1, 1], [other, 0, 0]])
    yield "of one partition", delete(topic, 0)
    yield "again", delete(topic, 0)
    yield "of a missing partition", delete(topic, 7)
    yield "of a missing topic", delete(f"{topic}-missing", 0)
    member = kafka.member()
    share(2, member)
    yield "what a member gets", sorted([one["partition"], one["offset"]] for one in member.take(3))
    yield "of its topic", delete(topic, 1)
    yield "of another topic", delete(other, 0)
    member.close()
    yield "of the last", delete(topic, 1)
    yield "listed with none", kafka.groups().get(kafka.name)
