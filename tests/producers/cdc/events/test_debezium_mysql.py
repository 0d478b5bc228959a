"""Debezium's MySQL connector, on a real broker: the table must equal its source."""

from datetime import UTC, datetime

import pytest

from tests.producers.cdc.events.connectors import MySqlConnector
from tests.support.kafka import on_kafka

pytestmark = on_kafka

SAME = object()  # the value as the driver reads it from the source
POINT = bytes.fromhex("0101000000000000000000f03f0000000000000040")
VALUES = [  # a type, a value of it, and what the table must have
    *((kind, "-128", SAME) for kind in ("tinyint", "smallint", "mediumint", "int", "bigint")),
    ("tinyint unsigned", "255", SAME),
    ("smallint unsigned", "65535", SAME),
    ("mediumint unsigned", "16777215", SAME),
    ("int unsigned", "4294967295", SAME),
    ("bigint unsigned", "18446744073709551615", SAME),
    ("int DEFAULT 7", "NULL", None),
    ("boolean", "2", SAME),
    ("float", "0.5", SAME),
    ("double", "0.1", SAME),
    ("decimal(38, 10)", "-1234567890123456789012345678.0123456789", SAME),
    ("decimal(65, 2)", "1.5", "1.50"),
    ("bit(1)", "1", True),
    ("bit(12)", "b'101000000001'", 2561),
    ("bit(64)", "18446744073709551614", 2**64 - 2),
    ("year", "2155", SAME),
    ("date", "'0050-01-01'", SAME),
    ("date", "'0000-00-00'", None),
    ("datetime", "'9999-12-31 23:59:59'", SAME),
    ("datetime(6)", "'1000-01-01 00:00:00.000001'", SAME),
    ("timestamp(6)", "'2020-01-01 02:00:00.5+02:00'", datetime(2020, 1, 1, 0, 0, 0, 500_000, UTC)),
    ("time", "'-838:59:59'", "-838:59:59"),
    ("time(6)", "'01:02:03.000004'", "01:02:03.000004"),
    ("char(4)", "'é'", SAME),
    ("varchar(9) CHARACTER SET latin1", "'Zoë'", SAME),
    ("longtext", "REPEAT('🎉', 20000)", SAME),
    ("binary(4)", "'a'", SAME),
    ("varbinary(4)", "x'00ff'", SAME),
    ("mediumblob", "REPEAT(x'00ff', 40000)", SAME),
    ("enum('a,b', 'c')", "'a,b'", SAME),
    ("set('a', 'b', 'c')", "'a,c'", SAME),
    ("json", "'[1.5]'", SAME),
    ("point", "POINT(1, 2)", {"x": 1.0, "y": 2.0, "wkb": POINT, "srid": None}),
    ("vector(2)", "STRING_TO_VECTOR('[1, 2.5]')", [1.0, 2.5]),
]


@pytest.fixture
def debezium(connect, my):
    return MySqlConnector(connect, my)


def test_every_type_arrives_from_a_snapshot_and_from_the_log(my, debezium):
    columns = {f"c{index}": case for index, case in enumerate(VALUES)}
    literals = ", ".join(value for _, value, _ in VALUES)
    my.run(
        "SET sql_mode = ''",
        f"CREATE TABLE t (id int PRIMARY KEY, {', '.join(f'{name} {case[0]}' for name, case in columns.items())})",
        f"INSERT INTO t VALUES (1, {literals})",
    )
    (row,) = my.run(f"SELECT {', '.join(name for name, case in columns.items() if case[2] is SAME)} FROM t")
    expected = {name: row[name] if value is SAME else value for name, (_, _, value) in columns.items()}

    with debezium.running():
        debezium.wait_for_events("t", 1)
        my.run(f"INSERT INTO t VALUES (2, {literals})", "UPDATE t SET id = 3 WHERE id = 2")
        debezium.wait_for_events("t", 5)

    assert debezium.apply("t") == [{"id": 1} | expected, {"id": 3} | expected]
    assert debezium.notices == []


def test_changed_keys_truncations_and_added_partitions_leave_the_table_equal(my, debezium):
    my.create("t", rows=20)
    with debezium.running():
        debezium.assert_reaches("t", my.rows("t"))
        my.run("TRUNCATE t")
        my.insert("t", *range(10, 40))
        debezium.wait_for_events("t", 51)
    debezium.broker.add_partitions(debezium.topic("t"), 3)
    my.run("UPDATE t SET version = 1")
    with debezium.running({"snapshot.mode": "always"}):
        debezium.wait_for_events("t", 81)
        my.run("UPDATE t SET id = id + 1, version = 2 ORDER BY id DESC", "DELETE FROM t WHERE id < 15")
        debezium.wait_for_events("t", 179)

    assert debezium.apply("t") == my.rows("t")
