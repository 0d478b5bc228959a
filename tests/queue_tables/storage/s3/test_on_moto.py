"""Both kinds of table on an S3 server that needs only Python. The other tests here use MinIO."""

import pytest

from consumers import Consumer
from producers import Producer
from queue_tables import Catalog


@pytest.fixture
def reopen(moto_warehouse):
    return lambda: Catalog(moto_warehouse.url, storage_options=moto_warehouse.storage_options)


async def test_a_topic_is_sent_to_consumed_resumed_maintained_and_dropped(reopen):
    table = reopen().create_table("t", {"n": int})
    async with Consumer(reopen().table("t"), "reader") as consumer, Producer(table) as producer:
        for number in range(3):
            await producer.send_and_wait({"n": number})
        assert [(await anext(consumer)).value["n"] for _ in range(2)] == [0, 1]

    table.compact(full=True)
    async with Consumer(reopen().table("t"), "reader", follow=False) as consumer:
        assert [(record.offset, record.value["n"]) async for record in consumer] == [(2, 2)]
    table.expire_snapshots(retain=1)
    table.verify()
    assert table.files().num_rows == 1

    reopen().drop_table("t")
    assert reopen().tables() == []


def test_two_writers_of_a_primary_key_table_see_each_others_rows(reopen):
    first = reopen().create_table("t", {"id": int, "n": int}, primary_key="id")
    second = reopen().table("t")

    for number, table in enumerate([first, second, first, second]):
        table.write([{"id": number % 3, "n": number}])

    assert first.read().to_pydict() == {"id": [0, 1, 2], "n": [3, 1, 2]}
