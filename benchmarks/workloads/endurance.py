"""A producer and a consumer in two processes, at full rate for ten minutes. The size is in milliseconds.

Files pile up until the first snapshots expire, after five minutes. So the last 90 seconds are compared with the 90
that start half a minute after that. The producer sends records one by one, and waits for each 10,000 to be
acknowledged. Latency is from the first send of such a round to its last receipt.

Another consumer ID stands still throughout, and must keep every row from retention. Its pin has a low bound, as it
would take hours to reach the default one.
"""

import asyncio
from itertools import count
from multiprocessing.connection import Connection
from time import monotonic
from typing import ClassVar

import numpy as np
import psutil

from benchmarks.children import child
from benchmarks.footprint import file_count
from benchmarks.rows import WrongRowsError
from benchmarks.stream import Stream
from benchmarks.systems import Place
from benchmarks.systems.ours import Ours
from benchmarks.workload import Comparison, Figures, Workload
from consumers import Consumer

_ROUND_ROWS = 10_000
_DISTINCT_ROWS = 20 * _ROUND_ROWS
_PERIODS = {"at the end": (0.85, 1.0), "once snapshots expire": (0.55, 0.7)}  # as parts of the run
_SAMPLES = 100
_FLAT = 1.2

Series = list[tuple[float, float]]
"""Times, each with the value at that time."""


class _Retaining(Ours):
    options: ClassVar[dict[str, str]] = {"queue.retention-size": "1 gb", "queue.max-pinned-snapshots": "100"}


def measure(place: Place, milliseconds: int) -> Figures:
    _Retaining(place).create()
    Ours(place).table().reset_consumer("stopped", "earliest", create=True)
    seconds = milliseconds / 1000
    with child(_consume, place) as consumer, child(_produce, place) as producer:
        processes = {"consumer": psutil.Process(consumer.recv()), "producer": psutil.Process(producer.recv())}
        producer.send("start")
        started = monotonic()
        series = _watch(place, processes, started + seconds * np.linspace(0, 1, _SAMPLES), producer)
        producer.send("stop")
        sent_at = np.array(producer.recv())
        consumer.send(len(sent_at) * _ROUND_ROWS)
        received_at = np.array(consumer.recv())
    if sum(map(len, Ours(place).table().scan(columns=["id"]))) != len(sent_at) * _ROUND_ROWS:
        raise WrongRowsError("The stopped consumer ID has lost rows.")
    series["latency"] = list(zip(sent_at, 1000 * (received_at - sent_at), strict=True))
    series["round"] = list(zip(sent_at, np.diff(sent_at), strict=False))
    figures = {}
    for period, parts in _PERIODS.items():
        within = {name: _between(one, *(started + seconds * np.array(parts))) for name, one in series.items()}
        for name in ("producer memory", "consumer memory", "files"):
            figures[f"{name} {period}"] = np.mean(within[name])
        for percentile in (50, 99):
            figures[f"latency p{percentile} {period}"] = np.percentile(within["latency"], percentile)
        figures[f"rate {period}"] = _ROUND_ROWS / np.mean(within["round"])
    return figures


def _watch(
    place: Place, processes: dict[str, psutil.Process], times: np.ndarray, producer: Connection
) -> dict[str, Series]:
    series: dict[str, Series] = {}
    for time in times:
        if producer.poll(max(0, time - monotonic())):
            raise ChildProcessError("The producer ended early.")
        sample = {f"{name} memory": one.memory_info().rss / 1e6 for name, one in processes.items()}
        for name, value in {**sample, "files": file_count(place.location)}.items():
            series.setdefault(name, []).append((time, value))
    return series


def _between(series: Series, start: float, end: float) -> np.ndarray:
    """The values from the one in force at `start`, so that a stall does not leave a period empty."""
    times, values = np.array(series).T
    first, last = np.searchsorted(times, [start, end], side="right")
    return values[max(0, first - 1) : max(1, last)]


async def _produce(parent: Connection, place: Place) -> list[float]:
    """Returns when each round started."""
    pattern = Stream(_DISTINCT_ROWS).rows(np.arange(_DISTINCT_ROWS)).to_pylist()
    sent_at: list[float] = []
    async with Ours(place).sending() as send:
        parent.send(psutil.Process().pid)
        await asyncio.to_thread(parent.recv)
        for first in count(0, _ROUND_ROWS):
            if len(sent_at) > 1 and parent.poll():
                break
            records = [{**pattern[n % _DISTINCT_ROWS], "id": n} for n in range(first, first + _ROUND_ROWS)]
            sent_at.append(monotonic())
            await send(records)
    return sent_at


async def _consume(parent: Connection, place: Place) -> list[float]:
    """Returns when the last record of each round arrived."""
    stream, total = Stream(_DISTINCT_ROWS), None
    received_at: dict[int, float] = {}
    async with Consumer(Ours(place).table(), consumer_id="endurance") as consumer:
        parent.send(psutil.Process().pid)
        while total is None or stream.checked < total:
            if batch := await consumer.poll(timeout=0.1, max_records=10 * _ROUND_ROWS):
                now, rows = monotonic(), batch.to_arrow()
                received_at |= dict.fromkeys(np.unique(rows["id"].to_numpy() // _ROUND_ROWS).tolist(), now)
                stream.check(rows)
            if parent.poll():
                total = parent.recv()
    stream.check_complete(total)
    return [received_at[n] for n in range(len(received_at))]


def _comparison(name: str, unit: str, **bound: float) -> Comparison:
    late, early = (f"{name} {period}" for period in _PERIODS)
    return Comparison(f"Endurance: {name}", late, unit, own=early, **bound)


WORKLOAD = Workload(
    measure,
    size=600_000,
    tiny_size=500,
    comparisons=[
        _comparison("producer memory", "MB", at_most=_FLAT),
        _comparison("consumer memory", "MB", at_most=_FLAT),
        _comparison("files", "files", at_most=_FLAT),
        _comparison("latency p50", "ms", at_most=_FLAT),
        _comparison("latency p99", "ms", at_most=1.5),
        _comparison("rate", "rows/s", at_least=0.8),
    ],
    is_slow=True,
)
