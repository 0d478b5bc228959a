"""Kafka's records, column by column."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

Headers = Sequence[tuple[str, bytes | None]]


class KafkaRecords(NamedTuple):
    """Some of a partition's records, as a list for each field."""

    keys: Sequence[bytes | None]
    values: Sequence[bytes | None]
    headers: Sequence[Headers]
    timestamps_ms: Sequence[Any]  # None where a producer gave none

    @classmethod
    def of(cls, records: Iterable[Any]) -> "KafkaRecords":
        """From aiokafka's records. Their empty lists are not kept, which spares the garbage collector."""
        keys, values, headers, times = [], [], [], []
        for record in records:
            keys.append(record.key)
            values.append(record.value)
            headers.append(record.headers or ())
            times.append(record.timestamp)
        if -1 in times:
            times = [None if ms == -1 else ms for ms in times]
        return cls(keys, values, headers, times)
