"""What the gateway stores under a producer ID of its own. Each such marker has a version."""

from typing import Any

from queue_tables.errors import UnsupportedFeatureError
from queue_tables.log.state import ProducerMark


def checked_marker(table: str, producer_id: str, mark: ProducerMark | None, version: int) -> dict[str, Any]:
    """Empty if nothing has been stored yet."""
    if mark is None or mark.marker is None:
        return {}
    if not isinstance(mark.marker, dict) or mark.marker.get("version") != version:
        raise UnsupportedFeatureError(
            f"The producer ID {producer_id!r} of {table} was written by another program or a newer version. "
            "Upgrade queue_tables, or delete that producer ID."
        )
    return mark.marker
