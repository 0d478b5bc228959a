"""The acknowledgements of single records, which are made only for those who ask.

A future and an Ack for every record would take a third of a send's time, mostly in the garbage collector.
"""

import asyncio
from collections.abc import Callable, Generator
from contextvars import Context
from typing import Any

from producers._acks import Ack
from queue_tables import QueueTablesError

_new_ack: Any = tuple.__new__  # several times faster than calling the class


class Places:
    """Where a parcel's records were stored, by record."""

    __slots__ = ("buckets", "offsets", "partitions", "snapshot")

    def __init__(
        self, partitions: list[dict[str, Any]], buckets: list[int], offsets: list[int | None], snapshot: int
    ) -> None:
        self.partitions, self.buckets, self.offsets, self.snapshot = partitions, buckets, offsets, snapshot


class Outcome:
    """What becomes of one parcel's records."""

    __slots__ = ("_error", "_loop", "futures", "places")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._error: QueueTablesError | None = None
        self.places: Places | None = None
        self.futures: dict[int, asyncio.Future[Ack]] = {}  # by record

    @property
    def is_settled(self) -> bool:
        return self.places is not None or self._error is not None

    def settle(self, result: Places | QueueTablesError) -> None:
        if not self.is_settled:
            self.places, self._error = (result, None) if isinstance(result, Places) else (None, result)
            for index in sorted(self.futures):
                self._tell(index)

    def leave_to_parent(self, error: QueueTablesError) -> None:
        """In a forked child, which will never hear the result. The futures belong to the parent's event loop."""
        if not self.is_settled:
            self._error, self.futures = error, {}

    def refuse(self, index: int, error: QueueTablesError) -> bool:
        """Fail one record, ahead of the others' result. True if someone was waiting to hear of it."""
        is_asked, future = index in self.futures, self.future(index)
        if future.done():
            return False
        future.set_exception(error)
        future.exception()
        return is_asked

    def future(self, index: int) -> asyncio.Future[Ack]:
        if index not in self.futures:
            self.futures[index] = self._loop.create_future()
            self._tell(index)
        return self.futures[index]

    def _tell(self, index: int) -> None:
        future = self.futures[index]
        if self.places is not None and not future.done():
            at = self.places
            future.set_result(Ack(at.partitions[index], at.buckets[index], at.offsets[index], at.snapshot))
        elif self._error is not None and not future.done():
            future.set_exception(self._error)
            future.exception()  # `flush` and closing report it, so asyncio need not log it per record


class PendingAck:
    """Await it for a record's `Ack`. It has a future's methods, and asyncio's functions take it as one.

    Cancelling it does not take the record back.
    """

    __slots__ = ("_index", "_outcome")
    _index: int
    _outcome: Outcome
    _asyncio_future_blocking = False  # what `asyncio.isfuture` looks for

    def __await__(self) -> Generator[Any, None, Ack]:
        index, outcome = self._index, self._outcome
        places = outcome.places
        if places is None or index in outcome.futures:
            return (yield from outcome.future(index))
        ack: Ack = _new_ack(
            Ack, (places.partitions[index], places.buckets[index], places.offsets[index], places.snapshot)
        )
        return ack

    def __repr__(self) -> str:
        return f"<PendingAck {'done' if self.done() else 'pending'}>"

    def done(self) -> bool:
        return self._outcome.is_settled or self.cancelled()

    def result(self) -> Ack:
        return self._future().result()

    def exception(self) -> BaseException | None:
        return self._future().exception()

    def cancel(self, msg: Any = None) -> bool:
        return self._future().cancel(msg)

    def cancelled(self) -> bool:
        return self._index in self._outcome.futures and self._future().cancelled()

    def add_done_callback(
        self, callback: Callable[["PendingAck"], object], *, context: Context | None = None
    ) -> None:
        self._future().add_done_callback(_Callback(callback, self), context=context)

    def remove_done_callback(self, callback: Callable[["PendingAck"], object]) -> int:
        return self._future().remove_done_callback(_Callback(callback, self))

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._future().get_loop()

    def _make_cancelled_error(self) -> asyncio.CancelledError:
        """`asyncio.gather` asks a cancelled future for this, or for `_cancel_message`."""
        return asyncio.CancelledError()

    _cancel_message = None

    def _future(self) -> asyncio.Future[Ack]:
        return self._outcome.future(self._index)


class _Callback:
    """Gives a callback what it was added to, rather than the future behind that."""

    def __init__(self, function: Callable[[PendingAck], object], pending: PendingAck) -> None:
        self._function, self._pending = function, pending

    def __call__(self, _: object) -> None:
        self._function(self._pending)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Callback) and self._function == other._function
