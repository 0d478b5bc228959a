"""Each type of each library comes back as its value, or our error names its column."""

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from consumers import Consumer
from producers import Producer
from queue_tables import InvalidArgumentError, InvalidRecordError
from tests.queue_gateway.http.client import ARROW, arrow_stream, served
from tests.queue_tables.rows.library_types import CASES, ID, REFUSED, SAME, UNWRITABLE
from tests.queue_tables.rows.routes import (
    BY_FILE,
    IN_MEMORY,
    by_file_to_existing_table,
    rows_of,
    to_existing_table,
    to_table_of_its_schema,
)

NAMES_THE_COLUMN = r"(Field|Column) 'v[.'\[]"


def trips():
    for name, case in CASES.items():
        for route in IN_MEMORY + BY_FILE:
            value = case.value if route in IN_MEMORY or case.from_file == SAME else case.from_file
            # What pyarrow cannot write, it cannot give a schema for either.
            has_no_schema = isinstance(case.data, pd.DataFrame) and case.from_file == UNWRITABLE
            if value != UNWRITABLE and not (has_no_schema and route is to_table_of_its_schema):
                yield pytest.param(route, case, value, id=f"{name}-{route.__name__}")


@pytest.mark.parametrize(("route", "case", "value"), list(trips()))
def test_a_type_arrives_as_its_value_or_is_refused_by_name(catalog, route, case, value):
    if value == REFUSED:
        with pytest.raises((InvalidRecordError, InvalidArgumentError), match=NAMES_THE_COLUMN):
            route(catalog, case.data, {"v": case.column})
    else:
        assert rows_of(route(catalog, case.data, {"v": case.column})) == [{"v": value}]


@pytest.mark.parametrize("route", [to_existing_table, by_file_to_existing_table])
def test_a_uuid_becomes_its_usual_text_in_a_text_column(catalog, route):
    uuids = pa.array([bytes(16), None, ID.bytes], pa.uuid())[1:]
    relation = duckdb.connect().sql(f"select unnest([null, '{ID}'::uuid]) as v")

    for data in (pa.table({"v": uuids}), relation):
        assert rows_of(route(catalog, data, {"v": str})) == [{"v": None}, {"v": str(ID)}]
        catalog.drop_table("t")


def test_a_sum_of_duckdb_fits_an_integer_column_unless_it_is_too_large(catalog):
    table, connection = catalog.create_table("t", {"v": int}), duckdb.connect()

    table.write(connection.sql("select sum(n) as v from range(4) as numbers(n)"))
    with pytest.raises(InvalidRecordError, match="Row 1: Field 'v'"):
        table.write(connection.sql(f"select unnest([0, {2**63}::hugeint]) as v"))

    assert rows_of(table) == [{"v": 6}]


async def send_batch(catalog, table, data):
    async with Producer(table) as producer:
        await producer.send_batch(data)


async def transform(catalog, table, data):
    source = catalog.create_table("source", {"n": int})
    source.write({"n": 1})
    async with Consumer(source, consumer_id="job", follow=False) as consumer:
        await consumer.transform(lambda batch: data, into=table)


@pytest.mark.parametrize("key", [{}, {"primary_key": "id"}], ids=["append", "keyed"])
@pytest.mark.parametrize("store", [send_batch, transform])
async def test_producers_and_transforms_store_an_index(catalog, store, key):
    table = catalog.create_table("t", {"id": str, "v": int}, **key)

    await store(catalog, table, pd.DataFrame({"id": ["a", "a"], "v": [1, 2]}).groupby("id").sum())

    assert rows_of(table) == [{"id": "a", "v": 3}]


@pytest.mark.parametrize("name", ["Polars Object", "pandas period", "Arrow unregistered", "DuckDB bit"])
@pytest.mark.parametrize("store", [send_batch, transform])
async def test_producers_and_transforms_refuse_the_same_types(catalog, store, name):
    table = catalog.create_table("t", {"v": CASES[name].column})

    with pytest.raises(InvalidRecordError, match="Field 'v' has the type"):
        await store(catalog, table, CASES[name].data)


async def test_the_gateway_takes_and_refuses_the_same_arrow_types(catalog):
    table = catalog.create_table("orders", {"v": bool, "id": int})
    indexed = pa.table(pd.DataFrame({"v": [True]}).rename_axis("id"))

    async with served(catalog) as api:
        await api.post_bytes(arrow_stream(CASES["Arrow bool8"].data), ARROW)
        for data, field, words in [(CASES["Arrow unregistered"].data, "v", "acme"), (indexed, "id", "index")]:
            refused = await api.post_bytes(arrow_stream(data), ARROW)
            assert (refused.status, refused["field"]) == (400, field)
            assert words in refused["message"]

    assert rows_of(table) == [{"v": True, "id": None}]


def test_a_lookup_join_takes_frames_as_a_write_does(catalog):
    table = catalog.create_table("t", {"id": int, "name": str}, primary_key="id")
    table.write({"id": 1, "name": "a"})
    frame = pd.DataFrame({"n": [5, 6]}).rename_axis("id")

    assert table.lookup_join(frame).to_pydict() == {"id": [0, 1], "n": [5, 6], "name": [None, "a"]}
    for rows in (pl.DataFrame({"id": [1], "v": [ID]}), frame.assign(v=[1, "one"])):
        with pytest.raises(InvalidRecordError, match="Field 'v'"):
            table.lookup_join(rows)
