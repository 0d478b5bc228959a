"""What PostgreSQL's log leaves out or cannot say is found by a copy, or refused with a remedy."""

import re
import secrets

import pytest

from producers.cdc import BadChangeError, SourceError
from producers.cdc._sync import session

pytestmark = pytest.mark.xdist_group("pg")

COLUMNS = "(id int PRIMARY KEY, version int, note text)"


def create_partitioned(pg, name):
    pg.run(
        f"CREATE TABLE {name} {COLUMNS} PARTITION BY RANGE (id)",
        f"CREATE TABLE {name}_low PARTITION OF {name} FOR VALUES FROM (0) TO (10)",
        f"CREATE TABLE {name}_high PARTITION OF {name} FOR VALUES FROM (10) TO (20)",
    )
    pg.insert(name, 1, 11)


def notice_about(pg, name):
    return next(notice for notice in pg.notices if notice.startswith(f"Table {name} is left out"))


def follow_the_advice(pg, message):
    pg.run(re.search(r"Run (ALTER .*?)(\.$|, or )", message)[1])


def copied_by_a_sync(pg):
    pg.notices.clear()
    pg.sync()
    return {notice.split()[1] for notice in pg.notices if notice.startswith("Copied")}


def differing(pg, names):
    return [name for name in names if not pg.is_level(name)]


def test_a_deferrable_key_is_refused_whatever_its_replica_identity(pg):
    pg.run("CREATE TABLE t (id int PRIMARY KEY DEFERRABLE)", "INSERT INTO t VALUES (1), (2)")

    for identity in ("DEFAULT", "FULL"):
        pg.run(f"ALTER TABLE t REPLICA IDENTITY {identity}")
        with pytest.raises(SourceError, match=r"key is deferrable.*NOT DEFERRABLE"):
            pg.sync("t")


def test_a_key_that_becomes_deferrable_under_a_following_sync_costs_no_row(pg, monkeypatch):
    monkeypatch.setattr(session, "LOOK_SECONDS", 0.1)
    pg.create("t", rows=3)
    pg.run("ALTER TABLE t REPLICA IDENTITY FULL")
    with pg.following() as wait_for:
        wait_for(lambda: pg.is_level("t"))
        pg.run("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id) DEFERRABLE")
        wait_for(lambda: any("no longer followed" in notice for notice in pg.notices))
        pg.run("UPDATE t SET id = id + 1")
        pg.create("later", rows=1)
        wait_for(lambda: pg.is_level("later"))
        assert [row["id"] for row in pg.mirrored("t")] == [0, 1, 2]

        pg.run("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id)")
        wait_for(lambda: pg.is_level("t"))


def test_a_publication_that_withholds_changes_is_refused_and_what_it_withheld_is_copied(pg):
    pg.create("t", rows=2)
    pg.run(f"CREATE PUBLICATION {pg.name} FOR TABLE t")
    pg.sync(slot=pg.name)
    actions = ["insert", "update", "delete", "truncate"]
    for missing in actions:
        others = ", ".join(action for action in actions if action != missing)
        pg.run(f"ALTER PUBLICATION {pg.name} SET (publish = '{others}')")
        with pytest.raises(SourceError, match=f"leaves out {missing},") as raised:
            pg.sync(slot=pg.name)
    pg.run("TRUNCATE t")

    follow_the_advice(pg, str(raised.value))
    pg.sync(slot=pg.name)

    assert pg.mirrored("t") == []


def test_tables_that_a_publication_sends_in_part_are_left_out_until_the_advice_is_followed(pg):
    names = ["parted", "filtered", "narrowed"]
    create_partitioned(pg, "parted")
    pg.create("filtered")
    pg.create("narrowed")
    pg.run(f"CREATE PUBLICATION {pg.name} FOR TABLE parted, filtered WHERE (id > 5), narrowed (id, note)")

    assert pg.sync(slot=pg.name) == {}
    for name in names:
        follow_the_advice(pg, notice_about(pg, name))
    pg.sync(slot=pg.name)
    for name in names:
        pg.insert(name, 2)

    assert [one.changes for one in pg.sync(slot=pg.name).values()] == [1, 1, 1]
    assert differing(pg, names) == []


