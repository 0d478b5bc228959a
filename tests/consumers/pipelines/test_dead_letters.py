import errno
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from consumers import Consumer
from queue_tables import CommitFailedError, CommitUnknownError, InvalidArgumentError
from tests.consumers.pipelines.events import lag_of
from tests.producers.reading import batch_of, stored


@pytest.fixture
def jobs(catalog):
    table = catalog.create_table("jobs", {"n": int})
    table.write(batch_of(10))
    return table


def refuse_odd_numbers(record):
    if record.value.pop("n") % 2:
        raise ValueError("odd \ud800" + "!" * 100_000)


async def run_all(table, dead_letter, handler=refuse_odd_numbers, retries=0, **arguments):
    async with Consumer(table, "workers", follow=False, **arguments) as consumer:
        await consumer.run(handler, retries=retries, backoff=0, dead_letter=dead_letter)


async def test_a_dead_letter_has_the_whole_row_its_origin_and_the_error(any_catalog):
    row = {
        "n": 7,
        "day": date(2020, 1, 2),
        "price": Decimal("1.50"),
        "tags": {"a": [1, None]},
        "owner": {"id": b"\x00"},
    }
    types = [pa.int64(), pa.date32(), pa.decimal128(5, 2), pa.map_(pa.string(), pa.list_(pa.int32()))]
    schema = pa.schema(zip(row, [*types, pa.struct({"id": pa.binary()})], strict=True))
    table = any_catalog.create_table("jobs", schema, buckets=2, partition_by="day")
    table.write([row | {"n": 2}, row], bucket=1)
    failed, began = any_catalog.create_dead_letter_table("failed", table), datetime.now(UTC)

    async def refuse_seven(record):
        if record.value["n"] == 7:
            record.value["n"] = "changed"
            raise ValueError("unlucky")

    await run_all(table, failed, refuse_seven, retries=1, columns=["n"])

    assert failed.read(list(row)) == table.read().slice(1)
    (letter,) = failed.read().to_pylist()
    origin = [letter[name] for name in ("_origin_table", "_origin_bucket", "_origin_offset", "_consumer_id")]
    assert origin == ["default.jobs", 1, 1, "workers"]
    assert (letter["_error"], letter["_attempts"]) == ("ValueError: unlucky", 2)
    assert "in refuse_seven" in letter["_traceback"]
    assert letter["_failed_at"] >= began
    assert lag_of(table) == 0


async def test_work_goes_on_past_dead_letters_whatever_their_errors_say(catalog, jobs):
    failed = catalog.create_dead_letter_table("failed", jobs)

    await run_all(jobs, failed)

    assert (sorted(stored(failed)), lag_of(jobs)) == ([1, 3, 5, 7, 9], 0)


async def test_each_attempt_gets_the_record_as_it_is_stored(catalog, jobs):
    failed = catalog.create_dead_letter_table("failed", jobs)

    await run_all(jobs, failed, retries=2)

    assert {error.partition(":")[0] for error in failed.read()["_error"].to_pylist()} == {"ValueError"}


async def test_dead_letters_can_be_worked_through_like_any_table(catalog, jobs):
    failed = catalog.create_dead_letter_table("failed", jobs)
    failed_again = catalog.create_dead_letter_table("failed_again", failed)

    await run_all(jobs, failed)
    await run_all(failed, failed_again)

    assert failed_again.read()["_origin_table"].to_pylist() == ["default.failed"] * 5


async def test_a_record_whose_dead_letter_cannot_be_stored_is_not_passed(catalog, jobs, disk):
    failed = catalog.create_dead_letter_table("failed", jobs)

    with disk.failing("create", "/failed/", errno.EACCES), pytest.raises(CommitFailedError):
        await run_all(jobs, failed)

    assert lag_of(jobs) >= 9


async def test_a_dead_letter_table_that_hangs_ends_the_run_by_the_deadline(catalog, jobs, disk):
    failed = catalog.create_dead_letter_table("failed", jobs)

    with disk.hanging("link", "/failed/"), pytest.raises(CommitUnknownError, match="dead letter"):
        await run_all(jobs, failed, timeout=2.0)

    assert lag_of(jobs) >= 9


async def test_a_table_that_cannot_hold_dead_letters_is_refused_at_once(catalog, jobs):
    failed = catalog.create_dead_letter_table("failed", jobs)

    with pytest.raises(InvalidArgumentError, match="create_dead_letter_table"):
        await run_all(jobs, catalog.create_table("plain", {"n": int}))
    with pytest.raises(InvalidArgumentError, match="its own"):
        await run_all(failed, failed)
