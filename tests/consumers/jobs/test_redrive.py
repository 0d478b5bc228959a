"""Dead letters go back to the consumer ID that gave up, once each."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pyarrow.compute as pc
import pytest

from consumers import Consumer
from queue_tables import InvalidArgumentError, NotFoundError, UnconsumedRowsError
from tests.consumers.jobs.tables import Handler, counts_of, job_table, run_all, state_of, working
from tests.producers.faults import until


async def with_letters(catalog, users, failing, **arguments):
    table = job_table(catalog, users, **arguments)
    failed = catalog.create_dead_letter_table("failed", table)
    await run_all(table, Handler(failing=failing).handle, retries=0, dead_letter=failed, concurrency=1)
    return table, failed


async def records_of(table, consumer_id="workers", **arguments):
    records = []

    async def handle(record):
        records.append(record)

    async with Consumer(table, consumer_id, follow=False, **arguments) as consumer:
        await consumer.run(handle)
    return records


async def numbers_of(table, **arguments):
    return sorted(record.value["n"] for record in await records_of(table, **arguments))


@pytest.mark.parametrize("shared", [False, True], ids=["own buckets", "shared"])
async def test_a_letter_comes_once_as_its_record_and_to_no_other_id(any_catalog, shared):
    table, failed = await with_letters(any_catalog, list("abcdef"), (1, 4), buckets=3, bucket_key="user")
    originals = {record.value["n"]: record for record in await records_of(table, "audit")}
    floors = state_of(table).offsets

    assert (counts_of(table), failed.redrive(), failed.redrive()) == ((0, 0, 0, 2, 0), 2, 0)
    assert (counts_of(table), state_of(table).offsets) == ((2, 0, 0, 0, 0), floors)

    records = await records_of(table, shared=shared)
    assert {record.value["n"]: record for record in records} == {n: originals[n] for n in (1, 4)}
    assert [record.attempt for record in records] == [1, 1]
    assert (await records_of(table, "audit"), await records_of(table), failed.redrive()) == ([], [], 0)
    assert (state_of(table).jobs.redrives, len(failed.read())) == ((), 2)


async def test_a_filter_leaves_the_other_letters_for_later(catalog):
    table, failed = await with_letters(catalog, 6, range(6))

    assert (failed.redrive("n IN (1, 4)"), await numbers_of(table)) == (2, [1, 4])
    assert (failed.redrive(pc.field("n") < 3), await numbers_of(table)) == (2, [0, 2])
    assert (failed.redrive(), await numbers_of(table)) == (2, [3, 5])


async def test_a_job_that_fails_again_can_be_redriven_again_and_keeps_columns_that_were_not_read(catalog):
    table, failed = await with_letters(catalog, ["ada", "bob"], [1])
    table.delete(filter="n = 1")
    failed.redrive()

    async with Consumer(table, "workers", columns=["n"], follow=False) as consumer:
        await consumer.run((again := Handler(failing=[1])).handle, retries=1, backoff=0, dead_letter=failed)

    assert again.calls == [(1, 1), (1, 2)]
    assert failed.read(["user", "_origin_offset"]).to_pylist() == [{"user": "bob", "_origin_offset": 1}] * 2
    assert failed.redrive() == 1
    assert [record.value for record in await records_of(table)] == [{"n": 1, "user": "bob"}]


async def test_a_letter_that_was_stored_twice_gives_one_job(catalog):
    table, failed = await with_letters(catalog, 3, [0, 1])
    failed.write(failed.read(filter="n = 0"))
    first = failed.redrive()
    failed.write(failed.read(filter="n = 1"))

    assert (first, failed.redrive(), await numbers_of(table), failed.redrive()) == (2, 0, [0, 1], 0)


async def test_redrives_at_the_same_time_give_each_letter_back_once(any_catalog):
    table, _ = await with_letters(any_catalog, 5, range(5))

    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(lambda _: any_catalog.table("failed").redrive(), range(4)))

    assert (sum(counts), await numbers_of(table)) == (5, [0, 1, 2, 3, 4])


async def test_a_running_worker_gets_them_and_runs_none_beside_a_job_with_its_key(catalog):
    table, failed = await with_letters(catalog, ["ada", "ada", "bob", "ada"], range(4), bucket_key="user")
    table.write({"n": 4, "user": "ada"})

    async with working(table, (handler := Handler(stalled=[4])).handle, shared=True):
        await until(lambda: handler.calls)
        failed.redrive()
        await until(lambda: handler.done)
        assert handler.calls == [(4, 1), (2, 1)]
        handler.release.set()
        await until(lambda: len(handler.done) == 5)

    assert handler.done == [2, 4, 0, 1, 3]


async def test_they_can_be_acknowledged_and_rejected_by_hand(catalog):
    table, failed = await with_letters(catalog, 3, [0, 2])
    failed.redrive()

    async with Consumer(table, "workers", shared=True, dead_letter=failed) as consumer:
        first, second = batch = await consumer.poll(timeout=30)
        await consumer.retry(first)
        await consumer.reject(second, "still bad")
        await consumer.ack(again := await consumer.poll(timeout=30))

    assert batch.to_arrow(offsets=True)["_offset"].to_pylist() == [0, 2]
    assert [(record.offset, record.attempt) for record in again] == [(0, 2)]
    assert (failed.read()["n"].to_pylist(), counts_of(table)) == ([0, 2, 2], (0, 0, 0, 1, 0))


async def test_a_letter_follows_the_columns_that_its_table_has_now(catalog):
    table, failed = await with_letters(catalog, ["ada"], [0])
    table.rename_column("user", "name")
    table.add_column("note", str)
    table.write({"n": 1, "name": "bob", "note": "new"})
    await run_all(table, Handler(failing=[1]).handle, retries=0, dead_letter=failed)
    failed.redrive()

    assert [record.value for record in await records_of(table)] == [
        {"n": 0, "name": "ada", "note": None},
        {"n": 1, "name": "bob", "note": "new"},
    ]


async def test_a_partitioned_primary_key_table_gets_back_its_initial_rows_and_its_changes(catalog):
    layout = {"primary_key": ["user", "n"], "partition_by": "user"}
    table, failed = await with_letters(catalog, ["ada", "ada", "bob"], range(3), **layout)
    table.delete([{"user": "ada", "n": 1}])
    await run_all(table, Handler(failing=[1]).handle, retries=0, dead_letter=failed)

    assert failed.redrive() == 4
    found = [(one.partition["user"], one.value["n"], one.kind, one.offset) for one in await records_of(table)]
    assert set(found) == {
        ("ada", 0, "+I", None),
        ("ada", 1, "+I", None),
        ("ada", 1, "-D", 2),
        ("bob", 2, "+I", None),
    }
    assert [kind for _, n, kind, _ in found if n == 1] == ["+I", "-D"]


async def test_a_redriven_letter_is_kept_from_retention_until_its_job_is_finished(catalog):
    table, failed = await with_letters(catalog, 2, [0, 1])
    failed.redrive()
    failed.set_options({"queue.retention-time": "1 ms"})

    failed.maintain()
    with pytest.raises(UnconsumedRowsError):
        failed.write(failed.read().slice(0, 0), overwrite=True)

    assert await numbers_of(table) == [0, 1]
    failed.maintain()
    assert len(failed.read()) == 0


@pytest.mark.parametrize("left", [[0, 2], []], ids=["a letter deleted", "the table dropped"])
async def test_letters_that_are_gone_hold_nothing_up(catalog, caplog, left):
    table, failed = await with_letters(catalog, 3, range(3))
    failed.redrive()
    failed.delete(filter="n = 1") if left else catalog.drop_table("failed")

    assert (await numbers_of(table), counts_of(table)) == (left, (0, 0, 0, 0, 0))
    assert "have been removed from default.failed" in caplog.text


async def test_a_new_dead_letter_table_of_the_same_name_starts_afresh(catalog):
    table, failed = await with_letters(catalog, 1, [0])
    failed.redrive()
    await records_of(table)
    letters = failed.read()
    catalog.drop_table("failed")
    (failed := catalog.create_dead_letter_table("failed", table)).write(letters)

    assert (failed.redrive(), await numbers_of(table)) == (1, [0])


async def test_past_the_limit_the_rest_is_left_for_the_next_redrive(catalog, monkeypatch, caplog):
    monkeypatch.setattr("queue_tables.writer.redriving.MAX_REDRIVEN", 2)
    table, failed = await with_letters(catalog, 3, range(3))

    assert (failed.redrive(), failed.redrive(), await numbers_of(table)) == (2, 0, [0, 1])
    assert (failed.redrive(), await numbers_of(table)) == (1, [2])
    assert "Redrive the rest" in caplog.text


async def test_a_wrong_table_or_filter_or_a_deleted_id_redrives_nothing(catalog):
    table, failed = await with_letters(catalog, 2, [0])
    async with Consumer(table, "old", follow=False) as consumer:
        await consumer.run(Handler(failing=[1]).handle, retries=0, dead_letter=failed)
    table.delete_consumer("old")

    with pytest.raises(InvalidArgumentError, match="not a consumer's dead-letter table"):
        table.redrive()
    for wrong in ("", "nothing = 1", pc.field("nothing") == 1, 7):
        with pytest.raises(InvalidArgumentError):
            failed.redrive(wrong)
    with pytest.raises(NotFoundError, match="consumer ID 'old'"):
        failed.redrive()

    assert failed.redrive("_consumer_id = 'workers'") == 1


async def test_after_a_restore_of_the_letters_new_ones_at_the_same_offsets_are_redriven(catalog, tmp_path):
    table, failed = await with_letters(catalog, 1, [0])
    shutil.copytree(failed.location, tmp_path / "copy")

    for n in (1, 2):
        table.write({"n": n, "user": "ada"})
        await run_all(table, Handler(failing=[n]).handle, retries=0, dead_letter=failed)
        assert (failed.redrive(f"n = {n}"), await numbers_of(table)) == (1, [n])
        shutil.rmtree(failed.location)
        shutil.copytree(tmp_path / "copy", failed.location)
        failed = catalog.table("failed")


async def test_the_letters_of_two_tables_go_back_each_to_its_own(catalog):
    table, other = job_table(catalog, 1), catalog.create_table("other", {"n": int, "note": str})
    other.write({"n": 0, "note": "x"})
    failed = catalog.create_dead_letter_table("failed", [table, other])
    await run_all([table, other], Handler(failing=[0]).handle, retries=0, dead_letter=failed)

    assert failed.redrive() == 2
    assert {record.table: record.value for record in await records_of([table, other])} == {
        table.name: {"n": 0, "user": "ada"},
        other.name: {"n": 0, "note": "x"},
    }


@pytest.mark.parametrize("shared", [False, True], ids=["own buckets", "shared"])
@pytest.mark.parametrize("ahead", [False, True])
async def test_a_redriven_jobs_commit_time_is_none(catalog, shared, ahead):
    table, failed = await with_letters(catalog, ["ada", "bob"], [1])
    failed.redrive()
    table.write({"n": 2, "user": "cy"})
    written_at = table.read(commit_times=True)["_commit_time"][-1].as_py()

    records = await records_of(table, shared=shared, commit_times=ahead)

    assert {record.value["n"]: record.commit_time for record in records} == {1: None, 2: written_at}
