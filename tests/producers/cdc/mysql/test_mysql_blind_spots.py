"""What MySQL's log leaves out is found by a comparison, or refused with the setting that causes it."""

import pytest

from producers.cdc import SourceError, sync
from producers.cdc._mysql import source as mysql_source
from producers.cdc._sync import session
from tests.producers.cdc.sources import MySqlSource
from tests.support.databases import HOST, PASSWORD, MySql, running

pytestmark = pytest.mark.xdist_group("my")

COLUMNS = "(id INT PRIMARY KEY, version INT, note TEXT)"


@pytest.fixture(scope="module")
def unusual_server():
    """It ignores the case of names, and leaves cascades out of its log, as every server before 9.6 does."""
    with running(CaseBlindMySql, "--innodb-native-foreign-keys=ON") as server:
        yield server


class CaseBlindMySql(MySql):
    def _command(self):
        return [
            *super()._command(),
            "--lower-case-table-names=1",
            "--gtid-mode=OFF",
            "--enforce-gtid-consistency=OFF",
        ]


@pytest.fixture
def unusual(unusual_server, catalog):
    with MySqlSource(unusual_server, catalog) as source:
        yield source


@pytest.fixture(scope="module")
def watchful_server():
    """It has the Performance Schema, as servers do by default."""
    with running(MySql, "--performance-schema=ON") as server:
        yield server


@pytest.fixture
def watchful(watchful_server, catalog):
    with MySqlSource(watchful_server, catalog) as source:
        yield source


def compared_by_a_sync(my):
    my.notices.clear()
    my.sync()
    return {notice.split()[1] for notice in my.notices if notice.startswith("Copied")}


def differing(my, names):
    return [name for name in names if not my.is_level(name)]


def test_what_a_session_does_with_logging_off_arrives_and_costs_other_tables_no_copy(my):
    steps = {
        "restored": ["DROP TABLE @", f"CREATE TABLE @ {COLUMNS}", "INSERT INTO @ VALUES (7, 0, 'old')"],
        "filled": ["INSERT INTO @ VALUES (7, 0, 'old')"],
        "emptied": ["TRUNCATE @"],
        "swapped": ["RENAME TABLE @ TO swap, spare TO @, swap TO spare"],
    }
    my.create("spare")
    for name in (*steps, "logged"):
        my.create(name, rows=2)
    my.sync()
    my.run("SET sql_log_bin = 0", *(one.replace("@", name) for name, some in steps.items() for one in some))
    my.run("SET sql_log_bin = 1")
    my.insert("restored", 8)
    my.insert("logged", 8)

    assert compared_by_a_sync(my) == {*steps, "spare"}

    assert differing(my, [*steps, "logged"]) == []
    assert any("sql_log_bin=0" in notice for notice in my.notices)
    assert compared_by_a_sync(my) == set()


@pytest.mark.parametrize("is_off_already", [False, True])
def test_an_unlogged_write_arrives_though_a_logged_one_hides_it(watchful, is_off_already):
    watchful.create("t", rows=3)
    watchful.create("idle")
    with watchful.server.connect(watchful.name) as unlogged:
        if is_off_already:
            unlogged.query("SET @@SESSION.SQL_LOG_BIN = 0")
        watchful.sync()
        if not is_off_already:
            unlogged.query("SET @old = @@sql_log_bin, sql_log_bin = OFF")
        unlogged.query("DELETE FROM t WHERE id = 0")
    watchful.update("t", 1, version=1)

    assert compared_by_a_sync(watchful) == {"t"}

    assert watchful.is_level("t")
    watchful.sync()  # the server may not have ended the session before the last one
    watchful.update("t", 2, version=1)
    assert compared_by_a_sync(watchful) == set()


def test_a_following_sync_finds_the_hidden_writes_of_a_session_that_keeps_logging_off(watchful, monkeypatch):
    monkeypatch.setattr(session, "LOOK_SECONDS", 0.1)
    watchful.create("t", rows=3)
    with watchful.following() as wait_for, watchful.server.connect(watchful.name) as unlogged:
        wait_for(lambda: watchful.is_level("t"))
        unlogged.query("SET sql_log_bin = 0")
        for number in (0, 1):
            unlogged.query(f"DELETE FROM t WHERE id = {number}")
            watchful.update("t", 2, version=number + 1)

            wait_for(lambda: watchful.is_level("t"))


