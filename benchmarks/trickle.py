"""Records at a steady rate, from one process to another.

Records that fall due while a send is under way go together in the next, and their wait counts as latency.
Otherwise a slow system would be given less to do, and look faster for it. A Kafka client's send returns
at once, and the client batches by itself.
"""

import asyncio
import gc
from bisect import bisect_right
from multiprocessing.connection import Connection
from time import monotonic
from typing import NamedTuple

import numpy as np

from benchmarks.children import child
from benchmarks.rows import Record, check_rows, make_rows
from benchmarks.systems import Place

_WARM_UP_RECORDS = 5  # Both processes are new.

Span = tuple[float, float]


class Trickle(NamedTuple):
    latencies_ms: np.ndarray
    sends: list[Span]


def trickle(sender_place: Place, receiver_place: Place, count: int, per_second: int = 50) -> Trickle:
    total = _WARM_UP_RECORDS + count
    with (
        child(_receive, receiver_place, total) as receiver,
        child(_send, sender_place, total, per_second) as sender,
    ):
        sender.recv()
        receiver.recv()
        sender.send("the warm-up has arrived")
        sent_at, sends = sender.recv()
        received_at = receiver.recv()
    return Trickle(1000 * (received_at[_WARM_UP_RECORDS:] - sent_at), sends)


def latency_percentiles(place: Place, count: int, per_second: int = 50) -> dict[str, float]:
    """In milliseconds, through a new table or topic."""
    with place.queue().created():
        p50, p99 = np.percentile(trickle(place, place, count, per_second).latencies_ms, [50, 99])
    return {"p50": p50, "p99": p99}


async def _send(
    parent: Connection, place: Place, count: int, per_second: int
) -> tuple[np.ndarray, list[Span]]:
    records = make_rows(count).to_pylist()
    sent_at: list[float] = []
    sends = []
    async with place.queue().sending() as send:
        for record in records[:_WARM_UP_RECORDS]:
            await send([record])
        records = records[_WARM_UP_RECORDS:]
        due_after = (np.arange(1, len(records) + 1) / per_second).tolist()
        gc.freeze()  # Or each full collection would walk the input.
        parent.send("warm")
        await asyncio.to_thread(parent.recv)
        origin = monotonic()
        while (first := len(sent_at)) < len(records):
            if overdue := due_after[first : bisect_right(due_after, monotonic() - origin)]:
                sent_at += [origin + seconds for seconds in overdue]
            else:
                await asyncio.sleep(origin + due_after[first] - monotonic())
                now = monotonic()  # A late timer is not the system's fault.
                sent_at += [now] * max(1, bisect_right(due_after, now - origin) - first)
            started = monotonic()
            await send(records[first : len(sent_at)])
            sends.append((started, monotonic()))
    return np.array(sent_at), sends


async def _receive(parent: Connection, place: Place, count: int) -> np.ndarray:
    """Returns when each record arrived, in the order of their ids."""

    def take(record: Record) -> None:
        received_at.append(monotonic())
        records.append(record)
        if len(records) == _WARM_UP_RECORDS:
            parent.send("warm")

    records: list[Record] = []
    received_at: list[float] = []
    async with place.queue().receiving() as receive:
        await receive(count, take)
    check_rows(records, make_rows(count))
    return np.array(received_at)[np.argsort([int(record["id"]) for record in records])]
