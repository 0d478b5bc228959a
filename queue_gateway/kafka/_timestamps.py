"""What a topic's `message.timestamp.*` settings do to the records that are produced."""

from kio.schema.errors import ErrorCode

from producers.kafka import KafkaRecords
from queue_gateway.kafka._configs import setting_of
from queue_gateway.kafka._errors import RefusalError
from queue_tables.engine import Definition

_NO_TIME = -1


def append_time(definition: Definition, received_ms: int) -> int:
    """The time that replaces those of a batch's records, or -1 if they keep their own."""
    return received_ms if setting_of(definition, "message.timestamp.type") == "LogAppendTime" else _NO_TIME


def checked_times(definition: Definition, records: KafkaRecords, received_ms: int) -> KafkaRecords:
    if append_time(definition, received_ms) != _NO_TIME:
        return records._replace(timestamps_ms=[received_ms] * len(records.values))
    earliest_ms = received_ms - int(setting_of(definition, "message.timestamp.before.max.ms"))
    latest_ms = received_ms + int(setting_of(definition, "message.timestamp.after.max.ms"))
    times = [ms for ms in records.timestamps_ms if ms is not None]
    if times and not earliest_ms <= min(times) <= max(times) <= latest_ms:
        raise RefusalError(
            ErrorCode.invalid_timestamp, f"A record's timestamp is not from {earliest_ms} to {latest_ms}."
        )
    return records
