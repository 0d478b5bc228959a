import asyncio
import time
from contextlib import AsyncExitStack

import pytest

from consumers import Consumer
from queue_tables.core.groups.member import GroupMember
from queue_tables.errors import FencedError
from queue_tables.runtime import Runtime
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
    shares,
    take,
    until,
)

HOUR_MS = 3_600_000


def member(table, **arguments):
    """Unless told otherwise it is never taken for dead, so whatever moves was handed over."""
    return Consumer(table, "billing", **{"session_timeout": 600, **arguments})


class WrongClock(Runtime):
    def __init__(self, hours):
        self._error_ms = hours * HOUR_MS

    def now_ms(self):
        return super().now_ms() + self._error_ms

    def monotonic(self):
        return super().monotonic() + self._error_ms / 1000


def seen_through(catalog, hours=0, disk=None):
    return catalog_with(catalog, runtime=WrongClock(hours), disk=disk).table("numbers")


async def test_members_spread_evenly_and_only_the_buckets_that_must_move_do(any_catalog):
    table, revoked = numbers(any_catalog, buckets=6), []
    async with member(table, on_revoke=revoked.extend) as first:
        assert first.assignment == set(range(6))
        async with member(table, on_revoke=revoked.extend) as second:
            await until(lambda: shares(first, second) == [3, 3])
            async with member(table) as third:
                await until(lambda: shares(first, second, third) == [2, 2, 2])
                assert first.assignment | second.assignment | third.assignment == set(range(6))
                assert len(revoked) == 3 + 2
            await until(lambda: shares(first, second) == [3, 3])
            assert len(revoked) == 3 + 2


async def test_a_spare_member_waits_and_takes_over_at_the_exact_row(any_catalog):
    table = numbers(any_catalog, rows=10)
    async with AsyncExitStack() as stack:
        async with member(table) as first:
            spare = await stack.enter_async_context(member(table))
            await take(first, 4)
            assert (spare.assignment, len(await spare.poll(0))) == (set(), 0)
        assert offsets_of(await take(spare, 6)) == list(range(4, 10))


async def test_members_that_come_and_go_under_load_repeat_and_lose_nothing(any_catalog):
    table, records = numbers(any_catalog, buckets=4, rows=3000), []

    async def work(quota):
        async with member(any_catalog.table("numbers")) as consumer:
            for _ in range(quota):
                records.append(await anext(consumer))
                await asyncio.sleep(0.001)

    async def come_and_go():
        for quota in (150, 30, 200):
            await work(quota)

    async with asyncio.timeout(PATIENCE_SECONDS):
        await asyncio.gather(come_and_go(), come_and_go(), work(500))
    async with member(table, follow=False) as last:
        records += [record async for record in last]

    assert by_bucket(records) == {bucket: list(range(3000)) for bucket in range(4)}


def test_a_member_that_waits_for_a_bucket_finds_it_after_a_burst_of_commits(any_catalog):
    store = store_of(numbers(any_catalog, buckets=2))
    first, second = (GroupMember(store, "billing", 3600, None, PATIENCE_SECONDS) for _ in range(2))
    first.join("earliest", "snapshot")
    wanted = second.join("earliest", "snapshot").planned
    first.offer({}, first.tick().epochs, release=wanted)
    for _ in range(12):  # so many that the version after the one that `second` knows is deleted
        first.flush()

    assert len(wanted) == 1
    assert second.tick().epochs.keys() == wanted


async def test_a_bucket_stays_until_its_records_in_hand_are_done(catalog):
    table, revoked = numbers(catalog, buckets=4), []
    for bucket in range(3):
        append(table, 1, bucket)
    async with member(table, on_revoke=revoked.append) as first:
        assert len(await first.poll(None)) == 3
        async with member(table) as second:
            await until(lambda: second.assignment)
            assert (second.assignment, committed(table)) == ({3}, {})
            await first.poll(0)
            await until(lambda: second.assignment == {2, 3})
            assert (second.position(2), revoked) == (1, [{3}, {2}])


