import asyncio
import errno
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from queue_gateway._append_requests import Appended
from queue_gateway._appender import Appender
from queue_gateway._errors import OverloadedError
from queue_tables import CommitFailedError, InvalidArgumentError, InvalidRecordError
from queue_tables.core.write import idempotency_keys
from queue_tables.table import store_of
from tests.producers.faults import MovableClock, catalog_with
from tests.producers.reading import commits_of
from tests.queue_gateway.http.client import rows, stored_ids, submit_records


@dataclass
class Key:
    key: str

    def check(self, stored):
        return stored and Appended.from_json(stored)

    def new_value(self, stored, appended):
        return appended.to_json()


@dataclass
class Sequence:
    """Like a Kafka producer's: each request must follow the last."""

    number: int
    key = "sequence"

    def check(self, stored):
        if self.number != (stored or 0):
            raise InvalidArgumentError(f"{self.number} is out of order")

    def new_value(self, stored, appended):
        return self.number + 1


def appender_of(catalog, **settings):
    return Appender(store_of(catalog.table("orders")), **settings)


def submit(appender, *ids, **more):
    return submit_records(appender, rows(*ids), **more)


def places(result):
    """Each row's bucket and offset."""
    buckets = result.placement.for_each_row(lambda bucket_id: bucket_id.bucket)
    return list(zip(buckets, result.placement.offsets.tolist(), strict=True))


def key_files(table):
    return list(Path(table.location, "queue/receipts").glob("*"))


async def test_requests_that_arrive_together_share_a_commit_in_their_order(catalog, orders):
    appender = appender_of(catalog)

    results = await asyncio.gather(*[submit(appender, 2 * n, 2 * n + 1) for n in range(50)])

    assert {result.snapshot_id for result in results} == {1}
    assert (
        np.concatenate([result.placement.offsets for result in results]).tolist()
        == stored_ids(orders)
        == [*range(100)]
    )


async def test_a_long_queue_is_stored_in_order_by_commits_of_a_bounded_size(catalog):
    table, sizes = catalog.create_table("large", {"id": int, "data": bytes}), []
    appender = Appender(store_of(table), lambda rows, seconds, errors: sizes.append(rows))

    await asyncio.gather(*[submit_records(appender, [{"id": n, "data": bytes(3 * 2**20)}]) for n in range(5)])

    assert (sizes, stored_ids(table)) == ([2, 2, 1], [*range(5)])


async def test_a_failed_commit_fails_its_own_requests_and_no_later_ones(catalog, orders, disk):
    appender = appender_of(catalog)
    with disk.failing("create", "/journal/", errno.EACCES), pytest.raises(CommitFailedError):
        await submit(appender, 1, idempotency=Key("a"))

    retried = await submit(appender, 1, idempotency=Key("a"))

    assert (retried.is_duplicate, stored_ids(orders), appender.buffered_bytes) == (False, [1], 0)


async def test_a_commit_that_hangs_fails_at_its_deadline_and_never_lands(catalog, orders, disk):
    appender = appender_of(catalog, timeout=2)
    with disk.hanging("create", "/journal/"), pytest.raises(CommitFailedError):
        await submit(appender, 1)

    await submit(appender, 2)

    assert stored_ids(orders) == [2]


async def test_cancelling_the_task_that_commits_leaves_no_request_unanswered(catalog, orders, disk):
    appender, others = appender_of(catalog), asyncio.all_tasks()
    with disk.hanging("create", "/journal/") as fault:
        first = submit(appender, 1)
        await fault.reached()
        second = submit(appender, 2)
        for task in asyncio.all_tasks() - others:
            task.cancel()
        with pytest.raises(CommitFailedError, match="was cancelled"):
            await first

    await second
    assert stored_ids(orders) == [2]


async def test_a_full_buffer_refuses_requests_until_a_commit_makes_room(catalog, orders):
    appender = appender_of(catalog, buffer_bytes=1000)
    first = submit(appender, 1)

    with pytest.raises(OverloadedError):
        submit(appender, 2)
    await first
    await submit(appender, 3)

    assert stored_ids(orders) == [1, 3]


async def test_a_key_is_stored_once_though_the_reply_to_its_commit_is_lost(catalog, orders, disk):
    appender = appender_of(catalog)
    with disk.failing("linked", "/journal/", times=1):
        first = await submit(appender, 1, idempotency=Key("a"))

    again = await submit(appender_of(catalog), 1, idempotency=Key("a"))

    assert (first.is_duplicate, again.is_duplicate, places(again), stored_ids(orders)) == (
        False,
        True,
        places(first),
        [1],
    )


async def test_a_key_that_another_server_commits_during_our_commit_is_a_duplicate(
    tmp_path, catalog, orders, disk
):
    with disk.hanging("link", "/journal/") as fault:
        ours = asyncio.gather(
            submit(appender := appender_of(catalog), 1, idempotency=Key("a")), submit(appender, 2)
        )
        await fault.reached()
        await submit(appender_of(catalog_with(tmp_path)), 1, idempotency=Key("a"))

    assert [result.is_duplicate for result in await ours] == [True, False]
    assert stored_ids(orders) == [1, 2]
    orders.verify()


async def test_a_check_sees_the_keys_of_earlier_requests_in_the_same_commit(catalog, orders):
    appender = appender_of(catalog)

    results = await asyncio.gather(
        *[submit(appender, n, idempotency=Sequence(n)) for n in (0, 1, 2, 9, 3)], return_exceptions=True
    )

    assert [isinstance(result, Exception) for result in results] == [False, False, False, True, False]
    assert [rows for rows, _ in commits_of(orders)] == [3, 1]
    assert stored_ids(orders) == [0, 1, 2, 3]


