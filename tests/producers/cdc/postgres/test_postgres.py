import secrets
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from producers.cdc import PositionLostError, SourceError, sync
from producers.cdc._postgres import source as postgres_source
from producers.cdc._sync import session
from tests.queue_cli.running import finish, objects_in, wait_until
from tests.support.databases import PASSWORD, Postgres, running

pytestmark = pytest.mark.xdist_group("pg")

LARGE = secrets.token_hex(5000)  # random, so that it is stored out of line
VALUES = [  # the column's type, a literal, and what the table holds
    ("boolean", "false", False),
    ("smallint", "-32768", -32768),
    ("bigint", "9223372036854775807", 2**63 - 1),
    ("real", "16777215", 16777215.0),
    ("float8", "0.1::float8 + 0.2::float8", 0.1 + 0.2),
    ("float8", "'-Infinity'", float("-inf")),
    ("numeric(12, 4)", "-12345678.0001", Decimal("-12345678.0001")),
    ("numeric(3, -2)", "12345", Decimal(12300)),
    ("numeric", "1.50", "1.50"),
    ("price", "1.5", Decimal("1.50")),
    ("date", "'2024-02-29'", date(2024, 2, 29)),
    ("date", "'infinity'", date.max),
    ("timestamp", "'0001-01-01 00:00:00.000001'", datetime(1, 1, 1, 0, 0, 0, 1)),
    ("timestamptz", "'2024-06-01 12:00:00.125+02'", datetime(2024, 6, 1, 10, 0, 0, 125000, UTC)),
    ("timestamptz", "'-infinity'", datetime.min.replace(tzinfo=UTC)),
    ("time", "'23:59:59.000001'", "23:59:59.000001"),
    ("interval", "'1 month 90 minutes'", "P1MT1H30M"),
    ("char(4)", "'a'", "a   "),
    ("text", "E'Zoë\\t🙂\\n\\\\N'", "Zoë\t🙂\n\\N"),
    ("text", "''", ""),
    ("bytea", "'\\x00ff'", b"\0\xff"),
    ("uuid", f"'{'a' * 32}'", "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa"),
    ("jsonb", """'{"a":[1,null]}'""", '{"a": [1, null]}'),
    ("int[]", "'{1,NULL}'", "{1,NULL}"),
]


def test_every_type_comes_the_same_by_the_copy_and_by_the_log(pg):
    columns = ", ".join(f"c{index} {kind}" for index, (kind, _, _) in enumerate(VALUES))
    literals = ", ".join(literal for _, literal, _ in VALUES)
    pg.run(
        f"ALTER DATABASE {pg.name} SET DateStyle = 'German'",
        f"ALTER DATABASE {pg.name} SET TimeZone = 'Asia/Tokyo'",
        "CREATE DOMAIN price AS numeric(5, 2)",
        f"CREATE TABLE t (id int PRIMARY KEY, {columns})",
        f"INSERT INTO t VALUES (1, {literals})",
    )
    pg.sync()
    pg.run(f"INSERT INTO t VALUES (2, {literals})", "INSERT INTO t VALUES (3)")

    assert pg.sync()["t"].changes == 2

    expected = [value for _, _, value in VALUES]
    assert [list(row.values()) for row in pg.mirrored("t")] == [
        [1, *expected],
        [2, *expected],
        [3, *[None] * len(VALUES)],
    ]


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_a_large_value_that_an_update_leaves_alone_is_kept(pg, identity):
    pg.create("t")
    pg.run(f"ALTER TABLE t REPLICA IDENTITY {identity}")
    pg.insert("t", 1, 2, note=LARGE)
    pg.sync()
    pg.update("t", 1, version=1)
    pg.move("t", 2, 3, version=2)
    pg.move("t", 3, 4, version=3)
    pg.insert("t", 5, note=LARGE[::-1])
    pg.update("t", 5, version=4)

    pg.sync()

    assert pg.mirrored("t") == pg.rows("t")


def test_a_row_that_moves_behind_the_copy_keeps_its_large_value(pg):
    pg.create("t")
    pg.insert("t", 10, 20, 30, note=LARGE)
    pg.sync(chunk_rows=1, should_stop=lambda: bool(pg.catalog.tables() and pg.mirrored("t")))
    assert len(pg.mirrored("t")) == 1
    pg.move("t", 30, 5, version=1)
    pg.update("t", 20, version=2)

    pg.sync(chunk_rows=1)

    assert pg.mirrored("t") == pg.rows("t")


def test_a_write_that_was_open_when_its_table_was_published_is_not_missed(pg):
    pg.sync()
    pg.create("t", rows=1)
    pg.run("BEGIN", "UPDATE t SET version = 1")

    with pg.following() as wait_for:
        wait_for(lambda: any("Waiting for open transactions" in notice for notice in pg.notices))
        pg.run("COMMIT")
        wait_for(lambda: pg.is_level("t"))


