"""Kafka's names for tables and consumer IDs. Each mapping can be undone, so no two names share their data."""

import re
from urllib.parse import unquote

from kio.schema.errors import ErrorCode

from queue_gateway.kafka._errors import RefusalError
from queue_tables.engine import arguments

_DEFAULT_DATABASE = "default"
_DOT = "__"  # a table's own name cannot hold a dot
_ESCAPED = "kafka--"


def table_name(topic: str) -> str:
    """`orders` is `default.orders`, `shop.orders` is itself, and `shop.orders.v1` is `shop.orders__v1`."""
    database, dot, rest = topic.partition(".")
    database, table = (database, rest.replace(".", _DOT)) if dot else (_DEFAULT_DATABASE, topic)
    name = f"{database}.{table}"
    if not (arguments.is_name(database) and arguments.is_name(table) and arguments.is_name(name)):
        problem = "Use up to 190 letters, digits, '_', '-' and '.', with no '-' or '.' first."
    elif topic not in (name if _DOT not in table else None, topic_name(name)):
        problem = f"Its table would be {name}, whose topic is {topic_name(name)!r}."
    else:
        return name
    raise RefusalError(
        ErrorCode.invalid_topic_exception, f"{topic!r:.80} cannot be a topic's name. {problem}"
    )


def topic_name(table: str) -> str:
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
