import bz2
import gzip
from datetime import date

import pyarrow as pa
import pytest

from queue_tables.errors import QueueTablesError
from tests.producers.files.reading import read

CLEAN = 'id,full_name,price,day\n1,"Zoë, Jr",1234.5,2025-03-04\n2,Bob,,2025-03-25\n'
GERMAN = "id;full_name;price;day\n1;Zoë, Jr;1.234,5;04.03.2025\n2;Bob;;25.03.2025\n"
RUSSIAN = "Привет"
OBJECTS = [
    '{"id": 1, "full_name": "Zoë, Jr", "price": 1234.5, "day": "2025-03-04"}',
    '{"id": 2, "full_name": "Bob", "day": "2025-03-25"}',
]
SCHEMA = pa.schema({"id": pa.int64(), "full_name": pa.string(), "price": pa.float64(), "day": pa.date32()})
ROWS = [
    {"id": 1, "full_name": "Zoë, Jr", "price": 1234.5, "day": date(2025, 3, 4)},
    {"id": 2, "full_name": "Bob", "price": None, "day": date(2025, 3, 25)},
]


def dated(first, second):
    return CLEAN.replace("2025-03-04", first).replace("2025-03-25", second)


VARIANTS = {
    "clean": CLEAN,
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "settled by a last line with no end": dated("04/03/2025", "25/03/2025").rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n  \n") + ",,,\n\n",
    "title": "Sales report\n" + CLEAN,
    "padded title": "Sales report,,,\n,,,\n" + CLEAN,
    "export details": "Exported,2025-04-01\nBy,Ann\n\n" + CLEAN,
    "spare column": CLEAN.replace("\n", ",\n"),
    "spaces after commas": CLEAN.replace(",", ", ").replace(",  ", ", "),
    "all quoted": '"id","full_name","price","day"\n"1","Zoë, Jr","1234.5","2025-03-04"\n'
    '"2","Bob","","2025-03-25"\n',
    "NA": CLEAN.replace(",,", ",NA,"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "german": GERMAN,
    "separator hint": "sep=;\n" + GERMAN,
    "tabs": GERMAN.replace(";", "\t"),
    "bars": GERMAN.replace(";", "|"),
    "month first": dated("3/4/2025", "3/25/2025"),
    "year first": dated("2025/03/04", "2025/3/25"),
    "month names": dated("4 Mar 2025", '"March 25, 2025"'),
    "gzip in two members": gzip.compress(CLEAN[:30].encode()) + gzip.compress(CLEAN[30:].encode()),
    "bz2": bz2.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "json lines": "\n".join(OBJECTS),
    "json lines from windows": "\r\n\r\n".join(OBJECTS).encode("utf-16"),
    "json array": f"[{','.join(OBJECTS)}]",
    "indented json": f"[\n{','.join(OBJECTS)}\n]\n".replace(', "', ',\n  "'),
}


@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["inferred", "given"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it_gives_the_rows_of_the_clean_one(variant, schema):
    table = read(VARIANTS[variant], schema)

    assert (table.schema, table.to_pylist()) == (SCHEMA, ROWS)


@pytest.mark.parametrize(
    "variant", ["utf-16", "utf-8 mark", "crlf", "title", "gzip in two members", "json array", "indented json"]
)
def test_the_rows_are_the_same_when_bytes_arrive_one_by_one(variant):
    assert read(VARIANTS[variant], SCHEMA, step=1).to_pylist() == ROWS


def test_leading_zeros_that_an_integer_column_drops_are_announced():
    notices = []

    assert read("id\n007\n", {"id": pa.int64()}, notices).to_pylist() == [{"id": 7}]
    assert "leading zeros" in notices[0]


def test_headers_match_whatever_their_case_spacing_and_order():
    table = read("Full Name ,ID\nBob,2\n", SCHEMA)

    assert table.to_pylist() == [{"id": 2, "full_name": "Bob", "price": None, "day": None}]


@pytest.mark.parametrize(
    ("data", "notice"),
    [
        (VARIANTS["title"], "Line 2 is taken as the header"),
        (VARIANTS["blank rows"], "all empty are skipped"),
        (CLEAN.replace("Bob", "NA"), "NA is kept as written"),
        (CLEAN.replace("Bob", "Bob "), "spaces, which are kept"),
        (CLEAN.replace(",,", ",#DIV/0!,"), "to keep '#DIV/0!' on line 3"),
        ("id,order date\n1,45720\n", "a spreadsheet's dates"),
        (CLEAN.replace("1234.5", "(20.25)"), "to keep '(20.25)' on line 2"),
        (CLEAN.replace("1234.5", "$1234.5"), "to keep '$1234.5' on line 2"),
        ("name,n\na,1\nTotal,1\n", "If it sums the others"),
    ],
)
def test_a_choice_that_the_user_may_overrule_is_announced_once(data, notice):
    notices = []

    read(data, notices=notices)

    assert [notice in text for text in notices] == [True]


@pytest.mark.parametrize(
    ("data", "message", "flags", "first_row"),
    [
        (
            "a\n03/04/2025\n",
            "line 2 has '03/04/2025'.*--date-order",
            {"date_order": "dmy"},
            [date(2025, 4, 3)],
        ),
        ("a;b\n1.234;x\n", "line 2 has '1.234'.*--decimal-comma", {"decimal_comma": True}, [1234, "x"]),
        ('a,b\n"1,234",x\n', "--no-decimal-comma", {"decimal_comma": False}, [1234, "x"]),
        ("a;b,c\nx;y,z\n", "--delimiter", {"delimiter": ";"}, ["x", "y,z"]),
        ("1,2\n3,4\n", "Line 1 does not look like a header.*--skip-rows", {"skip_rows": 0}, [3, 4]),
        ("by,me\na,b,c\n1,2,3\n", "or line 2.*--skip-rows 1", {"skip_rows": 1}, [1, 2, 3]),
        (f"a\n{RUSSIAN}\n".encode("cp1251"), "line 2.*--encoding", {"encoding": "cp1251"}, [RUSSIAN]),
        ("a\nŁódź\n".encode("cp1250"), "line 2.*--encoding", {"encoding": "cp1250"}, ["Łódź"]),
        ("a\nZoë\n".encode("cp1252"), "line 2.*--encoding", {"encoding": "latin-1"}, ["Zoë"]),
        ("a\nb\n".encode("utf-16-be"), "line 1.*--encoding", {"encoding": "utf-16-be"}, ["b"]),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_flag_that_settles_it(data, message, flags, first_row):
    with pytest.raises(QueueTablesError, match=message):
        read(data)

    assert list(read(data, **flags).to_pylist()[0].values()) == first_row


@pytest.mark.parametrize("data", [b"a\n+2D0-\n", b"a\n+2D0-\xff\n"])
def test_an_encoding_that_gives_half_of_a_character_is_refused(data):
    with pytest.raises(QueueTablesError, match="--encoding"):
        read(data, encoding="utf-7")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN + "3,Cy\n", "line 4 has 2 cell"),
        (CLEAN + "3,Cy,1,2025-01-01,x\n", "line 4 has 5 cell"),
        (CLEAN + '3,"Cy,1,2025-01-01\n', "line 4 has a quote that is never closed"),
        (CLEAN + '3,"C"y,1,2025-01-01\n', "line 4 has text after the closing quote"),
        (CLEAN.encode() + "3,é,,\n".encode("cp1252"), "line 4 has the bytes e9"),
        (CLEAN.encode("utf-32"), "is UTF-32.*iconv"),
        ("id,id\n1,2\n", "'id' on line 1 is given twice"),
        (gzip.compress(CLEAN.encode())[:-12], "gzip input is damaged or cut short"),
        (b"PK\x03\x04 a workbook", "save it as CSV"),
        ('{"id": 1}\n{"id": 2\n{"id": 3}\n', "line 2 is not valid JSON"),
        ('{"id": 1}\n{"id": ', "line 2 is cut short"),
        ('[{"id": 1},\n{"id": 2}', "ends inside an array"),
        ('[{"id": 1}\n{"id": 2}]', "line 2 needs a comma"),
        ('{"id": 1}\n7\n', "line 2 is not a JSON object"),
        ('{"id": 1, "id": 2}', "key 'id' twice"),
        ('{"full_name": "\\ud800"}', "surrogate"),
        ('{"id": ' + "9" * 5000 + "}", "thousands of digits"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "bytes",
)
@pytest.mark.parametrize("schema", [None, SCHEMA], ids=["inferred", "given"])
def test_a_broken_file_is_refused_with_the_cause(data, message, schema):
    with pytest.raises(QueueTablesError, match=message):
        read(data, schema)
