"""A Kafka group's one lease, which is in the warehouse and speaks for the group's consumer ID in every table.

Its holder is a member of the ID in each table, and beats only here. Invariant: such a member is alive exactly
while the lease names it, and a name that has lost the lease never gets it back. So whoever takes the holder for
dead first frees the lease, and the holder learns of that in one place. Commits are still fenced in each table.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from queue_tables.core.groups.group_state import HOLDER_PREFIX, GroupState
from queue_tables.core.metadata.documents import decode_document, encode_document
from queue_tables.core.metadata.versioned_document import VersionedDocument
from queue_tables.errors import AccessDeniedError, CorruptFileError
from queue_tables.runtime import Deadline
from queue_tables.storage import Storage

_FOLDER = ".queue-groups"
_BEATS_PER_SESSION = 3


class Holding(NamedTuple):
    """The lease's document."""

    holder: str = ""  # empty while it is free
    beat: int = 0  # rises with each renewal; others watch it on their own clocks
    timeout_ms: int = 0
    updated_ms: int = 0
    alerts: int = 0  # rises when someone takes the ID from the holder in one of its tables


class GroupLease:
    """One process's view of a group's lease. Not safe to share between threads, and every method may block."""

    def __init__(self, warehouse: Storage, consumer_id: str) -> None:
        self._runtime = warehouse.runtime
        self._document = VersionedDocument(warehouse, f"{_FOLDER}/{consumer_id}")
        self._seen, self._seen_since = Holding(), 0.0  # a holder's beat, and since when it has stood
        self._beat_at = float("-inf")

    @property
    def holding(self) -> Holding:
        """As last seen."""
        return self._decode(self._document.value)

    def take(self, holder: str, session_seconds: float) -> bool:
        """Take the lease, if it is free or its holder has fallen silent. `holder` is from `new_holder`."""

        def taken(stored: Holding) -> Holding:
            ours = Holding(holder, 1, int(session_seconds * 1000), self._runtime.now_ms())
            return stored if stored.holder else ours

        self._document.refresh()
        self._free_if_silent()
        self._beat_at = self._runtime.monotonic()
        return self._change(taken).holder == holder

    def keep(self, holder: str) -> bool:
        """Renew the lease if that is due. False if it has been lost."""

        def renewed(stored: Holding) -> Holding:
            beaten = stored._replace(beat=stored.beat + 1, updated_ms=self._runtime.now_ms())
            return beaten if stored.holder == holder else stored

        now = self._runtime.monotonic()
        if (now - self._beat_at) * 1000 * _BEATS_PER_SESSION < self.holding.timeout_ms:
            self._document.poll()
        else:
            self._change(renewed)
            self._beat_at = now
        return self.holding.holder == holder

    def release(self, holder: str) -> None:
        self._change(lambda stored: Holding() if stored.holder == holder else stored)

    def dead_among(self, holders: set[str]) -> set[str]:
        """Those that have lost the lease, of holders that were read from a table before this call."""
        if holders != {self._decode(self._document.poll()).holder}:
            self._document.refresh()  # a poll may be behind the table
        self._free_if_silent()
        return holders - {self.holding.holder}

    def seems_held_in(self, state: GroupState) -> bool:
        """Whether a live holder is among an ID's members. A guess by the wall clock, which writes nothing."""
        try:
            holding = self._decode(self._document.refresh())
        except AccessDeniedError:  # whoever may read only the table cannot tell
            return True
        return holding.holder in state.holders and self._age_ms(holding) < holding.timeout_ms

    def alert(self, holders: set[str]) -> None:
        """Have the holder look at all its tables, if it is one of these."""
        self._document.refresh()
        self._change(lambda now: now._replace(alerts=now.alerts + 1) if now.holder in holders else now)

    def new_holder(self) -> str:
        return HOLDER_PREFIX + self._runtime.token()

    def _free_if_silent(self) -> None:
        if not (holding := self.holding).holder:
            return
        if not _is_same_beat(holding, self._seen):
            quiet_seconds = self._quiet_seconds(holding)
            self._seen, self._seen_since = holding, self._runtime.monotonic() - quiet_seconds
        if (self._runtime.monotonic() - self._seen_since) * 1000 > holding.timeout_ms:
            self._change(lambda stored: Holding() if _is_same_beat(stored, holding) else stored)

    def _quiet_seconds(self, holding: Holding) -> float:
        """How long a beat stood before our first look. The store's clock tells, once we have written it again."""
        if self._seen.holder or self._age_ms(holding) * 2 < holding.timeout_ms:
            return 0.0
        self._document.update(lambda value: value, Deadline(self._runtime))
        return self._document.quiet_seconds()

    def _age_ms(self, holding: Holding) -> int:
        return abs(self._runtime.now_ms() - holding.updated_ms)

    def _change(self, change: Callable[[Holding], Holding]) -> Holding:
        def changed(value: bytes | None) -> bytes | None:
            after = change(before := self._decode(value))
            return None if after == before else encode_document(after._asdict())

        self._document.update(changed, Deadline(self._runtime))
        return self.holding

    def _decode(self, value: bytes | None) -> Holding:
        def build(body: dict[str, Any]) -> Holding:
            return Holding(str(body["holder"]), *(int(body[name]) for name in Holding._fields[1:]))

        try:
            return Holding() if value is None else decode_document(value, self._document.path, build)
        except CorruptFileError:  # it has no position to lose, and its holder takes a new one
            return Holding()


def _is_same_beat(one: Holding, other: Holding) -> bool:
    return (one.holder, one.beat) == (other.holder, other.beat)
