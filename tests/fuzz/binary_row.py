"""BinaryRow: what is encoded comes back, and a damaged row is refused or read as values of its types."""

import pyarrow as pa

from queue_tables.format.binary_row import decode_raw, decode_row, encode_raw, slot_of
from queue_tables.format.raw_values import raw_values
from tests.fuzz.inputs import damaged_bytes, outcome
from tests.queue_tables.format.samples import VALUES, random_column


def try_one(random):
    types = random.choices(list(VALUES), k=random.choice([0, 1, 1, 1, 2, 3, 5, 8, 57]))
    slots = [slot_of(arrow) for arrow in types]
    values = [raw_values(random_column(random, arrow, 1))[0] for arrow in types]
    data = encode_raw(values, slots)
    assert encode_raw(decode_raw(data, slots), slots) == data

    if random.random() < 0.2:
        types = random.choices([*VALUES, pa.list_(pa.int8())], k=len(types))
    else:
        data = damaged_bytes(random, data)
    outcome(decode_raw, data, [slot_of(arrow) for arrow in types])
    if (row := outcome(decode_row, data, types)) is not None:
        for value, arrow in zip(row, types, strict=True):
            pa.scalar(value, arrow)