def test_a_user_who_may_not_read_the_performance_schema_can_sync(watchful):
    watchful.create("t", rows=1)
    watchful.run(
        f"CREATE USER narrow IDENTIFIED BY '{PASSWORD}'",
        f"GRANT SELECT ON {watchful.name}.* TO narrow",
        "GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO narrow",
    )
    watchful.url = watchful.server.url(watchful.name, "narrow")

    watchful.sync()

    assert watchful.is_level("t")


def test_a_logged_write_just_before_a_first_copy_is_not_taken_for_an_unlogged_one(my, monkeypatch):
    my.create("t")
    watch, ids = mysql_source.MySql.watch, [1]
    with monkeypatch.context() as patch:
        patch.setattr(
            mysql_source.MySql, "watch", lambda *given: (ids and my.insert("t", ids.pop())) or watch(*given)
        )
        my.sync()

    assert compared_by_a_sync(my) == set()
    assert my.mirrored("t") == [{"id": 1, "version": 0, "note": "new"}]


def test_a_table_that_an_earlier_release_synced_is_compared_once(my):
    my.create("t", rows=1)
    my.sync()
    my.store_marker("t", {name: value for name, value in my.marker("t").items() if name != "activity"})

    assert [compared_by_a_sync(my) for _ in range(2)] == [{"t"}, set()]


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO {0}_other.triggering VALUES (1)",
        "INSERT INTO {0}_other.through (id) VALUES (1)",
        "SELECT {0}_other.inserting()",
        "LOAD DATA LOCAL INFILE '{1}' INTO TABLE {0}.t (id)",
    ],
    ids=["trigger", "view", "function", "loaded file"],
)
def test_a_write_that_is_logged_as_a_statement_arrives_though_it_does_not_name_the_table(
    my, tmp_path, statement
):
    insert = f"INSERT INTO {my.name}.t (id) VALUES (1)"
    (tmp_path / "rows").write_text("1\n")
    my.create("t")
    my.run(
        "SET GLOBAL local_infile = ON",
        f"CREATE DATABASE {my.name}_other",
        f"USE {my.name}_other",
        "CREATE TABLE triggering (id INT PRIMARY KEY)",
        f"CREATE TRIGGER copying AFTER INSERT ON triggering FOR EACH ROW {insert}",
        f"CREATE VIEW through AS SELECT * FROM {my.name}.t",
        f"CREATE FUNCTION inserting() RETURNS INT DETERMINISTIC BEGIN {insert}; RETURN 1; END",
    )
    my.sync()
    my.run("SET binlog_format = STATEMENT", statement.format(my.name, tmp_path / "rows"))
    my.run("SET binlog_format = ROW", f"USE {my.name}")
    my.insert("t", 2)  # so that the table's last write is one that the log has

    my.sync()

    assert [row["id"] for row in my.mirrored("t")] == [1, 2]
    assert any("binlog_format=ROW" in notice for notice in my.notices)


def test_statements_that_stay_in_another_database_start_no_copy(my):
    my.create("t", rows=1)
    my.sync()
    my.run(f"CREATE DATABASE {my.name}_other", f"CREATE TABLE {my.name}_other.t {COLUMNS}")
    my.run("SET binlog_format = STATEMENT", f"INSERT INTO {my.name}_other.t (id) VALUES (1)")

    assert compared_by_a_sync(my) == set()


def test_rows_that_are_logged_and_then_rolled_back_to_a_savepoint_do_not_stay(unusual):
    unusual.create("t")
    unusual.run("CREATE TABLE plain (id INT) ENGINE = MyISAM")
    unusual.sync()
    unusual.run("BEGIN", "INSERT INTO t (id) VALUES (1)", "SAVEPOINT s", "INSERT INTO t (id) VALUES (2)")
    unusual.run("INSERT INTO plain VALUES (1)", "ROLLBACK TO s", "COMMIT")

    unusual.sync()

    assert [row["id"] for row in unusual.mirrored("t")] == [1]


