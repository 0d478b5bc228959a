"""The options of Spark's format."""

from scripts.interface.markdown import code, table
from scripts.interface.meanings import meanings
from spark_source import _options

_USES = {
    "read": (*_options.BATCH_READ, *_options.SYSTEM_READ),
    "readStream": _options.STREAM_READ,
    "write": _options.BATCH_WRITE,
    "writeStream": _options.STREAM_WRITE,
}


def facts():
    return ((f"spark {use} option {key}", "") for use, keys in _USES.items() for key in sorted(set(keys)))


def page():
    yield "# Spark options"
    yield (
        'The options of `format("queue_tables")`. Case does not matter. One that does not apply is refused.\n'
        "[Spark](../spark.md) explains them, and the [Python reference](python.md#spark_source) has the functions."
    )
    for title, section in meanings("spark", (key for keys in _USES.values() for key in keys)).items():
        yield f"## {title}"
        yield table(["Option", "For", "Meaning"], [_row(key, meaning) for key, meaning in section.items()])


def _row(key, meaning):
    uses = [use for use, keys in _USES.items() if key in keys]
    return (
        code(f"{key}<name>" if key.endswith(".") else key),
        "all" if uses == list(_USES) else ", ".join(uses),
        meaning,
    )
