import io
import random
from datetime import date

import pyarrow as pa
import pytest

from producers._ingest import chunks
from producers.files import FileLoader, ReadOptions
from queue_tables import InvalidArgumentError, InvalidRecordError
from queue_tables.catalog import catalog_on
from queue_tables.runtime import Runtime
from queue_tables.storage.disk import Disk
from queue_tables.storage.local import LocalStorage
from tests.producers.files.reading import Trickle, parquet_bytes, stored

CSV = f'id,note\n1,a\nx,"b,b"\n3\n4,"d"d\n,e\n6,{"f" * 2000}\n7,g\n'
JSON_LINES = '{"id":1}\n{"id":"x"}\n{"id":3\n4\n{}\n{"id":6,"other":1}\n{"id":7}\n{"id":'


@pytest.fixture
def loader(catalog):
    catalog.create_table(
        "t", {"id": "BIGINT NOT NULL", "note": str}, options={"queue.max-record-size": "1kb"}
    )
    return FileLoader(catalog, "t", dead_letter="bad")


def test_each_bad_row_of_a_csv_file_is_kept_with_its_place_cause_and_text(catalog, loader, save):
    path = save("a.csv", CSV)

    result = loader.load(path)

    assert (result.rows, result.bad_rows, stored(catalog)) == (2, 5, [1, 7])
    bad = catalog.table("bad").read().to_pydict()
    assert (bad["_line"], bad["_column"]) == ([3, 4, 5, 6, 7], ["id", None, None, "id", "note"])
    assert bad["_text"] == CSV.splitlines()[2:-1]
    assert (bad["_file"][0], bad["_origin_table"][0]) == (str(path), "default.t")
    assert "is not a number" in bad["_error"][0]


@pytest.mark.parametrize("step", [7, 1000])
def test_bad_lines_of_json_are_set_aside_however_they_arrive(catalog, loader, step):
    loader.load(Trickle(JSON_LINES.encode(), step))

    assert stored(catalog) == [1, 7]
    assert stored(catalog, "_line", "bad") == [2, 3, 4, 5, 6, 8]
    assert stored(catalog, "_text", "bad")[:3] == ['{"id":"x"}', '{"id":3', "4"]


def test_rows_of_parquet_that_do_not_fit_are_set_aside(catalog, loader, save):
    loader.load(save("a.parquet", parquet_bytes(pa.table({"id": [1, None, 3, None]}))))

    assert (stored(catalog), stored(catalog, "_line", "bad")) == ([1, 3], [2, 4])


def test_records_of_an_array_on_one_line_are_told_apart(catalog, loader, save):
    loader.load(save("a.json", '[{"id":1},{"id":1.5},{"id":"x"},{"id":4}]'))

    assert (stored(catalog), stored(catalog, "_text", "bad")) == ([1, 4], ['{"id":1.5}', '{"id":"x"}'])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("day\n03/04/2025\nnever\n", "--date-order"),
        ("day\n03/25/2025\n25/03/2025\n03/04/2025\n", "--date-order"),
        ("other\n1\n", "not in the table"),
        ('{\n "a": oops,\n "b":\n {"day": "2025-01-01"}\n}\n', "not valid JSON"),
    ],
    ids=["ambiguous", "two styles", "header", "indented"],
)
def test_a_fault_of_the_whole_file_still_stops_the_load(catalog, save, text, cause):
    catalog.create_table("t", {"day": date})

    with pytest.raises(InvalidRecordError, match=cause):
        FileLoader(catalog, "t", dead_letter="bad").load(save("data", text))

    assert (catalog.tables(), stored(catalog, "day")) == (["default.t"], [])


def test_a_late_value_settles_the_style_although_a_bad_one_comes_first(catalog, save):
    catalog.create_table("t", {"day": date})
    days = [f"03/04/{year}" for year in range(1980, 2025)]

    FileLoader(catalog, "t", dead_letter="bad").load(
        save("a.csv", "\n".join(["day", "x", *days, "03/25/2025"]))
    )

    assert (stored(catalog, "day")[0], stored(catalog, "_text", "bad")) == (date(1980, 3, 4), ["x"])


