import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from producers.files import FileLoader, open_records
from queue_tables import InvalidArgumentError
from tests.files.reading import parquet_bytes, read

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
