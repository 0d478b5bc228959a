"""Turning a user's batch into a parcel, off the event loop."""

import asyncio
import os
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from producers._parcels import Parcel
from queue_async.threads import result_within
from queue_tables import DeadlineExceededError, StorageError
from queue_tables.core.write.routing import ANY_BUCKET
from queue_tables.core.write.staging import Staged, Stager, gathered, taken_up_to
from queue_tables.engine import Deadline, TableStore
from queue_tables.schema.adapting import Adapter


async def pack_batch(
    store: TableStore,
    adapter: Adapter,
    data: Any,
    kind: str,
    bucket: int | None,
    max_bytes: int,
    timeout: float,
) -> tuple[Parcel, int]:
    """The parcel and its number of rows. A batch over `max_bytes` is written to files as it is read."""

    def begin() -> tuple[Stager, Iterator[pa.Table], Iterator[pa.Table], int]:
        stager, conformed = adapter.conform(data, kind)
        if bucket is not None:
            stager.router.checked_bucket(bucket)
        pieces = (piece for piece in conformed if piece.num_rows)
        first, size_bytes = taken_up_to(pieces, max_bytes)
        return stager, pieces, first if size_bytes > max_bytes else iter([*map(_copied, first)]), size_bytes

    stager, pieces, first, size_bytes = await asyncio.wrap_future(store.runtime.submit(begin))
    if size_bytes > max_bytes:
        staged = await _stage(store, stager, gathered(chain(first, pieces)), bucket, timeout)
        return Parcel(staged=staged), staged.row_count
    if not (tables := list(first)):
        return Parcel(), 0
    batch = pa.concat_tables(tables)
    parcel = Parcel(
        stager, batch=batch, batch_bucket=ANY_BUCKET if bucket is None else bucket, size_bytes=size_bytes
    )
    return parcel, batch.num_rows


def _copied(rows: pa.Table) -> pa.Table:
    """Rows in memory of our own. The commit outlives a cancelled call, whose caller may then change theirs."""
    columns = (
        pa.chunked_array([pa.concat_arrays([chunk]) for chunk in column.chunks], column.type)
        for column in rows.columns
    )
    return pa.Table.from_arrays(list(columns), schema=rows.schema)


async def _stage(
    store: TableStore, stager: Stager, pieces: Iterator[pa.Table], bucket: int | None, timeout: float
) -> Staged:
    submit, staged, process_id = store.runtime.submit, Staged(), os.getpid()
    writing: Future[None] | None = None

    def too_slow() -> DeadlineExceededError:
        return DeadlineExceededError(
            f"The store of {store.name} did not take a batch's files within {timeout:g} s. "
            "Nothing of the batch was stored; send it again."
        )

    try:
        # The user's stream may take as long as it likes; the store may not.
        while (rows := await asyncio.wrap_future(submit(partial(next, pieces, None)))) is not None:
            writing = submit(partial(_write, store, stager, staged, rows, bucket, timeout))
            await result_within(writing, timeout, too_slow)
    except BaseException:
        if writing is not None and os.getpid() == process_id:  # a forked child leaves them to its parent
            # It may still be running, and would write files after they were deleted.
            writing.add_done_callback(lambda _: submit(partial(stager.discard, staged)))
        raise
    return staged


def _write(
    store: TableStore, stager: Stager, staged: Staged, rows: pa.Table, bucket: int | None, timeout: float
) -> None:
    deadline = Deadline(store.runtime, timeout)
    stager.add(staged, rows, None if bucket is None else np.full(rows.num_rows, bucket))
    while True:
        try:
            return stager.write_out(staged)
        except StorageError as error:
            if not error.retriable or not deadline.remaining:
                raise
            deadline.back_off()
