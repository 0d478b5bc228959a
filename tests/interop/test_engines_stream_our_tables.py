"""Flink and Spark follow our tables as streams, through Paimon's own connectors."""

import json
import time
from pathlib import Path

import pytest

from tests.interop.observing import snapshot_ids
from tests.interop.samples import EVENT, events, exactly
from tests.support.paimon_engines import on_flink, on_paimon_spark

# With a consumer ID, Flink reads one snapshot after another.
AS_CONSUMER = {"consumer-id": "engine", "consumer.expiration-time": "1 d"}
OFTEN = {"continuous.discovery-interval": "50 ms"}
both_kinds = pytest.mark.parametrize(
    "key", [{"bucket_key": "id"}, {"primary_key": "id"}], ids=["append", "keyed"]
)


def hint(options):
    return "/*+ OPTIONS(" + ", ".join(f"'{name}'='{value}'" for name, value in options.items()) + ") */"


def inserted(rows):
    return exactly(row | {"_kind": "+I"} for row in rows)


def wait_until_saved(table):
    """Flink saves a consumer ID's progress at a checkpoint, some time after it has given the rows."""
    folder, latest, deadline = Path(table.location), snapshot_ids(table)[-1], time.monotonic() + 120
    while not any(
        json.loads(file.read_text())["nextSnapshot"] > latest for file in folder.glob("consumer/c*")
    ):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@on_flink
@both_kinds
def test_flinks_consumer_id_goes_on_after_our_merging_and_expiry(flink, catalog, warehouse, key):
    table = catalog.create_table("events", EVENT, buckets=2, **key)
    query = f"SELECT * FROM events {hint(AS_CONSUMER | OFTEN)}"
    table.write(events(0, 5))

    with flink.stream(warehouse, query) as take:
        assert exactly(take(5)) == inserted(events(0, 5))
        table.write(events(5, 10))
        assert exactly(take(5)) == inserted(events(5, 10))
        wait_until_saved(table)
    table.write(events(10, 15))
    table.compact(full=True)
    table.write(events(15, 20))
    table.expire_snapshots(retain=1)

    with flink.stream(warehouse, query) as take:
        assert exactly(take(10)) == inserted(events(10, 20))


@on_flink
def test_flink_gets_an_overwrite_that_came_while_it_was_stopped(flink, catalog):
    table = catalog.create_table("events", EVENT, primary_key="id")
    query = f"SELECT id FROM events {hint(AS_CONSUMER | OFTEN)}"
    table.write(events(0, 1))
    with flink.stream(catalog.location, query) as take:
        assert take(1) == [{"id": 0, "_kind": "+I"}]
        wait_until_saved(table)

    table.write(events(1, 2), overwrite=True)
    table.expire_snapshots(retain=1)

    # Flink's own step for whole changes would drop the delete, as this new job has never seen the key.
    audited = query.replace("id FROM events", "rowkind, id FROM `events$audit_log`")
    with flink.stream(catalog.location, audited) as take:
        assert [(row["rowkind"], row["id"]) for row in take(2)] == [("-D", 0), ("+I", 1)]


@on_paimon_spark
@both_kinds
def test_sparks_consumer_id_goes_on_after_our_merging_and_expiry(
    paimon_spark, catalog, warehouse, key, tmp_path
):
    table = catalog.create_table("events", EVENT, buckets=2, **key)

    def stream():
        return exactly(paimon_spark.stream(warehouse, "events", tmp_path / "checkpoint", options=AS_CONSUMER))

    for start in 0, 5:
        table.write(events(start, start + 5))
        assert stream() == exactly(events(start, start + 5))
    table.write(events(10, 15))
    table.compact(full=True)
    table.write(events(15, 20))
    table.expire_snapshots(retain=1)

    assert stream() == exactly(events(10, 20))


@on_flink
@pytest.mark.parametrize("producer", ["none", "input", "lookup", "full-compaction"])
def test_flinks_copy_of_a_keyed_table_follows_every_kind_of_change(flink, catalog, producer):
    table = catalog.create_table(
        "scores",
        {"id": int, "team": str, "score": int},
        buckets=3,
        primary_key=["id", "team"],
        partition_by="team",
        options={"changelog-producer": producer},
    )

    def scores(ids, score, team="a"):
        return [{"id": n, "team": team, "score": score} for n in ids]

    changes = [
        lambda: table.write(scores(range(4, 12), 2) + scores(range(3), 2, "b")),
        lambda: table.rollback("start"),
        lambda: table.write(scores(range(3), 3, "b") + scores(range(3), 3, "c")),
        lambda: table.drop_partition({"team": "b"}),
        lambda: table.rescale(2),
        lambda: table.rollback("start"),
        lambda: table.write(scores(range(6, 10), 4), overwrite=True),
    ]
    table.write(scores(range(8), 1))
    table.compact(full=True)
    table.create_tag("start")
    copy = {}

    with flink.stream(catalog.location, f"SELECT * FROM scores {hint(AS_CONSUMER | OFTEN)}") as take:
        for step, change in enumerate([lambda: None, *changes]):
            change()
            # The snapshots come in order, so this row comes after all of the change.
            table.write({"id": step, "team": "end", "score": 0})
            table.compact(full=True)
            while (step, "end") not in copy:
                [row] = take(1)
                if row.pop("_kind") in ("+I", "+U"):
                    copy[row["id"], row["team"]] = row
                else:
                    assert copy.pop((row["id"], row["team"])) == row
            assert copy == {(row["id"], row["team"]): row for row in table.read().to_pylist()}, step
