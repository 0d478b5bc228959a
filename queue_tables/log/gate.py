"""The folder that every commit lists: the expiry boundary, and the tickets of waiting writers.

Snapshots below the boundary may have been deleted, so such an id can be created again by a writer that
slept. Expiry publishes the boundary before it deletes; whoever writes or reads a snapshot looks afterwards.
The boundary is the highest number among the file names, so a slow expirer cannot move it back. Before the
boundary comes an intent, which tells whoever pins a snapshot just then that the expirer may not see the pin.

Tickets share the folder so that a writer learns of them with no further request. They only make commits
fair: nothing is lost if one is ignored. On an object store the table's identity is here too, as a file's name, so
that the same listing shows that the table has not been dropped.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from queue_tables.errors import StorageError
from queue_tables.runtime import Deadline
from queue_tables.storage import Storage

_FOLDER = "queue/gate"
_BOUNDARY = re.compile(r"v1-boundary-(\d+)")
_IDENTITY = "v1-table-"
_INTENT = re.compile(r"v1-intent-(\d+)")
_TICKET = re.compile(r"v1-ticket-(\d+)-\w+")


class Gate:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._tickets: list[tuple[int, str]] = []
        self._poll_seconds, self._patience_seconds = (0.02, 3.0) if storage.remote else (0.0003, 0.5)
        self.identities: set[str] = set()  # as last seen
        self.boundary = self.intent = 0  # as last seen; the intent is never below the boundary

    @property
    def has_waiting_writers(self) -> bool:
        return bool(self._tickets)

    def look(self) -> int:
        """Read the boundary afresh."""
        self._list()
        return self.boundary

    def sync(self) -> None:
        """Make the boundary that was last seen durable. Whoever published it may not have got that far."""
        self._storage.sync(_FOLDER)

    def publish_identity(self, identity: str) -> None:
        """Only the table's creator may: any other writer could be that of a dropped namesake."""
        if self._storage.remote:
            self._storage.replace(f"{_FOLDER}/{_IDENTITY}{identity}", b"", durable=True)

    def publish_intent(self, snapshot_id: int) -> None:
        self._publish("intent", snapshot_id)

    def publish_boundary(self, snapshot_id: int) -> None:
        self._publish("boundary", snapshot_id)

    @contextmanager
    def turn(self, deadline: Deadline) -> Iterator[Callable[[], None]]:
        """Queue behind the writers that are waiting. Gives a function to call during long work, or the turn is
        taken away."""
        storage, lock = self._storage, threading.Lock()
        self.look()
        number = max((number for number, _ in self._tickets), default=0) + 1
        names, taken_at = list[str](), float("-inf")

        def take_ticket() -> None:
            nonlocal taken_at
            with lock:
                if storage.runtime.monotonic() - taken_at > self._patience_seconds / 4:
                    taken_at = storage.runtime.monotonic()
                    names.append(f"v1-ticket-{number}-{storage.runtime.token()}")
                    storage.replace(f"{_FOLDER}/{names[-1]}", b"", durable=False)
                    storage.discard([f"{_FOLDER}/{name}" for name in names[-2:-1]])

        try:
            take_ticket()
            self._wait_for((number, names[0]), deadline)
            yield take_ticket
        finally:
            storage.discard([f"{_FOLDER}/{name}" for name in names[-2:]])
            self._tickets = [other for other in self._tickets if other[1] not in names]

    def _publish(self, mark: str, snapshot_id: int) -> None:
        if not self._storage.create(f"{_FOLDER}/v1-{mark}-{snapshot_id}", b""):
            raise StorageError(f"{self._storage.describe(_FOLDER)} holds a file that is not ours. Remove it.")
        if mark == "boundary":
            self._storage.delete(
                [f"{_FOLDER}/{name}" for number, name in self._list() if number < snapshot_id]
            )

    def _wait_for(self, ticket: tuple[int, str], deadline: Deadline) -> None:
        runtime = self._storage.runtime
        front, front_since = None, 0.0
        while (
            (tickets := self._tickets) and tickets[0] < ticket and deadline.remaining > deadline.seconds / 2
        ):
            if tickets[0] != front:
                front, front_since = tickets[0], runtime.monotonic()
            elif runtime.monotonic() - front_since > self._patience_seconds:
                self._storage.delete([f"{_FOLDER}/{front[1]}"])
            runtime.sleep(self._poll_seconds * sum(other < ticket for other in tickets))
            self.look()

    def _list(self) -> list[tuple[int, str]]:
        names = self._storage.names(_FOLDER)
        self._tickets = _numbered(_TICKET, names)
        self.identities = {name.removeprefix(_IDENTITY) for name in names if name.startswith(_IDENTITY)}
        boundaries = _numbered(_BOUNDARY, names)
        if boundaries:
            self.boundary = max(self.boundary, boundaries[-1][0])
        intents = _numbered(_INTENT, names)
        self.intent = max(self.intent, self.boundary, *(number for number, _ in intents))
        return [*boundaries, *intents]


def _numbered(pattern: re.Pattern[str], names: list[str]) -> list[tuple[int, str]]:
    return sorted((int(match[1]), name) for name in names if (match := pattern.fullmatch(name)))
