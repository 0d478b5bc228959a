import io
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from producers.files import FileLoader, ReadOptions, open_records
from queue_tables import InvalidArgumentError, InvalidRecordError
from queue_tables.format import thrift
from tests.producers.files.reading import parquet_bytes, read

LONG = "x" * 20_000


@pytest.mark.parametrize("add_columns", [False, True])
def test_names_match_whatever_their_case_and_spacing(catalog, save, add_columns):
    table = catalog.create_table("t", {"user_id": int, "homes": pa.list_(pa.struct({"zip": pa.int64()}))})
    path = save("a.parquet", parquet_bytes(pa.table({"User ID": [1], "HOMES": [[{"Zip": 7}]]})))

    FileLoader(catalog, "t", add_columns=add_columns).load(path)

    assert table.read().to_pylist() == [{"user_id": 1, "homes": [{"zip": 7}]}]


def test_a_column_without_values_becomes_text(loader, save):
    path = save("a.parquet", parquet_bytes(pa.table({"id": [1], "note": [None], "tags": [[]]})))

    assert loader.load(path).table.read().to_pylist() == [{"id": 1, "note": None, "tags": []}]


def test_files_that_spell_a_schema_differently_create_one_table(catalog, loader, inbox, save):
    required = [pa.field(name, pa.int32(), nullable=False) for name in ("id", "first")]
    schema = pa.schema([*required, ("s", pa.string()), ("n", pa.null())])
    save("a.parquet", parquet_bytes(pa.table([[1], [1], ["a"], [None]], schema=schema)))
    second = {"ID": [None, 2**40], "s": pa.array(["b", "c"], pa.large_string()), "n": [2, 3]}
    save("b.parquet", parquet_bytes(pa.table(second)))

    assert loader.load(inbox / "*").table.read().to_pydict() == {
        "id": [1, None, 2**40],
        "first": [1, None, None],
        "s": ["a", "b", "c"],
        "n": [None, 2, 3],
    }


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(
    "columns",
    [
        [pa.array([None], pa.float64()), pa.array(["a"])],
        [pa.array([None], pa.float64()), pa.array([2**53 + 1])],
        [pa.array([None], pa.float64()), pa.array([None] * 3000 + [["a"]])],
        [pa.array([], pa.int32()), pa.array([True])],
        [pa.array([2**64 - 1], pa.uint64()), pa.array([-1])],
        [pa.array([1], pa.timestamp("ms", "Asia/Tokyo")), pa.array([1], pa.timestamp("us", "UTC"))],
    ],
    ids=["nulls and text", "nulls and integers", "nulls and late lists", "no rows", "unsigned", "zones"],
)
def test_a_new_table_gets_a_type_that_holds_the_values_of_all_files(loader, inbox, save, columns, order):
    for number, column in enumerate(order(columns)):
        save(f"{number}.parquet", parquet_bytes(pa.table({"v": column})))

    values = loader.load(inbox / "*").table.read()["v"].to_pylist()

    assert values == [value for column in order(columns) for value in column.to_pylist()]


def test_a_column_with_values_in_no_file_keeps_its_type(loader, inbox, save):
    for name, type_ in (("a", pa.null()), ("b", pa.date32())):
        save(name, parquet_bytes(pa.table({"v": pa.array([None], type_)})))

    assert loader.load(inbox / "*").table.schema.types == [pa.date32()]


def test_files_whose_types_have_nothing_in_common_are_refused(loader, inbox, save):
    save("a.parquet", parquet_bytes(pa.table({"id": [1]})))
    save("b.parquet", parquet_bytes(pa.table({"id": ["x"]})))

    with pytest.raises(InvalidArgumentError, match="int64 in one file and string in another"):
        loader.load(inbox / "*")


