"""What callers ask of a table that has a history."""

from datetime import UTC, date, datetime, timedelta

import pytest

from queue_tables import AlreadyExistsError, InvalidArgumentError, NotFoundError
from tests.queue_tables.harness import numbers, snapshot_ids, write_each


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda table: table.write([], overwrite="false"), "`overwrite` must be True or False"),
        (lambda table: table.write({"new": 1}, add_columns="no"), "`add_columns` must be True or False"),
        (lambda table: table.rollback(1, force="no"), "`force` must be True or False"),
        (lambda table: table.rescale(2, force="no"), "`force` must be True or False"),
        (lambda table: table.create_tag("t", lifetime=timedelta.max), "`lifetime` is over 1,000 years"),
        (lambda table: table.add_column(["a"], int), "`name` must be a column's name"),
        (lambda table: table.rename_column("n", ["a"]), "`new` must be a column's name"),
        (lambda table: table.widen_column(["n"], float), "`name` must be a column's name"),
        (lambda table: table.changes(date(2020, 1, 1)), "a snapshot id, a tag's name or a datetime"),
        (lambda table: table.changes(2, 1), "Swap them"),
    ],
)
def test_a_bad_argument_is_refused_by_name_and_changes_nothing(table, call, reason):
    write_each(table, [1, 2])

    with pytest.raises(InvalidArgumentError, match=reason):
        call(table)

    assert (numbers(table), snapshot_ids(table), len(table.tags())) == ([1, 2], [1, 2], 0)


def test_the_program_that_created_a_table_can_start_again_after_it_was_altered(catalog):
    def start(columns, buckets=2):
        options = {"queue.retention-time": "1 d"}
        return catalog.create_table("t", columns, buckets=buckets, options=options, exist_ok=True)

    table = start({"n": "INT", "a": str, "again": str})
    table.rescale(4)
    table.widen_column("n", int)
    table.set_options({"queue.retention-time": "7 d"})
    table.rename_column("a", "b")
    table.drop_column("again")
    table.add_column("again", int)

    assert start({"n": "INT", "b": str, "again": int}).buckets == start({"n": int}, 4).buckets == 4
    with pytest.raises(AlreadyExistsError, match=r"'a' is missing.*'again' is int64.*bucket is '4', not '3'"):
        start({"a": str, "again": str}, 3)


def test_an_option_that_is_at_its_default_can_be_reset(catalog):
    table = catalog.create_table("t", {"n": int}, primary_key="n")

    table.set_options({"num-levels": None})

    assert table.options["num-levels"] == "64"


def test_a_later_table_does_not_pass_for_that_of_a_watermark_whose_snapshot_has_expired(catalog):
    table = catalog.create_table("t", {"at": datetime}, event_time="at")
    times = [datetime(2020, 1, day, tzinfo=UTC) for day in (1, 2, 3)]
    for time in times:
        table.write({"at": time})
    table.expire_snapshots(retain=2)

    assert [len(table.read(watermark=time)) for time in times[1:]] == [2, 3]
    with pytest.raises(NotFoundError, match="have expired"):
        table.read(watermark=times[0])
