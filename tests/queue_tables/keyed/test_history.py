"""Each merge engine goes on after a rollback and a rescale as if the writes between had never been."""

import pytest

from tests.queue_tables.helpers import rows_of

ENGINES = {
    "sequence": {"sequence.field": "s"},
    "first-row": {"merge-engine": "first-row"},
    "partial-update": {"merge-engine": "partial-update", "fields.s.sequence-group": "a"},
    "aggregation": {
        "merge-engine": "aggregation",
        "fields.a.aggregate-function": "count",
        "fields.b.aggregate-function": "first_non_null_value",
        "fields.s.aggregate-function": "max",
    },
}


def step(table, engine, number):
    rows = [
        {"n": n, "s": (7 * n + 3 * number) % 5, "a": number, "b": number if (n + number) % 2 else None}
        for n in range(number % 3, 6 + number)
    ]
    table.write(rows)
    if engine == "sequence":
        table.write({"n": number, "s": 3}, "-D")


@pytest.mark.parametrize("producer", ["none", "lookup"])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_table_equals_a_twin_that_had_only_the_writes_that_were_kept(catalog, engine, producer):
    columns, options = dict.fromkeys("nsab", int), {**ENGINES[engine], "changelog-producer": producer}
    table, twin = (
        catalog.create_table(name, columns, primary_key="n", buckets=2, options=options) for name in "ab"
    )
    for number in (0, 1):
        step(table, engine, number)
    table.create_tag("good")
    step(table, engine, 9)
    table.rescale(3)
    table.rollback("good")
    step(table, engine, 2)
    table.rescale(1)
    step(table, engine, 3)

    for number in range(4):
        step(twin, engine, number)

    assert rows_of(table) == rows_of(twin)
    table.verify()
