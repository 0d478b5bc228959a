import asyncio
import weakref
from contextlib import asynccontextmanager
from pathlib import Path

import pyarrow as pa
import pytest

from queue_gateway import _feed, _tables
from queue_gateway._errors import TooManyTablesError
from queue_gateway._feed import Feed, FeedBudget
from queue_gateway._maintenance import round_seconds, visit_every_table
from queue_gateway._tables import ServedTables
from queue_tables import NotFoundError
from queue_tables.core.read import head_watcher
from queue_tables.engine import Maintenance, TableWriter
from queue_tables.runtime import Runtime
from queue_tables.table import store_of
from tests.producers.faults import until
from tests.queue_gateway.http.client import ORDERS, RECORDS, ids_in, rows, stored_ids, submit_records


@asynccontextmanager
async def served_tables(catalog, **settings):
    tables = ServedTables(catalog, **settings)
    try:
        yield tables
    finally:
        await tables.close()


def lack_threads(*_):
    raise RuntimeError("can't start new thread")


async def test_many_waiters_share_one_watcher_and_one_read(catalog, orders, monkeypatch):
    async with served_tables(catalog) as tables:
        feed, storage, watches = (
            await tables.feed("orders"),
            store_of(await tables.table("orders")).storage,
            [],
        )
        watch = storage.watch
        monkeypatch.setattr(storage, "watch", lambda *given: watches.append(given) or watch(*given))
        waiting = asyncio.gather(*[feed.after(0, 60) for _ in range(200)])
        await until(lambda: watches)

        orders.write(rows(1, 2))
        batches = await asyncio.gather(*[feed.read(head, *head.ends(), 0) for head in await waiting])

    assert [folder for folder, *_ in watches] == ["snapshot", store_of(orders).journal.folder]
    assert (len(set(batches)), len(batches[0].batch.rows)) == (1, 2)


async def test_a_wait_holds_no_thread_and_a_file_event_ends_it(catalog, orders, monkeypatch):
    feed, jobs, submit = Feed(store_of(catalog.table("orders")), FeedBudget()), [], Runtime.submit
    await feed.latest()
    monkeypatch.setattr(head_watcher, "LOCAL_POLL_SECONDS", 3600)
    monkeypatch.setattr(Runtime, "submit", lambda *given: jobs.append(submit(*given)) or jobs[-1])
    waiting = asyncio.create_task(feed.after(0, 60))
    await until(lambda: jobs and all(job.done() for job in jobs))

    orders.write(rows(1))

    assert (await waiting).snapshot_id == 1
    await feed.close()


async def test_batches_beyond_the_budget_are_dropped_and_read_again(orders):
    feed, batches = Feed(store_of(orders), FeedBudget(40_000)), []
    for offset in range(5):
        orders.write(rows(offset))
        head = await feed.latest()
        batches.append(await feed.read(head, *head.ends(), offset))

    kept = [feed.cached(head, *head.ends(), offset) for offset in range(5)]

    assert kept == [None, None, None, *batches[3:]]
    assert (await feed.read(head, *head.ends(), 0)).batch.rows["id"][0].as_py() == 0


async def test_a_batch_that_nobody_reads_leaves_the_cache(orders, monkeypatch):
    monkeypatch.setattr(_feed, "UNUSED_SECONDS", 0.01)
    feed = Feed(store_of(orders), FeedBudget())
    for offset in range(2):  # the second comes to a cache that has been empty
        orders.write(rows(offset))
        head = await feed.latest()
        batch = weakref.ref(await feed.read(head, *head.ends(), offset))

        await until(lambda batch=batch: batch() is None)

        assert feed.cached(head, *head.ends(), offset) is None


async def test_only_so_many_tables_stay_open_and_one_that_was_closed_still_works(catalog):
    names = [catalog.create_table(name, {"id": int}).name for name in "abc"]
    async with served_tables(catalog, max_open=2) as tables:
        first, *_ = [await tables.feed(name) for name in names]
        catalog.table("a").write(rows(1))

        assert ((await first.latest()).snapshot_id, list(tables.open_names)) == (1, names[1:])


async def test_no_table_that_is_followed_or_written_is_closed_for_another(catalog):
    names = [catalog.create_table(name, {"id": int}).name for name in "abc"]
    async with served_tables(catalog, max_open=2) as tables:
        followed, _ = await tables.latest("a")
        followed.follow()
        async with tables.appender("b"):
            with pytest.raises(TooManyTablesError, match="2 tables"):
                await tables.table("c")

        await tables.table("c")

        assert list(tables.open_names) == names[::2]


async def test_requests_keep_their_order_while_other_tables_crowd_theirs_out(catalog, orders, disk):
    async def open_others():
        for name in others:
            await tables.table(name)

    others = [catalog.create_table(name, {"id": int}).name for name in "abc"]
    async with served_tables(catalog, max_open=2) as tables:
        with disk.hanging("link", "/journal/") as fault:
            async with tables.appender("orders") as first:
                await open_others()
                answers = [submit_records(first, rows(1))]
            await fault.reached()
            await open_others()
            async with tables.appender("orders") as second:
                answers.append(submit_records(second, rows(2)))
        await asyncio.gather(*answers)
        await open_others()

        assert (second, stored_ids(orders), list(tables.open_names)) == (first, [1, 2], others[1:])


