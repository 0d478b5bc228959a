"""A record that is sent after a schema change has returned is read under it, and an earlier one is not."""

import asyncio
import errno

import pyarrow as pa
import pytest

from producers import Producer
from queue_tables import Catalog, DeadlineExceededError, StorageError
from queue_tables.storage.disk import Disk
from queue_tables.table import store_of
from tests.producers.faults import MovableClock, catalog_with
from tests.queue_gateway.http.client import served
from tests.queue_tables.harness import Clock, another_handle
from tests.queue_tables.helpers import both_kinds, rows_of


def reuse_the_name(table):
    table.rename_column("price", "old_price")
    table.add_column("price", int)


@both_kinds
async def test_records_in_one_buffer_go_to_the_column_that_had_their_name_when_they_were_sent(catalog, key):
    table = catalog.create_table("t", {"n": int, "price": int}, **key)
    async with Producer(another_handle(table), linger=600) as producer:
        await producer.send({"n": 1, "price": 10})
        reuse_the_name(table)
        await producer.send({"n": 2, "price": 20})

    assert rows_of(table) == [
        {"n": 1, "old_price": 10, "price": None},
        {"n": 2, "old_price": None, "price": 20},
    ]


async def test_a_name_that_a_producer_knew_as_a_former_one_means_its_new_column(catalog):
    table = catalog.create_table("t", {"n": int, "price": int, "note": str})
    async with Producer(another_handle(table)) as producer:
        table.rename_column("price", "old_price")
        table.drop_column("note")
        await producer.send_and_wait({"n": 1, "old_price": 10})
        table.add_column("price", int)
        table.add_column("note", str)
        await producer.send({"n": 2, "price": 20, "note": "kept"})

    assert rows_of(table)[1] == {"n": 2, "old_price": None, "price": 20, "note": "kept"}


async def test_every_way_of_writing_keeps_all_the_bits_of_a_float_once_its_column_is_wider(any_catalog):
    table = any_catalog.create_table("t", {"n": int, "x": "FLOAT"})
    writer = any_catalog.table("t")
    async with Producer(any_catalog.table("t")) as single, Producer(any_catalog.table("t")) as batching:
        await single.send_and_wait({"n": 0})
        await asyncio.to_thread(table.widen_column, "x", float)
        await single.send({"n": 1, "x": 0.1})
        await batching.send_batch(pa.table({"n": [2], "x": [0.1]}))
        writer.write({"n": 3, "x": 0.1})

    assert [row["x"] for row in rows_of(table)] == [None, 0.1, 0.1, 0.1]


async def test_the_gateway_reads_a_record_under_a_change_that_has_returned(catalog):
    table = catalog.create_table("t", {"n": int, "price": int})
    async with served(Catalog(catalog.location)) as api:
        await api.post("/v1/tables/t/records", [{"n": 1, "price": 10}])
        reuse_the_name(table)
        await api.post("/v1/tables/t/records", [{"n": 2, "price": 20}])

    assert [(row["old_price"], row["price"]) for row in rows_of(table)] == [(10, None), (None, 20)]


def test_only_a_change_that_gives_a_record_another_meaning_waits(catalog):
    waits = []

    class Impatient(Clock):
        sleep = staticmethod(waits.append)

    table = another_handle(catalog.create_table("t", {"n": "INT", "a": str, "b": str}), Impatient())
    table.add_column("c", str)
    table.rename_column("a", "first")
    table.rename_column("first", "a")
    table.drop_column("b")
    table.set_options({"write-only": True})
    assert waits == []

    table.rename_column("c", "b")
    table.widen_column("n", int)
    assert waits == [store_of(table).schemas.trusted_seconds] * 2


class UnreadableSchemas(Disk):
    failures_left = 0

    def read(self, path):
        if "schema-1" in path and self.failures_left:
            self.failures_left -= 1
            raise OSError(errno.EIO, "Input/output error")
        return super().read(path)


async def test_a_send_outlasts_a_failing_look_at_the_schema_or_is_refused_alone(tmp_path):
    disk, clock = UnreadableSchemas(), MovableClock()
    table = catalog_with(tmp_path, disk, clock).create_table("t", {"n": int})
    async with Producer(table, timeout=1) as producer:
        disk.failures_left, clock.ahead_seconds = 10**6, 10
        with pytest.raises((StorageError, DeadlineExceededError)):
            await producer.send({"n": 1})
        disk.failures_left = 2
        await producer.send({"n": 2})

    assert rows_of(table) == [{"n": 2}]
