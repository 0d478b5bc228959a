"""Tags and alignment on S3."""

from datetime import UTC, datetime

from consumers import AlignedConsumer
from queue_tables.table import store_of
from tests.consumers.helpers import take


def at(hour):
    return {"at": datetime(2020, 1, 1, hour, tzinfo=UTC)}


def test_automatic_tags_are_made_compared_and_deleted_with_their_files(direct):
    options = {"tag.automatic-creation": "watermark", "tag.creation-period": "hourly"}
    table = direct.create_table("t", {"at": datetime}, event_time="at", options=options)
    for hour in (1, 2):
        table.write(at(hour))
    table.compact(full=True)
    table.expire_snapshots(retain=1)

    names = table.tags()["tag"].to_pylist()
    assert names == ["2020-01-01 00", "2020-01-01 01"]
    assert table.changes(*names).to_pylist() == [{**at(2), "_kind": "+I"}]

    for name in names:
        table.delete_tag(name)
    stored = [file.path for file in store_of(table).storage.walk("") if file.path.endswith(".parquet")]
    assert stored == table.files()["path"].to_pylist()
    table.verify()


async def test_a_table_that_runs_ahead_waits_for_the_other(direct):
    fast, slow = (direct.create_table(name, {"at": datetime}, event_time="at") for name in ("fast", "slow"))
    for table, hour in ((fast, 5), (fast, 6), (slow, 1), (slow, 2), (slow, 7)):
        table.write(at(hour))

    async with AlignedConsumer([fast, slow], "id", max_drift=60) as consumer:
        hours = [record.value["at"].hour for record in await take(consumer, 5)]

    assert hours.index(6) > hours.index(2)
