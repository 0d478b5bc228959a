"""Partitioned tables of each kind, and the steps after which they have forgotten a partition."""

import pytest

from tests.queue_tables.helpers import records_of

KINDS = {
    "append": {},
    "keyed": {"primary_key": ["day", "n"]},
    "dynamic": {"primary_key": ["day", "n"], "buckets": -1},
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def daily(catalog, kind="append", **options):
    kept = {} if kind == "append" else {"queue.change-retention-time": "0 ms"}
    options = {"write-only": True, **kept, **options}
    return catalog.create_table(
        "t", {"day": str, "n": int}, partition_by="day", **KINDS[kind], options=options
    )


def write(table, day, *numbers):
    return table.write([{"day": day, "n": n} for n in numbers])


def forget(table):
    """Expire up to a later commit, since a primary-key table's last changes stay with their snapshot."""
    table.set_options({"snapshot.expire.limit": 1000 + table.snapshots()["snapshot_id"][-1].as_py()})
    table.expire_snapshots(retain=1)


def remembered(table):
    return sorted({text.removeprefix("day=") for text in table.offsets()["partition"].to_pylist()})


async def places(table, consumer_id=None, **arguments):
    records = await records_of(table, consumer_id, **arguments)
    return sorted((record.value["day"], record.offset, record.value["n"]) for record in records)


async def taken(consumer, count):
    records = [await anext(aiter(consumer)) for _ in range(count)]
    return [(record.value["day"], record.offset, record.value["n"]) for record in records]
