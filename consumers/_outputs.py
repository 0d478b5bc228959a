"""Where a transform's results go: to one table in a commit, or to several in a transaction."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from consumers._subscription import Subscription
from consumers._subscriptions import find_table
from queue_async.threads import commit_in_thread, in_thread
from queue_tables import CommitUnknownError, InvalidArgumentError, Table
from queue_tables.engine import (
    CommitDeadline,
    GroupMember,
    Offsets,
    SplitTransformWriter,
    Staged,
    TransformStep,
    TransformWriter,
    store_of,
)

# A commit that gives up by itself at the deadline knows the cause, so it gets a moment to report it.
_GRACE_SECONDS = 0.5
_TRANSACTION_STEPS = 3  # each of which has the timeout


class OneOutput:
    """The table of `into=table`."""

    has_state = False

    def __init__(
        self, subscription: Subscription, member: GroupMember, into: Table, *, add_columns: bool
    ) -> None:
        self.tables, self.store, self._timeout = [into], store_of(into), subscription.timeout
        self._writer = TransformWriter(
            subscription.store,
            member.consumer_id,
            member.membership.generation,
            self.store,
            adds_columns=add_columns,
        )

    async def stored_offsets(self) -> Offsets:
        return await in_thread(self.store, self._writer.stored_offsets, self._timeout)

    async def catch_up(self) -> None:
        pass

    async def commit(self, results: Any, step: TransformStep) -> None:
        staged = await in_thread(self.store, partial(self._stage, results), timeout=None)
        deadline = CommitDeadline(self.store, self._timeout)
        commit = partial(self._writer.commit_step, staged, step, deadline)
        await commit_in_thread(self.store, commit, deadline)

    async def close(self) -> None:
        pass

    def _stage(self, results: Any) -> Staged:
        if results is None:
            return Staged()
        stager, pieces = self._writer.check(results)
        return stager.stage(pieces)


class SeveralOutputs:
    """The tables of `into=[...]`. A primary-key table among them is state, which the function may read."""

    def __init__(
        self, subscription: Subscription, member: GroupMember, into: Sequence[Table], *, add_columns: bool
    ) -> None:
        stores = list(map(store_of, into))
        if not stores or len({table.location for table in into}) < len(stores):
            raise InvalidArgumentError("`into` must have at least one table, and none twice.")
        self.tables, self.store, self._timeout = list(into), stores[0], subscription.timeout
        self._writer = SplitTransformWriter(
            subscription.store,
            member.consumer_id,
            member.membership.generation,
            stores,
            self._timeout,
            adds_columns=add_columns,
        )
        self.has_state = self._writer.has_state

    async def stored_offsets(self) -> Offsets:
        return await in_thread(self.store, self._writer.stored_offsets, self._timeout)

    async def catch_up(self) -> None:
        """Bring the state up to date for a call of the function."""
        if self.has_state:
            await in_thread(self.store, self._writer.catch_up, self._timeout)

    async def commit(self, results: Any, step: TransformStep) -> None:
        def too_slow() -> CommitUnknownError:
            return CommitUnknownError(
                "The results may or may not be stored, as the store did not answer in time."
            )

        checked = await in_thread(
            self.store, partial(self._writer.checked, self._in_order(results)), timeout=None
        )
        commit = partial(self._writer.commit_results, checked, step)
        await in_thread(self.store, commit, _TRANSACTION_STEPS * self._timeout + _GRACE_SECONDS, too_slow)

    async def close(self) -> None:
        await in_thread(self.store, self._writer.close, self._timeout)

    def _in_order(self, results: Any) -> list[Any]:
        if not isinstance(results, Mapping | None):
            raise InvalidArgumentError(
                f"With a list as `into`, the function must return a dict of rows by table, not {results!r:.80}."
            )
        by_place: dict[int, Any] = {}
        for key, rows in (results or {}).items():
            if by_place.setdefault(self._place_of(key), rows) is not rows:
                raise InvalidArgumentError(f"The function has returned rows for {key!r} twice.")
        return list(map(by_place.get, range(len(self.tables))))

    def _place_of(self, key: object) -> int:
        if (place := find_table(self.tables, key)) is not None:
            return place
        names = ", ".join(table.name for table in self.tables)
        raise InvalidArgumentError(
            f"The function has returned rows for {key!r:.80}, but `into` has only {names}."
        )