async def test_a_table_that_is_created_while_maintenance_lists_the_others_keeps_its_appender(
    catalog, orders, monkeypatch
):
    async with served_tables(catalog) as tables, tables.appender("orders") as first:
        monkeypatch.setattr(catalog, "tables", list)

        await visit_every_table(tables)

        async with tables.appender("orders") as second:
            assert second is first


@pytest.mark.parametrize("step", ["watch", "poll"])
async def test_a_watcher_that_fails_tells_its_waiters_and_is_started_again(orders, monkeypatch, step):
    store = store_of(orders)
    feed = Feed(store, FeedBudget())
    with monkeypatch.context() as patch:
        patch.setattr(store.storage if step == "watch" else store.snapshots, step, lack_threads)
        with pytest.raises(RuntimeError, match="new thread"):
            await feed.after(0, 60)

    orders.write(rows(1))

    assert (await feed.after(0, 60)).snapshot_id == 1
    await feed.close()


async def test_maintenance_goes_on_after_any_failure(catalog, monkeypatch, caplog):
    names, visited = [catalog.create_table(name, {"id": int}).name for name in "ab"], []
    monkeypatch.setattr(catalog, "table", lambda name: visited.append(name) or lack_threads())
    async with served_tables(catalog) as tables:
        await visit_every_table(tables)
        monkeypatch.setattr(catalog, "tables", lack_threads)
        await visit_every_table(tables)

    assert (visited, [record.levelname for record in caplog.records]) == (names, ["ERROR"] * 3)


@pytest.fixture
def maintenance_threads(monkeypatch):
    """Those that have been started."""
    started, in_background = [], Maintenance.in_background

    def noted(maintenance):
        started.append(in_background(maintenance))
        return started[-1]

    monkeypatch.setattr(Maintenance, "in_background", noted)
    return started


async def test_maintenance_that_cannot_start_fails_no_request_and_starts_later(
    api, orders, monkeypatch, maintenance_threads
):
    with monkeypatch.context() as patch:
        patch.setattr(Maintenance, "in_background", lack_threads)
        assert (await api.post(RECORDS, rows(1))).status == (await api.get(RECORDS)).status == 200

    await api.post(RECORDS, rows(2))

    assert len(maintenance_threads) == 1


async def test_maintenance_ends_with_a_cut_when_writes_do_and_starts_again_with_the_next(
    api, orders, monkeypatch, maintenance_threads
):
    monkeypatch.setattr(_tables, "QUIET_SECONDS", 0.05)
    await api.get(RECORDS)
    assert maintenance_threads == []

    for count in (1, 2):
        await api.post(RECORDS, rows(count))
        await until(lambda: not api.tables.is_maintained(orders.name))

        assert len(maintenance_threads) == len(orders.snapshots()) == count


async def test_a_round_writes_nothing_in_a_table_that_needs_nothing(api, orders):
    def files():
        return {path: path.stat().st_ino for path in Path(orders.location).rglob("*")}

    orders.write(rows(1))
    before = files()

    await visit_every_table(api.tables)

    assert files() == before


def test_more_tables_do_not_make_the_rounds_dearer_on_an_object_store():
    assert len({count / round_seconds(count, is_remote=True) for count in (20, 200, 2000)}) == 1


async def test_a_table_that_another_process_replaces_is_opened_again(api, catalog, orders):
    await api.post(RECORDS, rows(1))
    catalog.drop_table("orders")
    catalog.create_table("orders", {"id": int, "new": str})

    assert (await api.post(RECORDS, rows(2)))["offsets"] == [0]
    assert ids_in(await api.get(RECORDS)) == [2]
    catalog.drop_table("orders")
    with pytest.raises(NotFoundError):
        await api.tables.table("orders", fresh=True)


async def test_a_table_that_paimon_writes_is_read_but_not_maintained(
    api, catalog, pypaimon, maintenance_threads
):
    pypaimon.write(f"{catalog.location}/default.db/orders", pa.table({"id": [1]}))

    assert (await api.get(ORDERS))["rows"] == 1
    assert maintenance_threads == []


async def test_a_served_table_is_merged_in_the_background(api, orders):
    for number in range(40):
        posted = await api.post(RECORDS, rows(number))
        orders.read(snapshot=posted["snapshot_id"])  # which cuts it

    await until(lambda: "COMPACT" in orders.snapshots()["kind"].to_pylist())

    assert ids_in(await api.get(RECORDS)) == list(range(40))


async def test_tables_that_nobody_asks_for_are_maintained_and_dropped_ones_let_go(api, catalog, orders):
    writer = TableWriter(store_of(orders))  # which does no maintenance
    for number in range(40):
        writer.append(writer.stager.stage(writer.stager.check_rows(rows(number))))
    await api.tables.table(catalog.create_table("gone", {"id": int}).name)
    catalog.drop_table("gone")

    await visit_every_table(api.tables)

    assert (len(orders.files()) < 10, list(api.tables.open_names)) == (True, [])
