"""Committing staged rows as one source of the table's watermark, and under a name if it has one."""

from collections.abc import Callable
from typing import Any

from queue_tables.core.commit.draft import Draft
from queue_tables.core.commit.protocol import CommitDeadline, Committed, commit, commit_plan
from queue_tables.core.metadata.state import ProducerState
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.metadata.watermarks import highest, watermark_as_of
from queue_tables.core.write.restaging import needs_restaging, restaged
from queue_tables.core.write.staging import Staged, Stager
from queue_tables.errors import CommitUnknownError, FencedError, QueueTablesError
from queue_tables.forks import after_fork


class _OutdatedError(QueueTablesError):
    def __init__(self) -> None:
        super().__init__("The table's schema changed meanwhile.")


class Writer:
    """What a producer, `Table.write`, a transaction and a Spark sink all commit through.

    With a `name`, each commit also records a marker under that name. After `claim`, only this instance can.
    """

    def __init__(
        self, store: TableStore, name: str | None = None, *, follows_event_time: bool = True
    ) -> None:
        self.store, self.name = store, name
        self.stager = store.frozen().kind.stager()
        self._token = store.runtime.token()
        self._follows_event_time = follows_event_time
        self._has_claimed = False
        self._raised_ms: int | None = None  # by hand, since the last commit
        self._reported: tuple[int, int | None] = 0, None  # that commit's id, and the watermark in it
        self.mark = ProducerState(owner="")  # what has been committed under the name
        after_fork(self._become_another)

    @property
    def watermark_ms(self) -> int | None:
        return highest(self._reported[1], self._raised_ms)

    def follow_schema(self) -> Stager:
        """Stage under the newest definition that is known, from now on. Makes no request."""
        if self.stager.definition is not self.store.schemas.definition:
            self.stager = self.store.frozen().kind.stager()
        return self.stager

    def claim(self, deadline: CommitDeadline) -> None:
        """Fence every earlier holder of the name. What they had committed by then is final."""

        def take_over(draft: Draft) -> ProducerState:
            mark = self.mark_in(draft)._replace(owner=self._token)
            draft.editor.put("producers", self.name, mark)
            return mark

        self.mark = commit(self.store, take_over, deadline).result
        self._has_claimed = True

    def mark_in(self, draft: Draft) -> ProducerState:
        return draft.state.producers.get(self.name or "", ProducerState(owner=""))

    def raise_watermark(self, watermark_ms: int | None) -> None:
        """Takes effect with the next commit."""
        self._raised_ms = highest(self._raised_ms, watermark_ms)

    def commit(
        self,
        staged: Staged,
        deadline: CommitDeadline,
        *,
        prepare: Callable[[Draft], Any] | None = None,
        is_last: bool = False,
    ) -> Committed[list[int]]:
        """Append the staged files, and return the first offset of each.

        `prepare` runs first on every attempt. It may change the draft or raise to call the commit off, and
        what it returns, unless None, becomes the name's marker. After `is_last` this writer no longer holds
        the table's watermark back. If the commit fails for certain, the staged files are deleted.
        """
        stager, started = self.stager, self.store.runtime.monotonic()
        placing = stager.placing(staged, deadline)

        def build(draft: Draft) -> tuple[list[int], ProducerState, int | None]:
            self._check_not_fenced(draft)
            is_stale = stager.definition is not draft.definition and draft.definition.is_keyed
            if is_stale or needs_restaging(self.store, staged, draft.definition):
                raise _OutdatedError
            marker = prepare(draft) if prepare else None
            watermark_ms = self._watermark_in(draft, staged)
            self._note_commit(draft, staged, marker, watermark_ms, is_last=is_last)
            return placing.place(draft), self.mark_in(draft), watermark_ms

        def plan(head: Any) -> Any:
            draft = Draft(self.store, head)
            result = build(draft)
            return draft.finish(), result

        while True:
            try:
                try:
                    _, snapshot_id, (starts, self.mark, reported_ms) = commit_plan(
                        self.store, plan, deadline, staged.unwritten
                    )
                except _OutdatedError:
                    stager = self.store.frozen().kind.stager()
                    with deadline.working():
                        fresh = restaged(self.store.frozen(stager.definition), stager, staged)
                    placing.clean_up(is_committed=False)
                    vars(staged).update(vars(fresh))  # the caller reads its rows' places from it
                    placing = stager.placing(staged, deadline)
                    continue
            except CommitUnknownError:
                raise
            except QueueTablesError as error:
                if placing.recover(error):
                    continue
                placing.clean_up(is_committed=False)
                raise
            self.store.schemas.confirm(started)  # the new snapshot is built on every change before it
            self._raised_ms, self._reported = None, (snapshot_id, reported_ms)
            placing.clean_up(is_committed=True)
            return Committed(snapshot_id, snapshot_id, starts)

    def _become_another(self) -> None:
        """In a forked child: it has a watermark of its own, and is fenced until it claims the name itself."""
        self._token = self.store.runtime.token()

    def _note_commit(
        self, draft: Draft, staged: Staged, marker: Any, watermark_ms: int | None, *, is_last: bool
    ) -> None:
        if self.name is not None:
            self._record_under_name(draft, staged.row_count, marker)
        if watermark_ms is not None:
            draft.report_watermark(self.name or self._token, watermark_ms, is_closing=is_last)
        if late := staged.rows_behind(draft.watermark):
            draft.editor.raise_counter("late_rows", draft.state.late_rows + late)

    def _watermark_in(self, draft: Draft, staged: Staged) -> int | None:
        """What this writer reported before a reset of the table's watermark no longer counts."""
        event_ms = staged.max_event_ms if self._follows_event_time else None
        if event_ms is not None:  # the clock may have been corrected since the rows were staged
            delay_ms = draft.definition.options.watermark_delay_ms
            event_ms = event_ms - delay_ms if event_ms <= draft.most_event_ms else None
        return highest(watermark_as_of(draft.state, *self._reported), self._raised_ms, event_ms)

    def _check_not_fenced(self, draft: Draft) -> None:
        if self._has_claimed and self.mark_in(draft).owner != self._token:
            raise FencedError(
                f"A newer producer has taken the producer ID {self.name!r} of table {self.store.name}, or the ID "
                "was deleted. Stop this one; its waiting records were not stored."
            )

    def _record_under_name(self, draft: Draft, rows: int, marker: Any) -> None:
        last = self.mark_in(draft)
        marker = last.marker if marker is None else marker
        draft.editor.put(
            "producers", self.name, ProducerState(last.owner, draft.id, last.rows + rows, marker)
        )
