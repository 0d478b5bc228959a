"""A table's options, and the columns of its system tables."""

import inspect
import tempfile
from dataclasses import fields

from queue_tables import Catalog, Table, options
from queue_tables.query import system_tables
from queue_tables.schema import column_options
from scripts.interface.markdown import code, codes, table
from scripts.interface.meanings import meanings

_OPTIONS = {one.metadata["key"]: one for one in fields(options.TableOptions)}
_FOR_A_COLUMN = [f"fields.<name>.{setting}" for setting in options._FIELD_SETTINGS]
_INTRODUCTION = """\
Pass `options={...}` when creating a table, or call `set_options`. Paimon's options keep their meanings; ours start
with `queue.`. An unknown option is refused with the nearest spelling. Durations are written `500 ms`, `5 s`,
`10 min`, `2 h` or `7 d`, or given as a `timedelta`; sizes are written `64 kb`, `128 mb` or `1 gb`.
[Maintenance](../maintenance.md) gives the reasons for the defaults. A table that Paimon created has Paimon's."""
_UNITS = {
    options.parse_duration_ms: {"d": 86_400_000, "h": 3_600_000, "min": 60_000, "s": 1000, "ms": 1},
    options.parse_size_bytes: {"gb": 2**30, "mb": 2**20, "kb": 2**10, "b": 1},
}


def _default(key):
    """That of a new table, as a user would write it, or None."""
    if key not in _OPTIONS:
        return None
    option = _OPTIONS[key]
    stored = options.options_to_store({"bucket": 1}, has_primary_key=_is_keyed(key))
    value = getattr(options.TableOptions.parse(stored), option.name)
    if value is None or value == () or (key in options._SET_BY_US and not value):
        return None
    for unit, size in _UNITS.get(option.metadata["parse"], {}).items():
        if value >= size and value % size == 0:
            return f"{value // size} {unit}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _is_keyed(key):
    return key not in _OPTIONS or _OPTIONS[key].metadata.get("needs_primary_key", False)


def _choices(key):
    """The words that an option takes, which its refusal of anything else lists."""
    try:
        if key in _OPTIONS:
            _OPTIONS[key].metadata["parse"]("?")
    except ValueError as error:
        if str(error).startswith("one of "):
            return str(error).removeprefix("one of ").split(", ")
    return []


def _system_tables():
    with tempfile.TemporaryDirectory() as folder:
        empty = Catalog(folder).create_table("empty", {"n": int, "day": str}, partition_by="day")
        return {name: getattr(empty, name)().schema for name in system_tables.NAMES}


def _format_facts(key):
    """A new table's version rises with releases. The promise is that every earlier one still opens."""
    yield f"table option {key}", ""
    for version in range(1, options.FORMAT_VERSION + 1):
        opened = options.TableOptions.parse({key: str(version)})
        yield f"table option {key} may be {opened.format_version}", ""


def facts():
    for key in sorted([*_OPTIONS, *_FOR_A_COLUMN]):
        if key == options.FORMAT_VERSION_OPTION:
            yield from _format_facts(key)
            continue
        yield f"table option {key}", "" if _default(key) is None else f"by default {_default(key)}"
        yield from (
            (f"table option {key} takes {choice}", "")
            for choice in _choices(key)
            if choice not in ("true", "false")
        )
    for name, schema in _system_tables().items():
        yield from ((f"system table {name} has {field.name}", str(field.type)) for field in schema)


def page():
    yield "# Table options and system tables"
    yield _INTRODUCTION
    for title, section in meanings("table", [*_OPTIONS, *_FOR_A_COLUMN]).items():
        yield f"## {title}"
        yield table(
            ["Option", "Default", "Meaning"], [_row(key, meaning) for key, meaning in section.items()]
        )
    yield "## System tables"
    rows = [
        (code(name), codes(schema.names), inspect.getdoc(getattr(Table, name)))
        for name, schema in _system_tables().items()
    ]
    yield table(["Table", "Columns", "Rows"], rows)


def _row(key, meaning):
    default = _default(key)
    others = [choice for choice in _choices(key) if choice not in (default, "true", "false")]
    notes = [
        meaning,
        f"Also: {codes(others)}." if others else "",
        "Read-only." if key in options._SET_BY_US else "",
        "Fixed at creation." if key in column_options._STORED_ROWS_DEPEND_ON else "",
        "Not with a primary key." if key in options._APPEND_ONLY else "",
    ]
    return code(key), "" if default is None else code(default), " ".join(notes)
