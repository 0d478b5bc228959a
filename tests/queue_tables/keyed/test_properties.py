"""Random writes and compactions against the dictionary model. KEYED_SEEDS=n tries n seeds of each."""

import os
from random import Random

import pyarrow.compute as pc
import pytest

from queue_tables.keyed import compaction
from tests.queue_tables.keyed.helpers import dicts, write_and_compact
from tests.queue_tables.keyed.model import ENGINES, LAYOUTS, Model, combinations

SEEDS = range(int(os.environ.get("KEYED_SEEDS", "1")))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("engine", "producer", "layout"), combinations())
def test_the_table_equals_the_model_and_its_changelog_rebuilds_it(
    request, monkeypatch, catalog, engine, producer, layout, seed
):
    random = Random(f"{engine} {producer} {seed}")
    model = Model(ENGINES[engine], LAYOUTS[random.choice(list(LAYOUTS)) if seed else layout])
    options = {"changelog-producer": producer, "write-only": True}
    is_complete = producer in ("lookup", "full-compaction")
    if is_complete:
        options["changelog-producer.row-deduplicate"] = random.random() < 0.5
    if random.random() < 0.4:  # as in a large table: runs of several files, some of which stay in place
        request.getfixturevalue("small_row_groups")
        monkeypatch.setattr(compaction, "SMALL_BUCKET_BYTES", 0)
        options |= {"target-file-size": random.choice(["1 kb", "4 kb"]), "write-only": random.random() < 0.5}
    table = model.create(catalog, **options)

    for _ in write_and_compact(table, model, random, writes=10):
        random.choice([check_rows, check_some_columns, check_a_filter, check_lookups])(table, model, random)
    check_rows(table, model, random)
    if producer == "lookup":
        assert model.replay(dicts(table.changes(0))) == model.rows()

    table.compact(full=True)
    check_rows(table, model, random)
    table.verify()
    if is_complete:
        assert model.replay(dicts(table.changes(0))) == model.rows()
    elif "count" not in model.types:  # a count's changes are counts, which a second table would count again
        copy = model.create(catalog, "copy")
        copy.write(table.changes(0).drop_columns(["_kind"] if "op" in model.types else []))
        check_rows(copy, model, random)


def check_rows(table, model, random):
    assert model.by_key(dicts(table.read())) == model.rows()


def check_some_columns(table, model, random):
    names = random.sample(list(model.types), random.randint(1, 2))
    expected = [model.rows()[model.key_of(row)] for row in dicts(table.read(list(model.layout.keys)))]
    assert len(expected) == len(model.rows())
    assert dicts(table.read(names)) == [{name: row[name] for name in names} for row in expected]


def check_a_filter(table, model, random):
    columns = model.layout.keys | model.engine.columns
    name = random.choice(
        [name for name, (kind, choices) in columns.items() if choices and not kind.num_fields]
    )
    value = random.choice(columns[name][1])
    found = dicts(table.read(filter=pc.field(name) == value))
    assert model.by_key(found) == {key: row for key, row in model.rows().items() if row[name] == value}


def check_lookups(table, model, random):
    keys, rows = [model.random_key(random) for _ in range(8)], model.rows()
    assert table.get_many([model.named(key) for key in keys]) == [rows.get(key) for key in keys]
    assert table.get(model.named(keys[0])) == rows.get(keys[0])