@pytest.mark.parametrize("scope", ["ALL TABLES", "TABLES IN SCHEMA public"])
def test_a_publication_of_many_tables_is_used_as_it_is(pg, scope):
    pg.create("t", rows=1)
    pg.run("CREATE SCHEMA aside", "RESET ROLE", f"CREATE PUBLICATION {pg.name} FOR {scope}")
    pg.sync(slot=pg.name)
    pg.run("ALTER TABLE t SET SCHEMA aside", "DELETE FROM aside.t", "ALTER TABLE aside.t SET SCHEMA public")
    pg.insert("t", 5)

    assert pg.sync(slot=pg.name)["t"].changes == 1
    assert pg.is_level("t")


def test_a_table_that_is_left_out_stays_in_a_publication_of_another_owner(pg):
    pg.run("CREATE TABLE loose (id int)", "RESET ROLE", f"CREATE PUBLICATION {pg.name} FOR TABLE loose")

    assert pg.sync(slot=pg.name) == {}
    assert "ADD PRIMARY KEY" in notice_about(pg, "loose")


def test_values_that_change_while_their_types_stay_are_copied(pg):
    kinds = {
        "rewritten": ("int", "1"),
        "plain": ("mood", "'sad'"),
        "listed": ("moods", "'{sad}'"),
        "nested": ("pair[]", "ARRAY[ROW('sad')::pair]"),
        "grown": ("point1", "ROW(1)"),
        "untouched": ("int", "1"),
    }
    pg.run(
        "CREATE TYPE mood AS ENUM ('sad', 'calm')",
        "CREATE DOMAIN moods AS mood[]",
        "CREATE TYPE pair AS (one mood)",
        "CREATE TYPE point1 AS (x int)",
        "CREATE TABLE keyed (id mood PRIMARY KEY)",
        "INSERT INTO keyed VALUES ('sad'), ('calm')",
    )
    for name, (kind, value) in kinds.items():
        pg.run(
            f"CREATE TABLE {name} (id int PRIMARY KEY, x {kind})", f"INSERT INTO {name} VALUES (1, {value})"
        )
    pg.sync()
    pg.run(
        "ALTER TABLE rewritten ALTER x TYPE int USING x + 100",
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
        "ALTER TYPE point1 ADD ATTRIBUTE y int",
    )

    assert copied_by_a_sync(pg) == {*kinds, "keyed"} - {"untouched"}

    assert [pg.mirrored(name)[0]["x"] for name in kinds] == [101, "blue", "{blue}", "{(blue)}", "(1,)", 1]
    assert pg.mirrored("keyed") == [{"id": "blue"}, {"id": "calm"}]


def test_rows_that_come_or_go_with_a_partition_are_copied(pg):
    new = "FOR VALUES FROM (20) TO (30)"
    steps = {
        "dropped": "DROP TABLE @_low",
        "emptied": "TRUNCATE @_low",
        "attached": f"CREATE TABLE @_new {COLUMNS}; INSERT INTO @_new VALUES (21);"
        f"ALTER TABLE @ ATTACH PARTITION @_new {new}",
        "returned": "ALTER TABLE @ DETACH PARTITION @_low; DELETE FROM @_low;"
        "ALTER TABLE @ ATTACH PARTITION @_low FOR VALUES FROM (0) TO (10)",
        "fleeting": f"CREATE TABLE @_new PARTITION OF @ {new}; INSERT INTO @ VALUES (21); DROP TABLE @_new",
    }
    for name in steps:
        create_partitioned(pg, name)
    pg.sync()
    pg.run(*(step.replace("@", name) for name, step in steps.items()))

    pg.sync()

    assert differing(pg, steps) == []


def test_a_new_partition_or_table_costs_no_copy_and_a_truncation_repeats_no_change(pg):
    create_partitioned(pg, "t")
    pg.sync()
    before = pg.table("t").snapshots()["snapshot_id"][-1].as_py()
    pg.run("CREATE TABLE t_new PARTITION OF t FOR VALUES FROM (20) TO (30)")
    pg.insert("t", 21)
    pg.create("other")
    assert copied_by_a_sync(pg) == {"other"}
    pg.run("TRUNCATE t")
    pg.insert("t", 2)

    assert pg.sync()["t"].copied_rows == 0

    assert pg.table("t").changes(before)["_kind"].to_pylist() == ["+I", "-D", "-D", "-D", "+I"]


