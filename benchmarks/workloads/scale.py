"""Each large case against a small case of the same work. The size is a percentage of the large cases.

One record at a time is sent, and awaited at every consumer of its table. Producers and consumers share a process,
but each opens the table for itself. Every bucket and partition holds rows before the clock starts.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from multiprocessing.connection import Connection
from statistics import median
from time import perf_counter, process_time
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import psutil
import pyarrow as pa

from benchmarks.children import child
from benchmarks.rows import BUCKETS, SCHEMA, Record, WrongRowsError, check_rows, make_rows
from benchmarks.systems import Place
from benchmarks.systems.ours import Ours
from benchmarks.timing import time_checked_receipt, time_sends
from benchmarks.workload import Comparison, Figures, Workload
from consumers import Consumer
from producers import Producer
from queue_tables import Catalog

_TRIPS = 200
_SETTLING_SECONDS = 60  # for the last cuts and merges, and for the polls to slow down
_IDLE_SECONDS = 30
_WAKING_SECONDS = 10
_RECEIPT_SECONDS = 120
_LARGE_RECORDS = 200
_SAME_WORK = 2  # the bound where the large case has no more to do than the small one


class _Topic(NamedTuple):
    producer: Producer
    consumers: list[Consumer]


def measure(place: Place, percent: int) -> Figures:
    def scaled(full: int) -> int:
        return max(2, full * percent // 100)

    def catalog(name: str) -> Catalog:
        return Catalog(place.inside(name).location)

    trips = scaled(_TRIPS)
    cases = {
        "8 buckets": asyncio.run(_buckets(catalog("few-buckets"), BUCKETS, trips)),
        "256 buckets": asyncio.run(_buckets(catalog("buckets"), scaled(256), trips)),
        "1 partition": asyncio.run(_partitions(catalog("partition"), 1, trips)),
        "1,000 partitions": asyncio.run(_partitions(catalog("partitions"), scaled(1000), trips)),
        "1 consumer": asyncio.run(_consumers(catalog("consumer"), 1, trips)),
        "50 consumers": asyncio.run(_consumers(catalog("consumers"), scaled(50), trips)),
        "1 kB records": _records(place.inside("small"), 1000 * scaled(_LARGE_RECORDS), 10),
        "1 MB records": _records(place.inside("large"), scaled(_LARGE_RECORDS), 10_000),
    }
    for case, count in {"1 table": 1, "200 tables": scaled(200)}.items():
        # A new process for each, since threads outlive the tables that started them.
        with child(_tables, place.inside(f"tables-{count}").location, count, trips, percent) as process:
            cases[case] = process.recv()
    return {f"{case}, {name}": figure for case, figures in cases.items() for name, figure in figures.items()}


async def _buckets(catalog: Catalog, count: int, trips: int) -> Figures:
    catalog.create_table("rows", SCHEMA, buckets=count, bucket_key="key").write(make_rows(10_000))
    async with _opened(catalog, ["rows"]) as topics:
        return await _time_trips(topics, make_rows(trips, seed=1).to_pylist())


async def _partitions(catalog: Catalog, count: int, trips: int) -> Figures:
    def spread(rows: pa.Table) -> pa.Table:
        return rows.append_column("part", pa.array(np.arange(len(rows)) % count))

    rows = spread(make_rows(10_000))
    catalog.create_table("rows", rows.schema, partition_by="part", bucket_key="key").write(rows)
    async with _opened(catalog, ["rows"]) as topics:
        return await _time_trips(topics, spread(make_rows(trips, seed=1)).to_pylist())


async def _consumers(catalog: Catalog, count: int, trips: int) -> Figures:
    catalog.create_table("rows", SCHEMA, buckets=BUCKETS, bucket_key="key")
    async with _opened(catalog, ["rows"], [f"reader-{n}" for n in range(count)]) as topics:
        return await _time_trips(topics, make_rows(trips).to_pylist())


async def _tables(_: Connection, warehouse: str, count: int, trips: int, percent: int) -> Figures:
    catalog, names = Catalog(warehouse), [f"rows_{n}" for n in range(count)]
    for name in names:
        catalog.create_table(name, SCHEMA, buckets=BUCKETS, bucket_key="key")
    async with _opened(catalog, names) as topics:
        await _time_trips(topics, make_rows(count).to_pylist())  # A table's first commit costs more.
        figures = await _time_trips(topics, make_rows(trips, seed=1).to_pylist())
        polls = [asyncio.create_task(topic.consumers[0].poll(None)) for topic in topics]
        await asyncio.sleep(_SETTLING_SECONDS * (percent / 100) ** 2)
        started, used = perf_counter(), process_time()
        await asyncio.sleep(_IDLE_SECONDS * (percent / 100) ** 2)
        figures["idle CPU"] = 100 * (process_time() - used) / (perf_counter() - started)
        process = psutil.Process()
        figures |= {"threads": process.num_threads(), "file descriptors": process.num_fds()}
        for poll in polls:
            poll.cancel()
        await asyncio.wait(polls)
    return figures | {"woken by file events": 100 * await _count_woken(warehouse, names) / count}


async def _count_woken(warehouse: str, names: list[str]) -> int:
    """How many consumers hear of another process's commit, when the poll behind file events is put off."""
    with patch("queue_tables.core.read.head_watcher.LOCAL_POLL_SECONDS", 3600):
        async with _opened(Catalog(warehouse), names) as topics:
            polls = [asyncio.create_task(topic.consumers[0].poll(None)) for topic in topics]
            with child(_write_to_each, warehouse, names) as writer:
                await asyncio.to_thread(writer.recv)
            woken, asleep = await asyncio.wait(polls, timeout=_WAKING_SECONDS)
            for poll in asleep:
                poll.cancel()
            await asyncio.wait(polls)
    for poll in woken:
        check_rows(poll.result().to_arrow(), make_rows(1))
    return len(woken)


