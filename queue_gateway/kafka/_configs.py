"""Kafka's topic settings as table options. A setting that cannot be honoured is refused, never ignored."""

from collections.abc import Mapping

from kio.schema.errors import ErrorCode

from queue_gateway.kafka._errors import RefusalError
from queue_tables.engine import TableReader, TableStore

_UNLIMITED = "-1"
_OPTIONS = {
    "retention.ms": "queue.retention-time",
    "retention.bytes": "queue.retention-size",
    "max.message.bytes": "queue.max-record-size",
}
_FIXED = {"cleanup.policy": "delete", "compression.type": "producer", "message.timestamp.type": "CreateTime"}
_LEFT_TO_STORAGE = ("min.insync.replicas", "unclean.leader.election.enable")


def options_from(configs: Mapping[str, str | None], buckets: int) -> dict[str, str]:
    """A new topic's table options. Names that are not Kafka's are passed on, for the catalog to check."""
    options = {}
    for name, value in configs.items():
        if value is None or name in _LEFT_TO_STORAGE or _FIXED.get(name) == value:
            continue
        if name in _FIXED:
            raise RefusalError(ErrorCode.invalid_config, f"`{name}` can only be {_FIXED[name]!r}.")
        if name.startswith("retention.") and name in _OPTIONS and value == _UNLIMITED:
            continue
        if name == "retention.bytes" and value.isdecimal() and len(value) < 20:
            value = str(int(value) * buckets)  # Kafka's limit is for each partition, and ours for the table
        options[_OPTIONS.get(name, name)] = value
    return options


def configs_of(store: TableStore) -> dict[str, str]:
    """Kafka's settings, and then the table's own options."""
    options = store.definition.options
    size, buckets = options.retention_bytes, max(1, TableReader(store).bucket_count())
    return {
        **_FIXED,
        "min.insync.replicas": "1",
        "retention.ms": _UNLIMITED if options.retention_ms is None else str(options.retention_ms),
        "retention.bytes": _UNLIMITED if size is None else str(size // buckets),
        "max.message.bytes": str(options.max_record_bytes),
        **store.definition.schema.options,
    }
