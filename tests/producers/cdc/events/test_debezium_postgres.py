"""Debezium's PostgreSQL connector, on a real broker: the table must equal its source."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from producers.cdc import SourceError
from tests.producers.cdc.events.connectors import PostgresConnector
from tests.support.kafka import on_kafka

pytestmark = on_kafka

SAME, TEXT = object(), object()  # the value as the driver reads it from the source, or as its text
POINT = bytes.fromhex("0101000000000000000000f03f0000000000000040")
UUID = "5f53bdb8-6041-4b0b-9248-bdb3c7f5dadb"
VALUES = [  # a type, a value of it, and what the table must have
    ("smallint", "-32768", SAME),
    ("integer", "2147483647", SAME),
    ("bigint", "-9223372036854775808", SAME),
    ("oid", "4000000000", SAME),
    ("positive", "5", 5),
    ("integer DEFAULT 7", None, None),
    ("boolean", "true", SAME),
    ("real", "0.5", SAME),
    ("double precision", "0.1", SAME),
    ("double precision", "-Infinity", SAME),
    ("numeric(10, 2)", "-12.5", SAME),
    ("numeric(5, -2)", "12300", SAME),
    ("numeric(50, 3)", "1e40", TEXT),
    ("numeric", "-0.000000000000000000000000000000000000000000125", TEXT),
    ("money", "12.34", Decimal("12.34")),
    ("text", "Zoë 🎉", SAME),
    ("varchar(9)", "", SAME),
    ("char(4)", "a", SAME),
    ("bytea", r"\x00ff", SAME),
    ("bit(1)", "1", True),
    ("bit(12)", "001000000101", TEXT),
    ("bit(70)", "01" * 35, TEXT),
    ("varbit", "100000101", TEXT),
    ("varbit(20)", "101", TEXT),
    ("date", "0001-01-01", SAME),
    ("date", "infinity", date.max),
    ("date", "-infinity", date.min),
    ("time", "24:00", TEXT),
    ("time(3)", "01:02:03.5", TEXT),
    ("timetz", "03:02:03+02", "01:02:03Z"),
    ("timestamp", "1500-02-03 04:05:06.000007", SAME),
    ("timestamp", "infinity", datetime.max),
    ("timestamp(3)", "1969-12-31 23:59:59.999", SAME),
    ("timestamp(3)", "infinity", datetime.max.replace(microsecond=999_000)),
    ("timestamp(0)", "-infinity", datetime.min),
    ("timestamptz", "2024-06-01 12:00:00.5+02", SAME),
    ("timestamptz", "-infinity", datetime.min.replace(tzinfo=UTC)),
    ("interval", "1 year 2 mons 3 days 04:05:06.789", TEXT),
    ("interval", "-10 days +00:00:00.5", TEXT),
    ("interval", "0", TEXT),
    ("uuid", UUID, TEXT),
    ("json", '{"a":  1.10}', TEXT),
    ("jsonb", "null", TEXT),
    ("xml", "<a/>", TEXT),
    ("mood", "fine", TEXT),
    ("inet", "10.0.0.1/8", TEXT),
    ("cidr", "10.0.0.0/8", TEXT),
    ("macaddr", "08:00:2b:01:02:03", TEXT),
    ("macaddr8", "08:00:2b:01:02:03:04:05", TEXT),
    ("tsvector", "a b", TEXT),
    ("int4range", "[1,5)", TEXT),
    ("numrange", "(1.5,)", TEXT),
    ("daterange", "[2020-01-01,2020-02-01)", TEXT),
    ("tsrange", "[2020-01-01,)", TEXT),
    ("int4multirange", "{[1,5)}", b"{[1,5)}"),
    ("pair", "(1,a)", b"(1,a)"),
    ("pg_lsn", "0/1", b"0/1"),
    ("point", "(1,2)", {"x": 1.0, "y": 2.0, "wkb": POINT, "srid": None}),
    ("integer[]", "{1,NULL}", SAME),
    ("text[]", "{}", SAME),
    ("boolean[]", "{t,f}", SAME),
    ("float8[]", "{0.1,Infinity}", SAME),
    ("numeric(6, 2)[]", "{1.5}", SAME),
    ("numeric[]", "{1.5,NULL}", ["1.5", None]),
    ("date[]", "{infinity,2020-01-01}", [date.max, date(2020, 1, 1)]),
    ("timestamptz[]", '{"2024-06-01 12:00+02"}', SAME),
    ("uuid[]", f"{{{UUID}}}", [UUID]),
    ("mood[]", "{fine}", ["fine"]),
]


def many(item):
    return f"(SELECT array_agg({item}) FROM generate_series(1, 400) n)"


LONG_TEXT = f"array_to_string({many('md5(random()::text)')}, '')"
WITH_PLACEHOLDER = {
    "text": LONG_TEXT,
    "bytea": f"{LONG_TEXT}::bytea",
    "xml": f"{LONG_TEXT}::xml",
    "text[]": many("md5(n::text)"),
    "bytea[]": many("md5(n::text)::bytea"),
    "integer[]": many("n"),
    "bigint[]": many("n"),
    "date[]": many("date '2000-01-01' + n"),
    "uuid[]": many("gen_random_uuid()"),
}
SENT_AS_NULL = {
    "float8[]": many("random()"),
    "smallint[]": many("n"),
    "numeric(9, 2)[]": many("n"),
    "timestamptz[]": many("now() + n * interval '1 day'"),
    "oid[]": many("n"),
    "varbit": "repeat('101', 9000)::varbit",
}


@pytest.fixture
def debezium(connect, pg):
    return PostgresConnector(connect, pg)


def create_large(pg, table, values):
    """Its one row has every value outside it, uncompressed."""
    columns = ", ".join(f"c{index} {kind} STORAGE EXTERNAL" for index, kind in enumerate(values))
    pg.run(
        f"CREATE TABLE {table} (id int PRIMARY KEY, version int, {columns}) WITH (toast_tuple_target = 128)",
        f"INSERT INTO {table} VALUES (1, 0, {', '.join(values.values())})",
    )


def large_rows(pg, table):
    """With the UUIDs as text, as tables have them."""
    name = f"c{list(WITH_PLACEHOLDER).index('uuid[]')}"
    return [row | {name: list(map(str, row[name]))} if row[name] else row for row in pg.rows(table)]


def test_every_type_arrives_from_a_snapshot_and_from_the_log(pg, debezium):
    columns = {f"c{index}": case for index, case in enumerate(VALUES)}
    literals = ", ".join("NULL" if value is None else f"'{value}'" for _, value, _ in VALUES)
    pg.run(
        "CREATE TYPE mood AS ENUM ('fine')",
        "CREATE TYPE pair AS (a int, b text)",
        "CREATE DOMAIN positive AS int",
        f"CREATE TABLE t (id int PRIMARY KEY, {', '.join(f'{name} {case[0]}' for name, case in columns.items())})",
        f"INSERT INTO t VALUES (1, {literals})",
        "SET IntervalStyle = iso_8601",
    )
    expected = {}
    for name, (_, _, value) in columns.items():
        query = f"SELECT {name}{'::text' * (value is TEXT)} AS value FROM t"
        expected[name] = pg.run(query)[0]["value"] if value is SAME or value is TEXT else value

    with debezium.running():
        debezium.wait_for_events("t", 1)
        pg.run(
            f"INSERT INTO t VALUES (2, {literals})",
            "INSERT INTO t (id) VALUES (3)",
            "DELETE FROM t WHERE id = 3",
        )
        debezium.wait_for_events("t", 5)

    assert debezium.apply("t") == [{"id": 1} | expected, {"id": 2} | expected]
    assert debezium.notices == []


@pytest.mark.parametrize("partitions", [1, 4])
def test_large_unchanged_values_outlast_updates_changed_keys_and_a_replay(pg, debezium, partitions):
    create_large(pg, "t", WITH_PLACEHOLDER)
    pg.run("INSERT INTO t (id) SELECT generate_series(100, 119)")  # for every partition
    debezium.broker.create_topic(debezium.topic("t"), partitions)
    with debezium.running():
        debezium.assert_reaches("t", large_rows(pg, "t"))
        pg.run(f"SELECT pg_copy_logical_replication_slot('{pg.name}', '{pg.name}_behind')")
        pg.update("t", 1, version=1)
        for key in range(1, 6):
            pg.move("t", key, key + 1, version=key + 1)
        pg.run(f"INSERT INTO t VALUES (1, 0, {', '.join(WITH_PLACEHOLDER.values())})")
        debezium.wait_for_events("t", 38)
    assert debezium.apply("t") == large_rows(pg, "t")

    with debezium.running({"slot.name": f"{pg.name}_behind", "snapshot.mode": "no_data"}):
        debezium.wait_for_events("t", 55)  # as after a crash that lost the connector's offsets

    assert debezium.apply("t") == large_rows(pg, "t")
    assert debezium.notices == []
    assert debezium.applied.changes <= partitions  # only a partition's last cannot be told from a new event


def test_a_null_that_may_be_a_large_unchanged_value_stops_until_it_is_explained(pg, debezium):
    create_large(pg, "t", SENT_AS_NULL)
    with debezium.running():
        debezium.assert_reaches("t", before := pg.rows("t"))
        pg.update("t", 1, version=1)
        pg.move("t", 1, 2, version=2)
        debezium.wait_for_events("t", 5)

        with pytest.raises(
            SourceError, match=r"offset 1 of partition 0: .*REPLICA IDENTITY FULL.*--toast-nulls"
        ):
            debezium.apply("t")
        assert pg.catalog.table("t").read().to_pylist() == before
        assert debezium.apply("t", toast_nulls="keep") == pg.rows("t")

        pg.run(
            "ALTER TABLE t REPLICA IDENTITY FULL", "UPDATE t SET c0 = NULL", "UPDATE t SET id = 3, c1 = NULL"
        )
        debezium.assert_reaches("t", pg.rows("t"))


def test_truncations_and_the_changes_of_a_partitioned_table_arrive(pg, debezium):
    pg.run(
        "CREATE TABLE t (id int PRIMARY KEY, version int, note text) PARTITION BY RANGE (id)",
        "CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (100)",
        "CREATE TABLE high PARTITION OF t DEFAULT",
    )
    pg.insert("t", 1, 2, 101)
    debezium.broker.create_topic(debezium.topic("t"), 3)
    with debezium.running():
        debezium.assert_reaches("t", pg.rows("t"))
        pg.insert("t", *range(10, 40))
        pg.run("TRUNCATE t")
        pg.insert("t", *range(30, 60))
        pg.move("t", 31, 131, version=1)
        debezium.wait_for_events("t", 67)

    assert debezium.apply("t") == pg.rows("t")


def test_a_history_of_changed_columns_loads_and_the_remedies_make_the_table_equal(pg, debezium):
    pg.run("CREATE TABLE t (id int PRIMARY KEY, size int, old int, gone int)")
    pg.run("INSERT INTO t VALUES (1, 1, 1, 1), (2, 2, 2, 2)")
    with debezium.running():
        debezium.wait_for_events("t", 2)
        pg.run(
            "ALTER TABLE t ALTER size TYPE text, DROP gone, ADD currency text NOT NULL DEFAULT 'EUR'",
            "ALTER TABLE t RENAME old TO new",
            "ALTER TABLE t RENAME id TO item_id",
            "UPDATE t SET size = 'ten' WHERE item_id = 1",
        )
        debezium.wait_for_events("t", 3)
    assert [row["size__string"] for row in debezium.apply("t")] == ["ten", None]
    said = " ".join(debezium.notices)
    for words in (
        "now sends 'new', 'currency'",
        "no longer sends 'old', 'gone'",
        "'id' to 'item_id'",
        "'size__string'",
    ):
        assert words in said

    table = pg.catalog.table("t")
    for name in ("size", "old", "gone"):
        table.drop_column(name)
    table.rename_column("size__string", "size")
    with debezium.running({"snapshot.mode": "always"}):
        debezium.assert_reaches("t", pg.run("SELECT item_id AS id, size, new, currency FROM t ORDER BY 1"))


def test_a_primary_key_that_gains_a_column_stops_before_rows_are_merged(pg, debezium):
    pg.run("CREATE TABLE t (id int PRIMARY KEY, tenant int)", "INSERT INTO t VALUES (1, 1), (2, 1)")
    with debezium.running():
        debezium.assert_reaches("t", before := pg.rows("t"))
        pg.run(
            "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (tenant, id)",
            "INSERT INTO t VALUES (1, 2)",
        )
        debezium.wait_for_events("t", 3)

    with pytest.raises(SourceError, match=r"key is \(tenant, id\), but the table's is \(id\)"):
        debezium.apply("t", primary_key="id")
    assert pg.catalog.table("t").read().to_pylist() == before


def test_without_the_envelope_declared_columns_and_large_values_arrive(pg, debezium):
    columns = {
        "id": int,
        "day": date,
        "at": "TIMESTAMP(3)",
        "price": "DECIMAL(9, 2)",
        "list": "ARRAY<DOUBLE>",
    }
    pg.catalog.create_table("t", columns, primary_key="id")
    pg.run(
        "CREATE TABLE t (id int PRIMARY KEY, day date, at timestamp(3), price numeric, list float8[])",
        "ALTER TABLE t ADD ratio numeric",
        f"INSERT INTO t VALUES (1, 'infinity', '-infinity', 1.5, {many('random()')}, 0.25)",
    )
    expected = {"id": 1, "day": date.max, "at": datetime.min, "price": Decimal("1.5"), "ratio": "0.25"}
    expected |= pg.run("SELECT list FROM t")[0]
    with debezium.running({"key.converter.schemas.enable": False, "value.converter.schemas.enable": False}):
        debezium.assert_reaches("t", [expected])
        pg.run("UPDATE t SET price = 2")
        debezium.wait_for_events("t", 2)

    with pytest.raises(SourceError, match="null for 'list'"):
        debezium.apply("t")
    assert debezium.apply("t", toast_nulls="keep") == [expected | {"price": 2}]


def test_keys_that_do_not_identify_a_row_are_told_from_those_that_do(pg, debezium):
    tables = {"deferred": "DEFERRABLE", "full_rows": "", "plain": "", "indexed": ""}
    for table, timing in tables.items():
        pg.run(
            f"CREATE TABLE {table} (id int PRIMARY KEY {timing}, code int NOT NULL UNIQUE DEFAULT 7)",
            f"INSERT INTO {table} VALUES (0, 10), (1, 11), (2, 12)",
        )
    pg.run(
        "ALTER TABLE deferred REPLICA IDENTITY FULL",
        "ALTER TABLE full_rows REPLICA IDENTITY FULL",
        "DELETE FROM indexed WHERE id = 0",
        "ALTER TABLE indexed REPLICA IDENTITY USING INDEX indexed_code_key",
    )
    with debezium.running():
        for table in tables:
            debezium.assert_reaches(table, pg.rows(table))
        for table in "full_rows", "plain":
            moves = (
                f"UPDATE {table} SET id = {new} WHERE id = {old}" for old, new in [(0, 9), (1, 0), (9, 1)]
            )
            pg.run(f"DO $$ BEGIN {'; '.join(moves)}; DELETE FROM {table} WHERE id = 0; END $$")
            debezium.assert_reaches(table, pg.rows(table))
        assert debezium.notices == []

        pg.run("UPDATE deferred SET id = id + 1", "DELETE FROM indexed WHERE id = 2")
        debezium.wait_for_events("deferred", 12)
        debezium.wait_for_events("indexed", 4)

    with pytest.raises(SourceError, match=r"had the key \(1\) at once.*NOT DEFERRABLE"):
        debezium.apply("deferred")
    assert pg.catalog.table("deferred").read().num_rows == 3
    debezium.apply("indexed")
    assert ["REPLICA IDENTITY is an index" in notice for notice in debezium.notices] == [True]
