"""Random histories of writes, tags, rollbacks, overwrites, rescales and clean-up, against a plain model."""

import random
from collections import Counter

import pytest

from tests.queue_tables.harness import another_handle
from tests.queue_tables.helpers import apply_changes, counted, records_of

SUMS = {"merge-engine": "aggregation", "fields.v.aggregate-function": "sum"}
KEY = {"primary_key": ["p", "n"]}
TABLES = {
    "append": {"bucket_key": "n", "buckets": 2},
    "lookup": {**KEY, "buckets": 2, "options": {"changelog-producer": "lookup"}},
    "sums": {
        **KEY,
        "buckets": 2,
        "options": {"changelog-producer": "full-compaction", **SUMS, "write-only": True},
    },
    "dynamic": {
        **KEY,
        "buckets": -1,
        "options": {"changelog-producer": "lookup", "dynamic-bucket.target-row-num": 3, **SUMS},
    },
}


def written(kind, model, rows):
    if kind == "append":
        return model + Counter(rows)
    values = {(p, n): v for p, n, v in model}
    for p, n, v in rows:
        values[p, n] = v + (0 if kind == "lookup" else values.get((p, n), 0))
    return Counter((*key, v) for key, v in values.items())


def as_dicts(rows):
    return [dict(zip("pnv", row, strict=True)) for row in rows]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", TABLES)
async def test_the_table_its_tags_their_differences_and_the_changelog_match_the_model(catalog, kind, seed):
    rng = random.Random(seed)
    table = catalog.create_table("t", {"p": int, "n": int, "v": int}, partition_by="p", **TABLES[kind])
    handles, model, tags, mirror, seen = [table, another_handle(table)], Counter(), {}, Counter(), {}
    table.reset_consumer("mirror", "earliest")

    async def catch_up():
        records = await records_of(table, "mirror")
        assert all(
            seen.setdefault((one.partition["p"], one.bucket, one.offset), one) is one for one in records
        )
        return apply_changes(mirror, [(record.kind, record.value) for record in records])

    for step in range(35):
        one, action = rng.choice(handles), rng.choice("wwwwttrrodscxx") if step else "w"
        rows = [(rng.randrange(2), rng.randrange(8), rng.randrange(100)) for _ in range(rng.randint(1, 5))]
        if action in "ros":
            mirror = await catch_up()
        if action == "w":
            one.write(as_dicts(rows))
            model = written(kind, model, rows)
        elif action == "t":
            one.create_tag(f"t{step}")
            tags[f"t{step}"] = model
        elif action == "r" and tags:
            one.rollback(name := rng.choice(list(tags)))
            model = tags[name]
        elif action == "o":
            rows = [(0, n, v) for _, n, v in rows]
            one.write(as_dicts(rows), overwrite=True, partition={"p": 0})
            model = written(kind, Counter({row: count for row, count in model.items() if row[0]}), rows)
        elif action == "d" and tags:
            one.delete_tag(name := rng.choice(list(tags)))
            del tags[name]
        elif action == "s" and kind != "dynamic":
            one.rescale(rng.randint(1, 4))
        else:
            one.compact(full=True) if action == "c" else one.expire_snapshots(retain=1)
        assert counted(rng.choice(handles)) == model, (step, action)

    table.compact(full=True)
    assert await catch_up() == model or kind == "append"
    for name, rows in tags.items():
        assert counted(table, tag=name) == rows
        changes = [(row.pop("_kind"), row) for row in table.changes(name).to_pylist()]
        assert apply_changes(Counter(rows), changes) == model
    assert Counter(tuple(record.value.values()) for record in await records_of(table)) == model
    assert table.remove_orphans(older_than=0) == 0
    table.verify()
