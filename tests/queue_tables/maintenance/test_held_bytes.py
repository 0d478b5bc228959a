"""What `Table.consumers` says that an ID holds back."""

import pytest

from consumers import Consumer
from queue_tables.core.pins import pinned_bytes
from tests.queue_tables.harness import WRITE_ONLY, write_each


def parquet_bytes(tmp_path):
    return sum(path.stat().st_size for path in tmp_path.rglob("*.parquet"))


def held_bytes(table):
    return table.consumers()["held_bytes"][0].as_py()


def live_bytes(table):
    return sum(table.files()["size_bytes"].to_pylist())


@pytest.mark.parametrize("pin", ["snapshot", "rows"])
async def test_merged_away_files_count_as_long_as_a_pin_keeps_them(table, tmp_path, pin):
    async with Consumer(table, "slow", pin=pin):
        pass
    write_each(table, range(6))
    table.compact(full=True)
    table.expire_snapshots(retain=1)

    assert held_bytes(table) == parquet_bytes(tmp_path)
    assert (held_bytes(table) > live_bytes(table)) == (pin == "snapshot")


def test_a_keyed_tables_id_holds_old_files_and_changelogs_but_not_the_rows(catalog, tmp_path):
    options = {**WRITE_ONLY, "changelog-producer": "input"}
    table = catalog.create_table("t", {"n": int}, primary_key="n", options=options)
    table.reset_consumer("slow", "earliest")
    write_each(table, [1, 1, 2])
    table.compact(full=True)

    assert held_bytes(table) == parquet_bytes(tmp_path) - live_bytes(table)


def test_a_long_backlog_is_estimated_from_a_sample(table, tmp_path, monkeypatch):
    monkeypatch.setattr(pinned_bytes, "MAX_SAMPLE", 8)
    table.reset_consumer("slow", "earliest")
    for number in range(20):
        table.write({"n": number}, overwrite=True, force=True)

    assert held_bytes(table) == pytest.approx(parquet_bytes(tmp_path), rel=0.1)