def test_inference_passes_over_broken_rows(catalog, save):
    FileLoader(catalog, "t", dead_letter="bad").load(save("a.csv", "id,n\n1,2\nx,y,z\n3,4\n5,6\n"))

    assert (stored(catalog), stored(catalog, "_text", "bad")) == ([1, 3, 5], ["x,y,z"])


def test_every_row_ends_up_in_one_table_and_in_order(catalog, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 700)
    catalog.create_table("t", {"id": int, "day": date, "tags": list[int]})
    good, bad = "{},25/03/2025,[1]", ["{},never,[]", "{}x,04/03/2025,", "{},,[true]", "{},,,x"]
    shapes = random.Random(1).choices([good, *bad], [8, 1, 1, 1, 1], k=200)
    lines = [shape.format(number) for number, shape in enumerate(shapes)]

    FileLoader(catalog, "t", dead_letter="bad").load(io.BytesIO("\n".join(["id,day,tags", *lines]).encode()))

    assert stored(catalog) == [number for number, shape in enumerate(shapes) if shape == good]
    assert stored(catalog, "_text", "bad") == [line for line in lines if "25/03" not in line]


@pytest.mark.parametrize("is_decided", [False, True], ids=["before the entry", "before the snapshot"])
def test_a_load_that_dies_between_its_two_commits_repeats_nothing(catalog, loader, inbox, save, is_decided):
    save("a.csv", "id\n1\nx\n")
    save("b.csv", "id\n2\ny\n")

    class DyingDisk(Disk):
        def link(self, source, target):
            if "/t/" in target and target.endswith("/snapshot-2" if is_decided else "/2-1"):
                raise KeyboardInterrupt
            super().link(source, target)

    dying = catalog_on(LocalStorage(catalog.location, Runtime(), DyingDisk()))
    with pytest.raises(KeyboardInterrupt):
        FileLoader(dying, "t", dead_letter="bad").load(inbox / "*")
    assert stored(catalog, "_text", "bad") == ["x", "y"]
    assert is_decided or stored(catalog) == [1]
    result = loader.load(inbox / "*")

    assert (result.rows, result.bad_rows, len(result.skipped_files)) == (
        (0, 0, 2) if is_decided else (1, 0, 1)
    )
    assert (stored(catalog), stored(catalog, "_text", "bad")) == ([1, 2], ["x", "y"])


def test_a_reload_with_other_flags_leaves_out_only_the_very_rows_that_were_set_aside(catalog, save):
    path = save("a.csv", "day\n03/25/2025\n25/03/2025\nnever\n26/03/2025\n")

    for order in ("mdy", "dmy"):
        catalog.create_table("t", {"day": date})
        FileLoader(catalog, "t", dead_letter="bad", read_options=ReadOptions(date_order=order)).load(path)
        catalog.drop_table("t")

    assert stored(catalog, "_line", "bad") == [3, 4, 5, 2]


def test_a_grown_file_goes_on_from_its_place_whichever_rows_the_flags_make_bad(catalog, save):
    catalog.create_table("t", {"id": int})

    for text, null in [("-\n5\n5\n", ()), ("-\n5\n5\n-\n7\n", "-"), ("-\n5\n5\n-\n7\n7\n", ())]:
        loader = FileLoader(catalog, "t", dead_letter="bad", read_options=ReadOptions(null=null))
        loader.load(save("a.csv", "id\n" + text))

    assert (stored(catalog), stored(catalog, "_line", "bad")) == ([5, 5, None, 7, 7], [2])


def test_a_bad_last_line_that_is_completed_is_set_aside_whole_and_only_once(catalog, loader, inbox, save):
    loader.load(save("a.csv", "id,note\n1,a\nx"))
    loader.load(save("a.csv", "id,note\n1,a\nxy,b\n"))
    (inbox / "a.csv").rename(inbox / "b.csv")
    loader.load(save("b.csv", "id,note\n1,a\nxy,b\n3,c\n"))

    assert (stored(catalog), stored(catalog, "_text", "bad")) == ([1, 3], ["x", "xy,b"])


def test_a_table_of_another_kind_is_no_dead_letter_table(catalog, loader, save):
    catalog.create_table("bad", {"id": int})

    with pytest.raises(InvalidArgumentError, match="lacks the columns"):
        loader.load(save("a.csv", "id\n1\n"))
