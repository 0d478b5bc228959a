"""Small keyed tables, and compaction at the moment and over the runs that a test chooses."""

from contextlib import suppress

import pyarrow as pa

from queue_tables.engine import TableWriter
from queue_tables.errors import MergeConflictError
from queue_tables.keyed import compaction
from queue_tables.rows import to_dicts
from queue_tables.table import store_of

LOOKUP = {"changelog-producer": "lookup"}
SUM = {"merge-engine": "aggregation", "fields.v.aggregate-function": "sum"}
WRITE_ONLY = {"write-only": True}


def accounts(catalog, options=None, **arguments):
    return catalog.create_table(
        "accounts", {"id": int, "v": int}, primary_key="id", options=options, **arguments
    )


def upsert(table, ids, v, **arguments):
    ids = pa.array(ids, pa.int64())
    return table.write(pa.table({"id": ids, "v": pa.repeat(v, len(ids))}), **arguments)


def values(table, **arguments):
    rows = table.read(**arguments)
    found = dict(zip(rows["id"].to_pylist(), rows["v"].to_pylist(), strict=True))
    assert len(found) == len(rows), "A key came twice."
    return found


def dicts(rows):
    """Unlike `to_pylist`, this gives a map as a dict."""
    return to_dicts(rows)


def changes(table, start=0):
    return [(row["_kind"], row["id"], row["v"]) for row in table.changes(start).to_pylist()]


def begin_compaction(table, random):
    """Merge some neighbouring runs of each bucket, and return the function that commits the result."""
    store = store_of(table)

    def choose(runs, _):
        start = random.randrange(len(runs)) if runs else 0
        return range(start, min(len(runs), start + random.randint(2, 5)))

    plans = [
        compaction.plan_runs(store, files, choose)
        for _, files in sorted(store.latest_files().by_bucket.items())
    ]
    results = [compaction.compact(store, plan) for plan in plans if plan]

    def finish():
        with suppress(MergeConflictError):
            compaction.commit_compactions(store, results)

    return finish


def write_and_compact(table, model, random, writes):
    """Yields after each write. Compactions begin and end at random moments in between."""
    under_way = []
    for _ in range(writes):
        table.write(model.random_write(random, random.choice([1, 4, 12])))
        yield
        if random.random() < 0.5:
            under_way.append(begin_compaction(table, random))
        if under_way and random.random() < 0.6:
            under_way.pop(random.randrange(len(under_way)))()
        if random.random() < 0.12:
            table.compact(full=random.random() < 0.5)
    for finish in under_way:
        finish()


def replayed(records):
    """The values that a complete changelog of (kind, id, v) leads to. Each record must fit those before it."""
    state = {}
    for kind, key, v in records:
        if kind in ("-U", "-D"):
            assert state.pop(key) == v
        else:
            assert key not in state
            state[key] = v
    return state


def upsert_as_a_stream(table, ids, v):
    """Commit as a writer does that stays open, or that is killed afterwards: with no maintenance."""
    writer = TableWriter(store_of(table))
    stager, pieces = writer.check([one if isinstance(one, dict) else {"id": one, "v": v} for one in ids])
    writer.append(stager.stage(pieces))
