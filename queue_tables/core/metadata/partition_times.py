"""The time that a partition's age counts from."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

from queue_tables.core.metadata.clock import Timeline
from queue_tables.core.metadata.local_times import WESTMOST_MS
from queue_tables.core.metadata.schemas import TABLE_ID_OPTION
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.options import TableOptions
from queue_tables.times import to_ms

_USUAL_FORMATS = ("%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S")
_UNSEPARATED = re.compile(r"%\w%\w")


def expired_partitions(
    store: TableStore, by_bucket: Mapping[BucketId, Sequence[DataFile]], timeline: Timeline
) -> set[bytes]:
    """A partition whose values give no time never expires."""
    definition = store.definition
    options, times = definition.options, dict[bytes, int | None]()
    if options.partition_lifetime_ms is None or not definition.schema.partition_keys:
        return set()
    for bucket_id, files in by_bucket.items():
        if options.partition_age_from == "update-time":
            written = (timeline.stored_ms(store.dated(file).creation_ms or timeline.now_ms) for file in files)
            times[bucket_id.partition] = max(times.get(bucket_id.partition) or 0, *written)
        elif bucket_id.partition not in times:
            times[bucket_id.partition] = _time_of_values(definition.partition_of(bucket_id), options)
    cutoff_ms = timeline.now_ms - options.partition_lifetime_ms
    if options.partition_age_from == "values-time" and TABLE_ID_OPTION not in definition.schema.options:
        # In a table that Paimon created, the values are in a zone that we do not know.
        cutoff_ms -= WESTMOST_MS
    return {partition for partition, time_ms in times.items() if time_ms is not None and time_ms < cutoff_ms}


def column_references(partition_keys: Sequence[str]) -> re.Pattern[str]:
    """Finds `$column` in `partition.timestamp-pattern`."""
    return re.compile(r"\$(" + "|".join(map(re.escape, sorted(partition_keys, key=len, reverse=True))) + ")")


def _time_of_values(values: Mapping[str, Any], options: TableOptions) -> int | None:
    """Times without a zone count as UTC."""
    first, pattern = next(iter(values.values())), options.partition_time_pattern
    if pattern is None and isinstance(first, date):
        return _utc_ms(datetime.fromisoformat(first.isoformat()))
    text = str(first)
    if pattern is not None:
        text = column_references(list(values)).sub(lambda match: str(values[match[1]]), pattern)
    for form in _USUAL_FORMATS if options.partition_time_format is None else [options.partition_time_format]:
        with suppress(ValueError):
            time = datetime.strptime(text, form)
            # `strptime` takes one digit for two, and so would read 202612 as the second of January.
            if not _UNSEPARATED.search(form) or time.strftime(form) == text:
                return _utc_ms(time)
    return None


def _utc_ms(time: datetime) -> int:
    return to_ms("partition", time.replace(tzinfo=time.tzinfo or UTC))
