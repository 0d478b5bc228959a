"""Change events in each format, for a table `shop.items` whose key is `id`."""

import json

from producers.cdc import ChangeWriter
from tests.producers.cdc.sources import by_key

_CONNECT_TYPES = {int: "int64", float: "double", str: "string", bool: "boolean"}
_MYSQL_TYPES = {int: "bigint", float: "double", str: "varchar(255)"}


def debezium(before, after, op=None, *, table="items", lsn=None):
    op = op or ("c" if before is None else "d" if after is None else "u")
    source = {"connector": "postgresql", "db": "shop", "schema": "public", "table": table, "lsn": lsn}
    return {"before": before, "after": after, "source": source, "op": op, "ts_ms": 1}


def enveloped(payload, fields=None):
    """`fields` maps names to their schemas. By default they go by the row's values."""
    row = payload["after"] or payload["before"]
    fields = fields or {
        name: {"type": _CONNECT_TYPES.get(type(value), "string")} for name, value in row.items()
    }
    struct = {"type": "struct", "fields": [{**schema, "field": name} for name, schema in fields.items()]}
    images = [{**struct, "optional": True, "field": image} for image in ("before", "after")]
    return {"schema": {"type": "struct", "fields": images, "name": "shop.items.Envelope"}, "payload": payload}


def canal(before, after, types=None):
    def as_text(row):
        return {name: None if value is None else str(value) for name, value in row.items()}

    row = after or before
    return {
        "data": [as_text(row)],
        "old": [as_text(_changed(before, after))] if before and after else None,
        "database": "shop",
        "table": "items",
        "isDdl": False,
        "mysqlType": types or {name: _MYSQL_TYPES.get(type(value), "text") for name, value in row.items()},
        "pkNames": ["id"],
        "type": "INSERT" if before is None else "DELETE" if after is None else "UPDATE",
    }


def maxwell(before, after):
    kind = "insert" if before is None else "delete" if after is None else "update"
    old = {"old": _changed(before, after)} if kind == "update" else {}
    return {"database": "shop", "table": "items", "type": kind, "ts": 1, "data": after or before, **old}


def _changed(before, after):
    return {name: value for name, value in before.items() if after[name] != value}


DIALECTS = {  # a format, and how to spell a change in it
    "debezium": ("debezium-json", debezium),
    "debezium with schemas": ("debezium-json", lambda before, after: enveloped(debezium(before, after))),
    "canal": ("canal-json", canal),
    "maxwell": ("maxwell-json", maxwell),
}


def lines(events):
    return "".join(json.dumps(event, ensure_ascii=False) + "\n" for event in events)


def apply(catalog, format, *events, **arguments):
    """Apply events, or their text, in one commit, and return the table's rows."""
    writer = ChangeWriter(catalog, "items", format, **{"primary_key": "id"} | arguments)
    for event in events:
        writer.add(event if isinstance(event, str) else json.dumps(event))
    writer.commit()
    return stored(catalog)


def stored(catalog):
    return by_key(catalog.table("items").read().to_pylist())
