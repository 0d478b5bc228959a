"""What differs between an append table and a primary-key table. Both kinds are in `queue_tables.kinds`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, Protocol

import pyarrow.compute as pc

from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.core.metadata.definition import Definition
from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.state import QueueState
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.read.row_source import RowSource
from queue_tables.core.read.scan import Scan
from queue_tables.core.write.placer import Placer
from queue_tables.core.write.staged import Staged
from queue_tables.core.write.staging import Stager
from queue_tables.format.manifest import DataFile
from queue_tables.format.snapshot import Snapshot


class Merger(Protocol):
    """Merges a table's files in three steps: plan, rewrite anywhere, commit. Plans and results can be pickled."""

    def plan(self, live: LiveFiles, *, full: bool, left_alone: Container[str] = ()) -> Sequence[Any]: ...

    def inputs(self, plan: Any) -> Sequence[DataFile]: ...

    def predates(self, plan: Any, state: QueueState) -> bool:
        """Whether a plan has work that was there as of an earlier state."""

    def rewrite(self, plan: Any, on_progress: Callable[[], None]) -> Any:
        """Raises MergeConflictError if the inputs have gone."""

    def commit(self, results: Sequence[Any]) -> None:
        """Swap the results in, or delete their files and raise."""

    def discard(self, results: Sequence[Any]) -> None: ...


class TableKind(ABC):
    """The operations that depend on a table's kind, for one view of the table. It is `store.kind`."""

    def __init__(self, store: TableStore) -> None:
        self.store = store

    @abstractmethod
    def stager(self) -> Stager: ...

    @abstractmethod
    def placer(self, staged: Staged, deadline: CommitDeadline) -> Placer: ...

    @abstractmethod
    def row_source(self, names: Sequence[str]) -> RowSource: ...

    @abstractmethod
    def scan(
        self, definition: Definition, columns: str | Iterable[str] | None, filter: pc.Expression | None
    ) -> Scan[Any]: ...

    @abstractmethod
    def merger(self) -> Merger: ...

    @abstractmethod
    def derived_state(self, snapshot: Snapshot) -> QueueState:
        """The state of a snapshot that has none of its own, because one of Paimon's writers made it."""
