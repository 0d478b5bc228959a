"""Kafka's names for tables and consumer IDs. Each mapping can be undone, so no two names share their data."""

import hashlib
import re
from contextlib import suppress
from urllib.parse import unquote

from kio.schema.errors import ErrorCode

from queue_gateway.kafka._errors import RefusalError
from queue_tables.engine import KAFKA_SETTING_PREFIX, TableStore, arguments

_DEFAULT_DATABASE = "default"
_DOT = "__"  # a table's own name cannot hold a dot
_ESCAPED = "kafka--"
_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")  # what a broker takes
_HASHED = re.compile(rf"{_DEFAULT_DATABASE}\.{_ESCAPED}.*-[0-9a-f]{{32}}")
_TOPIC_OPTION = f"{KAFKA_SETTING_PREFIX}topic"


def table_name(topic: str) -> str:
    """`orders` is `default.orders`, `shop.orders` is itself, and `shop.orders.v1` is `shop.orders__v1`.

    Where that gives no valid name, or another topic's table, the table is named after a hash of the topic.
    """
    database, dot, rest = topic.partition(".")
    database, table = (database, rest.replace(".", _DOT)) if dot else (_DEFAULT_DATABASE, topic)
    name = f"{database}.{table}"
    is_free = topic in (name if _DOT not in table else None, _plain_topic(name)) and not _HASHED.fullmatch(
        name
    )
    if is_free and all(map(arguments.is_name, (database, table, name))):
        return name
    if not _TOPIC.fullmatch(topic) or topic in (".", ".."):
        raise RefusalError(
            ErrorCode.invalid_topic_exception,
            f"{topic!r:.80} cannot be a topic's name. Use up to 249 letters, digits, '_', '-' and '.'.",
        )
    digest = hashlib.sha256(topic.encode()).hexdigest()
    return f"{_DEFAULT_DATABASE}.{_ESCAPED}{topic[:100].replace('.', '_')}-{digest[:32]}"


def name_options(topic: str) -> dict[str, str]:
    """The options by which a new table remembers its topic, if its own name does not tell."""
    return {_TOPIC_OPTION: topic} if _HASHED.fullmatch(table_name(topic)) else {}


def topic_name(store: TableStore) -> str | None:
    """None for a table with a hashed name that does not say, or says wrongly, which topic it is."""
    if not _HASHED.fullmatch(store.name):
        return _plain_topic(store.name)
    topic = store.definition.schema.options.get(_TOPIC_OPTION, "")
    with suppress(RefusalError):
        if table_name(topic) == store.name:
            return topic
    return None


def _plain_topic(table: str) -> str:
    database, _, name = table.partition(".")
    return name if database == _DEFAULT_DATABASE else f"{database}.{name.replace(_DOT, '.')}"


def consumer_id_name(group: str) -> str:
    """A group's name may be any text. One that cannot name a file is escaped: `a b` is `kafka--a-20b`."""
    if arguments.is_name(group) and not group.startswith(_ESCAPED):
        return group
    name = _ESCAPED + re.sub(rb"[^\w.]", lambda match: b"-%02x" % match[0][0], group.encode()).decode()
    if not group or not arguments.is_name(name):
        raise RefusalError(ErrorCode.invalid_group_id, "A group's name takes from 1 to 200 letters.")
    return name


def group_name(consumer_id: str) -> str:
    if not consumer_id.startswith(_ESCAPED):
        return consumer_id
    return unquote(consumer_id.removeprefix(_ESCAPED).replace("-", "%"))