def test_a_partition_that_does_not_log_its_key_keeps_its_table_unpublished_and_writable(pg):
    create_partitioned(pg, "early")
    create_partitioned(pg, "late")
    pg.run("ALTER TABLE early_low REPLICA IDENTITY NOTHING")
    pg.sync()
    pg.run("ALTER TABLE late_low REPLICA IDENTITY NOTHING")
    pg.sync()

    for name in ("early", "late"):
        pg.update(name, 1, version=1)
        follow_the_advice(pg, notice_about(pg, name))
    pg.sync()

    assert differing(pg, ["early", "late"]) == []


def test_writes_to_a_table_that_was_altered_and_altered_back_are_kept(pg):
    steps = {
        "renamed": "ALTER TABLE @ RENAME TO w; DELETE FROM w WHERE id = 0; INSERT INTO w VALUES (7);"
        "ALTER TABLE w RENAME TO @",
        "stood_in_for": "ALTER TABLE @ RENAME TO w; ALTER TABLE stand_in RENAME TO @; INSERT INTO @ VALUES (7);"
        "ALTER TABLE @ RENAME TO stand_in; ALTER TABLE w RENAME TO @",
        "stand_in": "SELECT 1",
        "column_renamed": "ALTER TABLE @ RENAME note TO other; UPDATE @ SET version = 1;"
        "ALTER TABLE @ RENAME other TO note",
        "keyless": "ALTER TABLE @ ALTER version SET NOT NULL; CREATE UNIQUE INDEX by_version ON @ (version);"
        "ALTER TABLE @ REPLICA IDENTITY USING INDEX by_version; UPDATE @ SET id = 7;"
        "ALTER TABLE @ REPLICA IDENTITY DEFAULT",
    }
    for name in steps:
        pg.create(name, rows=1)
    pg.sync()
    pg.run(*(step.replace("@", name) for name, step in steps.items()))

    pg.sync()

    assert differing(pg, steps) == ["column_renamed"]  # by the column that stays
    assert pg.mirrored("column_renamed") == [{"id": 0, "version": 1, "note": "new", "other": None}]


def test_a_bad_value_that_has_been_corrected_is_passed_over_with_a_notice_and_nothing_else_is(pg):
    pg.run("CREATE TABLE t (id int PRIMARY KEY, price numeric(9, 2), day date, note text)")
    pg.sync()
    pg.run(
        f"INSERT INTO t VALUES (1, 'NaN', NULL, '{secrets.token_hex(5000)}')",
        "INSERT INTO t VALUES (2, 2, '20244-01-01'), (3, 3, NULL)",
        "UPDATE t SET price = 1, day = '2024-01-01'",
    )

    assert pg.sync()["t"].copied_rows == 0

    assert pg.is_level("t")
    assert any(re.search(r"key id=1: .*'NaN'.*\(2\) are passed over", notice) for notice in pg.notices)


@pytest.mark.parametrize("recopy", [False, True])
def test_a_bad_value_stops_the_sync_with_its_key_until_it_is_corrected(pg, recopy):
    pg.run("CREATE TABLE t (id int PRIMARY KEY, price numeric(9, 2))")
    pg.sync()
    pg.run("INSERT INTO t VALUES (1, 1), (2, 'NaN')")

    for _ in range(2):
        with pytest.raises(BadChangeError, match=r"key id=2: .*'NaN'. Correct the row in the source"):
            pg.sync()
    pg.run("UPDATE t SET price = 2 WHERE id = 2")
    pg.sync(recopy=recopy)

    assert pg.is_level("t")


def test_a_change_that_the_table_itself_refuses_is_named_by_its_key_and_a_comparison_gets_past_it(pg):
    def create(name, schema, key):
        return pg.catalog.create_table(name, schema.set(2, schema[2].with_nullable(False)), primary_key=key)

    pg.create("t")
    pg.sync(create=create)
    pg.run("INSERT INTO t VALUES (4)", "UPDATE t SET note = 'corrected'")

    pg.sync()

    assert any(re.search(r"are passed over.*key id=4: ", notice) for notice in pg.notices)
    assert pg.is_level("t")
