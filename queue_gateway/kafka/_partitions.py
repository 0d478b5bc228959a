"""A topic's partitions as a table's buckets."""

from kio.schema.errors import ErrorCode

from queue_gateway.kafka._errors import RefusalError
from queue_tables.engine import EMPTY_ROW, BucketId, Definition, TableReader, TableStore


def check_partition(store: TableStore, partition: int) -> None:
    is_fixed_bucket = 0 <= partition < store.definition.options.buckets  # quick, as every request asks
    if not is_fixed_bucket and not 0 <= partition < TableReader(store).bucket_count():
        raise RefusalError(ErrorCode.unknown_topic_or_partition, f"{store.name} has no bucket {partition}.")


def may_choose(definition: Definition, partition: int) -> bool:
    """Whether a producer's partition is honoured: not if a key decides, nor if a rescale has retired it."""
    return definition.has_route_column and partition < definition.options.buckets


def readable_bucket(store: TableStore, partition: int) -> BucketId:
    if store.definition.schema.partition_keys:
        raise RefusalError(
            ErrorCode.invalid_topic_exception,
            f"{store.name} has partition columns, so a bucket has several sequences of offsets, and Kafka's "
            "clients cannot read it. Use a Python consumer, or copy it to a topic with `qtab mirror`.",
        )
    check_partition(store, partition)
    return BucketId(EMPTY_ROW, partition)
