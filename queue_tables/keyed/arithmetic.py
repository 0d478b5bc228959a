"""Sums and products over all keys at once.

Invariant: a result is exact, or rounded as floating-point steps round, or OutOfRangeError is raised.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from queue_tables.format.raw_values import raw_values
from queue_tables.keyed.groups import Groups
from queue_tables.keyed.records import Flags, Integers
from queue_tables.rows.buffers import array_of, bitmap_of, numbers_of

_LONGEST_PRODUCT_BITS = 4096  # beyond this, following a product for the sake of later retractions is too slow


class OutOfRangeError(ArithmeticError):
    """The type cannot hold the results of the groups that are flagged."""

    def __init__(self, groups: Flags) -> None:
        self.groups = groups


def largest(kind: pa.DataType) -> float:
    """The greatest value of a numeric type, roughly."""
    if pa.types.is_decimal(kind):
        return float(10 ** (kind.precision - kind.scale) - 10**-kind.scale)
    return (
        float(np.finfo(f"f{kind.byte_width}").max) if pa.types.is_floating(kind) else _exact_range(kind)[-1]
    )


def sums(values: pa.Array, groups: Groups, adds: Flags, retracts: Flags) -> pa.Array:
    signs = adds.astype(np.int8) - retracts
    has_value = bitmap_of(groups.any(adds | retracts))
    if pa.types.is_decimal(values.type):
        stored = pa.py_buffer(_decimal_sums(values, signs, groups))
        return pa.Array.from_buffers(values.type, len(groups), [has_value, stored])
    add_up = _float_sums if pa.types.is_floating(values.type) else _integer_sums
    return array_of(add_up(numbers_of(values), signs, groups), values.type, has_value)


def products(
    values: pa.Array, groups: Groups, adds: Flags, retracts: Flags
) -> tuple[pa.Array, pa.Array | None]:
    """Each key's product, and the divisor of its older product if any key has one.

    A retraction cancels against the factors before it. What does not cancel goes into the divisor.
    """
    has_value, adds, retracts = groups.any(adds), adds & ~retracts, retracts & ~adds  # a record may be both
    multiply = _float_products if pa.types.is_floating(values.type) else _exact_products
    results, divisors = multiply(values, groups, adds, retracts)
    is_divided = divisors != 1
    divided = _array(divisors, values.type, is_divided) if is_divided.any() else None
    return _array(results, values.type, has_value), divided


def _check(is_out_of_range: Flags, groups: Groups) -> None:
    """A key's only record is stored as it is, so its result does not matter."""
    if is_out_of_range.any() and (merged := is_out_of_range & (groups.first < groups.last)).any():
        raise OutOfRangeError(merged)


def _exact_range(kind: pa.DataType) -> range:
    """The values of an integer type, or the unscaled ones of a decimal."""
    if pa.types.is_decimal(kind):
        return range(1 - 10**kind.precision, 10**kind.precision)
    return range(-(2 ** (kind.bit_width - 1)), 2 ** (kind.bit_width - 1))


def _integer_sums(numbers: Integers, signs: Integers, groups: Groups) -> Integers:
    wide, limits = numbers.astype(np.int64, copy=False), np.iinfo(numbers.dtype)
    totals: Integers = np.add.reduceat(wide * signs, groups.first)
    if max(int(wide.max()), -int(wide.min())) * len(wide) > limits.max:
        # The totals may have wrapped around. Their upper halves, added up apart, cannot.
        carries = np.add.reduceat((wide & 0xFFFFFFFF) * signs, groups.first) >> 32
        upper = np.add.reduceat((wide >> 32) * signs, groups.first) + carries
        _check((upper != totals >> 32) | (totals < limits.min) | (totals > limits.max), groups)
    return totals


def _float_sums(numbers: Any, signs: Integers, groups: Groups) -> Any:
    """One term after another, so that merging a key's first records ahead of the rest changes no digit."""
    zero = -numbers.dtype.type(0)
    terms = np.where(signs > 0, numbers, np.where(signs < 0, -numbers, zero))
    totals = np.full(len(groups), zero)
    with np.errstate(all="ignore"):
        np.add.at(totals, groups.of_record, terms)
    if not (is_finite := np.isfinite(totals)).all():
        _check(~is_finite & ~groups.any(~np.isfinite(terms)), groups)
    return totals


