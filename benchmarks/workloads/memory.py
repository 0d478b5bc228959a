"""Peak memory and time of each step over 20M rows against 2M, each in a new process.

Rows are made and checked a batch at a time, inside the clock. Every commit to the keyed table spans all of its
keys' range, so that merging on read and compacting have to interleave every run. The append table's producer leaves
next to nothing to compact, so that step has no target.
"""

import shutil
from multiprocessing.connection import Connection
from time import perf_counter

import numpy as np

from benchmarks.children import child
from benchmarks.footprint import peak_memory_bytes
from benchmarks.stream import Stream
from benchmarks.systems import Place
from benchmarks.systems.ours import Ours
from benchmarks.workload import Comparison, Figures, Workload
from consumers import Consumer
from producers import Producer
from queue_tables import Table

_GROWTH = 10
_BATCH_ROWS = 100_000
_STRIDE = 1_000_003  # a prime, so its multiples reach every id once
_STEPS = {"append": ["produce", "consume", "compact"], "keyed": ["produce", "consume", "merge", "compact"]}


def measure(place: Place, count: int) -> Figures:
    figures = {}
    for kind, steps in _STEPS.items():
        for size, rows in {"2M rows": count // _GROWTH, "20M rows": count}.items():
            inside = place.inside(kind)
            Ours(inside).create(keyed=kind == "keyed")
            for step in steps:
                with child(_run_step, inside, step, rows) as process:
                    seconds, peak_bytes = process.recv()
                if (kind, step) == ("keyed", "produce"):
                    _leave_work_to_do(Ours(inside).table(), rows)
                figures[f"{kind} {step}, time of {size}"] = seconds
                figures[f"{kind} {step}, peak of {size}"] = peak_bytes / 1e6
            _scan(Ours(inside).table(), rows)
            shutil.rmtree(inside.location)
    figures["highest peak"] = max(figure for name, figure in figures.items() if "peak" in name)
    return figures


async def _run_step(_: Connection, place: Place, step: str, count: int) -> tuple[float, int]:
    table, started = Ours(place).table(), perf_counter()
    match step:
        case "produce":
            await _produce(table, count)
        case "consume":
            await _consume(table, count)
        case "merge":
            _scan(table, count)
        case "compact":
            table.compact(full=True)
    return perf_counter() - started, peak_memory_bytes()


async def _produce(table: Table, count: int) -> None:
    stream, batch_rows = Stream(count), min(_BATCH_ROWS, count // 4)
    async with Producer(table) as producer:
        for start in range(0, count, batch_rows):
            numbers = np.arange(start, min(start + batch_rows, count))
            await producer.send_batch(stream.rows(numbers * _STRIDE % count))


def _leave_work_to_do(table: Table, count: int) -> None:
    """The producer's compactions may happen to leave nothing to merge, so its first batch is written again."""
    table.set_options({"write-only": True})
    table.write(Stream(count).rows(np.arange(min(_BATCH_ROWS, count // 4)) * _STRIDE % count))


async def _consume(table: Table, count: int) -> None:
    stream = Stream(count)
    async with Consumer(table, follow=False) as consumer:
        while batch := await consumer.poll(timeout=None, max_records=_BATCH_ROWS):
            stream.check(batch.to_arrow())
    stream.check_complete(count)


def _scan(table: Table, count: int) -> None:
    stream = Stream(count)
    for batch in table.scan():
        stream.check(batch)
    stream.check_complete(count)


WORKLOAD = Workload(
    measure,
    size=20_000_000,
    tiny_size=1000,
    comparisons=[
        *(
            Comparison(
                f"Memory, {kind} table: {step}, {figure}",
                f"{kind} {step}, {figure} of 20M rows",
                unit,
                own=f"{kind} {step}, {figure} of 2M rows",
                at_most=None if (kind, step) == ("append", "compact") else bound,
            )
            for kind, steps in _STEPS.items()
            for step in steps
            for figure, unit, bound in [("peak", "MB", 1.5), ("time", "s", 11)]
        ),
        Comparison("Memory: highest peak", "highest peak", "MB", at_most=1000),
    ],
    is_slow=True,
)
