from pathlib import Path

import pyarrow as pa
import pytest

from queue_tables import Catalog
from tests.interop.samples import EVERY_TYPE
from tests.queue_cli.running import Qtab, finish, objects_in


def test_create_passes_on_every_layout_flag(qtab, catalog):
    qtab(
        *(
            "create",
            "shop.orders",
            "id:int",
            "user:str",
            "day:date",
            "at:datetime",
            "a:b:DECIMAL(9, 2) NOT NULL",
        ),
        *("--buckets", 4, "--bucket-key", "user, id", "--partition-by", "day", "--event-time", "at"),
        *("-o", "write-only=true"),
    )

    table = catalog.table("shop.orders")
    assert (table.buckets, table.bucket_key, table.partition_by) == (4, ("user", "id"), ("day",))
    assert (table.event_time, table.options["write-only"]) == ("at", "true")
    assert table.schema.field("a:b") == pa.field("a:b", pa.decimal128(9, 2), nullable=False)


def test_a_topic_has_kafkas_columns(qtab, catalog):
    qtab("create", "clicks", "--topic", "--buckets", 3)

    table = catalog.table("clicks")
    assert (table.schema.names, table.buckets) == (["key", "value", "headers", "timestamp"], 3)


def test_the_types_that_describe_prints_create_the_same_columns(qtab, catalog):
    types = {name: kind for name, (kind, _) in EVERY_TYPE.items()}
    odd = pa.struct([pa.field("a `b`, c", pa.int8(), nullable=False)])
    first = catalog.create_table("first", types | {"odd": odd})

    (described,) = qtab("describe", "first")
    qtab("create", "second", *(f"{column['name']}:{column['type']}" for column in described["columns"]))

    assert catalog.table("second").schema == first.schema


def test_tables_lists_sizes_and_drop_removes_one(qtab, orders):
    qtab("create", "shop.items", "id:int")

    assert [(one["table"], one["rows"]) for one in qtab("tables")] == [
        ("default.orders", 10),
        ("shop.items", 0),
    ]
    assert [one["table"] for one in qtab("tables", "shop")] == ["shop.items"]
    qtab("drop", "orders")
    qtab("drop", "orders", "--missing-ok")
    assert [one["table"] for one in qtab("tables")] == ["shop.items"]


def test_exist_ok_accepts_only_the_same_shape(qtab, orders):
    assert qtab("create", "orders", "id:int", "user:str", "--exist-ok")[0]["created"] is False
    assert "'id'" in qtab.error("create", "orders", "id:str", "--exist-ok")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("create t", "needs columns"),
        ("create t id", "NAME:TYPE"),
        ("create t id:integr", "'integr' is not a supported type"),
        ("create t id:int id:str", "given twice"),
        ("create t id:int --bucket-key user", "'user'"),
        ("create t id:int --buckets 0", "buckets"),
        ("create t id:int -o write-only", "KEY=VALUE"),
        ("create t id:int -o write-onyl=true", "write-only"),
        ("create t id:int --topic", "Kafka's columns"),
        ("create ../t id:int", "not a valid"),
        ("create orders id:int", "--exist-ok"),
        ("describe nothing", "nothing"),
        ("drop nothing", "no table default.nothing"),
        ("read orders -c nothing", "'nothing'"),
        ("read orders --snapshot 99", "no snapshot 99"),
        ("read orders --timestamp 2025-01-01", "names no time zone"),
        ("read orders --snapshot 1 --timestamp 1sago", "not both"),
        ("consume orders --start soon", "--start must be earliest, latest"),
        ("consume orders --pin all", "--pin must be"),
        ("consumers delete orders nobody", "no consumer ID 'nobody'"),
        ("lag nothing", "nothing"),
        ("maintain nothing --follow", "nothing"),
        ("produce t nothing.csv", "Cannot read nothing.csv"),
        ("produce t --format xml", "--format must be"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it_and_changes_nothing(qtab, catalog, orders, command, cause):
    assert cause in qtab.error(*command.split())
    assert catalog.tables() == ["default.orders"]


def test_the_warehouse_is_the_flag_then_the_variable_then_a_folder_here(qtab, catalog, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")

    qtab("--warehouse", "flag", "create", "a", "id:int")
    qtab("create", "b", "id:int")
    qtab.environment["QTAB_WAREHOUSE"] = None
    qtab("create", "c", "id:int")

    found = [Catalog(place).tables() for place in ("flag", catalog.location, "warehouse")]
    assert found == [["default.a"], ["default.b"], ["default.c"]]


def test_a_damaged_table_is_named_and_the_others_are_still_listed(qtab, catalog, orders):
    broken = catalog.create_table("broken", {"id": int})
    Path(broken.location, "schema", "schema-0").write_text("{")

    status, output, errors = finish(qtab.start("tables"))

    assert (status, [one["table"] for one in objects_in(output)]) == (1, ["default.orders"])
    assert errors.startswith("Error in default.broken:")
    assert errors.count("\n") == 1


def test_a_warehouse_on_s3_is_configured_by_the_usual_variables(s3_warehouse):
    qtab = Qtab(s3_warehouse.url)
    qtab.environment |= s3_warehouse.environment

    qtab("produce", "orders", input="id\n1\n2\n")

    assert qtab("consume", "orders", "--consumer-id", "billing") == [{"id": 1}, {"id": 2}]
    assert qtab("lag")[0]["rows_behind"] == 0


def test_a_command_in_a_pipe_loads_none_of_the_slow_libraries(qtab, orders):
    qtab.environment["PYTHONPROFILEIMPORTTIME"] = "1"

    _, imports = qtab.start("read", "orders").communicate()

    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "pyarrow" in loaded
    assert not loaded & {"rich", "pandas", "pyspark", "pyarrow.dataset", "producers", "consumers"}
