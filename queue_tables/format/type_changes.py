"""Reading values of one plain type as another, after Paimon has altered their column.

Invariant: a value comes out as Java Paimon gives it, or `pa.ArrowInvalid` is raised.
"""

import math
import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from queue_tables.forks import import_lock
from queue_tables.format.types import ColumnType

_is = pa.types


def changed_type(array: pa.Array, source: ColumnType, target: ColumnType) -> pa.Array:
    old, new = array.type, target.arrow
    if source.name == target.name or _is.is_nested(new):
        return array if old == new else array.cast(new)
    if _is.is_string(new) or _is.is_binary(new):
        return _of_length(_as_text(array, source).cast(new), target)
    if (_is.is_floating(old) and _is.is_decimal(new)) or (_is.is_decimal(old) and _is.is_floating(new)):
        return _as_text(array, source).cast(new)  # as Java does, by the digits
    if not _casts_as_in_java(old, new):
        raise pa.ArrowInvalid("Paimon converts these types in a way of its own")
    cast = array.cast(new)
    if (old, new) == (pa.float64(), pa.float32()):  # the one cast that Arrow does not check
        is_changed = pc.and_not(pc.not_equal(cast.cast(old), array), pc.is_nan(array))
        if is_changed.true_count:
            raise pa.ArrowInvalid(f"{array.filter(is_changed)[0]} is no 32-bit float")
    if _is.is_timestamp(new) and _is.is_timestamp(old) and _size(target, 6) < _size(source, 6):
        raise pa.ArrowInvalid("Paimon cuts off the digits that no longer fit")
    return cast


def _casts_as_in_java(old: pa.DataType, new: pa.DataType) -> bool:
    """Java counts a timestamp in seconds when it meets a number, and takes time zones from its machine."""
    if _is.is_timestamp(old) and _is.is_timestamp(new):
        return bool(old.tz == new.tz)
    if _is.is_temporal(old) or _is.is_temporal(new):
        is_zoned = any(getattr(kind, "tz", None) for kind in (old, new))
        return not is_zoned and all(_is.is_temporal(kind) or _is.is_string(kind) for kind in (old, new))
    return not (_is.is_floating(old) and _is.is_boolean(new))


def _as_text(array: pa.Array, source: ColumnType) -> pa.Array:
    kind = array.type
    if _is.is_floating(kind):
        number = np.float32 if kind == pa.float32() else np.float64
        texts = [None if one is None else _float_text(number(one)) for one in array.to_pylist()]
    elif _is.is_decimal(kind):
        texts = [None if one is None else f"{one:f}" for one in array.to_pylist()]
    elif _is.is_timestamp(kind) and not kind.tz:  # with as many digits as were declared, and no bare point
        return pc.utf8_rtrim(pc.utf8_slice_codeunits(array.cast(pa.string()), 0, 20 + _size(source, 6)), ".")
    elif _is.is_timestamp(kind) or _is.is_time(kind) or _is.is_nested(kind):
        raise pa.ArrowInvalid("Paimon prints this type in a way of its own")
    else:
        return array if _is.is_binary(kind) else array.cast(pa.string())
    with import_lock:  # Arrow loads pandas for this
        return pa.array(texts, pa.string())


def _float_text(number: np.float32 | np.float64) -> str:
    """As Java prints it: `1.0`, `0.001`, `1.0E-4` and `1.0E7`."""
    if not math.isfinite(number):
        return str(number).replace("nan", "NaN").replace("inf", "Infinity")
    if not number or Decimal("0.001") <= abs(Decimal(str(number))) < 10**7:
        return np.format_float_positional(number, trim="0")
    digits, exponent = np.format_float_scientific(number, min_digits=1).split("e")
    return f"{digits}E{int(exponent)}"


def _of_length(values: pa.Array, target: ColumnType) -> pa.Array:
    """Java would cut or pad a value that has not the declared length, which file statistics do not allow for."""
    if size := _size(target, 0):
        lengths = (pc.utf8_length if _is.is_string(values.type) else pc.binary_length)(values)
        compare = pc.greater if target.name.startswith("VAR") else pc.not_equal
        if compare(lengths, size).true_count:
            raise pa.ArrowInvalid(f"Paimon cuts or pads values to fit {target.name}")
    return values


def _size(kind: ColumnType, default: int) -> int:
    """The length or precision in a type's name."""
    return int(match[0]) if (match := re.search(r"\d+", kind.name)) else default
