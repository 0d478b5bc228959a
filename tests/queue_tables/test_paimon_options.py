"""Tables to which Paimon has given options, or other things that we do not create ourselves."""

import json
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from consumers import Consumer
from queue_tables import InvalidArgumentError, UnsupportedFeatureError
from tests.queue_tables.keyed.helpers import LOOKUP, SUM, accounts, upsert, values


def latest_schema(table):
    paths = Path(table.location, "schema").glob("schema-*")
    return max((json.loads(path.read_text()) for path in paths), key=lambda schema: schema["id"])


def altered(catalog, table, options, **members):
    """Open the table again after adding a schema file, which is all that Paimon's ALTER TABLE does."""
    schema = latest_schema(table)
    schema |= {"id": schema["id"] + 1, "options": schema["options"] | options, **members}
    Path(table.location, "schema", f"schema-{schema['id']}").write_text(json.dumps(schema))
    return catalog.table(table.name)


def stored_files(table):
    return {path for path in Path(table.location).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "option",
    [
        "an.option.of.next.year=1",
        "record-level.expire-time=1 d",
        "ignore-update-before=true",
        "metadata.iceberg.storage=hadoop-catalog",
        "tag.automatic-creation=batch",
        "partition.expiration-strategy=custom",
        "num-levels=4",
    ],
)
async def test_a_table_with_an_option_that_writers_must_honour_is_only_read(catalog, option):
    table = accounts(catalog)
    upsert(table, [1, 2], 1)
    table.create_tag("first")
    upsert(table, [2], 2)
    table, before = altered(catalog, table, dict([option.split("=")])), stored_files(table)

    for change in (
        lambda: upsert(table, [3], 3),
        lambda: table.rollback("first"),
        lambda: table.add_column("more", int),
        lambda: table.rescale(3),
        lambda: table.compact(full=True),
        lambda: table.expire_snapshots(retain=1),
        lambda: table.remove_orphans(0),
        lambda: table.delete_tag("first"),
        table.maintain,
    ):
        with pytest.raises(UnsupportedFeatureError, match=f"not written or maintained.*{option}"):
            change()

    assert before <= stored_files(table)
    assert values(table) == {1: 1, 2: 2}
    async with Consumer(table, "reader", start="earliest", follow=False) as consumer:
        assert [record.value["v"] async for record in consumer] == [1, 2]


def test_an_open_table_is_not_cleaned_up_once_paimon_has_given_it_such_an_option(catalog):
    table = accounts(catalog)
    upsert(table, [1], 1)
    upsert(table, [1], 2)
    altered(catalog, table, {"an.option.of.next.year": "1"})

    with pytest.raises(UnsupportedFeatureError, match=r"next\.year"):
        table.expire_snapshots(retain=1)


@pytest.mark.parametrize(
    "options",
    [
        {"owner": "ada", "sink.parallelism": "2", "fields.v.stats-mode": "none", "scan.mode": "latest"},
        {"dynamic-bucket.max-buckets": "-1", "deletion-vectors.enabled": "FALSE"},
        {"team": "billing", "cost.centre": "7", "queue.ignored-options": "team,cost.*"},
    ],
)
def test_harmless_options_are_kept_and_stop_nothing(catalog, options):
    table = altered(catalog, accounts(catalog, buckets=-1), options)
    upsert(table, [1], 1)
    table.add_column("more", int)
    table.maintain()

    assert values(table) == {1: 1}
    assert options.items() <= latest_schema(table)["options"].items()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"sequence.snapshot-ordering": "true"}, "sequence.snapshot-ordering"),
        ({"fields.v.map.storage-layout": "shared-shredding"}, "shared-shredding"),
        ({"bucket": "-2"}, "postponed buckets"),
        (
            {
                "merge-engine": "aggregation",
                "fields.v.aggregate-function": "listagg",
                "fields.v.distinct": "true",
            },
            "distinct",
        ),
    ],
)
def test_a_table_that_we_would_read_wrongly_is_refused_by_name(catalog, options, named):
    with pytest.raises(UnsupportedFeatureError, match=named):
        altered(catalog, accounts(catalog), options)


@pytest.mark.parametrize("engine", ["deduplicate", "first-row", "partial-update"])
def test_the_older_names_of_ignore_delete_are_honoured(catalog, engine):
    table = altered(catalog, accounts(catalog), {f"{engine}.ignore-delete": "true"})
    upsert(table, [1], 1)
    table.write({"id": 1, "v": 1}, kind="-D")

    assert values(table) == {1: 1}


