import base64
import os
import struct
from datetime import date

import pyarrow as pa
import pytest

from producers._ingest import chunks
from producers.files import FileLoader, ReadOptions, open_records
from queue_tables import InvalidArgumentError, InvalidRecordError, QueueTablesError
from tests.producers.files.reading import read, read_column, stored

GOODS = {"count": pa.int64(), "price": pa.float64()}


@pytest.mark.parametrize("schema", [None, GOODS, dict.fromkeys(GOODS, pa.float64())])
@pytest.mark.parametrize("mark", ["\t", ",", "|"])
def test_thousands_beside_decimal_commas_are_never_read_as_fractions(mark, schema):
    text = f'count{mark}price\n1.000{mark}"2,50"\n500{mark}"1.234,50"\n'

    with pytest.raises(InvalidRecordError, match=r"line 2 has '1\.000'.*--decimal-comma"):
        read(text, schema)

    assert read(text, schema, decimal_comma=True)["count"].to_pylist() == [1000, 500]


@pytest.mark.parametrize("rows", [("1.500\t2", "7\t2,5"), ("7\t2,5", "1.500\t2")])
def test_the_decimal_comma_may_be_far_from_the_thousand(monkeypatch, rows):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 64)

    with pytest.raises(InvalidRecordError, match=r"has '1\.500'"):
        read("\n".join(["count\tprice", rows[0], *["1\t1"] * 150, rows[1]]))


@pytest.mark.parametrize("type_", [pa.int64(), pa.decimal128(10, 2)])
def test_three_zeros_are_doubted_in_a_column_that_has_no_room_for_them(type_):
    with pytest.raises(InvalidRecordError, match="--no-decimal-comma"):
        read_column(["12.000"], type_)

    assert read_column(["12.000", "0.000"], type_).to_pylist() == [12, 0]


def test_commas_in_text_and_in_thousands_cast_no_doubt_on_fractions():
    text = 'a,b,c,d\n1.125,"Flat 1,2","1,234.5","1,2,3"\n'

    assert read(text)["a"].to_pylist() == [1.125]


def test_each_file_of_a_pattern_keeps_its_own_way_to_write_numbers(catalog, loader, inbox, save):
    save("a.csv", "id;price\n1;1.234,5\n")
    save("b.csv", "id,price\n2,2.500\n")

    loader.load(inbox / "*")

    assert stored(catalog, "price") == [1234.5, 2.5]


@pytest.mark.parametrize(
    ("first", "second"),
    [("id,v\n1,1.5\n", "2.500"), ("id;v\n1;1.5\n", "2.500"), ("id,v\n1,03/25/2025\n", "03/04/2025")],
)
def test_another_file_does_not_settle_an_ambiguous_one(loader, inbox, save, first, second):
    save("a.csv", first)
    path = save("b.csv", f"id;v\n2;{second}\n")

    with pytest.raises(InvalidRecordError, match="could have") as raised:
        loader.load(inbox / "*")

    assert raised.value.__notes__[0] == f"The file is {path}."


def test_a_date_order_that_is_taken_from_like_files_is_announced(catalog, loader, notices, inbox, save):
    save("a.csv", "id,day\n1,03/04/2025\n")
    save("b.csv", "id,day\n2,25/04/2025\n")

    loader.load(inbox / "*")

    assert (stored(catalog, "day")[0], "read as dmy" in notices[0]) == (date(2025, 4, 3), True)


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("first", "later", "cause"),
    [
        ("v\n10001\n", "00501\n", "leading zeros"),
        ("v\n4722\n", "+4722\n", "plus signs"),
        ("v\n1.5\n", "9007199254740993\n", "last digits"),
        ('{"v": {"n": [1.5]}}\n', '{"v": {"n": [9007199254740993]}}\n', "last digits"),
        ("v\n2025-01-01\n", "03/04/2025\n", "--date-order"),
    ],
)
def test_the_first_rows_of_a_slow_pipe_do_not_damage_later_ones(first, later, cause):
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb", buffering=0) as writer:
        writer.write(first.encode())
        with open_records(pipe, infer_within=0.01) as records:
            writer.write(later.encode())
            writer.close()
            with pytest.raises(InvalidRecordError, match=cause):
                records.read_all()


@pytest.mark.parametrize("text", ["v\n+4722\n", "v\n9007199254740993\n", '{"v": 9007199254740993}'])
def test_what_a_declared_column_does_not_keep_is_announced(text):
    notices = []

    read(text, {"v": pa.float64()}, notices)

    assert "are not kept" in notices[0]


@pytest.mark.parametrize(
    ("text", "lines_above"),
    [
        ("Report,Sales Q1\n\nname,city\nAnn,Oslo\nBob,Rome\n", 2),
        ("Sales report, first quarter\nname,city\n1,5\n2,6\n", 1),
        ("Report,Sales\nBy,Ann\n\nname,city\nBob,5\n", 3),
    ],
)
def test_a_line_that_may_be_a_wide_title_is_refused_with_both_choices(text, lines_above):
    with pytest.raises(InvalidArgumentError, match=f"--skip-rows 0 .* --skip-rows {lines_above} "):
        read(text)

    assert read(text, skip_rows=lines_above).column_names == ["name", "city"]


@pytest.mark.parametrize(
    "text",
    [
        "Sales report;;Page one\n\nname;n;city\na;5;b\n",
        "name,n,city\n\nAnn,5,Oslo\nBob,6,Rome\n",
        "name,n,city\n\nAnn,x,Oslo\n\nBob,y,Rome\n",
        "name,n,city\nAnn,absent,Oslo\nBob,6,Rome\n",
        "name,n,city\nAnn,x,Oslo\n\nBob,y,Rome\nCy,z,Bern\n",
    ],
)
def test_the_header_is_found_where_only_one_line_can_be_it(text):
    assert read(text).column_names == ["name", "n", "city"]


