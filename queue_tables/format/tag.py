"""Paimon's tag file: a copy of a snapshot, which may say when it was made and how long it is kept."""

import json
from datetime import UTC, datetime
from typing import NamedTuple

from queue_tables.errors import CorruptFileError
from queue_tables.format.snapshot import Snapshot
from queue_tables.times import to_datetime, to_ms


class Tag(NamedTuple):
    """A named snapshot, which expiry keeps."""

    name: str
    snapshot: Snapshot
    created_ms: int | None = None
    lifetime_ms: int | None = None
    has_local_time: bool = False  # Paimon gives `created_ms` in its own time zone, and we in UTC

    def to_json(self) -> bytes:
        document = json.loads(self.snapshot.to_json())
        if (created := to_datetime(self.created_ms)) is not None:
            document["tagCreateTime"] = [*created.timetuple()[:6], 1000 * created.microsecond]
        if self.lifetime_ms is not None:
            document["tagTimeRetained"] = self.lifetime_ms / 1000
        return json.dumps(document, separators=(",", ":")).encode()

    @classmethod
    def from_json(cls, name: str, data: bytes, path: str) -> "Tag":
        """Paimon's tags are told from ours by their layout: it indents its JSON, and we never do."""
        snapshot, document = Snapshot.from_json(data, path), json.loads(data)
        created, seconds = document.get("tagCreateTime"), document.get("tagTimeRetained")
        try:
            if created is not None:
                year, month, day, hour, minute, second, nanos = [*created, 0, 0][:7]
                created = to_ms("", datetime(year, month, day, hour, minute, second, nanos // 1000, UTC))
            lifetime_ms = None if seconds is None else round(1000 * float(seconds))
            return cls(name, snapshot, created, lifetime_ms, has_local_time=data[1:2].isspace())
        except (TypeError, ValueError, OverflowError) as error:
            raise CorruptFileError(
                path, f"its time of creation or lifetime is not valid ({error})"
            ) from error
