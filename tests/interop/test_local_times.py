"""Java stores the times of files and tags in its own time zone."""

import os
from contextlib import closing
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest

from consumers import Consumer
from queue_tables.runtime import Runtime
from tests.support.java_paimon import JavaPaimon

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("java")]

HOUR_MS = 3_600_000
EXPIRING = {"partition.expiration-time": "6 h", "partition.expiration-strategy": "update-time"}


@pytest.fixture(scope="module", params=["America/Los_Angeles", "Asia/Kathmandu"])
def distant_java(request):
    with mock.patch.dict(os.environ, TZ=request.param), closing(JavaPaimon(is_current=True)) as java:
        yield java


def move_clock(monkeypatch, hours):
    now_ms = round(1000 * datetime.now(UTC).timestamp()) + hours * HOUR_MS
    monkeypatch.setattr(Runtime, "now_ms", lambda _: now_ms)


@pytest.mark.parametrize(
    ("options", "primary_key"),
    [(EXPIRING, []), (EXPIRING, ["id", "p"]), ({"queue.retention-time": "6 h"}, [])],
    ids=["partitions", "keyed partitions", "retention"],
)
def test_rows_and_tags_go_neither_early_nor_late(
    distant_java, catalog, foreign_location, monkeypatch, options, primary_key
):
    options = options | {"bucket": "1", "bucket-key": "id", "tag.default-time-retained": "6 h"}
    distant_java.create_table(
        foreign_location,
        {"id": "INT", "p": "STRING"},
        partition_by=["p"],
        primary_key=primary_key,
        options=options,
    )
    for key in (1, 2):
        distant_java.write(foreign_location, [{"id": key, "p": "a"}])
    distant_java.create_tag(foreign_location, "kept", 1)
    table = catalog.table("foreign")
    for time in (*table.files()["committed_at"], *table.tags()["created_at"]):
        assert abs(time.as_py() - datetime.now(UTC)) < timedelta(minutes=10)

    move_clock(monkeypatch, 5)
    table.maintain()
    table.compact(full=True)
    table.maintain()
    assert (table.read().num_rows, table.tags().num_rows) == (2, 1)

    move_clock(monkeypatch, 7)
    table.maintain()
    assert (table.read().num_rows, table.tags().num_rows) == (0, 0)


def test_a_partition_named_for_the_local_time_does_not_expire_early(
    distant_java, catalog, foreign_location, monkeypatch
):
    options = {"bucket": "1", "bucket-key": "id", "partition.expiration-time": "6 h"}
    distant_java.create_table(
        foreign_location, {"id": "INT", "p": "STRING"}, partition_by=["p"], options=options
    )
    distant_java.write(
        foreign_location, [{"id": 1, "p": f"{datetime.now(UTC) - timedelta(hours=8):%Y-%m-%d %H:%M:%S}"}]
    )
    table = catalog.table("foreign")

    assert table.maintain().removed_rows == 0
    move_clock(monkeypatch, 11)
    assert table.maintain().removed_rows == 1


@pytest.mark.parametrize("is_merged", [False, True])
async def test_a_consumer_that_starts_at_a_time_skips_no_row(
    distant_java, catalog, foreign_location, is_merged
):
    started = datetime.now(UTC) - timedelta(minutes=1)
    distant_java.create_table(foreign_location, {"id": "INT"}, options={"bucket": "1", "bucket-key": "id"})
    for key in (1, 2):
        distant_java.write(foreign_location, [{"id": key}])
    table = catalog.table("foreign")
    if is_merged:
        table.compact(full=True)

    async with Consumer(table, start=started, follow=False) as consumer:
        assert [record.value["id"] async for record in consumer] == [1, 2]
