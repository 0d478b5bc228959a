"""Change events from a Kafka topic.

Invariant: the offsets are stored with the rows and nowhere else, so no consumer group is involved.
"""

import asyncio
from collections.abc import Callable

from producers.cdc._events.writer import Applied, ChangeWriter, check_writer
from queue_tables.engine import arguments


def apply_kafka(
    writer: ChangeWriter,
    url: str,
    *,
    follow: bool = False,
    allow_missing_start: bool = False,
    should_stop: Callable[[], bool] = lambda: False,
) -> Applied:
    """Apply the committed events of `kafka://host:9092/topic`, up to its present end or, following, until stopped.

    It blocks, and runs an event loop of its own. Following, it waits out an outage of the brokers. A topic whose
    first events are gone is refused, unless `allow_missing_start`.
    """
    check_writer(writer)
    arguments.check_flags(follow=follow, allow_missing_start=allow_missing_start)
    arguments.check_required_functions(should_stop=should_stop)
    from producers.cdc._events.kafka_applier import KafkaApplier  # needs aiokafka, which is optional

    applier = KafkaApplier(writer, url, follow=follow, allow_missing_start=allow_missing_start)
    asyncio.run(applier.run(should_stop))
    return writer.applied
