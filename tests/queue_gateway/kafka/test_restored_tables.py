"""Kafka's offsets in a table that has been replaced or restored, and its times under a wrong clock."""

import time

import pytest
from kio.schema.errors import ErrorCode

from queue_gateway.kafka._apis import Api
from tests.producers.faults import MovableClock, catalog_with
from tests.queue_gateway.http.backups import backed_up
from tests.queue_gateway.kafka.clients import QUICK, Confluent, numbers
from tests.queue_gateway.kafka.serving import wait_until
from tests.queue_gateway.kafka.wire import batch, joining, records_in


@pytest.fixture
def topic(catalog):
    """Nothing is merged, so that a copy can be taken while the gateway runs."""
    table = catalog.create_topic("t", options={"write-only": True})
    write_each(catalog, 0, 1)
    return table


def write_each(catalog, *values):
    for value in values:
        catalog.table("t").write({"value": b"%d" % value})


def replace_and_regrow(catalog, restore):
    """Restore the topic, or without `restore` create it again, and write past its old end."""
    if restore is not None:
        restore()
    else:
        catalog.drop_table("t")
        catalog.create_topic("t")
    write_each(catalog, 10, 11, 12, 13)


@pytest.mark.parametrize("is_restored", [True, False], ids=["restored", "created again"])
def test_a_client_does_not_go_on_in_the_middle_of_another_history(
    wire, catalog, topic, tmp_path, is_restored
):
    restore = backed_up(topic, tmp_path)
    write_each(catalog, 2)
    assert len(records_in(wire.fetch("t", 0).records)) == 3

    replace_and_regrow(catalog, restore if is_restored else None)

    assert wire.fetch("t", 3).error_code == ErrorCode.offset_out_of_range
    assert numbers(records_in(wire.fetch("t", 0).records))[-4:] == [10, 11, 12, 13]


def test_a_client_that_has_only_waited_at_the_end_skips_nothing_of_a_new_table(wire, catalog, topic):
    assert wire.fetch("t", 2).records == b""

    catalog.drop_table("t")
    catalog.create_topic("t")
    write_each(catalog, 10, 11, 12)

    assert wire.fetch("t", 2).error_code == ErrorCode.offset_out_of_range


def test_a_client_of_a_quiet_partition_goes_on_though_the_copy_lacks_rows_of_another(wire, catalog, tmp_path):
    table = catalog.create_topic("t", 2, options={"write-only": True})
    table.write({"value": b"0"}, bucket=0)
    restore = backed_up(table, tmp_path)
    table.write({"value": b"1"}, bucket=1)
    wire.fetch("t", 0)

    restore()
    catalog.table("t").write({"value": b"2"}, bucket=0)

    assert [one.value for one in records_in(wire.fetch("t", 1).records)] == [b"2"]


@pytest.mark.parametrize("is_restored", [True, False], ids=["restored", "created again"])
def test_a_client_that_chose_its_partitions_commits_no_offset_of_another_history(
    gateway, connect, catalog, topic, tmp_path, is_restored
):
    fetcher, committer = connect(gateway), connect(gateway)
    restore = backed_up(topic, tmp_path)
    write_each(catalog, 2)
    fetcher.fetch("t", 0)

    replace_and_regrow(catalog, restore if is_restored else None)

    assert committer.commit("t", 3, group_id="g") == ErrorCode.offset_out_of_range
    assert fetcher.fetch("t", 3).error_code == ErrorCode.offset_out_of_range
    assert committer.commit("t", 3, group_id="g") == ErrorCode.offset_out_of_range
    assert committer.committed("g", "t") == (-1, "")

    fetcher.fetch("t", 0)

    assert committer.commit("t", 3, group_id="g") == 0


def test_a_producer_is_told_to_try_again_just_after_a_restore(wire, catalog, topic, tmp_path, monkeypatch):
    monkeypatch.setattr("queue_gateway._tables.TRUSTED_SECONDS", 3600)
    monkeypatch.setattr("queue_tables.engine.Maintenance.is_written_by_us", False)
    restore = backed_up(topic, tmp_path)
    wire.produce("t", batch([b"2"]))

    restore()

    if code := wire.produce("t", batch([b"10"])).error_code:
        assert code.retriable
        wire.produce("t", batch([b"10"]))
    assert catalog.table("t").read()["value"].to_pylist() == [b"0", b"1", b"10"]


