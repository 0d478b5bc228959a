"""What `qtab` needs to apply change events from one of our own topics. It is not for users.

Those are read by `consumers`, which this package may not import, so the subclass is in `queue_cli`.
"""

from producers.cdc._events.merge import Offsets, TopicRecord
from producers.cdc._events.topic_applier import TopicApplier

__all__ = ["Offsets", "TopicApplier", "TopicRecord"]
