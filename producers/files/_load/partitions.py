"""Which partitions an input's rows go to. Its receipt lists them, so that a removal can tell what it took."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from producers.parsing.errors import Lines
from queue_tables.engine import Definition
from queue_tables.format.binary_row import encode_row
from queue_tables.maintenance.load_markers import partition_key


def partitions_of(rows: pa.Table, definition: Definition) -> tuple[list[str], Lines]:
    """The keys of the partitions of checked rows, and each row's index among those."""
    names, codes = definition.schema.partition_keys, np.zeros(len(rows), np.int64)
    if not len(rows):
        return [], codes
    for name in names:
        values = rows.column(name).combine_chunks().dictionary_encode(null_encoding="encode")
        combined = pa.array(codes * len(values.dictionary) + values.indices.to_numpy())
        codes = combined.dictionary_encode().indices.to_numpy().astype(np.int64)
    examples = np.empty(codes.max() + 1, np.int64)
    examples[codes] = np.arange(len(rows))
    columns = [rows.column(name).take(examples).to_pylist() for name in names]
    encoded = (encode_row(values, definition.partition_types) for values in zip(*columns, strict=True))
    return list(map(partition_key, encoded)), codes


def partition_of_each(pieces: Iterable[pa.Table], definition: Definition) -> list[str]:
    return [
        keys[code] for keys, codes in (partitions_of(rows, definition) for rows in pieces) for code in codes
    ]
