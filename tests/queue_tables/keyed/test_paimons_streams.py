"""What a primary-key table stores so that Paimon's own streams get its overwrites, and nothing else."""

from pathlib import Path

import pytest

from queue_tables import InvalidArgumentError
from tests.queue_tables.keyed.helpers import accounts, upsert

OPTION = "streaming-read-overwrite"


def kinds(table):
    return table.snapshots()["kind"].to_pylist()


@pytest.mark.parametrize(("producer", "stored"), [("none", "true"), ("input", None), ("lookup", None)])
def test_streams_read_overwrites_where_no_changelog_tells_of_them(catalog, producer, stored):
    table = accounts(catalog, {"changelog-producer": producer})
    assert table.options.get(OPTION) == stored

    table.set_options({OPTION: False})
    table.set_options({OPTION: None})
    assert table.options.get(OPTION) == stored


@pytest.mark.parametrize("producer", ["lookup", "full-compaction"])
def test_the_option_is_refused_where_paimon_would_refuse_the_table(catalog, producer):
    with pytest.raises(InvalidArgumentError, match=OPTION):
        accounts(catalog, {"changelog-producer": producer, OPTION: True})


def test_a_rescale_is_no_overwrite_to_such_a_stream(catalog):
    table = accounts(catalog)
    upsert(table, range(9), 1)

    table.rescale(5)
    upsert(table, range(3), 2, overwrite=True)

    assert kinds(table) == ["APPEND", "COMPACT", "OVERWRITE"]


def test_expiry_keeps_the_old_rows_of_an_overwrite_that_a_stream_has_yet_to_read(catalog):
    table = accounts(catalog)
    for value in 1, 2:
        upsert(table, range(3), value)
    upsert(table, range(3), 3, overwrite=True)
    pin = Path(table.location, "consumer", "consumer-flink")
    pin.parent.mkdir(exist_ok=True)

    pin.write_text('{"nextSnapshot": 3}')
    table.expire_snapshots(retain=1)
    assert kinds(table) == ["APPEND", "OVERWRITE"]

    pin.write_text('{"nextSnapshot": 4}')
    table.expire_snapshots(retain=1)
    assert kinds(table) == ["OVERWRITE"]
