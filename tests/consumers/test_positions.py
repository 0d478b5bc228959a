import asyncio
import errno
import json
import time
from pathlib import Path

import pytest

from consumers import Consumer
from queue_tables.errors import (
    CommitUnknownError,
    CorruptFileError,
    FencedError,
    InvalidArgumentError,
    NotFoundError,
    OffsetGoneError,
    QueueTablesError,
)
from queue_tables.storage.disk import Disk
from queue_tables.table import store_of
from tests.consumers.helpers import (
    PATIENCE_SECONDS,
    StallingDisk,
    append,
    by_bucket,
    catalog_with,
    committed,
    numbers,
    offsets_of,
    read_all,
    take,
    until,
)


def paimon_pin(table):
    data = store_of(table).storage.read("consumer/consumer-billing")
    return data and {"nextSnapshot": json.loads(data)["nextSnapshot"]}


def position_file(table):
    return max(Path(table.location, "queue/consumers/billing").iterdir(), key=lambda path: int(path.name))


async def rest_of(table, **arguments):
    return await read_all(Consumer(table, "billing", follow=False, **arguments))


async def test_an_id_resumes_at_the_exact_row_whatever_start_says(any_catalog):
    table = numbers(any_catalog, buckets=2, rows=10)
    async with Consumer(table, "billing") as consumer:
        first = await take(consumer, 13)

    rest = await rest_of(any_catalog.table("numbers"), start="latest")

    assert by_bucket(first + rest) == {0: list(range(10)), 1: list(range(10))}


async def test_the_start_of_an_id_is_stored_before_it_reads_anything(catalog):
    table = numbers(catalog, rows=2)
    async with Consumer(table, "billing", "latest", auto_commit=False):
        append(table, 1)
    assert offsets_of(await rest_of(table, start="latest")) == [2]


async def test_without_auto_commit_only_commit_moves_the_position(any_catalog):
    table = numbers(any_catalog, rows=10)
    async with Consumer(table, "billing", auto_commit=False, commit_interval=0.01) as consumer:
        await take(consumer, 3)
        await anext(consumer)
        await consumer.commit()
        assert committed(table) == {0: 4}
        await take(consumer, 6)
        await consumer.poll(0.1)
    assert committed(table) == {0: 4}


async def test_the_record_at_a_break_is_done(catalog):
    table = numbers(catalog, rows=10)
    async with Consumer(table, "billing") as consumer:
        async for record in consumer:
            if record.offset == 3:
                break
    assert committed(table) == {0: 4}


@pytest.mark.parametrize("error", [ZeroDivisionError, asyncio.CancelledError])
async def test_the_record_in_hand_at_an_error_is_delivered_again(catalog, error):
    table = numbers(catalog, rows=10)

    async def fail_at_the_fourth():
        async with Consumer(table, "billing") as consumer:
            async for record in consumer:
                if record.offset == 3:
                    raise error

    with pytest.raises(error):
        await fail_at_the_fourth()
    assert offsets_of(await rest_of(table)) == list(range(3, 10))


async def test_a_batch_is_done_only_when_the_next_is_asked_for(catalog):
    table = numbers(catalog, rows=10)
    async with Consumer(table, "billing", commit_interval=0.01) as consumer:
        await consumer.poll(None, max_records=4)
        await consumer.poll(None, max_records=6)
        await until(lambda: committed(table))
        assert committed(table) == {0: 4}
        await consumer.poll(0)
        await until(lambda: committed(table) == {0: 10})


async def test_a_loop_that_blocks_and_never_awaits_still_commits_but_not_its_current_record(catalog):
    table = numbers(catalog, rows=1000)
    async with Consumer(table, "billing", commit_interval=0.02) as consumer:
        async for record in consumer:
            time.sleep(0.01)  # noqa: ASYNC251 - the handler blocks
            if stored := committed(table):
                assert stored[0] <= record.offset < 999
                break


async def test_a_seek_back_is_committed_and_moves_the_pin_back(catalog):
    table = numbers(catalog, rows=2)
    append(table, 2)
    async with Consumer(table, "billing") as consumer:
        await take(consumer, 4)
        await consumer.commit()
        await consumer.seek(0, 1)
    assert (committed(table), paimon_pin(table)) == ({0: 1}, {"nextSnapshot": 1})


async def test_a_commit_to_a_store_that_hangs_says_that_its_outcome_is_unknown(catalog):
    table, disk = numbers(catalog, rows=3), StallingDisk()
    async with Consumer(catalog_with(catalog, disk=disk).table("numbers"), "billing", timeout=2) as consumer:
        await take(consumer, 2)
        disk.stall()
        with pytest.raises(CommitUnknownError):
            await consumer.commit()
        disk.release()
        await consumer.commit()
        assert committed(table) == {0: 2}


