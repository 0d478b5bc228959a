import json
import struct
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import product

import pytest

from producers.cdc import BadChangeError, SourceError, sync
from producers.cdc._sync import session
from tests.support.databases import PASSWORD, MySql, running

pytestmark = pytest.mark.xdist_group("my")

LONG_LABEL = "é" * 130
VALUES = [  # the column's type, a literal, and what the table holds
    ("TINYINT UNSIGNED", "255", 255),
    ("MEDIUMINT", "-8388608", -8388608),
    ("YEAR", "0", 0),
    ("BIGINT UNSIGNED", "18446744073709551615", Decimal(2**64 - 1)),
    ("FLOAT", "16777215", 16777215.0),
    ("DOUBLE", "0.1", 0.1),
    ("DECIMAL(12,4)", "-12345678.0001", Decimal("-12345678.0001")),
    ("DECIMAL(60,10)", f"{'9' * 50}.5", f"{'9' * 50}.5000000000"),
    ("BIT(10)", "b'1000000001'", 513),
    ("DATE", "'2024-02-29'", date(2024, 2, 29)),
    ("DATE", "'0000-00-00'", None),
    ("DATETIME(6)", "'1000-01-01 00:00:00.999999'", datetime(1000, 1, 1, 0, 0, 0, 999999)),
    ("DATETIME(2)", "'2024-01-01 00:00:00.99'", datetime(2024, 1, 1, 0, 0, 0, 990000)),
    ("TIMESTAMP(3) NULL", "'2024-06-01 12:00:00.125'", datetime(2024, 6, 1, 10, 0, 0, 125000, UTC)),
    ("TIMESTAMP NULL", "'0000-00-00 00:00:00'", None),
    ("TIME", "'-838:59:59'", "-838:59:59"),
    ("TIME(3)", "'-00:00:01.250'", "-00:00:01.25"),
    ("TIME(6)", "'23:59:59.000001'", "23:59:59.000001"),
    ("CHAR(5)", "'a b  '", "a b"),
    ("VARCHAR(300)", "'Zoë 🙂 '", "Zoë 🙂 "),
    ("TEXT CHARSET latin1", "'€é'", "€é"),
    ("VARCHAR(9) CHARSET utf16", "'Жук'", "Жук"),
    ("VARCHAR(9) CHARSET utf8mb3", "'Жук'", "Жук"),
    ("VARCHAR(9) CHARSET koi8r", "'Жук'", "Жук"),
    ("ENUM('größer') CHARSET latin1", "'größer'", "größer"),
    ("BINARY(4)", "x'ff00'", b"\xff\0\0\0"),
    ("BINARY(2)", "x'0000'", b"\0\0"),
    ("VARBINARY(2)", "''", b""),
    ("BLOB", "x'00ff'", b"\0\xff"),
    ("ENUM('small', 'größer')", "'größer'", "größer"),
    ("SET('z', 'a', 'm')", "'m,z'", "z,m"),
    ("SET('z')", "''", ""),
    (
        "JSON",
        """'{"bb": [1, 2.5, null, "é"], "a": {"x": false}}'""",
        '{"a":{"x":false},"bb":[1,2.5,null,"é"]}',
    ),
    ("JSON", "'{}'", "{}"),
    ("JSON", "'null'", "null"),
    ("VECTOR(2)", "STRING_TO_VECTOR('[1, -2]')", struct.pack("<2f", 1, -2)),
    ("CHAR(255)", "'wide'", "wide"),
    ("TINYTEXT CHARSET sjis", "'日本 a'", "日本 a"),
    ("LONGTEXT CHARSET gbk", "'中文'", "中文"),
    ("CHAR(3) CHARSET utf32", "'🙂'", "🙂"),
    ("VARCHAR(3) CHARSET latin1", "x'81'", "\x81"),
    (f"ENUM('a', '{LONG_LABEL}', 'b')", "'b'", "b"),
    (f"SET('a', '{LONG_LABEL}', 'b')", f"'b,{LONG_LABEL}'", f"{LONG_LABEL},b"),
    ("ENUM('a')", "'unlisted'", ""),
    ("BIT(64)", "18446744073709551615", Decimal(2**64 - 1)),
    ("YEAR", "2155", 2155),
    ("SMALLINT", "-1", -1),
    ("TIME(1)", "'-01:02:03.9'", "-01:02:03.9"),
    ("TIME(6)", "'-00:00:00.000001'", "-00:00:00.000001"),
    ("DATETIME", "'2024-00-00 00:00:00'", None),
    ("SET('', 'a')", "3", "a"),
    ("VARCHAR(3) CHARSET gb18030", "x'a8bc8135f437'", "\u1e3f\ue7c7"),
    ("FLOAT", "-0e0", -0.0),
    ("POINT", "POINT(0, 0)", bytes(4) + b"\1\1\0\0\0" + bytes(16)),
]