async def _write_to_each(_: Connection, warehouse: str, names: list[str]) -> None:
    rows = make_rows(1)
    for name in names:
        Catalog(warehouse).table(name).write(rows)


def _records(place: Place, count: int, payloads_each: int) -> Figures:
    """Each record's payload is several of the usual ones, joined."""
    letters = make_rows(count * payloads_each)["payload"].chunk(0)
    offsets = letters.buffers()[1]
    joined = np.frombuffer(offsets, np.int32)[::payloads_each].copy()
    payloads = pa.StringArray.from_buffers(count, pa.py_buffer(joined), letters.buffers()[2])
    rows, ours = make_rows(count).set_column(2, "payload", payloads), Ours(place)
    ours.create()
    return {
        "send": rows.nbytes / 1e6 / asyncio.run(time_sends(ours, rows)),
        "receive": rows.nbytes / 1e6 / asyncio.run(time_checked_receipt(ours, rows)),
    }


@asynccontextmanager
async def _opened(
    catalog: Catalog, names: list[str], consumer_ids: list[str] | None = None
) -> AsyncIterator[list[_Topic]]:
    async with AsyncExitStack() as stack:
        enter, topics = stack.enter_async_context, []
        for name in names:
            consumers = [
                await enter(Consumer(catalog.table(name), one, start="latest"))
                for one in consumer_ids or [None]
            ]
            topics.append(_Topic(await enter(Producer(catalog.table(name))), consumers))
        yield topics


async def _time_trips(topics: list[_Topic], records: list[Record]) -> Figures:
    """Send to the tables in turn. Gives the median times to the acknowledgement and to the last receipt."""
    commits, receipts = [], []
    for n, record in enumerate(records):
        producer, consumers = topics[n % len(topics)]
        polls = asyncio.gather(*(consumer.poll(_RECEIPT_SECONDS) for consumer in consumers))
        started = perf_counter()
        await producer.send_and_wait(record)
        commits.append(perf_counter() - started)
        batches = await polls
        receipts.append(perf_counter() - started)
        if any([one.value for one in batch] != [record] for batch in batches):
            raise WrongRowsError(f"A consumer was not given record {n}, and that alone.")
    return {"commit": 1000 * median(commits), "receipt": 1000 * median(receipts)}


def _comparison(large: str, small: str, figure: str, unit: str, **bound: float) -> Comparison:
    return Comparison(
        f"Scale: {large}, {figure}", f"{large}, {figure}", unit, own=f"{small}, {figure}", **bound
    )


WORKLOAD = Workload(
    measure,
    size=100,
    tiny_size=2,
    comparisons=[
        *(
            _comparison(large, small, figure, "ms", at_most=_SAME_WORK)
            for large, small in [
                ("256 buckets", "8 buckets"),
                ("1,000 partitions", "1 partition"),
                ("200 tables", "1 table"),
            ]
            for figure in ("commit", "receipt")
        ),
        Comparison("Scale: 200 tables, threads", "200 tables, threads", "threads", at_most=40),
        _comparison("200 tables", "1 table", "file descriptors", "open", at_most=_SAME_WORK),
        Comparison("Scale: 200 tables, idle CPU", "200 tables, idle CPU", "% of a core", at_most=3),
        Comparison(
            "Scale: 200 tables, woken by file events", "200 tables, woken by file events", "%", at_least=100
        ),
        _comparison("50 consumers", "1 consumer", "commit", "ms", at_most=2),
        _comparison("50 consumers", "1 consumer", "receipt", "ms", at_most=5),
        _comparison("1 MB records", "1 kB records", "send", "MB/s"),
        _comparison("1 MB records", "1 kB records", "receive", "MB/s"),
    ],
    is_slow=True,
)
