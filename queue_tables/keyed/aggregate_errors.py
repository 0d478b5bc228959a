"""The errors about keys whose sum, count or product a column cannot hold."""

import numpy as np
import pyarrow as pa

from queue_tables.errors import AggregateError
from queue_tables.format.type_text import type_text
from queue_tables.format.widening import roomier_type
from queue_tables.keyed.keys import KeyCodec, positions_in
from queue_tables.keyed.records import Flags
from queue_tables.keyed.rules import MergeRules
from queue_tables.rows import to_dicts


def out_of_range(rules: MergeRules, name: str, records: pa.Table) -> AggregateError:
    """`records` has one record of each key concerned."""
    field = rules.schema.arrow.field(name)
    function = "count" if name in rules.counted else rules.fields[name].function
    if (wider := roomier_type(field.type)) is None:
        remedy = "No type has a wider range. Add a column for values in another unit."
    else:
        remedy = (
            f"Widen it with `widen_column({name!r}, {type_text(field.with_type(wider))!r})`, and try again."
        )
    keys, kind = records.select(rules.schema.primary_keys), type_text(field.with_nullable(True))
    return AggregateError(
        name, f"is {kind}, which cannot hold the {function} of {_named(keys)}. {remedy}", keys
    )


def not_a_factor(rules: MergeRules, name: str, records: pa.Table) -> AggregateError:
    keys = records.select(rules.schema.primary_keys)
    problem = f"takes back a value that is not a factor of the product of {_named(keys)}. Add it first."
    return AggregateError(name, problem, keys)


def rows_concerned(error: AggregateError, rows: pa.Table) -> Flags:
    """Which of some rows have one of the error's keys."""
    codec = KeyCodec(list(error.keys.schema))
    return positions_in(np.unique(codec.of_rows(error.keys)), codec.of_rows(rows))[1]


def _named(keys: pa.Table) -> str:
    others = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
    return f"key {to_dicts(keys.slice(0, 1))[0]!r:.200}{others}"
