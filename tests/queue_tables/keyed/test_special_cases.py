"""Records that Paimon's releases merge in different ways."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from queue_tables.engine import TableWriter, store_of
from tests.queue_tables.harness import live_paths
from tests.queue_tables.keyed.helpers import dicts
from tests.queue_tables.keyed.special_cases import GROUPED, LISTAGG, REMOVING, create


@pytest.mark.parametrize("when", ["at the end", "after each commit", "on writing", "in one commit"])
@pytest.mark.parametrize("case", [LISTAGG, GROUPED, REMOVING], ids=["listagg", "grouped", "removing"])
def test_the_rows_do_not_depend_on_when_records_are_merged(catalog, case, when):
    table = create(catalog, case, **{"changelog-producer": "lookup" if when == "on writing" else "none"})
    for rows in [[row for one in case.commits for row in one]] if when == "in one commit" else case.commits:
        table.write(rows)
        if when == "after each commit":
            table.compact(full=True)

    assert dicts(table.read()) == case.rows
    assert table.get_many([{"id": row["id"]} for row in case.rows]) == case.rows


def test_a_retraction_that_was_numbered_ahead_counts_against_the_stored_row(catalog):
    table = create(catalog, GROUPED)
    table.write({"id": 1, "at": 1, "total": 10})
    writer = TableWriter(store_of(table))
    stager, pieces = writer.check([{"id": 1, "at": 2, "total": 3}], "-U")
    staged = stager.stage(pieces)
    stager.write_out(staged)

    writer.append(stager.number_ahead(staged))

    assert table.get({"id": 1})["total"] == 7


@pytest.mark.parametrize(
    "kind",
    ["STRING", "BYTES", "BOOLEAN", "DECIMAL(20, 2)", "DATE", "MAP<STRING, INT>", "ROW<a INT NOT NULL>"],
)
def test_a_delete_has_a_placeholder_in_a_required_column_that_only_paimon_sees(catalog, kind):
    table = create(catalog, REMOVING._replace(columns={"needed": f"{kind} NOT NULL"}))
    table.write({"id": 1}, kind="-D")

    assert pa.concat_tables(map(pq.read_table, live_paths(table)))["needed"].null_count == 0
    assert dicts(table.changes(0)) == [{"id": 1, "needed": None, "_kind": "-D"}]