@pytest.mark.parametrize("is_spelled_out", [True, False], ids=["read from the log", "left out of the log"])
def test_every_type_comes_the_same_by_the_copy_and_by_the_log(my, is_spelled_out):
    columns = ", ".join(f"c{index} {kind}" for index, (kind, _, _) in enumerate(VALUES))
    literals = ", ".join(literal for _, literal, _ in VALUES)
    my.run("SET sql_mode = '', time_zone = '+02:00'", f"CREATE TABLE t (id INT PRIMARY KEY, {columns})")
    my.run(f"INSERT INTO t VALUES (1, {literals})", f"INSERT INTO t VALUES (9, {literals})")
    my.sync()
    if is_spelled_out:
        my.run(f"INSERT INTO t VALUES (2, {literals})", "DELETE FROM t WHERE id = 9")
    else:
        my.run("SET binlog_row_image = MINIMAL", "UPDATE t SET id = 2 WHERE id = 9")
    my.run("INSERT INTO t (id) VALUES (3)")

    my.notices.clear()

    assert my.sync()["t"].copied_rows == 0

    assert my.notices == []
    expected = {f"c{index}": value for index, (_, _, value) in enumerate(VALUES)}
    copied, logged, empty = my.mirrored("t")
    assert copied == {"id": 1, **expected}
    assert logged == {"id": 2, **expected}
    assert repr(copied | {"id": 2}) == repr(logged)  # which tells the two zeros apart
    assert empty == {"id": 3, **dict.fromkeys(expected)}


def test_typed_values_inside_json_come_the_same_by_the_copy_and_by_the_log(my):
    values = [
        *("DATE '2024-01-02'", "TIMESTAMP '2024-01-02 23:04:05'", "TIMESTAMP '9999-12-31 03:04:05.25'"),
        *("TIME '03:04:05'", "TIME '-838:00:01.5'", "CAST('0000-00-00' AS DATE)", "at", "bits", "year"),
        *("x'ff00'", "b'101'", "BINARY 'ab'", "CAST(REPEAT('x', 200) AS BINARY)", "bytes", "''", "'é\\n'"),
        *("1.50", "-0.05", "10.00", "CAST(7 AS DECIMAL)", "0.000000000001", f"-{'12345' * 7}.0{'987' * 7}"),
        *("1e0", "1e30", "-1", "40000", "-70000", "3000000000", "-5000000000", "18446744073709551615"),
        *("CAST(7 AS UNSIGNED)", "CAST(70000 AS UNSIGNED)", "TRUE", "NULL", "JSON_OBJECT('', JSON_ARRAY())"),
    ]
    small = f"JSON_ARRAY({', '.join(values)})"
    large = f"JSON_OBJECT('small', {small}, 'large', JSON_ARRAY({', '.join(values)}, REPEAT('x', 70000)))"
    my.run(
        "SET sql_mode = ''",
        "CREATE TABLE t (id INT PRIMARY KEY, small JSON, large JSON)",
        "CREATE TABLE typed (at TIMESTAMP(3), bits BIT(9), year YEAR, bytes BLOB)",
        "INSERT INTO typed VALUES ('2024-06-01 12:00:00.125', 257, 2024, x'00ff')",
        f"INSERT INTO t SELECT 1, {small}, {large} FROM typed",
    )
    my.sync("t")
    my.run(f"INSERT INTO t SELECT 2, {small}, {large} FROM typed")

    assert my.sync("t")["t"].copied_rows == 0

    copied, logged = my.mirrored("t")
    assert logged["small"].split(",") == copied["small"].split(",")
    assert logged["large"] == copied["large"]


def test_long_names_hidden_columns_and_keys_in_an_old_character_set_are_read_from_the_log(my):
    name = "項" * 64
    my.run(
        f"CREATE TABLE t (id VARCHAR(9) CHARSET koi8r PRIMARY KEY, {name} INT, doc JSON, unseen INT INVISIBLE, "
        f"INDEX (({name} + 1)), INDEX ((CAST(doc AS UNSIGNED ARRAY))))"
    )
    my.sync()
    my.notices.clear()
    my.run("INSERT INTO t VALUES ('Жук', 1, '[1]'), ('Ёж', 2, '[2]')", "DELETE FROM t WHERE id = 'Жук'")

    assert my.sync()["t"].changes == 3

    assert my.mirrored("t") == [{"id": "Ёж", name: 2, "doc": "[2]", "unseen": None}]
    assert my.notices == []