async def test_keys_stay_few_files_and_outlive_snapshots_and_clean_up(catalog, orders):
    appender = appender_of(catalog)
    for batch in range(40):
        await asyncio.gather(
            *[submit(appender, n, idempotency=Key(f"{n:0200}")) for n in range(10 * batch, 10 * batch + 10)]
        )
    orders.expire_snapshots(retain=1)
    orders.remove_orphans(older_than=0)
    restarted = appender_of(catalog)

    again = await asyncio.gather(*[submit(restarted, n, idempotency=Key(f"{n:0200}")) for n in range(400)])

    assert [(one.is_duplicate, one.placement.offsets[0]) for one in again] == [(True, n) for n in range(400)]
    assert 0 < len(key_files(orders)) < 16
    assert len(store_of(orders).snapshots.refresh().to_json()) < 4000


@pytest.mark.parametrize("limit", ["age", "size"])
async def test_keys_past_their_limits_are_forgotten_and_deleted(tmp_path, orders, monkeypatch, limit):
    clock, old, new = MovableClock(), Key("a" * 3000), Key("b" * 3000)
    appender = appender_of(catalog_with(tmp_path, clock=clock))
    await submit(appender, 1, idempotency=old)
    [old_file] = key_files(orders)
    if limit == "age":
        monkeypatch.setattr(idempotency_keys, "FAN_IN", 100)  # a merged file is as new as its newest part
        for hours in range(1, 28):
            clock.ahead_seconds = hours * 3600
            assert hours > 25 or (await submit(appender, 1, idempotency=old)).is_duplicate
            await submit(appender, 0, idempotency=Key(f"{hours:03000}"))
    else:
        monkeypatch.setattr(idempotency_keys, "KEPT_BYTES", 3000)
    await submit(appender, 2, idempotency=new)

    assert (await submit(appender, 2, idempotency=new)).is_duplicate
    assert not (await submit(appender, 1, idempotency=old)).is_duplicate
    assert not old_file.exists()


@pytest.mark.parametrize("years", [-3, 3])
async def test_no_key_is_forgotten_because_a_clock_was_wrong_by_years(tmp_path, orders, years):
    clock, keys = MovableClock(), [Key(letter * 3000) for letter in "abcd"]
    appender = appender_of(catalog_with(tmp_path, clock=clock))
    for key, wrong in zip(keys, [years, 0, years, 0], strict=True):
        clock.ahead_seconds = wrong * 365 * 86_400
        await submit(appender, 1, idempotency=key)

    assert [(await submit(appender, 1, idempotency=key)).is_duplicate for key in keys] == [True] * 4


@pytest.mark.parametrize("primary_key", [None, "id"])
async def test_rows_checked_before_a_schema_change_are_stored_or_fail_alone(catalog, primary_key):
    table = catalog.create_table("orders", {"id": int}, primary_key=primary_key)
    appender, noted = Appender(store_of(table)), {"id": 2, "note": "x"}
    early = submit(appender, 1)
    table.add_column("note", str)
    await asyncio.gather(early, submit_records(appender, noted))
    assert table.read().to_pylist() == [{"id": 1, "note": None}, noted]
    late = submit_records(appender, noted)
    table.drop_column("note")

    results = await asyncio.gather(late, submit(appender, 3), return_exceptions=True)

    assert isinstance(results[0], InvalidRecordError)
    assert stored_ids(table) == [1, 2, 3]


async def test_a_listener_that_fails_leaves_no_request_unanswered(orders, disk, caplog):
    def fail(*_):
        raise RuntimeError("can't start new thread")

    appender = Appender(store_of(orders), fail)
    with disk.hanging("link", "/journal/") as fault:
        first = submit(appender, 1)
        await fault.reached()
        second = submit(appender, 2)

    assert [one.placement.offsets.tolist() for one in await asyncio.gather(first, second)] == [[0], [1]]
    assert "can't start new thread" in caplog.text


async def test_stored_answers_have_the_true_offsets_when_a_rescale_overtakes_the_commit(
    tmp_path, catalog, disk
):
    table = catalog.create_table("orders", {"id": int}, bucket_key="id")
    appender = appender_of(catalog)
    with disk.hanging("link", "/journal/") as fault:
        pending = submit(appender, *range(20), idempotency=Key("a"))
        await fault.reached()
        catalog_with(tmp_path).table("orders").rescale(4)
    first, again = await pending, await submit(appender, *range(20), idempotency=Key("a"))

    ends = {one["bucket"]: one["end_offset"] for one in table.offsets().to_pylist()}
    assert {bucket: offset + 1 for bucket, offset in places(again)} == ends
    assert (len(ends), places(first)) == (4, places(again))


async def test_a_closed_appender_no_longer_holds_the_watermark_back(catalog):
    table = catalog.create_table("orders", {"at": datetime}, event_time="at")
    appender, later = appender_of(catalog), datetime(2021, 1, 1, tzinfo=UTC)
    await submit_records(appender, {"at": datetime(2020, 1, 1, tzinfo=UTC)})

    await appender.close()
    table.write({"at": later})

    assert table.watermark() == later


@pytest.mark.parametrize("is_known", [True, False])
async def test_a_request_for_a_bucket_that_a_rescale_removed_fails_alone(tmp_path, catalog, is_known):
    table = catalog.create_table("orders", {"id": int}, buckets=4)
    appender = Appender(store_of(table))
    requests = [submit(appender, bucket, buckets=np.array([bucket])) for bucket in (0, 3, 1)]
    (table if is_known else catalog_with(tmp_path).table("orders")).rescale(2)

    results = await asyncio.gather(*requests, return_exceptions=True)

    assert list(map(type, results)) == [Appended, InvalidArgumentError, Appended]
    assert stored_ids(table) == [0, 1]
