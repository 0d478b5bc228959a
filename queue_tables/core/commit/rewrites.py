"""Files that a commit writes while it looks at its parent: kept for its next attempt, and deleted if unused."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType
from typing import Any, Self, TypeVar, cast

from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.errors import CommitUnknownError

T = TypeVar("T")


class Rewrites:
    """The files that a commit's attempts have written, so that each is written once and none is left over.

    Put the commit in its `with` block, and the work on each draft in that of `attempt`.
    """

    def __init__(self, store: TableStore, deadline: CommitDeadline) -> None:
        self._store, self._deadline, self.keep_alive = store, deadline, deadline.keep_alive
        self._results: dict[Hashable, Any] = {}
        self._paths: dict[Hashable, list[str]] = {}
        self._in_use: set[Hashable] = set()
        self._always_in_use: set[Hashable] = set()
        self._current: list[str] = []
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        has_failed = isinstance(error, Exception) and not isinstance(error, CommitUnknownError)
        if self._paths and (error is None or has_failed):
            kept = set() if error else self._in_use | self._always_in_use
            self._store.storage.discard(
                [path for key in self._paths if key not in kept for path in self._paths[key]]
            )

    def attempt(self) -> AbstractContextManager[None]:
        self._in_use.clear()
        return self._deadline.working()

    def once(self, key: Hashable, write: Callable[[], T], *, keep: bool = False) -> T:
        """The result of `write` for these inputs. With `keep`, every attempt uses it."""
        if key not in self._results:
            self._current = self._paths.setdefault(key, [])
            with self._undo:
                self._results[key] = write()
                self._undo.pop_all()
        (self._always_in_use if keep else self._in_use).add(key)
        return cast(T, self._results[key])

    def wrote(self, paths: Iterable[str]) -> None:
        """Called from the `write` of `once`, with the files that it has made."""
        self._current.extend(paths)

    def on_failure(self, undo: Callable[[], None]) -> None:
        """Called from the `write` of `once`, with what to do if it then raises."""
        self._undo.callback(undo)
