"""Change data capture: keeping primary-key tables equal to a database, or to a stream of its change events.

Invariant: how far the source has been read is stored in the same snapshot as the rows.
"""

from producers.cdc._errors import BadChangeError, PositionLostError, SourceError, SourceUnavailableError
from producers.cdc._event import Origin
from producers.cdc._files import apply_files
from producers.cdc._kafka import apply_kafka
from producers.cdc._sync import Synced, sync
from producers.cdc._writer import Applied, ChangeWriter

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
