"""Each of Spark's types, in Parquet as Spark writes it, loads as its value or is refused by name."""

from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

from producers.files import FileLoader
from queue_tables import InvalidArgumentError, InvalidRecordError
from tests.queue_tables.rows.library_types import POINT_WKB
from tests.queue_tables.rows.routes import rows_of

pytestmark = pytest.mark.xdist_group("spark")

MOMENT = datetime(2025, 3, 1, 10, 0, 0, 123_456, UTC)
AT = f"timestamp'{MOMENT}'"
# Each column's SQL, its type in an existing table, and its value.
STORED = {
    "tiny": ("7Y", int, 7),
    "small": ("7S", int, 7),
    "big": ("7L", int, 7),
    "real": ("0.5F", float, 0.5),
    "flag": ("true", bool, True),
    "price": ("1.50", Decimal, Decimal("1.5")),
    "wide": (f"{10**37}", "DECIMAL(38, 0)", 10**37),
    "text": ("'é' collate utf8_lcase", str, "é"),
    "raw": ("x'ff'", bytes, b"\xff"),
    "nothing": ("null", str, None),
    "old_day": ("date'1500-01-01'", date, date(1500, 1, 1)),
    "clock": ("time'10:30:00'", time, time(10, 30)),
    "moment": (AT, datetime, MOMENT),
    "first": ("timestamp'0001-01-01 00:00:00Z'", datetime, datetime.min.replace(tzinfo=UTC)),
    "last": ("timestamp'9999-12-31 23:59:59.999999Z'", datetime, datetime.max.replace(tzinfo=UTC)),
    "local": ("timestamp_ntz'2025-03-01 10:00:00'", pa.timestamp("us"), datetime(2025, 3, 1, 10)),
    "list": (f"array({AT}, null)", list[datetime], [MOMENT, None]),
    "map": (f"map({AT}, {AT})", dict[datetime, datetime], {MOMENT: MOMENT}),
    "struct": (f"named_struct('n', 1, 'at', {AT})", {"n": int, "at": datetime}, {"n": 1, "at": MOMENT}),
    "shape": (f"st_geomfromwkb(x'{POINT_WKB.hex()}')", bytes, POINT_WKB),
}


def written(spark, folder, columns, **options):
    selected = ", ".join(f"{sql} as `{name}`" for name, sql in columns.items())
    spark.sql(f"select {selected}").write.options(**options).parquet(str(folder / "out"))
    [path] = (folder / "out").glob("*.parquet")
    return path


@pytest.fixture(scope="module")
def every_type(spark, tmp_path_factory):
    return written(
        spark, tmp_path_factory.mktemp("types"), {name: sql for name, (sql, _, _) in STORED.items()}
    )


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.full
def test_the_values_of_sparks_file_come_back(catalog, every_type, exists):
    if exists:
        catalog.create_table("t", {name: column for name, (_, column, _) in STORED.items()})

    table = FileLoader(catalog, "t").load(every_type).table

    assert rows_of(table) == [{name: value for name, (_, _, value) in STORED.items()}]


def test_a_column_without_a_zone_takes_sparks_times_in_utc(catalog, every_type):
    table = catalog.create_table("t", {"moment": pa.timestamp("us")})

    FileLoader(catalog, "t", add_columns=True).load(every_type)

    assert rows_of(table)[0]["moment"] == MOMENT.replace(tzinfo=None)


@pytest.mark.parametrize(
    ("sql", "storage"),
    [
        ("interval 1 day", int),
        ("map('k', named_struct('x', interval 1 year))", "MAP<STRING, ROW<x INT>>"),
        ("parse_json('7')", {"metadata": bytes, "value": bytes, "typed_value": int}),
    ],
    ids=["days", "nested years", "variant"],
)
def test_a_type_that_spark_only_encodes_is_refused_by_name(spark, catalog, tmp_path, sql, storage):
    path = written(spark, tmp_path, {"v": sql})
    catalog.create_table("existing", {"v": storage})

    for name in ("new", "existing"):
        with pytest.raises(InvalidRecordError, match=r"Field 'v(\.x)?' has the type (INTERVAL|VARIANT)"):
            FileLoader(catalog, name).load(path)


def test_sparks_arrow_form_of_a_variant_is_refused_by_name(spark, catalog):
    rows = spark.sql("select parse_json('7') as v").toArrow()

    with pytest.raises(InvalidArgumentError, match=r"'v' has the type .*variant"):
        catalog.create_table("new", rows.schema)
    with pytest.raises(InvalidRecordError, match=r"'v' has the type .*variant"):
        catalog.create_table("existing", {"v": {"value": bytes, "metadata": bytes}}).write(rows)


def test_only_the_dates_that_differ_in_sparks_legacy_calendar_are_refused(spark, catalog, tmp_path):
    days = "explode(array(date'1500-01-01', date'1600-01-01'))"
    spark.conf.set("spark.sql.parquet.datetimeRebaseModeInWrite", "LEGACY")
    try:
        path = written(spark, tmp_path, {"v": days})
    finally:
        spark.conf.unset("spark.sql.parquet.datetimeRebaseModeInWrite")

    table = FileLoader(catalog, "t", dead_letter="bad").load(path).table

    assert rows_of(table) == [{"v": date(1600, 1, 1)}]
    assert "legacy calendar" in rows_of(catalog.table("bad"))[0]["_error"]