async def test_fixed_buckets_are_taken_from_those_who_share_the_rest(any_catalog):
    table = numbers(any_catalog, buckets=4, rows=2)
    async with member(table) as sharer:
        async with member(table, buckets=[0, 3]) as fixed, member(table, buckets=[3]) as standby:
            assert by_bucket(await take(fixed, 4)) == {0: [0, 1], 3: [0, 1]}
            assert (sharer.assignment, standby.assignment) == ({1, 2}, set())
            assert (await sharer.lag(), await fixed.lag()) == (4, 0)
        assert by_bucket(await take(sharer, 4)) == {1: [0, 1], 2: [0, 1]}
        await until(lambda: len(sharer.assignment) == 4)
        assert await sharer.lag() == 0


async def test_a_pause_keeps_the_lease_and_outlasts_a_move(catalog):
    table = numbers(catalog, buckets=2, rows=1)
    async with member(table) as first:
        first.pause()
        async with member(table) as second:
            await until(lambda: shares(first, second) == [1, 1])
        await until(lambda: first.assignment == {0, 1})
        assert len(await first.poll(0.05)) == 0
        first.resume(1)
        assert by_bucket(await take(first, 1)) == {1: [0]}


@pytest.mark.parametrize("hours", [0, 5, -5])
async def test_a_stalled_owner_is_fenced_whatever_its_clock_says(catalog, hours):
    table, disk, revoked = numbers(catalog, rows=100), StallingDisk(), []
    stalling = seen_through(catalog, hours, disk)
    async with member(stalling, auto_commit=False, session_timeout=0.5, on_revoke=revoked.append) as first:
        await take(first, 5)
        await first.commit()
        await take(first, 5)
        disk.stall()
        async with member(seen_through(catalog, -hours)) as second:
            assert offsets_of(await take(second, 45)) == list(range(5, 50))
            await second.commit()
            disk.release()

            with pytest.raises(FencedError, match=r"Buckets \[0\]"):
                await first.commit()

            assert (committed(table), first.assignment) == ({0: 50}, set())
            await until(lambda: revoked == [{0}])
        assert offsets_of(await take(first, 1)) == [50]


async def test_the_store_refuses_the_offsets_of_a_stale_lease(any_catalog):
    table = numbers(any_catalog, rows=100)
    silent = GroupMember(store_of(table), "billing", 0.1, None, PATIENCE_SECONDS)
    epochs = silent.join("earliest", "snapshot").epochs
    async with member(table) as successor:
        await take(successor, 50)

    for _ in range(2):  # the second time it holds the bucket again, under a new epoch
        silent.offer({store_of(table).definition.bucket_id(0, None): 10}, epochs)
        assert silent.flush().epochs[0] > epochs[0]
        assert committed(table) == {0: 50}


async def test_closing_a_stale_owner_raises_and_stores_nothing(catalog):
    table, disk = numbers(catalog, rows=100), StallingDisk()
    first = await member(seen_through(catalog, disk=disk), session_timeout=0.5).__aenter__()
    await first.poll(None, max_records=10)
    disk.stall()
    async with member(table) as second:
        await take(second, 50)
    disk.release()

    with pytest.raises(FencedError):
        await first.__aexit__(None, None, None)
    assert committed(table) == {0: 50}


async def test_a_handler_that_blocks_keeps_its_lease_among_clocks_that_disagree_by_hours(catalog):
    table, gained = numbers(catalog, rows=2), []
    async with member(seen_through(catalog, -5), session_timeout=2) as slow:
        await anext(slow)
        async with member(seen_through(catalog, 5), on_assign=gained.append):
            time.sleep(3)  # noqa: ASYNC251 - the handler blocks for longer than the session
            await slow.commit()
            assert (await anext(slow)).offset == 1
            assert (committed(table), gained) == ({0: 1}, [])


async def test_members_that_commit_every_record_do_not_starve_each_other(catalog):
    table, commits = numbers(catalog, buckets=4, rows=1000), [0] * 4

    async def commit_each(index):
        async with member(catalog.table("numbers"), buckets=[index]) as consumer:
            await everyone_is_in.wait()
            while max(commits) < 24:
                await anext(consumer)
                await consumer.commit()
                commits[index] += 1

    everyone_is_in = asyncio.Barrier(4)
    await asyncio.gather(*map(commit_each, range(4)))

    assert min(commits) >= 6
    assert committed(table) == dict(enumerate(commits))