@pytest.mark.parametrize(
    ("values", "options"),
    [
        ([None, "a", LONG], {}),
        ([[], ["a"], [LONG]], {}),
        ([None, None, {"n": 1, "s": LONG}], {}),
        (["a", "b", LONG], {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    ],
    ids=["text", "list", "struct", "prefixes"],
)
def test_batches_are_bounded_however_well_the_values_are_encoded(values, options):
    rows, file = pa.table({"v": values}), io.BytesIO()
    pq.write_table(pa.concat_tables([rows[:2], *[rows.take([2] * 100)] * 40]), file, **options)
    file.seek(0)

    with open_records(file) as records:
        sizes = [(len(batch), batch.nbytes) for batch in records]

    assert sum(rows for rows, _ in sizes) == 4002
    assert max(size for _, size in sizes) < 40 * 2**20


def test_every_kind_of_column_comes_through_row_groups_of_any_size():
    table = pa.table(
        {
            "map": pa.array([[("k", "v")], None, []] * 3, pa.map_(pa.string(), pa.string())),
            "coded": pa.array(["a", None, "b"] * 3).dictionary_encode(),
            "large": pa.array([b"a", None, LONG.encode() * 50] * 3, pa.large_binary()),
            "none": pa.nulls(9, pa.string()),
        }
    )
    file = io.BytesIO()
    pq.write_table(table, file, row_group_size=2)

    assert read(file.getvalue()).to_pylist() == table.to_pylist()
    assert len(read(parquet_bytes(table[:0]))) == 0


def with_footer(data, change):
    """The file with its footer as another writer would have left it."""
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    footer = thrift.decode(data[start:-8])
    change(footer)
    encoded = thrift.encode(footer)
    return data[:start] + encoded + len(encoded).to_bytes(4, "little") + b"PAR1"


def test_a_footer_that_counts_no_rows_hides_none(loader, save):
    data = with_footer(parquet_bytes(pa.table({"id": [7, 8, 9]})), lambda footer: footer.update({3: 0}))

    assert loader.load(save("a.parquet", data)).table.read().to_pydict() == {"id": [7, 8, 9]}


@pytest.mark.parametrize(
    "damage",
    [lambda footer: footer[2].values[1].update({3: 0}), lambda footer: footer[4].values[0].update({3: 0})],
    ids=["a column with nulls is required", "a row group has no rows"],
)
def test_a_footer_that_contradicts_itself_is_refused(damage):
    data = with_footer(parquet_bytes(pa.table({"s": ["a", None]})), damage)

    with pytest.raises(InvalidArgumentError, match="not a readable Parquet file"):
        read(data)


def test_an_enum_is_text():
    def annotate(footer):
        column = footer[2].values[1]
        column[6], column.kinds[6] = 4, column.kinds[1]  # converted_type = ENUM

    file = io.BytesIO()
    pq.write_table(pa.table({"v": [b"RED"]}), file, store_schema=False)

    assert read(with_footer(file.getvalue(), annotate)).to_pydict() == {"v": ["RED"]}


def int96_bytes(values, unit="us"):
    """As Hive and Impala write times: with nothing that tells their zone."""
    file, times = io.BytesIO(), pa.array(values, pa.timestamp(unit))
    rows = pa.table({"v": times, "in": pa.array([{"list": [one]} for one in times.to_pylist()])})
    pq.write_table(rows, file, use_deprecated_int96_timestamps=True, store_schema=False)
    return file.getvalue()


def test_int96_times_span_the_years_1_to_9999(loader, save):
    times = [datetime.min, None, datetime(2025, 3, 1), datetime.max]

    table = loader.load(save("a.parquet", int96_bytes(times))).table

    assert table.read().to_pylist() == [{"v": one, "in": {"list": [one]}} for one in times]


def test_the_nanoseconds_of_an_int96_time_are_never_cut_off(loader, save):
    data = int96_bytes([0, 1], "ns")

    assert read(data)["v"].cast(pa.int64()).to_pylist() == [0, 1]
    with pytest.raises(InvalidRecordError, match="Row 2: Field 'v'"):
        loader.load(save("a.parquet", data))


def test_int96_times_that_no_one_unit_holds_are_refused():
    file, rows = io.BytesIO(), {"fine": pa.array([1], pa.timestamp("ns")), "far": [datetime.max]}
    pq.write_table(pa.table(rows), file, use_deprecated_int96_timestamps=True)

    with pytest.raises(InvalidRecordError, match="'far' has a time outside"):
        read(file.getvalue())


@pytest.mark.parametrize("exists", [False, True])
def test_times_without_a_zone_are_given_the_one_that_is_named(catalog, save, exists):
    path = save("a.parquet", int96_bytes([datetime(2100, 7, 1, 12), None]))
    if exists:
        catalog.create_table("t", {"V": datetime, "in": {"LIST": list[datetime]}})
        with pytest.raises(InvalidArgumentError, match=r"'V' has no time zone.*--timezone"):
            FileLoader(catalog, "t").load(path)

    table = FileLoader(catalog, "t", read_options=ReadOptions(timezone="Europe/Oslo")).load(path).table

    moments = [datetime(2100, 7, 1, 10, tzinfo=UTC), None]
    assert table.read()[0].to_pylist() == moments
    assert table.read()[1].flatten()[0].to_pylist() == [[one] for one in moments]


def test_a_time_that_a_clock_change_skips_is_a_bad_row(catalog, save):
    path = save(
        "a.parquet", parquet_bytes(pa.table({"v": [datetime(2025, 3, 30, hour) for hour in (1, 2, 3)]}))
    )
    oslo = ReadOptions(timezone="Europe/Oslo")

    with pytest.raises(InvalidRecordError, match="'v' in row 2 has a time that is skipped"):
        FileLoader(catalog, "t", read_options=oslo).load(path)
    result = FileLoader(catalog, "t", read_options=oslo, dead_letter="bad").load(path)

    assert (result.rows, catalog.table("bad").read()["_line"].to_pylist()) == (2, [2])


def test_a_date_that_python_cannot_hold_is_a_bad_row(catalog, save):
    path = save("a.parquet", parquet_bytes(pa.table({"v": pa.array([2**31 - 1, 0], pa.date32())})))

    result = FileLoader(catalog, "t", dead_letter="bad").load(path)

    assert (result.rows, result.bad_rows) == (1, 1)


def test_an_extension_type_outlasts_another_spelling_of_its_struct(catalog, save):
    table = catalog.create_table("t", {"v": {"id": bytes, "on": bool}})
    members = [pa.array([bytes(16)], pa.uuid()), pa.array([1], pa.bool8())]
    rows = pa.table({"v": pa.StructArray.from_arrays(members, ["ID", "ON"])})

    FileLoader(catalog, "t").load(save("a.parquet", parquet_bytes(rows)))

    assert table.read().to_pylist() == [{"v": {"id": bytes(16), "on": True}}]