def test_the_older_name_of_write_only_is_honoured_until_the_option_is_reset(catalog):
    table = altered(catalog, accounts(catalog), {"write.compaction-skip": "true"})
    for value in range(8):
        upsert(table, [1], value)
    assert table.files().num_rows == 8

    table.set_options({"write-only": None})
    upsert(table, [1], 8)

    assert table.files().num_rows < 8


def test_tags_outlive_their_time_where_paimon_has_turned_their_expiry_off(catalog):
    table = altered(catalog, accounts(catalog), {"tag.time-expire-enabled": "false"})
    upsert(table, [1], 1)
    table.create_tag("brief", lifetime=timedelta(microseconds=1))
    table.maintain()

    assert table.tags().select(["tag", "expires_at"]).to_pylist() == [{"tag": "brief", "expires_at": None}]


@pytest.mark.parametrize("hours", [-12, -3.5, 0, 5.75, 14])
def test_a_tag_that_paimon_dated_in_its_own_time_zone_is_dated_in_utc(catalog, hours):
    table = accounts(catalog)
    upsert(table, [1], 1)
    table.create_tag("theirs", lifetime=60)
    ours, path = table.tags(), Path(table.location, "tag", "tag-theirs")
    tag = json.loads(path.read_text())
    local = datetime(*tag["tagCreateTime"][:6]) + timedelta(hours=hours)
    tag["tagCreateTime"][:6] = local.timetuple()[:6]
    path.write_text(json.dumps(tag, indent=2))

    assert table.tags() == ours


@pytest.mark.parametrize("primary_key", [None, "id"])
def test_a_default_value_is_stored_for_null_and_outlasts_our_changes(catalog, primary_key):
    table = catalog.create_table("t", {"id": int, "v": "INT", "text": str}, primary_key=primary_key)
    fields = latest_schema(table)["fields"]
    fields[1]["defaultValue"], fields[2]["defaultValue"] = "7", "'none'"
    table = altered(catalog, table, {}, fields=fields, ofNextYear=[1])

    table.add_column("more", int)
    table.rename_column("text", "note")
    table.write([{"id": 1}, {"id": 2, "v": 0, "note": ""}])

    assert table.read(["v", "note"]).to_pydict() == {"v": [7, 0], "note": ["none", ""]}
    assert [field.get("defaultValue") for field in latest_schema(table)["fields"][1:3]] == ["7", "'none'"]
    assert latest_schema(table)["ofNextYear"] == [1]


@pytest.mark.parametrize(
    "options",
    [
        {"schema.watermark.0.rowtime": "v"},
        {"schema.2.expr": "`v` + 1"},
        {"file-index.bloom-filter.columns": "id,v"},
        {"fields.v.stats-mode": "none"},
    ],
)
def test_a_column_that_another_engines_option_names_is_not_renamed_or_dropped(catalog, options):
    table = altered(catalog, catalog.create_table("t", {"id": int, "v": int, "vv": int}), options)

    for change in (lambda: table.rename_column("v", "w"), lambda: table.drop_column("v")):
        with pytest.raises(InvalidArgumentError, match=next(iter(options))):
            change()
    table.rename_column("vv", "w")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (LOOKUP | {"full-compaction.delta-commits": 2}, "delta-commits"),
        ({"merge-engine": "aggregation", "fields.a.b.aggregate-function": "sum"}, "a dot"),
        ({"partition.legacy-name": False}, "legacy-name"),
    ],
)
def test_a_table_that_paimon_could_not_use_is_not_created(catalog, options, reason):
    columns = {"id": int, "at": datetime, "a.b": int}

    with pytest.raises(InvalidArgumentError, match=reason):
        catalog.create_table("t", columns, primary_key=["id", "at"], partition_by="at", options=options)


def test_no_change_makes_a_table_one_that_paimon_refuses(catalog):
    table = accounts(catalog, LOOKUP | SUM)

    with pytest.raises(InvalidArgumentError, match="delta-commits"):
        table.set_options({"full-compaction.delta-commits": 2})
    with pytest.raises(InvalidArgumentError, match="a dot"):
        table.rename_column("v", "v.total")


def test_such_a_table_of_an_earlier_release_still_works_and_can_be_mended(catalog):
    table = altered(catalog, accounts(catalog, LOOKUP), {"full-compaction.delta-commits": "2"})
    upsert(table, [1], 1)
    table.add_column("more", int)
    table.set_options({"full-compaction.delta-commits": None})

    assert values(table) == {1: 1}
    assert "full-compaction.delta-commits" not in table.options
