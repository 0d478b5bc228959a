import pytest

from producers import LastCommit, Producer
from queue_tables import CommitUnknownError, FencedError, InvalidArgumentError
from queue_tables.table import store_of
from tests.producers.faults import until
from tests.producers.reading import batch_of, stored


async def test_a_producer_fences_its_earlier_self_and_no_other(any_catalog):
    table = any_catalog.create_table("numbers", {"n": int})
    earlier = await Producer(table, "loader").__aenter__()
    await earlier.send_and_wait({"n": 1})

    async with Producer(table, "other") as other, Producer(any_catalog.table("numbers"), "loader") as later:
        for call in (earlier.send_and_wait({"n": -1}), earlier.send({"n": -2}), earlier.close()):
            with pytest.raises(FencedError, match="'loader'"):
                await call
        await later.send_and_wait({"n": 2})
        await other.send_and_wait({"n": 3})

    assert stored(table) == [1, 2, 3]


async def test_a_commit_that_stalls_while_its_producer_is_replaced_never_lands(numbers, disk, catalog):
    earlier = await Producer(numbers, "loader").__aenter__()
    with disk.hanging("link") as fault:
        await earlier.send({"n": 1}, marker=1)
        await fault.reached()
        async with Producer(catalog.table("numbers"), "loader") as later:
            assert later.last_commit is None

    with pytest.raises(FencedError):
        await earlier.close()
    assert stored(numbers) == []


async def test_last_commit_has_the_last_snapshot_and_marker_and_counts_all_records(catalog):
    table = catalog.create_table("numbers", {"n": int})
    async with Producer(table, "loader") as producer:
        assert producer.last_commit is None
        await producer.send({"n": 1}, marker={"line": 1})
        await producer.send_batch(batch_of(3), marker={"line": 4})
        ack = await producer.send_and_wait({"n": 5})
        assert producer.last_commit == LastCommit(ack.snapshot, 5, {"line": 4})
    table.write({"n": 6})
    table.compact(full=True)
    table.expire_snapshots(retain=1)

    async with Producer(catalog.table("numbers"), "loader") as producer:
        assert producer.last_commit == LastCommit(ack.snapshot, 5, {"line": 4})


@pytest.mark.parametrize("marker", [0, False, "", []])
async def test_a_marker_can_be_committed_without_rows(numbers, marker):
    async with Producer(numbers, "loader") as producer:
        await producer.send_batch([], marker="before")
        ack = await producer.send_batch([], marker=marker)

        assert producer.last_commit == (ack.snapshot, 0, marker)


async def test_last_commit_settles_a_commit_whose_outcome_was_unknown(numbers, disk):
    producer = await Producer(numbers, "loader", timeout=2.0).__aenter__()
    with disk.hanging("linked"):
        await producer.send({"n": 1}, marker="first")
        with pytest.raises(CommitUnknownError):
            await producer.close()
    await until(lambda: not store_of(numbers).writer.lock.locked())

    async with Producer(numbers, "loader") as producer:
        assert producer.last_commit.marker == "first"


async def test_deleting_an_id_fences_its_producer_and_forgets_its_commits(numbers):
    producer = await Producer(numbers, "loader").__aenter__()
    await producer.send_and_wait({"n": 1}, marker=1)
    numbers.delete_producer("loader")

    await producer.send({"n": 2})
    with pytest.raises(FencedError):
        await producer.close()
    async with Producer(numbers, "loader") as producer:
        assert producer.last_commit is None


@pytest.mark.parametrize("marker", [object(), float("nan"), "x" * 5000, [[]] * 300])
async def test_a_marker_that_is_not_small_json_is_refused_with_its_record(numbers, marker):
    async with Producer(numbers, "loader") as producer:
        with pytest.raises(InvalidArgumentError, match="marker"):
            await producer.send({"n": 1}, marker=marker)

    assert stored(numbers) == []


async def test_markers_and_last_commit_need_a_valid_producer_id(numbers):
    with pytest.raises(InvalidArgumentError, match="producer ID"):
        Producer(numbers, "not valid")
    async with Producer(numbers) as producer:
        with pytest.raises(InvalidArgumentError, match="producer_id"):
            await producer.send({"n": 1}, marker=1)
        with pytest.raises(InvalidArgumentError, match="producer_id"):
            _ = producer.last_commit
