"""Records that are sent one by one leave few files, also behind a consumer ID that has stopped."""

from collections import deque

import pytest

from producers import Producer
from queue_tables.core.commit import cuts
from tests.queue_tables.harness import consumed, stored
from tests.queue_tables.journal.helpers import entries, reopened


@pytest.mark.parametrize("count", [500, pytest.param(10_000, marks=pytest.mark.full)])
async def test_ten_cuts_worth_of_single_records_leave_few_files(catalog, disk, monkeypatch, count):
    monkeypatch.setattr(cuts, "MAX_ENTRIES", min(cuts.MAX_ENTRIES, count // 10))
    disk.calls = deque(maxlen=0)
    options = {"queue.snapshot-interval": "1 h"}  # or the count would depend on this machine's speed
    table = catalog.create_table("t", {"n": int}, buckets=4, bucket_key="n", options=options)
    table.reset_consumer("stopped", "earliest", create=True)

    async with Producer(table) as producer:
        acks = [await producer.send_and_wait({"n": n}) for n in range(count)]

    assert entries(table) == []
    assert len(stored(table)) < 200
    expected = [(ack.bucket, ack.offset, n) for n, ack in enumerate(acks)]
    assert sorted(await consumed(reopened(table), "stopped")) == sorted(expected)
    table.verify()
