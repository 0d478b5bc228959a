"""A table that cannot be synced is named, and the others go on."""

import pytest

from producers.cdc import BadChangeError, SourceError
from producers.cdc._sync import followed_tables
from queue_tables import InvalidArgumentError
from tests.producers.cdc.sources import on_each_database, on_sql_databases
from tests.queue_cli.running import wait_until

in_postgres = pytest.mark.xdist_group("pg")


@in_postgres
def test_columns_that_differ_only_in_case_leave_their_table_out_until_one_is_renamed(pg):
    pg.create("legacy", rows=1)
    pg.create("orders", rows=1)
    pg.sync()
    pg.run('ALTER TABLE legacy ADD "Note" text', "UPDATE legacy SET version = 1")
    pg.insert("orders", 5)

    assert list(pg.sync()) == ["orders"]

    assert any("legacy is left out. Its columns 'note' and 'Note'" in notice for notice in pg.notices)
    pg.run('ALTER TABLE legacy RENAME "Note" TO other')
    pg.sync()
    assert all(map(pg.is_level, ["legacy", "orders"]))


@in_postgres
def test_a_following_sync_goes_on_past_a_bad_value_and_takes_its_correction(pg, monkeypatch, caplog):
    monkeypatch.setattr(followed_tables, "RETRY_SECONDS", 0.2)
    pg.run("CREATE TABLE bad (id int PRIMARY KEY, price numeric(9, 2))", "INSERT INTO bad VALUES (1, 'NaN')")
    pg.create("good", rows=1)

    with pg.following() as wait_for:
        wait_for(lambda: "Table bad is left behind" in caplog.text and "key id=1" in caplog.text)
        pg.insert("good", 5)
        wait_for(lambda: pg.is_level("good"))
        pg.run("INSERT INTO bad VALUES (2, 2)", "UPDATE bad SET price = 1 WHERE id = 1")
        wait_for(lambda: pg.is_level("bad") and pg.marker("bad")["copy"] is None)

    assert caplog.text.count("left behind") == 1


@in_postgres
def test_a_following_sync_ends_when_no_table_is_left_to_follow(pg):
    pg.run("CREATE TABLE bad (id int PRIMARY KEY, price numeric(9, 2))", "INSERT INTO bad VALUES (1, 'NaN')")

    with pytest.raises(BadChangeError, match="key id=1"):
        pg.sync(follow=True)


@on_sql_databases
@pytest.mark.parametrize(
    ("change", "error"),
    [("key", "Drop that table"), ("type", "no type holds both"), ("name", "would both be|did not come from")],
)
def test_a_table_that_fails_is_reported_once_the_others_have_caught_up(source, change, error):
    is_mysql = source.server.scheme == "mysql"
    source.create("a_b", rows=1)
    source.create("good", rows=1)
    source.sync()
    old_key, retype = (
        ("PRIMARY KEY", "MODIFY version") if is_mysql else ("CONSTRAINT a_b_pkey", "ALTER version TYPE")
    )
    statements = {
        "key": f"ALTER TABLE a_b DROP {old_key}, ADD PRIMARY KEY (id, version)",
        "type": f"ALTER TABLE a_b {retype} TEXT",
        "name": "CREATE TABLE a$b (id INT PRIMARY KEY)",
    }
    source.run(statements[change])
    source.insert("a_b", 5)
    source.insert("good", 5)
    source.create("later", rows=1)

    with pytest.raises((SourceError, BadChangeError, InvalidArgumentError), match=error):
        source.sync()

    assert all(map(source.is_level, ["good", "later"]))


@on_each_database
def test_a_table_that_is_dropped_from_the_warehouse_is_copied_anew_and_stops_no_other(source):
    source.create("dropped", rows=2)
    source.create("good", rows=1)
    source.sync()
    with source.following() as wait_for:
        source.insert("good", 4)
        wait_for(lambda: source.is_level("good"))

        source.catalog.drop_table(f"{source.name}.dropped")
        source.insert("dropped", 5)
        source.insert("good", 5)

        wait_for(lambda: source.is_level("dropped") and source.is_level("good"))


