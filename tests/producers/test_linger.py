import asyncio

import pytest

from producers import Producer


async def test_lingering_records_share_one_commit_until_a_flush(catalog):
    table = catalog.create_table("events", {"id": int})

    async with Producer(table, linger=3600) as producer:
        first = await producer.send({"id": 1})
        await asyncio.to_thread(table.read)  # lets a commit start, if one were to
        second = await producer.send({"id": 2})
        await producer.flush()

        assert (await first).snapshot == (await second).snapshot == 1


async def test_a_commit_starts_by_itself_when_the_linger_is_over(catalog):
    table = catalog.create_table("events", {"id": int})

    async with Producer(table, linger=0.01) as producer:
        assert (await producer.send_and_wait({"id": 1})).offset == 0


async def test_a_full_buffer_ends_the_linger(catalog):
    table = catalog.create_table("events", {"id": int})

    async with Producer(table, linger=3600, buffer_bytes=1000) as producer:
        for number in range(20):
            await producer.send({"id": number})

    assert table.read()["id"].to_pylist() == list(range(20))


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_leaving_the_block_waits_though_another_call_began_to_close(catalog, is_cancelled):
    table = catalog.create_table("events", {"id": int})

    async with Producer(table, linger=3600) as producer:
        await producer.send({"id": 1})
        closing = asyncio.create_task(producer.close())
        await asyncio.sleep(0)
        if is_cancelled:
            closing.cancel()

    assert len(table.read()) == 1
    await asyncio.gather(closing, return_exceptions=True)
