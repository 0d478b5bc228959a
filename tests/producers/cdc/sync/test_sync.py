"""What holds for all three databases."""

import random
import signal
import socket
import sys
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from urllib.parse import quote

import pytest

from producers._address import PASSWORD_VARIABLE
from producers.cdc import SourceError, SourceUnavailableError, sync
from producers.cdc._sync import session
from queue_tables import InvalidArgumentError, MissingDependencyError
from tests.producers.cdc.sources import on_each_database, on_sql_databases
from tests.queue_cli.running import finish, objects_in, wait_until
from tests.support.databases import HOST, PASSWORD, USER

KEEP_ALL_CHANGES = ("-o", "changelog-producer=input", "-o", "snapshot.time-retained=1 h")


@pytest.fixture(autouse=True)
def _look_often(monkeypatch):
    monkeypatch.setattr(session, "LOOK_SECONDS", 0.2)


def write_at_random(source, tables, rows, turns):
    """One write for each turn, with a version of its own. Returns (table, id, version) for the short rows.

    PostgreSQL's log leaves a long note out of an update, so that is lost if the row goes before it is copied.
    """
    chance, written = random.Random(7), []
    is_long = {(table, number): False for table in tables for number in range(rows)}
    for version, _ in enumerate(iter(turns.get, None), 1):
        table, number, other = chance.choice(tables), chance.randrange(2 * rows), chance.randrange(2 * rows)
        roll = chance.random()
        if (table, number) not in is_long:
            is_long[table, number] = roll < 0.3
            source.insert(
                table, number, version=version, note=chance.randbytes(3000 if roll < 0.3 else 5).hex()
            )
        elif roll < 0.25:
            source.delete(table, number)
            del is_long[table, number]
            continue
        elif roll < 0.5 and (table, other) not in is_long:
            source.move(table, number, other, version)
            is_long[table, other] = is_long.pop((table, number))
            number = other
        else:
            source.update(table, number, version)
        if not is_long[table, number]:
            written.append((table, number, version))
    return written


@on_each_database
def test_tables_equal_their_source_after_kills_under_random_writes_and_no_change_is_lost_or_repeated(
    source, qtab
):
    tables, turns = ["left_side", "right_side"], SimpleQueue()
    for table in tables:
        source.create(table, rows=60)

    def kill_once(condition, chunk_rows=100):
        process = qtab.start("sync", source.url, "--chunk-rows", chunk_rows, *KEEP_ALL_CHANGES)

        def is_due():
            for turn in range(2 if turns.empty() else 0):  # so that a slow machine does not write more
                turns.put(turn)
            return condition() or process.poll() is not None

        wait_until(is_due)
        process.kill()
        status, _, errors = finish(process)
        assert status == -signal.SIGKILL, errors

    def has_moved_on(times):
        seen = set()
        return lambda: seen.add(str([source.marker(table) for table in tables])) or len(seen) > times

    def is_copied():
        return all(marker and marker["copy"] is None for marker in (source.marker(one) for one in tables))

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write_at_random, source, tables, 60, turns)
        try:
            kill_once(
                lambda: any((source.marker(one).get("copy") or {}).get("after") for one in tables),
                chunk_rows=1,
            )
            assert not is_copied()
            began_before = {table: source.marker(table) for table in tables}
            kill_once(has_moved_on(4), chunk_rows=5)
            first_followed = max(row["version"] for table in tables for row in source.mirrored(table))
            kill_once(is_copied)
            kill_once(has_moved_on(2))
        finally:
            turns.put(None)
    source.sync()

    assert all(began_before.values())
    for table in tables:
        assert source.mirrored(table) == source.rows(table)
        added = [row for row in source.table(table).changes(0).to_pylist() if row["_kind"] != "-D"]
        stored = [(table, int(row.get("id", row.get("_id"))), row["version"]) for row in added]
        assert Counter(stored).most_common(1)[0][1] == 1
        assert {one for one in writing.result() if one[0] == table and one[2] > first_followed} <= set(stored)
        for number in {one[1] for one in stored}:
            versions = [one[2] for one in stored if one[1] == number]
            assert versions == sorted(versions)


@on_each_database
def test_a_following_sync_takes_changes_and_new_tables_and_survives_losing_its_connection(source):
    source.create("first", rows=3)
    with source.following() as wait_for:
        wait_for(lambda: source.is_level("first"))
        source.create("second", rows=2)
        source.update("first", 1, version=5)
        wait_for(lambda: source.is_level("first") and source.is_level("second"))
        source.cut_connections()
        source.delete("second", 0)
        source.move("first", 2, 9, version=6)
        wait_for(lambda: source.is_level("first") and source.is_level("second"))