async def test_paimons_pin_names_the_first_snapshot_with_an_unconsumed_row(any_catalog):
    table = numbers(any_catalog, **{"write-only": True})
    for _ in range(3):
        append(table, 2)
    async with Consumer(table, "billing", auto_commit=False) as consumer:
        pins = [paimon_pin(table)]
        for count in (1, 2, 3):
            await take(consumer, count)
            await consumer.commit()
            pins.append(paimon_pin(table))
    assert pins == [{"nextSnapshot": snapshot} for snapshot in (1, 1, 2, 4)]


async def test_the_pin_follows_a_member_that_undoes_what_another_committed(catalog):
    table = numbers(catalog, buckets=2, rows=1)
    async with Consumer(table, "billing", auto_commit=False, buckets=[0], session_timeout=600) as first:
        async with Consumer(table, "billing", buckets=[1], session_timeout=600) as second:
            await take(first, 1)
            await first.commit()
            await first.seek(0, 0)
            await take(second, 1)
        await first.commit()
        assert paimon_pin(table) == {"nextSnapshot": 1}


async def test_an_id_goes_on_where_paimons_reader_stopped(catalog):
    table = numbers(catalog, rows=2)
    append(table, 2)
    store_of(table).storage.replace("consumer/consumer-billing", b'{"nextSnapshot" : 2}', durable=True)

    assert offsets_of(await rest_of(table)) == [2, 3]


async def test_an_id_whose_pin_from_paimon_has_expired_can_be_reset(catalog):
    table = numbers(catalog, rows=2)
    append(table, 2)
    table.expire_snapshots(retain=1)
    store_of(table).storage.replace("consumer/consumer-billing", b'{"nextSnapshot" : 1}', durable=True)
    with pytest.raises(NotFoundError):
        await rest_of(table)

    table.reset_consumer("billing", "earliest")

    assert offsets_of(await rest_of(table)) == [0, 1, 2, 3]


@pytest.mark.parametrize(("pin", "first_snapshot_is_kept"), [("snapshot", True), ("rows", False)])
async def test_a_bucket_far_behind_the_others_resumes_with_no_gap(catalog, pin, first_snapshot_is_kept):
    table = numbers(catalog, buckets=2, **{"write-only": True, "queue.retention-size": 1})
    for step in range(8):
        append(table, 2, bucket=(step + 1) % 2)
    async with Consumer(table, "billing", pin=pin) as consumer:
        await consumer.seek(0, 8)
        await consumer.seek(1, 1)

    table.maintain()
    table.compact(full=True)
    table.expire_snapshots(retain=1)

    assert (1 in table.snapshots()["snapshot_id"].to_pylist()) == first_snapshot_is_kept
    assert by_bucket(await rest_of(table, pin=pin)) == {1: list(range(1, 8))}


@pytest.mark.parametrize("consumer_id", [None, "billing"])
def test_a_start_at_earliest_between_any_two_deletes_of_expiry_sees_every_row(catalog, consumer_id):
    table, reads = numbers(catalog, **{"write-only": True}), []
    for _ in range(3):
        append(table, 2)
    table.compact(full=True)
    append(table, 2)

    class ReadingAfterEachDelete(Disk):
        def unlink(self, path):
            super().unlink(path)
            if "/queue/" not in path and not path.endswith(".tmp"):
                name = consumer_id and f"{consumer_id}-{len(reads)}"
                consumer = Consumer(catalog.table("numbers"), name, follow=False)
                reads.append(offsets_of(asyncio.run(read_all(consumer))))

    assert (
        catalog_with(catalog, disk=ReadingAfterEachDelete()).table("numbers").expire_snapshots(retain=1) == 4
    )
    assert len(reads) > 4
    assert reads == [list(range(8))] * len(reads)


async def test_an_id_whose_creator_failed_while_retention_overtook_it_starts_at_the_earliest_row(catalog):
    table = numbers(catalog, rows=2, **{"write-only": True, "queue.retention-size": 1})

    class Overtaken(Disk):
        def link(self, source, target):
            if "/snapshot/" in target:
                raise PermissionError(errno.EACCES, "Permission denied")
            table.maintain()
            super().link(source, target)

    with pytest.raises(QueueTablesError, match="Permission denied"):
        await rest_of(catalog_with(catalog, disk=Overtaken()).table("numbers"))
    await until(lambda: table.consumers()["members"].to_pylist() == [0])
    append(table, 1)

    assert offsets_of(await rest_of(table)) == [2]


async def test_a_position_that_is_gone_raises_until_it_is_moved_on_purpose(any_catalog):
    table = numbers(any_catalog, rows=5)
    table.reset_consumer("billing", "earliest")
    table.write({"n": 5}, overwrite=True, force=True)

    async with Consumer(table, "billing") as consumer:
        for call in (consumer.poll(PATIENCE_SECONDS), anext(consumer), consumer.seek(0, 4)):
            with pytest.raises(OffsetGoneError) as caught:
                await call
            assert (caught.value.bucket, caught.value.earliest) == (0, 5)
        assert committed(table) == {}
        await consumer.seek(0, caught.value.earliest)
        assert offsets_of(await take(consumer, 1)) == [5]


