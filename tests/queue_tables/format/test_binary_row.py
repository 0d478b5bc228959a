from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from queue_tables import CorruptFileError
from queue_tables.format.binary_row import EMPTY_ROW, decode_row, encode_row
from tests.queue_tables.format.java_vectors import VECTORS, key_columns

TYPES = [pa.string(), pa.decimal128(30, 2), pa.timestamp("us", "UTC")]
VALUES = ("longer than a slot", Decimal("-1.25"), datetime(2024, 2, 29, 1, 2, 3, 4, UTC))


def test_rows_are_encoded_and_decoded_as_java_does():
    for vector in VECTORS:
        columns = key_columns(vector)
        values, types = tuple(column[0].as_py() for column in columns), [column.type for column in columns]
        java = len(types).to_bytes(4, "big") + bytes.fromhex(vector["row_hex"])

        assert encode_row(values, types) == java, vector
        assert list(map(str, decode_row(java, types))) == list(map(str, values)), vector


def test_the_empty_row_is_twelve_zero_bytes():
    assert encode_row([], []) == EMPTY_ROW == bytes(12)
    assert decode_row(EMPTY_ROW, []) == ()


def test_nulls_that_take_no_room_in_the_variable_area_are_read_too():
    assert decode_row(b"\0\0\0\3" + b"\0\7" + bytes(30), TYPES) == (None, None, None)


@pytest.mark.parametrize(("value", "arrow"), [(128, pa.int8()), (Decimal("0.001"), pa.decimal128(5, 2))])
def test_a_value_that_does_not_fit_is_refused(value, arrow):
    with pytest.raises(ValueError, match=r"does not fit|more decimal places"):
        encode_row([value], [arrow])


def test_a_row_that_is_cut_anywhere_is_refused():
    data = encode_row(VALUES, TYPES)

    for size in range(len(data)):
        with pytest.raises(CorruptFileError, match="row"):
            decode_row(data[:size], TYPES)


@pytest.mark.parametrize(
    ("value", "written_as", "read_as"),
    [
        (b"\xff", pa.binary(), pa.string()),
        (10**10, pa.int64(), pa.decimal128(10, 2)),
        (2**31 - 1, pa.int32(), pa.date32()),
        (2**40, pa.int64(), pa.string()),
    ],
)
def test_a_field_that_is_no_value_of_its_type_is_reported_as_damage(value, written_as, read_as):
    with pytest.raises(CorruptFileError, match="partition or key is damaged"):
        decode_row(encode_row([value], [written_as]), [read_as])
