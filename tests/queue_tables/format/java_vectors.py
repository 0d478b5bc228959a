"""The keys that Java Paimon hashed for `bucket-hash.json`, as Arrow columns."""

import json
from decimal import Decimal
from pathlib import Path

import pyarrow as pa

from queue_tables.format.types import atomic_arrow_type

VECTORS = json.loads(Path(__file__).with_name("bucket-hash.json").read_bytes())["vectors"]


def key_columns(vector):
    return [
        _column(value, atomic_arrow_type(text))
        for value, text in zip(vector["values"], vector["types"], strict=True)
    ]


def _column(value, arrow):
    if not isinstance(value, str):
        return pa.array([value], arrow)
    if pa.types.is_binary(arrow):
        return pa.array([bytes.fromhex(value)])
    if pa.types.is_decimal(arrow):
        return pa.array([Decimal(value)], arrow)
    if pa.types.is_timestamp(arrow) and arrow.tz:
        value += "Z"
    return pa.array([value]).cast(arrow)