@pytest.mark.parametrize(
    ("kind", "bad", "shown"),
    [
        ("DATE", "'2024-04-31'", "key id=1.*2024-04-31"),
        ("DATETIME", "'2023-02-29 01:02:03'", "key id=1.*2023-02-29"),
        ("VARCHAR(9) CHARSET ucs2", "x'd800'", "not valid Unicode"),
    ],
)
def test_a_value_that_no_column_can_hold_is_named_and_stops_no_other_table(my, kind, bad, shown):
    my.run("SET sql_mode = 'ALLOW_INVALID_DATES'", f"CREATE TABLE bad (id INT PRIMARY KEY, x {kind})")
    my.create("good")
    my.sync()
    my.run(f"INSERT INTO bad VALUES (1, {bad}), (2, NULL)")
    my.insert("good", 1)

    with pytest.raises((BadChangeError, SourceError), match=shown):
        my.sync()

    assert my.is_level("good")
    my.run("UPDATE bad SET x = '20240430'")
    my.sync()
    assert my.is_level("bad")


def test_a_copy_does_not_depend_on_the_settings_that_new_sessions_get(my):
    settings = {
        "sql_select_limit": "1",
        "max_join_size": "1",
        "transaction_isolation": "'READ-UNCOMMITTED'",
        "init_connect": "'SET NAMES latin1, autocommit = OFF'",
        "show_gipk_in_create_table_and_information_schema": "OFF",
    }
    my.create("t")
    my.insert("t", 1, 2, 3, note="Жук")
    my.run("SET sql_generate_invisible_primary_key = ON", "CREATE TABLE keyless (n INT)")
    my.run(*(f"SET GLOBAL {name} = {value}" for name, value in settings.items()))
    try:
        my.run("BEGIN", "UPDATE t SET version = 1")
        assert list(my.sync()) == ["keyless", "t"]
        my.run("ROLLBACK")
        assert my.sync("t", recopy=True)["t"].copied_rows == 0
    finally:
        my.run(*(f"SET GLOBAL {name} = DEFAULT" for name in settings))

    assert my.is_level("t")


def test_a_copy_resumes_in_the_servers_order_of_any_key(my):
    my.run(
        "CREATE TABLE t (size ENUM('small', 'large', 'huge'), tag VARBINARY(4), price DECIMAL(30, 20), "
        "at TIMESTAMP(6), n INT, PRIMARY KEY (size, tag, price, at))"
    )
    keys = product(["'small'", "'large'", "'huge'"], ["x'00'", "x'ff27'"], ["1", "1.00000000000000000001"])
    my.run(*(f"INSERT INTO t VALUES ({', '.join(key)}, '2024-01-01 00:00:00.5', 0)" for key in keys))

    assert my.sync(chunk_rows=2)["t"].copied_rows == 12
    assert my.sync(recopy=True)["t"].copied_rows == 0


@pytest.mark.parametrize(
    "statements",
    [
        ["SET binlog_format = STATEMENT", "DELETE FROM t WHERE id = 1"],
        ["XA START 'x'", "DELETE FROM t", "XA END 'x'", "XA PREPARE 'x'", "XA ROLLBACK 'x'"],
        ["ALTER TABLE t PARTITION BY HASH (id) PARTITIONS 2", "ALTER TABLE t TRUNCATE PARTITION p0"],
        ["SET binlog_row_value_options = PARTIAL_JSON", "UPDATE t SET doc = JSON_REPLACE(doc, '$.a', 2)"],
        ["TRUNCATE TABLE /* nightly */ t"],
        [
            "DROP DATABASE {0}",
            "CREATE DATABASE {0}",
            "USE {0}",
            "CREATE TABLE t (id INT PRIMARY KEY, doc JSON)",
        ],
    ],
    ids=[
        "statement format",
        "prepared and rolled back",
        "truncated partition",
        "partial JSON",
        "commented truncation",
        "database made anew",
    ],
)
def test_changes_that_the_log_does_not_spell_out_arrive_all_the_same(my, statements):
    document = json.dumps({"a": 1, "b": "long" * 50})
    my.run(
        "CREATE TABLE t (id INT PRIMARY KEY, doc JSON)",
        f"INSERT INTO t VALUES (1, '{document}'), (2, '{document}')",
    )
    my.sync()
    my.run(*(statement.format(my.name) for statement in statements))

    my.sync()

    mirrored, rows = (
        {row["id"]: json.loads(row["doc"]) for row in some} for some in (my.mirrored("t"), my.rows("t"))
    )
    assert mirrored == rows


