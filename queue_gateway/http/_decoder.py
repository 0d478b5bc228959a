"""From bodies to checked rows, off the event loop.

Converting columns costs nearly as much for 100 rows as for 1,000, so the small JSON bodies that have arrived
are converted together. If that fails, they are halved until the fault is with one request.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeAlias, TypeVar

import pyarrow as pa

from producers.parsing import leaf_count
from queue_async.group_commit import answer
from queue_async.threads import off_loop
from queue_gateway._appender import Appender
from queue_gateway.http._arrow_bodies import read_stream
from queue_gateway.http._errors import too_large
from queue_gateway.http._flat_json import read_flat
from queue_gateway.http._json_bodies import JsonRecords, parse_records, read_in_batches, to_columns
from queue_gateway.http._limits import MAX_DECODED_BYTES, MAX_RECORDS_PER_REQUEST, MAX_VALUES_PER_REQUEST
from queue_tables import QueueTablesError
from queue_tables.engine import row_kinds

_GROUP_BYTES = 2**20
_LARGE_BODIES_AT_ONCE = 2  # as Python objects, they take many times their size

T = TypeVar("T")
Decoded: TypeAlias = pa.Table | Exception


class _WaitingBody(NamedTuple):
    """A small JSON body that waits to be converted along with others."""

    appender: Appender
    body: bytes
    rows: asyncio.Future[pa.Table]


class Decoder:
    """A server's queue of request bodies to be turned into rows."""

    def __init__(self) -> None:
        self._waiting: deque[_WaitingBody] = deque()
        self._task: asyncio.Task[None] | None = None
        self._large = asyncio.Semaphore(_LARGE_BODIES_AT_ONCE)

    async def from_arrow(self, appender: Appender, body: bytes, limit_bytes: int) -> pa.Table:
        return await self._in_turn(partial(arrow_rows, appender, body, limit_bytes))

    async def from_json(self, appender: Appender, body: bytes) -> pa.Table:
        if len(body) > _GROUP_BYTES:
            return await self._in_turn(partial(json_rows, appender, body))
        waiting = _WaitingBody(appender, body, asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        self._task = self._task or asyncio.create_task(self._drain())
        return await waiting.rows

    async def _in_turn(self, work: Callable[[], T]) -> T:
        """Decode a large body, a few at a time. Its slot is held until the work ends, even if the client leaves."""

        def end_turn(finished: asyncio.Task[T]) -> None:
            self._large.release()
            if not finished.cancelled():
                finished.exception()  # or asyncio would log it

        await self._large.acquire()
        running = asyncio.create_task(off_loop(work))
        running.add_done_callback(end_turn)
        return await asyncio.shield(running)

    async def _drain(self) -> None:
        try:
            while self._waiting:
                groups, size_bytes, values = defaultdict[Appender, list[_WaitingBody]](list), 0, 0
                while self._waiting and size_bytes < _GROUP_BYTES and values < MAX_VALUES_PER_REQUEST:
                    waiting = self._waiting.popleft()
                    if not waiting.rows.done():
                        groups[waiting.appender].append(waiting)
                        size_bytes += len(waiting.body)
                        values += _most_values(waiting)
                for appender, group in groups.items():
                    await _decode_group(appender, group)
        finally:
            self._task = None


def arrow_rows(appender: Appender, body: bytes, limit_bytes: int) -> pa.Table:
    """An Arrow stream's rows. Blocks."""
    return _checked(appender, read_stream(body, limit_bytes, _max_records(appender)))


def json_rows(appender: Appender, body: bytes) -> pa.Table:
    """A JSON body's rows. Blocks."""
    if flat := _decode_flat(appender, [body]):
        return flat[0]
    batches = _within_limit(read_in_batches(body, appender.definition.visible, _max_records(appender)))
    if not batches:
        return pa.table({})
    return _checked(appender, pa.concat_tables(batches, promote_options="default"))


def _most_values(waiting: _WaitingBody) -> int:
    return (waiting.body.count(b"{") + waiting.body.count(b"null")) * leaf_count(waiting.appender.definition)


async def _decode_group(appender: Appender, group: list[_WaitingBody]) -> None:
    try:
        results = await off_loop(_decode, appender, [waiting.body for waiting in group])
    except Exception as error:  # noqa: BLE001 - handed to all who wait
        results = [error] * len(group)
    for waiting, result in zip(group, results, strict=True):
        answer(waiting.rows, result)


def _decode_flat(appender: Appender, bodies: Sequence[bytes]) -> list[pa.Table] | None:
    with suppress(QueueTablesError):
        if flat := read_flat(bodies, appender.definition.visible, _max_records(appender)):
            return _split(_checked(appender, flat[0]), flat[1])
    return None


def _decode(appender: Appender, bodies: Sequence[bytes]) -> list[Decoded]:
    if flat := _decode_flat(appender, bodies):
        return flat
    parsed = [_parsed(body, _max_records(appender)) for body in bodies]
    converted = iter(_convert_or_halve(appender, [one for one in parsed if isinstance(one, list)]))
    return [next(converted) if isinstance(one, list) else one for one in parsed]


def _parsed(body: bytes, max_records: int) -> JsonRecords | Exception:
    try:
        return parse_records(body, max_records)
    except Exception as error:  # noqa: BLE001 - raised to the one request that it is about
        return error


def _convert_or_halve(appender: Appender, bodies: Sequence[JsonRecords]) -> list[Decoded]:
    try:
        if len(bodies) < 2 or sum(map(len, bodies)) <= _max_records(appender):
            rows = _checked(appender, to_columns(bodies, appender.definition.visible))
            return _split(rows, [len(records) for records in bodies])
    except Exception as error:  # noqa: BLE001 - raised to the one request that it is about
        if len(bodies) < 2:
            return [error]
    half = len(bodies) // 2
    return _convert_or_halve(appender, bodies[:half]) + _convert_or_halve(appender, bodies[half:])


def _split(rows: pa.Table, counts: list[int]) -> list[pa.Table]:
    return [rows.slice(end - count, count) for end, count in zip(accumulate(counts), counts, strict=True)]


def _checked(appender: Appender, rows: pa.Table) -> pa.Table:
    if not appender.definition.has_row_kinds and row_kinds.KIND_COLUMN in rows.column_names:
        rows = _with_default_kind(rows)
    batches = _within_limit(appender.writer.stager.check_rows(rows))
    return pa.concat_tables(batches) if batches else rows


def _within_limit(tables: Iterable[pa.Table]) -> list[pa.Table]:
    batches, size_bytes = [], 0
    for batch in tables:
        batches.append(batch)
        if (size_bytes := size_bytes + batch.nbytes) > MAX_DECODED_BYTES:
            raise too_large(f"The records take more than {MAX_DECODED_BYTES:,} bytes in the table's types.")
    return batches


def _with_default_kind(rows: pa.Table) -> pa.Table:
    """Give `+I` to records without a `_kind`. Beside one that has it they get null, which would be refused."""
    index = rows.column_names.index(row_kinds.KIND_COLUMN)
    if not pa.types.is_string(rows.column(index).type):
        return rows
    return rows.set_column(index, row_kinds.KIND_COLUMN, rows.column(index).fill_null("+I"))


def _max_records(appender: Appender) -> int:
    return min(MAX_RECORDS_PER_REQUEST, MAX_VALUES_PER_REQUEST // len(appender.definition.visible))
