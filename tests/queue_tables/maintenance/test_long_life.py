import asyncio
from collections import deque

import pytest

from consumers import Consumer
from producers import Producer
from tests.queue_tables.harness import PATIENCE_SECONDS, another_handle, stored

COMMITS = 20_000


@pytest.mark.xdist_group("java")
@pytest.mark.timeout(1800)
@pytest.mark.full
async def test_twenty_thousand_commits_leave_few_files_that_java_reads_in_order(
    catalog, clock, disk, old_java
):
    disk.calls = deque(maxlen=0)
    table = catalog.create_table("t", {"n": int}, buckets=4, bucket_key="n")
    sent, received = ({bucket: [] for bucket in range(4)} for _ in range(2))

    async def produce():
        async with Producer(table) as producer:
            for n in range(COMMITS):
                sent[(await producer.send_and_wait({"n": n})).bucket].append(n)

    async def consume():
        async with Consumer(another_handle(table, clock), "live") as consumer:
            while sum(map(len, received.values())) < COMMITS:
                for record in await consumer.poll(PATIENCE_SECONDS):
                    received[record.bucket].append(record.value["n"])

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(produce())
        tasks.create_task(consume())

    assert received == sent
    assert table.files().num_rows < 100
    clock.advance(minutes=6)
    table.maintain()
    assert len(stored(table)) < 1000
    table.verify()
    by_java = old_java.read_buckets(table.location)
    assert {bucket: [row["n"] for row in rows] for bucket, rows in by_java.items()} == sent