def test_a_table_whose_engine_keeps_no_rows_is_left_out(my):
    my.run("CREATE TABLE t (id INT PRIMARY KEY) ENGINE = BLACKHOLE")

    with pytest.raises(SourceError, match="engine is BLACKHOLE"):
        my.sync("t")


@pytest.mark.parametrize("source", ["my", "unusual"], indirect=True)
def test_what_foreign_keys_cascade_to_arrives_even_from_a_table_that_is_not_synced(source):
    parents = f"{source.name}_other.parents"
    rules = {
        "deleted": f"{parents} (id) ON DELETE CASCADE",
        "grandchildren": "deleted (id) ON DELETE CASCADE",
        "nulled": f"{parents} (id) ON DELETE SET NULL",
        "moved": f"{parents} (id) ON UPDATE CASCADE",
    }
    source.run(f"CREATE DATABASE {source.name}_other")
    source.create(parents, rows=3)
    for name, rule in rules.items():
        source.run(
            f"CREATE TABLE {name} (id INT PRIMARY KEY, parent INT, FOREIGN KEY (parent) REFERENCES {rule})"
        )
        source.run(f"INSERT INTO {name} VALUES (0, {int(name == 'moved')})")
    source.sync()
    source.update(parents, 1, version=1)
    assert compared_by_a_sync(source) == set()
    source.delete(parents, 0)
    source.move(parents, 1, 9, version=2)
    source.run(*(f"INSERT INTO {name} VALUES (5, NULL)" for name in rules))

    source.sync()

    assert differing(source, rules) == []


def test_cascades_without_end_let_a_copy_finish(unusual, monkeypatch):
    monkeypatch.setattr(session, "REST_FACTOR", 10_000)
    unusual.create("parents", rows=500)
    unusual.run(
        "CREATE TABLE t (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES parents (id) ON DELETE CASCADE)",
        "INSERT INTO t SELECT id FROM parents",
    )
    doomed, chunk = iter(range(20)), mysql_source.MySql.chunk

    def delete_and_read(*given):
        unusual.delete("parents", next(doomed))
        return chunk(*given)

    with monkeypatch.context() as patch:
        patch.setattr(mysql_source.MySql, "chunk", delete_and_read)
        unusual.sync("t", chunk_rows=200)

    unusual.sync("t")
    assert unusual.is_level("t")


def test_a_url_may_spell_the_database_in_another_case_where_the_server_ignores_it(unusual):
    unusual.url = unusual.server.url(unusual.name.upper())
    unusual.create("Orders", rows=2)
    unusual.sync(database=unusual.name)
    unusual.delete("ORDERS", 0)

    assert unusual.sync(database=unusual.name)["orders"].changes == 1
    assert unusual.is_level("orders")


@pytest.mark.full
def test_writes_made_while_the_server_ran_without_a_log_arrive(unusual):
    server = unusual.server
    unusual.create("t")
    unusual.sync()
    server.restart("--skip-log-bin", "--innodb-flush-method=fsync")
    with server.connect(unusual.name) as connection:
        connection.query("INSERT INTO t (id) VALUES (1)")
    server.restart("--innodb-native-foreign-keys=ON")

    unusual.sync()

    assert [row["id"] for row in unusual.mirrored("t")] == [1]


def test_a_replica_that_does_not_log_what_it_replicates_is_refused(mysql, catalog):
    with (
        running(MySql, "--log-replica-updates=OFF", "--server-id=2") as server,
        server.connect() as connection,
    ):
        connection.query("CREATE DATABASE shop")
        assert sync(catalog, server.url("shop"), follow=False) == []
        connection.query(f"CHANGE REPLICATION SOURCE TO SOURCE_HOST = '{HOST}', SOURCE_PORT = {mysql.port}")

        with pytest.raises(SourceError, match="log_replica_updates=OFF"):
            sync(catalog, server.url("shop"), follow=False)
