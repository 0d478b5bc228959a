"""The size of a row: a fixed part that its types set, plus its strings, bytes and list items.

A row has the same size whether it comes as a dict or in a batch, so both meet the same limit.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from queue_tables.rows.buffers import (
    Numbers,
    entries_type,
    is_any_list,
    items_of,
    numbers_of,
    run_of_each_row,
    running_total,
    validity,
)

MAX_ARRAY_BYTES = 2**31 - 1  # Arrow's offsets have 32 bits.
_OFFSET_BYTES = 4
UUID_TEXT_BYTES = 36

STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


def is_any_binary(source: pa.DataType) -> bool:
    return source in _BINARY_TYPES or pa.types.is_fixed_size_binary(source)


def fixed_bytes(target: pa.DataType) -> int:
    if pa.types.is_struct(target):
        return max(1, sum(fixed_bytes(field.type) for field in target))
    if pa.types.is_nested(target) or pa.types.is_string(target) or pa.types.is_binary(target):
        return _OFFSET_BYTES
    return int(max(1, target.bit_width // 8))


def extra_bytes(array: pa.Array, target: pa.DataType) -> Numbers:
    """Each value's bytes beyond the fixed part, once it is cast to `target`. Decodes nothing to find out."""
    source = array.type
    if array.null_count == len(array):
        return np.zeros(len(array), np.int64)
    if isinstance(source, pa.UuidType) and pa.types.is_string(target):
        return validity(array.storage) * np.int64(UUID_TEXT_BYTES)
    if isinstance(source, pa.BaseExtensionType):
        return extra_bytes(array.storage, target)
    if pa.types.is_dictionary(source):
        return extra_bytes(array.dictionary, target)[numbers_of(array.indices)] * validity(array)
    if pa.types.is_run_end_encoded(source):
        return extra_bytes(array.values, target)[run_of_each_row(array)]
    if source in STRING_TYPES or is_any_binary(source):
        return _lengths(array).astype(np.int64)
    if is_any_list(source) and (pa.types.is_list(target) or pa.types.is_map(target)):
        item_type = entries_type(target) if pa.types.is_map(target) else target.value_type
        items, starts = items_of(array)
        return np.diff(running_total(extra_bytes(items, item_type) + fixed_bytes(item_type))[starts])
    sizes = np.zeros(len(array), np.int64)
    if pa.types.is_struct(source) and pa.types.is_struct(target):
        for field, member in zip(source, array.flatten(), strict=True):
            if target.get_field_index(field.name) >= 0:
                sizes += extra_bytes(member, target.field(field.name).type)
    return sizes


def _lengths(array: pa.Array) -> Numbers:
    if array.type not in (pa.string_view(), pa.binary_view()):
        return numbers_of(pc.binary_length(array))
    # binary_length takes no views. Each view is four 32-bit words, of which the first is the length.
    words = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
    lengths: Numbers = words[::4] * validity(array)
    return lengths
