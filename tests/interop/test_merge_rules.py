"""Where Paimon's releases merge records differently, we give the rows of the current one."""

from datetime import datetime
from decimal import Decimal
from functools import partial
from random import Random

import pyarrow as pa
import pytest

from queue_tables import AggregateError
from tests.queue_tables.keyed.helpers import SUM, changes, dicts
from tests.queue_tables.keyed.model import ENGINES, LAYOUTS, Model
from tests.queue_tables.keyed.special_cases import GROUPED, LISTAGG, REMOVING, create
from tests.queue_tables.test_paimon_options import altered, latest_schema
from tests.support.reference_process import PaimonError

pytestmark = pytest.mark.xdist_group("java")


@pytest.mark.parametrize("writer", ["java", "us"])
@pytest.mark.parametrize("case", [LISTAGG, GROUPED, REMOVING], ids=["listagg", "grouped", "removing"])
def test_java_and_we_read_the_same_rows_before_and_after_our_compaction(current_java, catalog, case, writer):
    table = create(catalog, case)
    for rows in case.commits:
        if writer == "us":
            table.write(rows)
        else:  # which takes no null in a NOT NULL column
            current_java.write(
                table.location, [{"needed": 9} | row if case is REMOVING else row for row in rows]
            )
        assert dicts(table.read()) == current_java.read(table.location)
    theirs = current_java.read(table.location)

    table.compact(full=True)

    assert dicts(table.read()) == current_java.read(table.location) == theirs
    if writer == "us" or case is LISTAGG:
        assert theirs == case.rows


@pytest.mark.parametrize("writer", ["java", "us"])
@pytest.mark.parametrize("engine", ["sequence groups", "remove on delete"])
def test_java_and_we_read_random_retractions_alike(current_java, catalog, engine, writer):
    model, random = Model(ENGINES[engine], LAYOUTS["composite key"]), Random(engine)
    table = model.create(catalog, **{"write-only": True})
    write = table.write if writer == "us" else partial(current_java.write, table.location)

    for _ in range(8):
        write(model.random_write(random, 8))
        assert model.by_key(dicts(table.read())) == model.by_key(current_java.read(table.location))


@pytest.mark.parametrize("producer", ["none", "input", "lookup"])
@pytest.mark.parametrize("options", [{}, REMOVING.options], ids=["deduplicate", "partial update"])
def test_java_reads_and_compacts_a_delete_that_gave_only_the_key(current_java, catalog, options, producer):
    options = options | {"changelog-producer": producer, "write-only": True}
    table = catalog.create_table("t", {"id": int, "v": "BIGINT NOT NULL"}, primary_key="id", options=options)
    table.write([{"id": 1, "v": 1}, {"id": 2, "v": 1}, {"id": 3, "v": 1}])
    table.write([{"id": 1, "_kind": "-D"}, {"id": 2, "_kind": "-D"}, {"id": 2, "v": 2}])
    rows = [{"id": 2, "v": 2}, {"id": 3, "v": 1}]

    assert current_java.read(table.location) == rows
    assert len(current_java.changes(table.location, from_snapshot=1)) == len(changes(table))
    table.set_options({"write-only": False})
    current_java.compact(table.location)
    assert current_java.read(table.location) == dicts(table.read()) == rows


def test_only_javas_own_writes_can_make_its_check_for_overflow_fail(current_java, catalog):
    table = catalog.create_table(
        "t", {"id": int, "v": "INT"}, primary_key="id", options=SUM | {"write-only": True}
    )
    table = altered(catalog, table, {"fields.v.sum.fail-on-overflow": "true"})
    for value in (2**31 - 1, -(2**31), -1, 2**31 - 1):
        table.write({"id": 1, "v": value})
    assert current_java.read(table.location) == dicts(table.read()) == [{"id": 1, "v": 2**31 - 3}]

    current_java.write(table.location, [{"id": 1, "v": 3}])

    with pytest.raises(PaimonError, match="overflow"):
        current_java.read(table.location)
    with pytest.raises(AggregateError):
        table.read()


def test_columns_that_were_altered_to_text_print_as_in_java(current_java, catalog):
    doubles = [1.0, -0.0, 0.001, 9.99e-4, 1e7, 9999999.5, 1.5e300, float("inf"), float("nan")]
    columns = {
        "double": doubles,
        "float": pa.array([0.1, 0.001, 1e-4, 1e7, 3.0, 2.5e-9, -2.5, 0.0, None], pa.float32()),
        "decimal": [Decimal("1E-8")] * 9,
        "time": pa.array([datetime(2024, 2, 29, 1, 0, 0, 120_000)] * 9, pa.timestamp("us")),
        "day": [datetime(2024, 2, 29).date()] * 9,
        "flag": [True] * 9,
    }
    rows = pa.table(columns)
    table = catalog.create_table("t", rows.schema)
    table.write(rows)
    fields = [
        one | {"type": "STRING"} if one["name"] in columns else one for one in latest_schema(table)["fields"]
    ]
    table = altered(catalog, table, {}, fields=fields)

    assert dicts(table.read()) == [
        {name: row[name] for name in columns} for row in current_java.read(table.location)
    ]


def test_java_and_we_store_the_same_default_values(current_java, catalog):
    table = catalog.create_table("t", {"id": int, "v": "INT", "text": str}, primary_key="id")
    fields = latest_schema(table)["fields"]
    fields[1]["defaultValue"], fields[2]["defaultValue"] = "7", "'none'"
    table = altered(catalog, table, {}, fields=fields)
    table.add_column("more", int)

    table.write({"id": 1})
    current_java.write(table.location, [{"id": 2}])

    assert table.read(["v", "text"]).to_pydict() == {"v": [7, 7], "text": ["none", "none"]}
