"""Small primary-key tables, and a dictionary to compare them with."""

from queue_tables.keyed import placer

SHAPES = {
    "none": ({}, 3),
    "input": ({"changelog-producer": "input"}, 3),
    "lookup": ({"changelog-producer": "lookup"}, 3),
    "full-compaction": ({"changelog-producer": "full-compaction"}, 3),
    "dynamic": ({"changelog-producer": "lookup", "dynamic-bucket.target-row-num": 15}, -1),
}


def keyed(catalog, shape="lookup", more=None):
    options, buckets = SHAPES[shape]
    return catalog.create_table(
        "t", {"id": int, "n": int}, primary_key="id", buckets=buckets, options={**options, **(more or {})}
    )


def put(ids, n, kind="+I"):
    return [{"id": number, "n": n, "_kind": kind} for number in ids]


def replayed(changes):
    state = {}
    for change in changes:
        if change["_kind"].startswith("+"):
            state[change["id"]] = change["n"]
        else:
            state.pop(change["id"], None)
    return state


def stored(table):
    return {row["id"]: row["n"] for row in table.read().to_pylist()}


def random_changes(chance, count):
    kinds = ["+I", "+I", "+U", "-D"]
    return [
        {"id": chance.randrange(40), "n": chance.randrange(1000), "_kind": chance.choice(kinds)}
        for _ in range(count)
    ]


def clean_up(table):
    table.compact(full=True)
    table.expire_snapshots(retain=1)


def numbered_by_the_commit(monkeypatch):
    targets = []

    def note(log, target, *args, real=placer.number_records, **kwargs):
        targets.append(target)
        return real(log, target, *args, **kwargs)

    monkeypatch.setattr(placer, "number_records", note)
    return targets