@in_postgres
def test_a_column_that_is_dropped_from_the_warehouse_comes_back_with_its_values(pg):
    pg.create("t", rows=2)
    pg.sync()
    pg.table("t").drop_column("note")
    pg.sync()
    assert pg.is_level("t")

    with pg.following() as wait_for:
        pg.insert("t", 4)
        wait_for(lambda: pg.is_level("t"))
        pg.table("t").drop_column("note")
        pg.insert("t", 5)

        wait_for(lambda: pg.is_level("t"))


@in_postgres
def test_a_key_of_another_type_gets_a_remedy_that_works(pg):
    pg.create("t", rows=2)
    pg.sync()
    pg.run("ALTER TABLE t ALTER id TYPE text")

    with pytest.raises(SourceError, match=r"key column 'id'.*Drop that table"):
        pg.sync()

    pg.catalog.drop_table(f"{pg.name}.t")
    pg.sync()
    assert pg.is_level("t")


@in_postgres
def test_a_table_that_the_server_will_not_read_in_full_stops_no_other(pg):
    pg.create("guarded", rows=1)
    pg.create("plain", rows=1)
    pg.run("ALTER TABLE guarded ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")

    with pytest.raises(SourceError, match=r"Table guarded cannot be read.*BYPASSRLS"):
        pg.sync()

    assert pg.is_level("plain")


@in_postgres
def test_bytes_that_are_no_text_stop_only_their_table(pg):
    name = f"{pg.name}_raw"
    pg.run("RESET ROLE", f"CREATE DATABASE {name} OWNER mirror ENCODING 'SQL_ASCII' TEMPLATE template0")
    pg.url = pg.server.url(name)
    with pg.server.connect(name) as raw:
        raw.execute("SET ROLE mirror; CREATE TABLE bad (id int PRIMARY KEY, note text)")
        raw.execute("CREATE TABLE good (LIKE bad INCLUDING ALL)")
        pg.sync(database=pg.name)
        raw.execute(rb"INSERT INTO bad VALUES (1, E'\xff'); INSERT INTO good VALUES (1, E'\xc3\xa9')")

    with pytest.raises(SourceError, match="Table bad cannot be read"):
        pg.sync(database=pg.name)

    assert pg.mirrored("good") == [{"id": 1, "note": "é"}]


@in_postgres
def test_a_table_that_was_left_out_returns_though_the_slot_has_moved_on(pg):
    pg.create("t", rows=2)
    pg.create("other")
    pg.sync()
    pg.delete("t", 0)
    pg.run("REVOKE SELECT ON t FROM CURRENT_USER")
    pg.insert("other", 1)
    pg.sync()
    past_the_table = f"SELECT 1 FROM pg_replication_slots WHERE database = '{pg.name}' AND NOT active"
    wait_until(
        lambda: pg.run(f"{past_the_table} AND confirmed_flush_lsn - '0/0' > {pg.marker('t')['position'][0]}")
    )
    pg.run("GRANT SELECT ON t TO CURRENT_USER")

    pg.sync()

    assert pg.is_level("t")


@in_postgres
def test_a_table_that_the_user_may_not_publish_is_left_out(pg):
    pg.create("ours", rows=1)
    pg.run("RESET ROLE", "CREATE TABLE theirs (id int PRIMARY KEY)", "GRANT SELECT ON theirs TO PUBLIC")

    assert list(pg.sync()) == ["ours"]

    assert any("theirs is left out. It is not published" in notice for notice in pg.notices)


@on_sql_databases
def test_a_name_that_is_taken_by_an_unsuitable_table_stops_no_other(source):
    source.create("good", rows=1)
    source.run("CREATE TABLE taken (id INT PRIMARY KEY)")
    source.catalog.create_table(f"{source.name}.taken", {"id": int})

    with pytest.raises(InvalidArgumentError, match="taken cannot follow a source"):
        source.sync()

    assert source.is_level("good")
