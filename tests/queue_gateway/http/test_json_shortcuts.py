"""Arrow's parser and writer give exactly what the general ones give."""

import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queue_gateway.http._flat_json import read_flat
from queue_gateway.http._json_bodies import GuessedDateOrderError, parse_records, to_columns
from queue_gateway.http._record_text import record_texts
from queue_tables.core.read.batches import ReadBatch
from queue_tables.format.binary_row import EMPTY_ROW
from queue_tables.format.manifest import BucketId
from queue_tables.rows.json_text import json_lines, plain_rows
from queue_tables.table import store_of

SCHEMA = pa.schema(
    {
        "n": pa.int8(),
        "x": pa.float64(),
        "s": pa.string(),
        "b": pa.bool_(),
        "d": pa.date32(),
        "m": pa.decimal128(5, 2),
    }
)
VALUES = [
    *(
        "0",
        "-0",
        "-0.0",
        "127",
        "128",
        "1.0",
        "1e2",
        "0.1",
        "1e999",
        "1e-999",
        "9007199254740993",
        "01",
        "+1",
        "1.",
    ),
    *(
        "NaN",
        "-Infinity",
        "Inf",
        "true",
        "null",
        "[]",
        "{}",
        '"1"',
        '"1.25"',
        '"true"',
        '"NaN"',
        '""',
        '"a\tb"',
    ),
    *(
        '"2025-03-31"',
        '"03/04/2025"',
        '"31/03/2025"',
        r'"\ud800"',
        r'"\udc00"',
        r'"\ud83d\ude00"',
        r'"\u0000"',
    ),
]
QUICK = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def assert_same_or_left(*bodies):
    if flat := read_flat(bodies, SCHEMA, 1000):
        parsed = [parse_records(body, 1000) for body in bodies]
        assert repr(flat[0].to_pylist()) == repr(to_columns(parsed, SCHEMA).to_pylist()), bodies
        assert flat[1] == list(map(len, parsed))
    return flat is not None


@pytest.mark.parametrize("name", SCHEMA.names)
def test_each_value_is_parsed_the_same_or_left_to_the_general_parser(name):
    taken = [assert_same_or_left(f'[{{"{name}":{value}}}]'.encode()) for value in VALUES]
    assert_same_or_left(f'{{"{name}":null,"{name}":null}}'.encode())

    assert sum(taken) > 1


@QUICK
@given(
    st.lists(
        st.lists(
            st.sampled_from(
                [
                    "[",
                    "]",
                    "{",
                    "}",
                    '{"n":1}',
                    '[{"n":2}]',
                    ",",
                    "\n",
                    " ",
                    '"r":',
                    "null",
                    '"',
                    ']}\n{"r":[',
                ]
            ),
            max_size=6,
        ).map("".join),
        min_size=1,
        max_size=3,
    )
)
def test_no_punctuation_lets_one_body_change_another(bodies):
    assert_same_or_left(*(body.encode() for body in bodies))


@pytest.mark.parametrize(
    "body", [b'[{"n":1}]}\n{"r":[{"n":2}]', b'{"n":1}, {"n":2}', b'{"n":1}, {\n"n":2}', b'[],"r":[{"n":1}]']
)
def test_what_is_json_only_once_wrapped_is_not_taken(body):
    assert not assert_same_or_left(body, b'[{"n":3}]')


def test_the_usual_bodies_take_the_shortcut():
    assert assert_same_or_left(b'[{"n": 1, "s": "a"}, {}]\n', b'{"x": 0.5}\n{"d": "2025-03-31"}\n', b"[]")


def test_one_request_s_dates_do_not_settle_the_order_of_another_s():
    bodies = [b'{"d": "31/03/2025"}', b'{"d": "03/04/2025"}']

    assert read_flat(bodies, SCHEMA, 1000) is None
    with pytest.raises(GuessedDateOrderError):
        to_columns([parse_records(body, 1) for body in bodies], SCHEMA)


def test_records_are_spelled_as_qtab_spells_them(catalog):
    schema = pa.schema({'a "name"': pa.int64(), "s": pa.string(), "x": pa.float64(), "b": pa.bool_()})
    definition = store_of(catalog.create_table("orders", schema)).definition
    texts = st.text() | st.text("aé😀") | st.sampled_from(["\x7f", "\x85", "\u2028", "\\"])
    values = st.integers(-(2**63), 2**63 - 1), texts, st.floats(), st.booleans()

    @QUICK
    @given(st.lists(st.tuples(*(st.none() | one for one in values)), min_size=2, max_size=4))
    def check(tuples):
        table = pa.table(list(map(list, zip(*tuples, strict=True))), schema=schema).slice(1)
        expected = [
            {"partition": "", "bucket": 2, "offset": offset, "kind": "+I", "value": value}
            for offset, value in enumerate(plain_rows(table), 7)
        ]
        found = record_texts(definition, ReadBatch.of(BucketId(EMPTY_ROW, 2), 7, table)).to_pylist()
        assert "".join(text[:-1] + "\n" for text in found).encode() == json_lines(expected), json.dumps(
            tuples
        )

    check()
