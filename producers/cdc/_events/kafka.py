"""Change events from a Kafka topic.

Invariant: the offsets are stored with the rows and nowhere else, so no consumer group is involved.
"""

import logging
from collections.abc import Callable

from producers.cdc._events.writer import Applied, ChangeWriter, check_writer
from producers.kafka._cluster import Cluster
from queue_tables import MissingDependencyError
from queue_tables.engine import check_flags, check_required_functions

logging.getLogger("aiokafka").addHandler(logging.NullHandler())  # its failures reach us as errors too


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
    check_flags(follow=follow, allow_missing_start=allow_missing_start)
    check_required_functions(should_stop=should_stop)
    try:
        from producers.cdc._events.kafka_reader import KafkaReader  # needs aiokafka, which is optional
    except ImportError as error:
        raise MissingDependencyError.for_extra("Reading Kafka", "kafka", error) from error
    KafkaReader(Cluster(url), writer, follow, allow_missing_start, should_stop).run()
    return writer.applied
