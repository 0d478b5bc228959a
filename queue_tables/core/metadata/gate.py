"""The folder that every commit lists: the expiry boundary, and the tickets of waiting writers.

Snapshots below the boundary may have been deleted, so such an id can be created again by a writer that
slept. Expiry publishes the boundary before it deletes; whoever writes or reads a snapshot looks afterwards.
The boundary is the highest number among the file names, so a slow expirer cannot move it back. Before the
boundary comes an intent, which tells whoever pins a snapshot just then that the expirer may not see the pin.

Tickets share the folder so that a writer learns of them with no further request. They only make commits
fair: nothing is lost if one is ignored.

On an object store a dropped table's writer can put files into its namesake. So there the table's identity is a
file's name here, which lets the same listing show that the table still stands. It is also the content of each
boundary and intent, and those of another table are passed over.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from queue_tables.core.metadata.schemas import Schemas
from queue_tables.runtime import Deadline
from queue_tables.storage import Storage

_FOLDER = "queue/gate"
_BOUNDARY = re.compile(r"v1-boundary-(\d+)")
_IDENTITY = "v1-table-"
_INTENT = re.compile(r"v1-intent-(\d+)")
_TICKET = re.compile(r"v1-ticket-(\d+)-\w+")


class Gate:
    def __init__(self, storage: Storage, schemas: Schemas) -> None:
        self._storage, self._schemas = storage, schemas
        self._signature = schemas.identity.encode() if storage.remote else b""
        self._tickets: list[tuple[int, str]] = []
        self._poll_seconds, self._patience_seconds = (0.02, 3.0) if storage.remote else (0.0003, 0.5)
        self._has_identity = False  # as last seen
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

    def check_identity(self) -> None:
        """Raise if the table had been dropped by the last look. A disk guards the folder itself."""
        if self._storage.remote and not self._has_identity:
            self._schemas.check_identity()

    def publish_identity(self) -> None:
        """Only the table's creator may: any other writer could be that of a dropped namesake."""
        if self._storage.remote:
            self._storage.replace(f"{_FOLDER}/{_IDENTITY}{self._schemas.identity}", b"", durable=True)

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
        path = f"{_FOLDER}/v1-{mark}-{snapshot_id}"
        if not self._storage.create(path, self._signature):
            self._schemas.check_identity()
            self._storage.replace(path, self._signature, durable=True)
        self.intent = max(self.intent, snapshot_id)
        if mark == "boundary":
            self.boundary = max(self.boundary, snapshot_id)
            earlier = [f"{_FOLDER}/{name}" for number, name in self._list() if number < snapshot_id]
            self.check_identity()
            self._storage.delete(earlier)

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
        identities = [name.removeprefix(_IDENTITY) for name in names if name.startswith(_IDENTITY)]
        self._has_identity = identities == [self._schemas.identity]
        boundaries, intents = _numbered(_BOUNDARY, names), _numbered(_INTENT, names)
        self.boundary = max(self._highest_of_ours(boundaries, self.boundary), self.boundary)
        self.intent = max(self._highest_of_ours(intents, max(self.intent, self.boundary)), self.intent)
        return [*boundaries, *intents]

    def _highest_of_ours(self, marks: list[tuple[int, str]], known: int) -> int:
        return next(
            (number for number, name in reversed(marks) if number > known and self._is_ours(name)), known
        )

    def _is_ours(self, mark: str) -> bool:
        """A mark that is gone has been passed by a higher one, and an empty one is from release 0.1.0."""
        if not self._storage.remote or self._storage.read(f"{_FOLDER}/{mark}") in (
            self._signature,
            b"",
            None,
        ):
            return True
        self._schemas.check_identity()  # or it is we who belong to the dropped table
        return False


def _numbered(pattern: re.Pattern[str], names: list[str]) -> list[tuple[int, str]]:
    return sorted((int(match[1]), name) for name in names if (match := pattern.fullmatch(name)))