def test_a_client_whose_records_are_all_in_the_copy_goes_on(wire, catalog, topic, tmp_path):
    wire.fetch("t", 0)
    restore = backed_up(topic, tmp_path)
    wire.produce("t", batch([b"2"]))

    restore()
    write_each(catalog, 10, 11)

    assert [one.value for one in records_in(wire.fetch("t", 2).records) if one.offset >= 2] == [b"10", b"11"]


def test_members_commit_nothing_into_a_restored_table_and_miss_none_of_its_rows(
    serve, connect, catalog, topic, tmp_path
):
    wire = connect(serve())
    member = wire.become_sole_member("g", "t")
    wire.commit("t", 2, **member)
    restore = backed_up(topic, tmp_path)
    write_each(catalog, 2)
    wire.commit("t", 3, **member)

    restore()
    write_each(catalog, 10, 11)

    assert wire.commit("t", 4, **member) != 0
    assert wire.ask(Api.HEARTBEAT, **member).error_code == ErrorCode.unknown_member_id
    assert wire.committed("g", "t") == (2, "")


def test_a_gateway_that_leaves_a_restored_table_never_shows_a_lost_offset(
    wire, catalog, disk, topic, tmp_path
):
    member = wire.become_sole_member("g", "t")
    wire.commit("t", 2, **member)
    restore = backed_up(topic, tmp_path)
    write_each(catalog, 2)
    wire.commit("t", 3, **member)

    with disk.hanging("linked", "queue/consumers/g/") as leaving:
        restore()
        wait_until(lambda: leaving.hits)

        assert wire.committed("g", "t") == (2, "")


def test_a_running_consumer_gets_every_new_row_of_a_restored_table(gateway, catalog, topic, tmp_path):
    settings, found = {**QUICK, "auto_offset_reset": "latest", "enable_auto_commit": False}, set()
    topic.reset_consumer("g", "earliest")
    with Confluent(gateway.address, "t", "g", **settings) as reader:
        reader.take(2)
        reader.commit()
        restore = backed_up(topic, tmp_path)
        write_each(catalog, 2, 3)
        reader.take(2)

        restore()
        write_each(catalog, 10, 11, 12)

        wait_until(
            lambda: (
                found.update(one.value() for one in reader.client.consume(9, 0.05))
                or {b"10", b"11", b"12"} <= found
            )
        )


def test_a_group_that_is_newer_than_the_copy_is_refused_until_it_is_reset(
    wire, catalog, topic, tmp_path, caplog
):
    restore = backed_up(topic, tmp_path)
    write_each(catalog, 2)
    wire.commit("t", 3, group_id="g")
    restore("queue/consumers")
    write_each(catalog, 10, 11)

    topics = [{"name": "t", "partition_indexes": [0]}]
    assert wire.ask(Api.OFFSET_FETCH, 7, group_id="g", topics=topics).error_code == ErrorCode.invalid_group_id
    assert wire.ask(Api.JOIN_GROUP, **joining("g", "t")).error_code == ErrorCode.invalid_group_id
    assert wire.commit("t", 4, group_id="g") == ErrorCode.invalid_group_id
    assert "qtab consumers reset" in caplog.text

    catalog.table("t").reset_consumer("g", "earliest")

    assert wire.commit("t", 4, **wire.become_sole_member("g", "t")) == 0


@pytest.mark.parametrize("primary_key", [None, "id"])
def test_a_commit_under_a_fast_clock_dates_no_record_in_the_future(serve, connect, tmp_path, primary_key):
    clock = MovableClock()
    catalog = catalog_with(tmp_path, clock=clock)
    table = catalog.create_table("typed", {"id": int}, primary_key=primary_key)
    for years in (1, 0):
        clock.ahead_seconds = years * 365 * 86_400
        table.write({"id": years})

    first, second = records_in(connect(serve(catalog)).fetch("typed", 0).records)

    assert first.timestamp <= second.timestamp < 1000 * (time.time() + 3600)
