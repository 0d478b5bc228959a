"""Kafka as a client sees it, for change data capture, the mirror and the gateway. It is not for users."""

from importlib.util import find_spec

from queue_tables import MissingDependencyError

if not find_spec("aiokafka"):
    raise MissingDependencyError.for_extra("Reading Kafka", "kafka")

from producers.kafka._clients import MIRROR_CLIENT_ID, connected, find_topic, topic_settings
from producers.kafka._cluster import Cluster
from producers.kafka._errors import ClusterError, KafkaRequestError
from producers.kafka._fetcher import LostOffsetError
from producers.kafka._model import ConsumedRecord, GroupOffsets, PartitionRecords
from producers.kafka._reader import EARLIEST, LATEST, ClusterReader, TopicPosition, TopicReader
from producers.kafka._rows import (
    YEAR_10000_MS,
    KafkaRecords,
    are_plainly_valid,
    is_kafka_shaped,
    raw_rows,
    row_pieces,
    to_records,
    with_envelopes,
)

__all__ = [
    "EARLIEST",
    "LATEST",
    "MIRROR_CLIENT_ID",
    "YEAR_10000_MS",
    "Cluster",
    "ClusterError",
    "ClusterReader",
    "ConsumedRecord",
    "GroupOffsets",
    "KafkaRecords",
    "KafkaRequestError",
    "LostOffsetError",
    "PartitionRecords",
    "TopicPosition",
    "TopicReader",
    "are_plainly_valid",
    "connected",
    "find_topic",
    "is_kafka_shaped",
    "raw_rows",
    "row_pieces",
    "to_records",
    "topic_settings",
    "with_envelopes",
]
