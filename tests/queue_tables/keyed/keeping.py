"""Looking at a table's kept changes."""

from consumers import Consumer
from tests.queue_tables.harness import stored

RETENTION = "queue.change-retention-time"
NO_RETENTION = {RETENTION: "0 ms"}
BOUND = {"queue.max-pinned-snapshots": 4}


def kept_files(table):
    return stored(table, "queue/changes/*/files/*")


def earliest(table):
    return table.offsets()["start_offset"][0].as_py()


async def records(table, consumer_id=None, *, offset=None, **arguments):
    """The bucket, offset, kind and value of each record up to the present end, bucket by bucket."""
    async with Consumer(table, consumer_id, follow=False, **arguments) as consumer:
        for bucket in table.offsets()["bucket"].to_pylist() if offset is not None else ():
            await consumer.seek(bucket, offset)
        given = [(one.bucket, one.offset, one.kind, one.value) async for one in consumer]
    return sorted(given, key=lambda one: one[0])
