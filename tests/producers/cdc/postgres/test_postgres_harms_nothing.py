"""A sync leaves PostgreSQL's other users alone, and does not depend on their settings."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from producers.cdc import SourceError, sync
from producers.cdc._sync import session
from tests.producers.cdc.sources import PostgresSource
from tests.queue_cli.running import wait_until
from tests.support.databases import Postgres, running

pytestmark = pytest.mark.xdist_group("pg")


def create_full(pg, name):
    pg.create(name, rows=2)
    pg.run(f"ALTER TABLE {name} REPLICA IDENTITY FULL")


def add_generated(pg, name, kind):
    pg.run(f"ALTER TABLE {name} ADD twice int GENERATED ALWAYS AS (version * 2) {kind}")


def update_and_delete(pg, name):
    pg.update(name, 0, version=7)
    pg.delete(name, 1)


@pytest.mark.parametrize("is_added_later", [False, True])
def test_a_stored_generated_column_is_synced_and_its_table_stays_writable(pg, is_added_later):
    create_full(pg, "t")
    if is_added_later:
        pg.sync()
    add_generated(pg, "t", "STORED")
    if not is_added_later:
        pg.sync()

    update_and_delete(pg, "t")

    assert pg.sync()["t"].changes == 2
    assert pg.mirrored("t") == [{"id": 0, "version": 7, "note": "new", "twice": 14}]


def test_a_virtual_column_in_a_full_identity_keeps_its_table_unpublished_until_the_advice_is_followed(pg):
    create_full(pg, "t")
    add_generated(pg, "t", "VIRTUAL")

    assert pg.sync() == {}
    update_and_delete(pg, "t")

    assert any('Run ALTER TABLE "public"."t" REPLICA IDENTITY DEFAULT' in notice for notice in pg.notices)
    pg.run("ALTER TABLE t REPLICA IDENTITY DEFAULT")
    pg.sync()
    assert pg.mirrored("t") == [{"id": 0, "version": 7, "note": "new"}]


def test_a_publication_that_makes_writes_fail_is_mended_even_for_tables_that_are_not_chosen(pg):
    names = ["stored", "virtual", "keyless", "attached", "chosen"]
    for name in names:
        create_full(pg, name)
    pg.run(f"CREATE PUBLICATION {pg.name} FOR TABLE {', '.join(names)}")
    add_generated(pg, "stored", "STORED")
    add_generated(pg, "virtual", "VIRTUAL")
    pg.run(
        "ALTER TABLE keyless DROP CONSTRAINT keyless_pkey, REPLICA IDENTITY DEFAULT",
        "CREATE TABLE whole (LIKE attached) PARTITION BY RANGE (id)",
        "ALTER TABLE whole ATTACH PARTITION attached DEFAULT",
        "ALTER TABLE attached REPLICA IDENTITY NOTHING",
    )

    pg.sync("chosen", slot=pg.name)

    for name in names:
        update_and_delete(pg, name)
        assert [row["version"] for row in pg.rows(name)] == [7]


def test_another_owners_publication_that_makes_writes_fail_gets_the_statement_that_mends_it(pg):
    create_full(pg, "t")
    add_generated(pg, "t", "STORED")
    pg.run("RESET ROLE", f"CREATE PUBLICATION {pg.name} FOR TABLE t")

    with pytest.raises(SourceError, match=r"refuses updates.*publish_generated_columns = stored"):
        pg.sync("t", slot=pg.name)


def test_a_following_sync_unpublishes_a_table_that_gains_a_virtual_column(pg, monkeypatch):
    monkeypatch.setattr(session, "LOOK_SECONDS", 0.1)
    create_full(pg, "t")
    with pg.following() as wait_for:
        wait_for(lambda: pg.is_level("t"))
        add_generated(pg, "t", "VIRTUAL")
        wait_for(lambda: any("no longer followed" in notice for notice in pg.notices))

        update_and_delete(pg, "t")


def guard(pg):
    pg.sync(slot=pg.name)
    assert any("once as a superuser" in notice for notice in pg.notices)
    assert pg.run("SELECT nspname FROM pg_namespace WHERE nspname = 'qtab'") == []
    sync(pg.catalog, pg.server.url(pg.name, "admin"), follow=False, slot=pg.name)


def published(pg):
    return [row["tablename"] for row in pg.run("SELECT tablename FROM pg_publication_tables ORDER BY 1")]


@pytest.mark.parametrize(
    ("migration", "repair"),
    [
        ("ALTER TABLE t DROP CONSTRAINT t_pkey", "ALTER TABLE t ADD PRIMARY KEY (id)"),
        (
            "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id) DEFERRABLE",
            "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id)",
        ),
        ("ALTER TABLE t REPLICA IDENTITY NOTHING", "ALTER TABLE t REPLICA IDENTITY DEFAULT"),
        (
            "ALTER TABLE t REPLICA IDENTITY FULL, ADD twice int GENERATED ALWAYS AS (id * 2) VIRTUAL",
            "ALTER TABLE t DROP twice",
        ),
    ],
    ids=["dropped key", "deferrable key", "no identity", "virtual column"],
)
def test_after_one_run_as_a_superuser_a_migration_can_write_a_table_that_it_left_without_an_identity(
    pg, migration, repair
):
    pg.create("t", rows=2)
    pg.create("other")
    guard(pg)

    pg.run("BEGIN", migration)
    update_and_delete(pg, "t")
    pg.run(repair, "COMMIT")

    assert published(pg) == ["other"]
    pg.sync(slot=pg.name)
    assert pg.mirrored("t") == [{"id": 0, "version": 7, "note": "new"}]


def test_the_event_trigger_sees_partitions_and_cascades_and_outlives_its_publication_harmlessly(pg):
    pg.run(
        "CREATE TABLE whole (id int PRIMARY KEY, version int) PARTITION BY RANGE (id)",
        "CREATE TABLE part PARTITION OF whole DEFAULT",
        "CREATE DOMAIN code AS int",
        'CREATE TABLE "Odd; name" (key code PRIMARY KEY, id int, version int)',
    )
    guard(pg)
    pg.run("ALTER TABLE whole ADD note text", "CREATE TABLE later (id int)")
    assert published(pg) == ["Odd; name", "whole"]

    pg.run("ALTER TABLE part REPLICA IDENTITY NOTHING", "DROP DOMAIN code CASCADE")

    assert published(pg) == []
    update_and_delete(pg, "part")
    update_and_delete(pg, '"Odd; name"')
    pg.run(f"DROP PUBLICATION {pg.name}", "ALTER TABLE later ADD note text")
    pg.run("RESET ROLE", f"DROP FUNCTION qtab.{pg.name} CASCADE")
    assert pg.run("SELECT evtname FROM pg_event_trigger") == []


def test_a_user_whose_sessions_are_read_only_syncs_through_the_owners_publication(pg):
    pg.create("t", rows=2)
    pg.run(
        f"CREATE PUBLICATION {pg.name} FOR TABLE t WITH (publish_generated_columns = stored)",
        f"ALTER DATABASE {pg.name} SET default_transaction_read_only = on",
    )

    pg.sync(slot=pg.name)

    assert pg.is_level("t")


def test_publishing_a_table_does_not_deadlock_an_index_that_is_being_built(pg):
    pg.sync()
    pg.create("t", rows=1)
    pg.run("BEGIN", "UPDATE t SET version = 1")
    with pg.server.connect(pg.name) as builder, ThreadPoolExecutor(1) as pool:
        building = pool.submit(builder.execute, "CREATE INDEX CONCURRENTLY ON t (version)")
        wait_until(
            lambda: pg.run("SELECT 1 AS n FROM pg_locks WHERE locktype = 'virtualxid' AND NOT granted")
        )
        with pg.following() as wait_for:
            try:
                wait_for(lambda: any("Waiting for a table's lock" in notice for notice in pg.notices))
            finally:
                pg.run("COMMIT")

            assert building.result().statusmessage == "CREATE INDEX"
            wait_for(lambda: pg.is_level("t"))


def test_a_copy_misses_no_key_whose_type_has_its_operators_off_the_search_path(pg):
    pg.run("CREATE SCHEMA aside", "CREATE EXTENSION citext SCHEMA aside")
    pg.run("CREATE TABLE t (id aside.citext PRIMARY KEY)", "INSERT INTO t VALUES ('a'), ('B'), ('c'), ('D')")

    pg.sync(chunk_rows=1)

    assert [row["id"] for row in pg.mirrored("t")] == ["B", "D", "a", "c"]


def test_the_databases_timeouts_do_not_end_a_sync_that_waits_for_a_transaction(pg):
    pg.create("t", rows=1)
    for name in ("statement_timeout", "lock_timeout", "transaction_timeout", "idle_session_timeout"):
        pg.run(f"ALTER DATABASE {pg.name} SET {name} = '500ms'")
    has_waited = (
        "SELECT FROM pg_stat_activity WHERE wait_event = 'transactionid' AND now() - query_start > '1s'"
    )
    pg.run("BEGIN", "UPDATE t SET version = 1")

    with pg.following() as wait_for, pg.server.connect() as watcher:
        try:
            wait_for(lambda: watcher.execute(has_waited).fetchall())
        finally:
            pg.run("COMMIT")
        wait_for(lambda: pg.is_level("t"))


@pytest.mark.full
def test_a_server_that_would_wait_for_the_sync_as_for_a_standby_is_refused(catalog):
    options = "--synchronous_standby_names=ANY 1 (east, *)", "--synchronous_commit=local"
    with running(Postgres, *options) as server, PostgresSource(server, catalog) as pg:
        with pytest.raises(SourceError, match=r"synchronous_standby_names=.*by name"):
            pg.sync()

        assert pg.run("SELECT slot_name FROM pg_replication_slots") == []


@pytest.mark.full
def test_a_following_sync_does_not_hold_up_the_servers_shutdown(catalog, monkeypatch):
    monkeypatch.setattr(session, "CHECKPOINT_SECONDS", 3600)
    with running(Postgres) as server, PostgresSource(server, catalog) as pg:
        pg.create("t", rows=1)
        with pg.following("t") as wait_for:
            wait_for(lambda: pg.is_level("t"))
            pg.create("other", rows=1)

            server.signal(signal.SIGINT)

            wait_until(lambda: not (server.folder / "data" / "postmaster.pid").exists())
            server.restart()


class PostgresWithYen(Postgres):
    def set_up(self):
        self.environment = {"LOCPATH": str(self.folder)}
        made = subprocess.run(["sh", "-c", 'localedef -i ja_JP -f UTF-8 "$0"', self.folder / "ja_JP.UTF-8"])
        if made.returncode:
            pytest.skip("glibc's localedef and its locale sources are not installed.")
        super().set_up()


@pytest.mark.full
def test_money_is_read_in_the_databases_currency_and_again_when_that_changes(catalog):
    with running(PostgresWithYen) as server, PostgresSource(server, catalog) as pg:
        pg.run("CREATE TABLE t (id int PRIMARY KEY, price money)", "INSERT INTO t VALUES (1, 15)")
        pg.sync()
        assert pg.mirrored("t") == [{"id": 1, "price": "$15.00"}]
        pg.run(f"ALTER DATABASE {pg.name} SET lc_monetary = 'ja_JP.UTF-8'", "SET lc_monetary = 'ja_JP.UTF-8'")
        pg.run("INSERT INTO t VALUES (2, 980)")

        pg.sync()

        assert [row["price"] for row in pg.mirrored("t")] == ["￥1,500", "￥980"]