@on_sql_databases
def test_a_copy_blocks_no_writer(source):
    source.create("items", rows=4)
    is_mysql, chunks = source.server.scheme == "mysql", []
    source.run(
        "SET lock_wait_timeout = 1, innodb_lock_wait_timeout = 1" if is_mysql else "SET lock_timeout = 1000"
    )

    def write_once_after_each_chunk():
        after = (source.marker("items").get("copy") or {}).get("after")
        if after and after not in chunks:
            chunks.append(after)
            source.run(f"UPDATE items SET version = {len(chunks)}")
        return False

    source.sync(chunk_rows=2, should_stop=write_once_after_each_chunk)

    assert len(chunks) == 2
    assert source.is_level("items")


@on_each_database
def test_only_chosen_tables_are_synced_and_one_chosen_later_is_copied_alone(source):
    for table in ("order_a", "order_b", "users"):
        source.create(table, rows=3)

    assert list(source.sync("order_*")) == ["order_a", "order_b"]
    source.update("order_a", 1, version=1)
    source.update("users", 1, version=1)
    results = source.sync("order_*", "users")

    assert {name: (one.copied_rows, one.changes) for name, one in results.items()} == {
        "order_a": (0, 1),
        "order_b": (0, 0),
        "users": (3, 0),
    }
    assert all(map(source.is_level, results))
    with pytest.raises(SourceError, match=r"no table 'user'.*order_a, order_b, users"):
        source.sync("user")


@on_each_database
def test_a_table_that_is_swapped_for_another_follows_and_a_dropped_one_keeps_its_rows(source):
    source.create("items", rows=5)
    source.create("doomed", rows=2)
    source.sync()
    source.create("fresh")
    source.insert("fresh", 3, 4, 5, note="rebuilt")
    source.drop("items")
    source.rename("fresh", "items")
    source.drop("doomed")

    source.sync()

    assert source.mirrored("items") == source.rows("items")
    assert len(source.mirrored("doomed")) == 2


@on_each_database
def test_rows_from_elsewhere_are_replaced_only_by_a_recopy_which_writes_just_the_differences(source):
    source.create("items", rows=3)
    source.sync()
    table = source.table("items")
    (key,) = table.primary_key
    spell = str if key == "_id" else int
    table.write([{key: spell(1), "note": "tampered"}, {key: spell(77), "note": "stray"}])
    table.delete_producer("sync")

    with pytest.raises(SourceError, match=r"did not come from.*--recopy"):
        source.sync()

    assert source.sync(recopy=True)["items"].copied_rows == 2
    assert source.mirrored("items") == source.rows("items")


@on_each_database
def test_a_password_in_the_url_works_and_reaches_no_output_or_file(source, qtab, monkeypatch, tmp_path):
    monkeypatch.delenv(PASSWORD_VARIABLE)
    source.create("items", rows=2)
    spellings = [PASSWORD, quote(PASSWORD, safe="")]

    results = [qtab.run("sync", source.url.replace("@", f":{one}@"), "--no-follow") for one in spellings]
    refused = qtab.error("sync", source.url.replace("@", ":wrong-s3cret@"), "--no-follow")

    assert [objects_in(result.stdout)[0]["copied_rows"] for result in results] == [2, 0]
    assert PASSWORD_VARIABLE in refused
    assert "s3cret" not in "".join([refused, *(result.output for result in results)])
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]


@on_sql_databases
def test_new_columns_follow_with_their_defaults_and_types_widen(source):
    source.create("items", rows=3)
    source.sync()
    retype = "MODIFY version DOUBLE" if source.server.scheme == "mysql" else "ALTER version TYPE float8"
    source.run("ALTER TABLE items ADD COLUMN colour VARCHAR(9) DEFAULT 'red'")
    source.insert("items", 3)
    source.run(f"ALTER TABLE items {retype}")
    source.update("items", 0, version=1.5)

    source.sync()

    assert source.mirrored("items") == source.rows("items")
    assert [row["colour"] for row in source.mirrored("items")] == ["red"] * 4


@on_sql_databases
def test_a_type_that_no_column_could_share_stops_the_sync_and_the_remedy_works(source):
    source.create("items", rows=2)
    source.sync()
    retype = "MODIFY version TEXT" if source.server.scheme == "mysql" else "ALTER version TYPE text"
    source.run(f"ALTER TABLE items {retype}")

    with pytest.raises(ValueError, match=r"'version' is int32 in the table and string.*Drop.*--recopy"):
        source.sync()
    source.table("items").drop_column("version")
    source.sync(recopy=True)

    assert source.mirrored("items") == source.rows("items")


@on_sql_databases
def test_a_renamed_column_stays_as_nulls_and_another_primary_key_is_refused(source):
    source.create("items", rows=1)
    source.sync()
    source.run("ALTER TABLE items RENAME COLUMN note TO remark")
    source.sync()
    assert source.mirrored("items") == [{"id": 0, "version": 0, "note": None, "remark": "new"}]

    old_key = "PRIMARY KEY" if source.server.scheme == "mysql" else "CONSTRAINT items_pkey"
    source.run(f"ALTER TABLE items DROP {old_key}, ADD PRIMARY KEY (id, version)")
    with pytest.raises(SourceError, match=r"is \(id, version\) in the source.*Drop that table"):
        source.sync()


