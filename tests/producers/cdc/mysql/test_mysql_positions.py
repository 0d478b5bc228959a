"""Going on from a stored position in MySQL's log: across XA transactions, resets and purges."""

import pytest

from producers.cdc import PositionLostError
from producers.cdc._mysql import binlog, binlog_events
from producers.cdc._mysql.replica import dump_packets
from tests.queue_cli.running import wait_until

pytestmark = pytest.mark.xdist_group("my")


def prepare_xa(my, *statements):
    my.run(f"XA START '{my.name}'", *statements, f"XA END '{my.name}'", f"XA PREPARE '{my.name}'")


def test_a_transaction_that_outgrows_the_protocols_offsets_is_read_whole_and_resumed_after(my, monkeypatch):
    limit = 2**14

    def with_wrapped_ends(*given):
        for packet in dump_packets(*given):
            end = int.from_bytes(packet[14:18], "little") % limit
            yield packet[:14] + end.to_bytes(4, "little") + packet[18:]

    monkeypatch.setattr(binlog_events, "OFFSET_RANGE", limit)
    monkeypatch.setattr(binlog_events, "dump_packets", with_wrapped_ends)
    my.run("FLUSH BINARY LOGS")
    my.create("t")
    my.sync()
    my.insert("t", *range(100), note="x" * 1000)
    first = my.sync()["t"]
    my.delete("t", 0)

    second = my.sync()["t"]

    assert [(one.copied_rows, one.changes) for one in (first, second)] == [(0, 100), (0, 1)]
    assert my.is_level("t")


def test_an_xa_transaction_prepared_before_the_first_sync_arrives_with_its_commit(my):
    my.create("t", rows=1)
    prepare_xa(my, "INSERT INTO t VALUES (5, 0, 'late')")
    my.sync()
    my.run(f"XA COMMIT '{my.name}'")

    my.sync()

    assert my.is_level("t")


def test_an_xa_transaction_shows_only_once_it_is_committed_and_outlasts_a_restart_and_a_copy(my):
    my.create("t", rows=1)
    my.create("later", rows=1)
    my.sync("t")
    prepare_xa(my, "UPDATE t SET version = 1", "UPDATE later SET version = 1", "UPDATE t SET version = 2")
    my.run("FLUSH BINARY LOGS")
    assert my.sync()["t"].changes == 0
    my.run(f"XA COMMIT '{my.name}'")
    my.run("XA START 'x'", "UPDATE t SET version = 3", "XA END 'x'", "XA COMMIT 'x' ONE PHASE")

    results = my.sync()

    assert [(one.copied_rows, one.changes) for one in results.values()] == [(0, 1), (0, 3)]
    assert all(map(my.is_level, results))


def test_an_xa_transaction_too_large_to_hold_arrives_by_a_comparison(my, monkeypatch):
    monkeypatch.setattr(binlog, "MAX_HELD_BYTES", 1)
    my.create("t", rows=2)
    my.sync()
    prepare_xa(my, "DELETE FROM t WHERE id = 0", "UPDATE t SET version = 1")
    my.run(f"XA COMMIT '{my.name}'")

    assert my.sync()["t"].copied_rows == 1
    assert my.is_level("t")


def reset_logs_and_insert(my, *ids):
    """Each insert is as long as the last, so an offset from before a reset falls between two of them."""
    my.run("SET timestamp = 1700000000", "RESET BINARY LOGS AND GTIDS")  # not even the files' times differ
    for number in ids:
        my.insert("t", number)


def test_a_log_that_was_reset_is_not_taken_for_the_old_one(my):
    my.create("t")
    reset_logs_and_insert(my, 1)
    my.sync()
    reset_logs_and_insert(my, 2, 3)

    with pytest.raises(PositionLostError, match=r"no longer the file.*--recopy.*RESET BINARY LOGS"):
        my.sync()
    my.sync(recopy=True)
    assert my.is_level("t")


def test_a_log_that_is_reset_under_a_following_sync_stops_it(my):
    my.create("t")
    reset_logs_and_insert(my, 1)

    with pytest.raises(PositionLostError), my.following() as wait_for:  # noqa: PT012
        wait_for(lambda: my.is_level("t"))
        my.insert("t", 2)
        wait_for(lambda: my.is_level("t"))
        reset_logs_and_insert(my, 3, 4, 5)
        wait_for(lambda: False)


def test_a_position_without_a_stamp_is_resumed_even_inside_a_transaction(my):
    my.create("t")
    my.sync()
    file, offset, *_ = my.run("SHOW BINARY LOG STATUS")[0].values()
    my.run("BEGIN", "INSERT INTO t (id) VALUES (1)", "INSERT INTO t (id) VALUES (2)", "COMMIT")
    _, begin, _, first_insert, *_ = my.run(f"SHOW BINLOG EVENTS IN '{file}' FROM {offset}")
    position = [binlog.file_number(file), begin["Pos"], first_insert["End_log_pos"]]
    my.store_marker("t", my.marker("t") | {"position": position})

    my.sync()

    assert [row["id"] for row in my.mirrored("t")] == [2]


def test_a_purged_log_is_explained_and_a_recopy_mends_the_table(my):
    my.create("t", rows=3)
    my.sync()
    my.run("FLUSH BINARY LOGS")
    my.update("t", 0, version=1)
    assert my.sync()["t"].changes == 1
    my.delete("t", 1)
    my.cut_connections()

    def is_purged():
        my.run(f"PURGE BINARY LOGS TO '{my.run('SHOW BINARY LOG STATUS')[0]['File']}'")
        return len(my.run("SHOW BINARY LOGS")) == 1

    my.run("FLUSH BINARY LOGS")
    wait_until(is_purged)

    with pytest.raises(PositionLostError, match=r"purged.*--recopy.*binlog_expire_logs_seconds"):
        my.sync()
    my.sync(recopy=True)
    assert my.is_level("t")


def test_a_table_that_was_not_copied_again_after_a_reset_is_still_refused(my):
    my.create("t")
    my.create("other")
    reset_logs_and_insert(my, 1, 2, 3)
    my.sync()
    reset_logs_and_insert(my, 4)
    my.sync("other", recopy=True)
    for number in (5, 6, 7):
        my.insert("t", number)

    with pytest.raises(PositionLostError, match="no longer the file"):
        my.sync()