def test_other_schemas_and_partitioned_tables_are_synced(pg):
    pg.run(
        "CREATE SCHEMA sales",
        "CREATE TABLE sales.t (id int PRIMARY KEY, version int, note text) PARTITION BY RANGE (id)",
        "CREATE TABLE low PARTITION OF sales.t FOR VALUES FROM (0) TO (10)",
        "CREATE TABLE high PARTITION OF sales.t DEFAULT",
    )
    pg.insert("sales.t", 1, 11)
    assert list(pg.sync()) == ["sales.t"]
    pg.move("sales.t", 1, 12, version=1)

    pg.sync("sales.*")

    assert pg.mirrored("sales_t") == pg.rows("sales.t")


def test_the_slot_moves_on_while_the_tables_are_idle_but_never_past_them(pg, monkeypatch):
    monkeypatch.setattr(session, "CHECKPOINT_SECONDS", 0.1)
    pg.create("t", rows=1)
    pg.sync("t")
    with pg.following("t") as wait_for:
        pg.create("other", rows=100)
        lsn = pg.run("SELECT pg_current_wal_lsn() AS lsn")[0]["lsn"]
        wait_for(
            lambda: pg.run(f"SELECT '{pg.slot()['confirmed_flush_lsn']}'::pg_lsn >= '{lsn}' AS is")[0]["is"]
        )
    pg.update("t", 0, version=1)

    assert pg.sync("t")["t"].changes == 1


def outgrow_the_slot(pg):
    def is_lost():
        pg.run("SELECT pg_logical_emit_message(true, 'filler', '')", "SELECT pg_switch_wal()", "CHECKPOINT")
        return pg.slot()["wal_status"] == "lost"

    pg.run("RESET ROLE", "ALTER SYSTEM SET max_slot_wal_keep_size = 0", "SELECT pg_reload_conf()")
    try:
        wait_until(is_lost)
    finally:
        pg.run("ALTER SYSTEM RESET max_slot_wal_keep_size", "SELECT pg_reload_conf()")


@pytest.mark.parametrize("cause", ["dropped", "advanced", "outgrown"])
def test_a_slot_that_lost_changes_is_explained_and_a_recopy_mends_the_table(pg, cause):
    pg.create("t", rows=3)
    pg.sync()
    pg.delete("t", 1)
    wait_until(lambda: not pg.slot()["active"])
    slot = pg.slot()["slot_name"]
    if cause == "dropped":
        pg.run(f"SELECT pg_drop_replication_slot('{slot}')")
    elif cause == "advanced":
        pg.run(f"SELECT pg_replication_slot_advance('{slot}', pg_current_wal_lsn())")
    else:
        outgrow_the_slot(pg)

    with pytest.raises(PositionLostError, match=f"{slot}.*--recopy"):
        pg.sync()
    pg.sync(recopy=True)
    assert pg.is_level("t")


def test_a_second_sync_on_one_slot_is_refused_and_the_first_goes_on(pg, monkeypatch):
    monkeypatch.setattr(postgres_source, "SLOT_RELEASE_SECONDS", 0.1)
    pg.create("t", rows=1)
    with pg.following() as wait_for:
        wait_for(lambda: pg.is_level("t"))
        with pytest.raises(SourceError, match="is in use"):
            pg.sync()
        pg.insert("t", 5)
        wait_for(lambda: pg.is_level("t"))


def test_a_table_whose_updates_would_fail_if_published_is_not(pg):
    pg.create("t", rows=1)
    pg.sync()
    pg.run("ALTER TABLE t REPLICA IDENTITY NOTHING")

    pg.sync()
    pg.update("t", 0, version=1)

    assert any("REPLICA IDENTITY FULL" in notice for notice in pg.notices)
    pg.run("ALTER TABLE t REPLICA IDENTITY FULL")
    pg.sync()
    assert pg.is_level("t")


@pytest.mark.parametrize(
    ("rights", "remedy"), [("", r"ALTER ROLE \.\.\. REPLICATION"), ("REPLICATION", "CREATE PUBLICATION")]
)
def test_a_user_without_the_rights_is_told_which(pg, rights, remedy):
    pg.run("RESET ROLE", f"CREATE ROLE {pg.name} LOGIN {rights} PASSWORD '{PASSWORD}'")

    with pytest.raises(SourceError, match=remedy):
        sync(pg.catalog, pg.server.url(pg.name, pg.name), follow=False)


@pytest.mark.full
def test_a_server_without_a_logical_log_gets_the_statement_that_sets_it_up(catalog):
    with (
        running(Postgres, "--wal_level=replica") as server,
        pytest.raises(SourceError, match="SET wal_level = logical"),
    ):
        sync(catalog, server.url("postgres"))


def test_the_command_takes_its_url_from_the_environment_and_reports_when_stopped(pg, qtab):
    pg.create("t", rows=2)
    qtab.environment["QTAB_SOURCE"] = pg.url
    process = qtab.start("sync", "--table", "public.t", "--buckets", 2, "--slot", pg.name)
    wait_until(lambda: pg.is_level("t"))

    process.terminate()

    status, output, errors = finish(process)
    assert (status, pg.table("t").buckets) == (0, 2)
    assert objects_in(output) == [
        {"table": f"{pg.name}.t", "source_table": "t", "copied_rows": 2, "changes": 0}
    ]
    assert f"pg_drop_replication_slot('{pg.name}')" in errors
