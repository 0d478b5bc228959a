"""Change data capture: keeping primary-key tables equal to a database, or to a stream of its change events.

Invariant: how far the source has been read is stored in the same snapshot as the rows.
"""

from producers.cdc._events.event import Origin
from producers.cdc._events.files import apply_files
from producers.cdc._events.kafka import apply_kafka
from producers.cdc._events.writer import Applied, ChangeWriter
from producers.cdc._model.errors import BadChangeError, PositionLostError, SourceError, SourceUnavailableError
from producers.cdc._sync.run import Synced, sync

__all__ = [
    "Applied",
    "BadChangeError",
    "ChangeWriter",
    "Origin",
    "PositionLostError",
    "SourceError",
    "SourceUnavailableError",
    "Synced",
    "apply_files",
    "apply_kafka",
    "sync",
]