@pytest.mark.parametrize("header", ["id,city", "ID,City", "\ufeffid,city", '\ufeff"id","city"'])
def test_the_headers_of_joined_files_are_skipped(header):
    text, notices = f"id,city\n1,Oslo\n{header}\n2,city\n", []

    assert read(text, notices=notices).to_pydict() == {"id": [1, 2], "city": ["Oslo", "city"]}
    assert ["repeat the header" in notice for notice in notices] == [True]
    assert len(read(text, skip_rows=0)) == 3


def test_joined_files_whose_columns_are_in_another_order_are_refused():
    with pytest.raises(InvalidRecordError, match="line 3 repeats the header in another order"):
        read("name,city\nAnn,Oslo\ncity,name\nRome,Bob\n")


@pytest.mark.parametrize("schema", [None, {"price": pa.float64()}])
def test_one_column_of_decimal_commas_gets_advice_about_the_delimiter(schema):
    with pytest.raises(QueueTablesError, match=r"one column .* --delimiter ';'"):
        read("price\n1,5\n2,25\n", schema)

    assert read("price\n1,5\n2,25\n", schema, delimiter=";")["price"].to_pylist() == [1.5, 2.25]


@pytest.mark.parametrize("first", [["red"], []])
@pytest.mark.parametrize("mark", ["|", ";", ", "])
def test_a_value_of_a_single_column_is_not_taken_for_the_header(mark, first):
    values = [*first, f"red{mark}blue", f"green{mark}blue", f"pink{mark}red"]
    text = "\n".join(["tags", *values])

    with pytest.raises(InvalidArgumentError, match=r"line 1, 'tags'.*--delimiter.*--skip-rows"):
        read(text)

    assert read(text, delimiter="\t").to_pydict() == {"tags": values}
    assert read(text, {"tags": pa.string()}, delimiter="\t").to_pydict() == {"tags": values}


@pytest.mark.parametrize(
    "value", ["ann@example.com", "https://example.com/a", "f81d4fae-7dec-11d0-a765-00a0c91e6bf6"]
)
def test_a_first_line_of_addresses_or_ids_is_not_taken_for_the_header(value):
    with pytest.raises(InvalidArgumentError, match="does not look like a header"):
        read(f"Ann,{value}\nBob,{value}\n")


@pytest.mark.parametrize(
    "text",
    [
        "Ann,Oslo\nBob,Rome\nCy,Oslo\n",
        "Ann,true\nBob,false\n",
        "Ann,NULL\nBob,12\n",
        "A-1001,red\nB-1002,blue\n",
        "user7\nuser8\n",
    ],
)
def test_a_first_line_that_is_like_the_rows_below_is_not_taken_for_the_header(text):
    with pytest.raises(InvalidArgumentError, match="does not look like a header"):
        read(text)

    assert len(read(text, skip_rows=0)) == text.count("\n") - 1


def test_numbered_names_are_a_header():
    assert read("col1,col2\nval1,val2\n").column_names == ["col1", "col2"]


def test_a_header_that_nothing_tells_from_a_record_is_announced():
    notices = []

    read("name,active\nAnn,true\n", notices=notices)
    read("Ann,Oslo\nBob,Rome\n", notices=notices)

    assert [notice.partition(".")[0] for notice in notices] == ["Line 1 is taken as the header: 'Ann,Oslo'"]


def test_the_first_record_of_a_file_without_a_header_adds_no_columns(catalog, save):
    catalog.create_table("t", {"name": str, "city": str})

    with pytest.raises(InvalidArgumentError, match="does not look like a header"):
        FileLoader(catalog, "t", add_columns=True).load(save("a.csv", "Ann,Oslo\nBob,Rome\n"))

    assert catalog.table("t").read().column_names == ["name", "city"]


@pytest.mark.parametrize(
    ("text", "notice"),
    [("id\tnote\n1\ta\\nb\n", "If they are escapes"), ("name\nAnn\n(1 row)\n", "'(1 row)'")],
)
def test_what_a_database_client_may_have_added_is_announced(text, notice):
    notices = []

    read(text, notices=notices)

    assert notice in notices[-1]


def test_a_quote_behind_a_backslash_gets_advice_about_the_export():
    with pytest.raises(InvalidRecordError, match=r'Spark does so with \.option\("escape"'):
        read('id,note\n1,"say \\"hi\\""\n')


@pytest.mark.parametrize("text", ["f81d4fae7dec11d0a76500a0c91e6bf6", "0xF81D4FAE7DEC11D0A7"])
def test_hexadecimal_bytes_are_not_decoded_as_base64(text):
    with pytest.raises(InvalidRecordError, match="is hexadecimal"):
        read_column([text], pa.binary())


@pytest.mark.parametrize("data", [bytes(30), b"w" * 30, struct.pack("<3d", 1, 0, 0)])
def test_base64_that_has_only_hexadecimal_digits_is_read(data):
    assert read_column([base64.b64encode(data).decode()], pa.binary()).to_pylist() == [data]


def test_a_later_file_does_not_lose_its_zeros_to_a_type_that_was_inferred(catalog, loader, save):
    loader.load(save("a.csv", "zip\n10001\n"))
    path = save("b.csv", "zip\n00501\n")

    with pytest.raises(InvalidRecordError, match=r"'00501'.*--as-numbers"):
        loader.load(path)
    FileLoader(catalog, "t", read_options=ReadOptions(as_numbers=True)).load(path)

    assert stored(catalog, "zip") == [10001, 501]
