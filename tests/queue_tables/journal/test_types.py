"""A value reads the same from an entry, from the file that is cut from it, and from a direct write."""

import numpy as np
import pyarrow as pa
import pytest

from tests.interop.samples import EVERY_TYPE
from tests.queue_tables.harness import numbers
from tests.queue_tables.journal.helpers import NEVER_DUE, Appender, reopened


def shown(table):
    """As text, so that NaN equals NaN."""
    rows = table.read()
    return rows.schema, repr(rows.to_pylist())


@pytest.mark.parametrize("type_name", EVERY_TYPE)
def test_every_type_is_the_same_before_and_after_the_cut(catalog, type_name):
    kind, values = EVERY_TYPE[type_name]
    table, twin = (
        catalog.create_table(name, {"n": int, "v": kind}, buckets=2, bucket_key="n", options=NEVER_DUE)
        for name in ("t", "twin")
    )
    rows, appender = pa.table({"n": range(len(values)), "v": pa.array(values, kind)}), Appender(table)
    for data in (rows, rows.slice(1), rows.to_pylist(), {"n": 0}):
        appender.append(data)
        twin.write(data)

    assert shown(appender.table) == shown(reopened(table)) == shown(twin)
    table.create_tag("cut")
    assert shown(reopened(table)) == shown(twin)


def test_acknowledged_rows_do_not_change_with_the_memory_that_they_came_from(table):
    appender, values = Appender(table), np.arange(3)
    appender.append(pa.table({"n": values}))

    values[:] = -1

    assert numbers(appender.table) == [0, 1, 2]
    appender.table.create_tag("cut")
    assert numbers(reopened(table)) == [0, 1, 2]