def _decimal_sums(values: pa.Array, signs: Integers, groups: Groups) -> Integers:
    """Unscaled, as four 32-bit limbs each."""
    stored = np.frombuffer(values.buffers()[1], np.uint32, 4 * len(values), 16 * values.offset).reshape(-1, 4)
    limbs = stored.astype(np.int64)
    limbs[:, 3] = stored[:, 3].astype(np.int32)
    totals = np.add.reduceat(limbs * signs[:, None], groups.first)
    for limb in range(3):
        totals[:, limb + 1] += totals[:, limb] >> 32
        totals[:, limb] &= 0xFFFFFFFF
    # A negative total is inverted first, or its limbs would cancel and leave only rounding errors.
    lower = np.where(totals[:, 3:] < 0, 0xFFFFFFFF - totals[:, :3], totals[:, :3])
    rough = lower @ [1.0, 2.0**32, 2.0**64] + np.maximum(totals[:, 3], ~totals[:, 3]) * 2.0**96
    allowed, is_out = _exact_range(values.type), np.zeros(len(groups), bool)
    for row in np.flatnonzero(rough >= allowed.stop / 2):
        is_out[row] = sum(part << 32 * limb for limb, part in enumerate(totals[row].tolist())) not in allowed
    _check(is_out, groups)
    return totals.astype(np.uint32)


def _float_products(values: pa.Array, groups: Groups, adds: Flags, retracts: Flags) -> tuple[Any, Any]:
    numbers = numbers_of(values)
    divisors = np.ones(len(groups), numbers.dtype)
    with np.errstate(all="ignore"):
        results = np.multiply.reduceat(np.where(adds, numbers, 1), groups.first, dtype=numbers.dtype)
        for group in np.flatnonzero(groups.any(retracts)):
            results[group], has_factor = 1, False
            for record in range(groups.first[group], groups.last[group] + 1):
                if adds[record]:
                    results[group], has_factor = results[group] * numbers[record], True
                elif retracts[record] and has_factor:
                    results[group] /= numbers[record]
                elif retracts[record]:
                    divisors[group] *= numbers[record]
    is_meant = groups.any((adds | retracts) & _is_extreme(numbers))
    _check((_is_extreme(results) | _is_extreme(divisors)) & ~is_meant, groups)
    return results, divisors


def _is_extreme(numbers: Any) -> Flags:
    """Zero, infinite or NaN: a product that gets there never comes back."""
    is_extreme: Flags = (numbers == 0) | ~np.isfinite(numbers)
    return is_extreme


def _exact_products(values: pa.Array, groups: Groups, adds: Flags, retracts: Flags) -> tuple[Any, Any]:
    allowed, is_out = _exact_range(values.type), np.zeros(len(groups), bool)
    if pa.types.is_decimal(values.type):
        numbers, results = np.array(raw_values(values), object), np.ones(len(groups), object)
        is_plain = np.zeros(len(groups), bool)
    else:
        numbers = np.where(adds | retracts, numbers_of(values), 1)
        with np.errstate(all="ignore"):
            results = np.multiply.reduceat(numbers, groups.first, dtype=np.int64)
            rough = np.multiply.reduceat(numbers, groups.first, dtype=np.float64)
        is_plain = (np.abs(rough) < allowed.stop / 2) & ~groups.any(retracts)
    divisors = np.ones_like(results)
    for group in np.flatnonzero(~is_plain):
        records = slice(groups.first[group], groups.last[group] + 1)
        product, divisor = _fraction(numbers[records].tolist(), adds[records], retracts[records])
        if product in allowed and divisor in allowed:
            results[group], divisors[group] = product, divisor
        else:
            is_out[group] = True
    _check(is_out, groups)
    return results, divisors


def _fraction(numbers: Sequence[int], adds: Flags, retracts: Flags) -> tuple[int, int]:
    product, divisor, has_factor = 1, 1, False
    for number, is_added, is_retracted in zip(numbers, adds, retracts, strict=True):
        if is_added:
            product, has_factor = product * number, True
        elif is_retracted and not has_factor:
            divisor *= number
        elif is_retracted:
            common = math.gcd(product, number) * (1 if number > 0 else -1) or 1
            product, divisor = product // common, divisor * (number // common)
        if max(product.bit_length(), divisor.bit_length()) > _LONGEST_PRODUCT_BITS:
            break
    return product, divisor


def _array(numbers: Any, kind: pa.DataType, has_value: Flags) -> pa.Array:
    if not pa.types.is_decimal(kind):
        return array_of(numbers, kind, bitmap_of(has_value))
    stored = b"".join(number.to_bytes(16, "little", signed=True) for number in numbers)
    return pa.Array.from_buffers(kind, len(numbers), [bitmap_of(has_value), pa.py_buffer(stored)])