async def test_a_hook_can_seek_before_the_first_record_and_commit_before_the_hand_over(any_catalog):
    table = numbers(any_catalog, buckets=2, rows=10)

    async def skip_ahead(buckets):
        for bucket in buckets:
            await first.seek(bucket, max(4, first.position(bucket)))

    first = member(table, auto_commit=False, on_assign=skip_ahead, on_revoke=lambda _: first.commit())
    async with first:
        assert by_bucket(await take(first, 12)) == {0: list(range(4, 10)), 1: list(range(4, 10))}
        await first.poll(0)
        async with member(table) as second:
            await until(lambda: second.assignment)
            assert second.position(*second.assignment) == 10


async def test_a_commit_in_a_hook_does_not_pass_a_record_that_is_still_being_handled(catalog):
    table = numbers(catalog, buckets=2)
    append(table, 5)

    async def commit(buckets):
        await asyncio.wait_for(first.commit(), PATIENCE_SECONDS)

    async def fail_after_a_hand_over():
        async with first:
            await take(first, 2)
            await anext(first)
            async with member(table) as second:
                await until(lambda: second.assignment)
                assert committed(table) == {0: 2}
            raise ZeroDivisionError

    first = member(table, auto_commit=False, on_revoke=commit)
    with pytest.raises(ZeroDivisionError):
        await fail_after_a_hand_over()
    assert committed(table) == {0: 2}


async def test_while_a_hook_runs_no_record_is_handed_out_and_a_close_waits_for_it(catalog):
    table, calls, may_end = numbers(catalog, buckets=2, rows=1), [], asyncio.Event()

    async def flush(buckets):
        calls.append("began")
        await may_end.wait()
        calls.append("ended")

    async with AsyncExitStack() as stack, member(table, on_revoke=flush) as first:
        second = await stack.enter_async_context(member(table))
        await until(lambda: calls)
        assert (len(await first.poll(0.05)), second.assignment) == (0, set())
        asyncio.get_running_loop().call_later(0.05, may_end.set)
    assert calls == ["began", "ended"] * 2


def failing_once():
    errors = [ZeroDivisionError()]

    async def hook(buckets):
        if errors:
            raise errors.pop()

    return hook


async def test_an_error_from_a_hook_is_raised_by_the_next_poll_and_the_group_goes_on(catalog):
    table = numbers(catalog, buckets=2, rows=1)
    async with member(table, on_revoke=failing_once()) as first, member(table) as second:
        assert by_bucket(await take(second, 1)) == {1: [0]}
        with pytest.raises(ZeroDivisionError):
            await first.poll(PATIENCE_SECONDS)
        assert by_bucket(await take(first, 1)) == {0: [0]}


async def test_an_error_from_a_hook_that_no_poll_has_raised_is_raised_by_the_close(catalog):
    table = numbers(catalog, buckets=2)

    async def hand_over_and_close():
        async with member(table, on_revoke=failing_once()), member(table) as second:
            await until(lambda: second.assignment)

    with pytest.raises(ZeroDivisionError):
        await hand_over_and_close()


@pytest.mark.parametrize("hook", ["on_assign", "on_revoke"])
async def test_a_member_whose_hook_fails_at_opening_or_closing_still_leaves(catalog, hook):
    table = numbers(catalog, buckets=2)
    with pytest.raises(ZeroDivisionError):
        async with member(table, **{hook: failing_once()}):
            pass
    async with member(table) as successor:
        assert successor.assignment == {0, 1}


async def test_hooks_of_a_consumer_without_an_id_hear_of_its_buckets(catalog):
    calls = []
    async with Consumer(numbers(catalog, buckets=2), on_assign=calls.append, on_revoke=calls.append):
        assert calls == [{0, 1}]
    assert calls == [{0, 1}, {0, 1}]


async def test_a_hooks_commit_leaves_out_what_the_loop_finished_while_the_hook_ran(catalog):
    table, has_begun, may_commit = numbers(catalog, buckets=2), asyncio.Event(), asyncio.Event()
    append(table, 5)

    async def flush(_):
        has_begun.set()
        await may_commit.wait()
        await first.commit()

    async with AsyncExitStack() as stack:
        first = await stack.enter_async_context(member(table, auto_commit=False, on_revoke=flush))
        stack.callback(may_commit.set)
        await take(first, 2)
        await take(first, 1)
        await stack.enter_async_context(member(table, buckets=[1]))
        await until(has_begun.is_set)
        assert not await first.poll(timeout=0)  # which finishes the third record
        may_commit.set()
        await until(lambda: first.assignment == {0})

        assert committed(table) == {0: 2}