@pytest.mark.parametrize("remedy", ["reset", "delete"])
@pytest.mark.parametrize("pin", ["snapshot", "rows"])
async def test_a_truncated_position_file_is_named_and_can_be_replaced_by_force(catalog, remedy, pin):
    table = numbers(catalog, rows=2)
    await rest_of(table, pin=pin)
    file = position_file(table)
    file.write_bytes(b"")

    with pytest.raises(CorruptFileError, match="forced reset") as caught:
        await rest_of(table)
    assert caught.value.path == str(file)
    with pytest.raises(CorruptFileError):
        table.reset_consumer("billing", "earliest")

    if remedy == "reset":
        table.reset_consumer("billing", "earliest", force=True)
    else:
        table.delete_consumer("billing", force=True)
    assert offsets_of(await rest_of(table)) == [0, 1]


async def test_an_idle_id_can_be_reset_and_deleted(any_catalog):
    table = numbers(any_catalog, rows=2)
    append(table, 2)
    await rest_of(table)

    table.reset_consumer("billing", 2)
    assert paimon_pin(table) == {"nextSnapshot": 2}
    assert offsets_of(await rest_of(table)) == [2, 3]

    table.delete_consumer("billing")
    assert (len(table.consumers()), paimon_pin(table)) == (0, None)
    with pytest.raises(NotFoundError):
        table.delete_consumer("billing")
    assert offsets_of(await rest_of(table)) == [0, 1, 2, 3]


async def test_an_id_in_use_is_reset_only_by_force_and_its_member_starts_over(any_catalog):
    table = numbers(any_catalog, rows=5)
    async with Consumer(table, "billing", auto_commit=False, session_timeout=600) as consumer:
        await take(consumer, 3)
        with pytest.raises(InvalidArgumentError, match="in use"):
            table.reset_consumer("billing", "earliest")

        table.reset_consumer("billing", "earliest", force=True)

        with pytest.raises(FencedError):
            await consumer.commit()
        assert committed(table) == {}
        assert offsets_of(await take(consumer, 5)) == [0, 1, 2, 3, 4]


async def test_an_id_in_use_is_deleted_only_by_force_and_its_member_cannot_bring_it_back(any_catalog):
    table = numbers(any_catalog)
    async with Consumer(table, "billing", session_timeout=600) as consumer:
        with pytest.raises(InvalidArgumentError, match="in use"):
            table.delete_consumer("billing")

        table.delete_consumer("billing", force=True)

        for call in (consumer.poll(PATIENCE_SECONDS), consumer.commit()):
            with pytest.raises(FencedError, match="deleted"):
                await call
    assert (len(table.consumers()), paimon_pin(table)) == (0, None)


async def test_closing_says_so_if_the_progress_could_not_be_stored(catalog):
    table = numbers(catalog, rows=2)

    async def consume_while_deleted():
        async with Consumer(table, "billing", session_timeout=600) as consumer:
            await take(consumer, 2)
            table.delete_consumer("billing", force=True)

    with pytest.raises(FencedError, match="deleted"):
        await consume_while_deleted()


@pytest.mark.parametrize("consumer_id", [None, "billing"])
@pytest.mark.parametrize("rows", [0, 2])
async def test_a_consumer_of_a_dropped_table_raises_and_leaves_nothing_behind(catalog, consumer_id, rows):
    table = numbers(catalog, rows=rows)
    async with Consumer(table, consumer_id, "latest") as consumer:
        catalog.drop_table("numbers")
        with pytest.raises(NotFoundError, match="dropped"):
            await consumer.poll(PATIENCE_SECONDS)
    assert not Path(table.location).exists()  # noqa: ASYNC240


async def test_a_position_does_not_pass_to_a_new_table_of_the_same_name(any_catalog):
    async with Consumer(
        numbers(any_catalog, rows=5), "billing", auto_commit=False, session_timeout=600
    ) as old:
        await take(old, 5)
        any_catalog.drop_table("numbers")
        table = numbers(any_catalog, rows=6)
        with pytest.raises(NotFoundError, match="dropped"):
            await old.commit()

    assert offsets_of(await rest_of(table)) == list(range(6))


def test_a_reset_never_creates_an_id_in_silence(catalog, caplog):
    table = numbers(catalog, rows=1)
    with pytest.raises(NotFoundError, match="'biling'"):
        table.reset_consumer("biling", "earliest", create=False)
    assert table.reset_consumer("billing", "earliest", create=True)
    assert not table.reset_consumer("billing", "latest")
    assert not caplog.records

    assert table.reset_consumer("biling", "earliest")
    assert "Created consumer ID 'biling'" in caplog.text