@on_sql_databases
def test_truncation_reaches_consumers_as_deletes(source):
    source.create("items", rows=3)
    source.sync()
    before = source.table("items").snapshots()["snapshot_id"][-1].as_py()
    source.run("/* nightly */ truncate table items")
    source.insert("items", 7)

    source.sync()

    assert source.is_level("items")
    assert source.table("items").changes(before)["_kind"].to_pylist() == ["-D", "-D", "-D", "+I"]


@on_sql_databases
def test_a_transaction_too_large_to_hold_is_resumed_in_its_middle(source, monkeypatch):
    source.create("items")
    source.sync()
    source.run("BEGIN")
    for number in range(25):
        source.insert("items", number)
    source.run("COMMIT")
    monkeypatch.setattr(session, "MAX_PENDING_ROWS", 10)

    with source.crashing_once_stored("items", rows=10):
        source.sync()

    assert source.sync()["items"].changes == 15
    assert source.is_level("items")


@on_sql_databases
def test_a_table_without_a_primary_key_is_left_out_with_a_remedy_and_stays_writable(source):
    source.run("CREATE TABLE loose (id INT)", "INSERT INTO loose VALUES (1)")

    assert source.sync() == {}
    source.run("UPDATE loose SET id = 2")

    assert any("loose is left out" in notice and "ADD PRIMARY KEY" in notice for notice in source.notices)
    with pytest.raises(SourceError, match="no primary key"):
        source.sync("loose")
    source.run("ALTER TABLE loose ADD PRIMARY KEY (id)")
    source.sync("loose")
    assert source.mirrored("loose") == [{"id": 2}]


@on_sql_databases
def test_odd_names_and_keys_stay_text(source):
    mark = "`" if source.server.scheme == "mysql" else '"'
    table, column = (f"{mark}{name.replace(mark, 2 * mark)}{mark}" for name in ('a"b`c; -- %s', "k'\"`%d"))
    keys = ["%s", "'); DROP TABLE x; --", "Zoë", "a", "b\\n"]
    source.run(f"CREATE TABLE {table} ({column} VARCHAR(40), _kind INT, n INT, PRIMARY KEY (n, {column}))")
    with source.connection.cursor() as cursor:
        cursor.executemany(
            f"INSERT INTO {table.replace('%', '%%')} VALUES (%s, 1, 0)", [[key] for key in keys]
        )

    source.sync(chunk_rows=1)
    source.run(f"UPDATE {table} SET _kind = 2")
    source.sync()

    rows = source.table("a_b_c__--__s").read().to_pylist()
    assert sorted(tuple(row.values()) for row in rows) == [(key, 2, 0) for key in keys]
    assert list(rows[0]) == ["k'\"`%d", "source__kind", "n"]
    assert [one.copied_rows for one in source.sync(recopy=True).values()] == [0]


@pytest.mark.parametrize("scheme", ["mysql", "postgresql", "mongodb"])
def test_a_server_that_does_not_answer_is_named_without_the_password(catalog, scheme):
    with socket.socket() as unanswering:
        unanswering.bind((HOST, 0))
        place = f"{HOST}:{unanswering.getsockname()[1]}/shop"
        query = "?serverSelectionTimeoutMS=100" if scheme == "mongodb" else ""
        with pytest.raises(SourceUnavailableError, match=f"{scheme}://{place} says.*is running") as raised:
            sync(catalog, f"{scheme}://{USER}:{PASSWORD}@{place}{query}")

    assert "s3cret" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "url", ["oracle://me:s3cret@127.0.0.1/shop", "mysql://me:s3cret@127.0.0.1", "me:s3cret"]
)
def test_a_url_that_cannot_be_used_is_refused_without_being_repeated(catalog, url):
    with pytest.raises(InvalidArgumentError, match="postgresql://user@host") as raised:
        sync(catalog, url)

    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        f"mysql://{HOST}:99999/shop",
        f"mysql://{HOST}:1/shop?ssl_ca=missing.pem",
        f"mongodb://{HOST}:99999/shop",
        f"mongodb://{HOST}:1/shop?tlsCAFile=missing.pem",
        f"postgresql://{HOST}:1/shop?unknown=1",
    ],
)
def test_what_a_driver_cannot_use_in_a_url_gets_an_error_of_ours(catalog, url):
    with pytest.raises((InvalidArgumentError, SourceError), match="Correct"):
        sync(catalog, url)


def test_a_missing_driver_is_named_with_its_install_command(catalog, monkeypatch):
    monkeypatch.setitem(sys.modules, "producers.cdc._mysql.source", None)

    with pytest.raises(MissingDependencyError, match=r"pip install 'queue-tables\[cdc\]'"):
        sync(catalog, f"mysql://{HOST}:1/shop")