def test_an_alteration_that_rewrites_values_and_keeps_their_types_arrives(my):
    alterations = {
        "computed": "ALTER TABLE computed MODIFY twice INT AS (id * 3) STORED",
        "required": "ALTER TABLE required ADD INDEX (twice), MODIFY n INT NOT NULL",
        "numbered": "ALTER /* why */ TABLE numbered ADD UNIQUE (n), MODIFY n INT AUTO_INCREMENT",
        "recoded": "/*!50100 ALTER TABLE recoded CONVERT TO CHARACTER SET ascii */",
    }
    for name in alterations:
        my.run(
            f"CREATE TABLE {name} (id INT PRIMARY KEY, n INT, word VARCHAR(9), twice INT AS (id * 2) STORED)",
            f"INSERT INTO {name} (id, word) VALUES (1, 'é')",
        )
    my.sync()
    my.run("SET sql_mode = ''", *alterations.values())

    assert {name: one.copied_rows for name, one in my.sync().items()} == dict.fromkeys(alterations, 1)
    assert all(map(my.is_level, alterations))


def test_an_alteration_of_indexes_or_defaults_starts_no_copy(my):
    my.create("t", rows=1)
    my.sync()
    my.notices.clear()
    my.run(
        "ALTER TABLE `t` ADD INDEX `a, b`(version, id), ADD CONSTRAINT c CHECK (id >= 0), COMMENT 'it''s, ok'",
        f"ALTER TABLE {my.name}.t DROP KEY `a, b`, ALTER version SET DEFAULT 1, ALGORITHM=INPLACE",
    )

    my.sync()

    assert my.notices == []


def test_a_compressed_transaction_is_read_and_can_be_resumed_in_its_middle(my, monkeypatch):
    my.create("t")
    my.sync()
    my.run("SET binlog_transaction_compression = ON", "BEGIN")
    for number in range(25):
        my.insert("t", number)
    my.run("COMMIT", "XA START 'x'", "DELETE FROM t WHERE id = 1", "XA END 'x'", "XA COMMIT 'x' ONE PHASE")
    monkeypatch.setattr(session, "MAX_PENDING_ROWS", 10)
    with my.crashing_once_stored("t", rows=10):
        my.sync()

    result = my.sync()["t"]

    assert (result.copied_rows, result.changes) == (0, 16)
    assert my.is_level("t")


@pytest.mark.parametrize(
    ("name", "wrong", "needed"),
    [
        ("binlog_format", "MIXED", "ROW"),
        ("binlog_row_image", "MINIMAL", "FULL"),
        ("binlog_row_metadata", "MINIMAL", "FULL"),
    ],
)
def test_a_server_that_is_not_set_up_gets_the_statement_that_sets_it_up(my, name, wrong, needed):
    my.run(f"SET GLOBAL {name} = {wrong}")
    try:
        with pytest.raises(SourceError, match=rf"{name}={wrong}\. Run SET PERSIST {name} = '{needed}'\."):
            my.sync()
    finally:
        my.run(f"SET GLOBAL {name} = {needed}")


@pytest.mark.full
def test_a_database_that_the_server_keeps_out_of_its_log_is_refused(catalog):
    """This server also has no TLS, without which a first login takes an RSA key."""
    with running(MySql, "--tls-version=", "--binlog-ignore-db=other", "--binlog-ignore-db=shop") as server:
        with server.connect() as connection:
            connection.query("CREATE DATABASE shop")
            connection.query("CREATE DATABASE sho")
        for option in ("--binlog-ignore-db=other,shop", "--binlog-do-db=sho"):
            if "-do-" in option:
                server.restart(option)
            notices = []

            with pytest.raises(SourceError, match=f"{option}, so it logs no change to shop.*--recopy"):
                sync(catalog, server.url("shop"), follow=False)
            sync(catalog, server.url("sho"), follow=False, on_notice=notices.append)

            assert option in notices[0]


def test_a_user_who_may_not_read_the_log_is_told_the_grant(my):
    my.run(f"CREATE USER reader IDENTIFIED BY '{PASSWORD}'", f"GRANT SELECT ON {my.name}.* TO reader")

    with pytest.raises(SourceError, match="GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT"):
        sync(my.catalog, my.server.url(my.name, "reader"), follow=False)


def test_a_copy_does_not_wait_for_a_writers_row_locks(my):
    my.create("t", rows=2)
    my.run("BEGIN", "UPDATE t SET version = 1")

    my.sync()
    assert [row["version"] for row in my.mirrored("t")] == [0, 0]
    my.run("COMMIT")
    my.sync()

    assert my.is_level("t")
