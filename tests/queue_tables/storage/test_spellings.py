"""A disk that, like macOS's, finds a name in any case or Unicode form and lists it as it was first made."""

import asyncio
import os
import unicodedata
from pathlib import Path

import pytest

from producers import Producer
from queue_tables import InvalidArgumentError, NotFoundError, VerificationError
from queue_tables.core.groups.consumer_ids import ConsumerId
from queue_tables.storage.disk import Disk
from queue_tables.table import store_of
from tests.queue_tables.harness import catalog_at, consumed, live_paths, numbers

# The second pair is one Korean syllable, whole and as its two letters.
PAIRS = pytest.mark.parametrize(("first", "second"), [("Orders", "orders"), ("\uac00", "\u1100\u1161")])
TAKEN = "ignores case or Unicode form"


def folded(name):
    return unicodedata.normalize("NFD", name).casefold()


def resolved(path):
    done = "/"
    for part in filter(None, path.split("/")):
        if not os.access(os.path.join(done, part), os.F_OK) and os.path.isdir(done):
            part = next((name for name in os.listdir(done) if folded(name) == folded(part)), part)
        done = os.path.join(done, part)
    return done


class FoldingDisk(Disk):
    def __getattribute__(self, name):
        method = super().__getattribute__(name)
        if name == "other_spelling":
            return method
        return lambda *values: method(*(resolved(one) if isinstance(one, str) else one for one in values))


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    monkeypatch.setattr(os.path, "lexists", lambda path: os.access(resolved(str(path)), os.F_OK))
    return catalog_at(tmp_path, disk=FoldingDisk())


@pytest.fixture
def table(catalog):
    table = catalog.create_table("t", {"n": int})
    table.write({"n": 1})
    return table


def test_partitions_that_share_a_folder_keep_their_own_rows_through_maintenance(catalog):
    values = ["US", "us", "\xe9", "e\u0301"]
    table = catalog.create_table("t", {"c": str, "n": int}, partition_by="c")
    for number, value in enumerate(values * 2):
        table.write({"c": value, "n": number})
    table.create_tag("before")
    table.compact(full=True)
    assert len(list(Path(table.location).glob("c=*"))) == 2
    table.verify()

    table.expire_snapshots(retain=1)
    assert table.remove_orphans(0) == 0
    table.drop_partition({"c": "US"})
    table.expire_snapshots(retain=1)

    table.verify()
    assert sorted(numbers(table)) == [1, 2, 3, 5, 6, 7]
    assert sorted(numbers(table, tag="before")) == list(range(8))


def test_verify_still_names_a_file_that_is_missing_from_a_shared_folder(catalog):
    table = catalog.create_table("t", {"c": str}, partition_by="c")
    for value in ("US", "us", "us"):
        table.write({"c": value})
    table.create_tag("before")
    lost = next(path for path in live_paths(table) if "c=us" in str(path))
    table.compact(full=True)
    os.unlink(resolved(str(lost)))
    with pytest.raises(VerificationError, match=lost.name):
        table.verify()


@PAIRS
@pytest.mark.parametrize("shape", ["{}", "{}.t"], ids=["table", "database"])
def test_a_table_is_not_opened_created_or_dropped_under_another_spelling(catalog, first, second, shape):
    name, other = shape.format(first), shape.format(second)
    catalog.create_table(name, {"n": int}).write({"n": 1})
    for call in (
        lambda: catalog.table(other),
        lambda: catalog.create_table(other, {"n": int}),
        lambda: catalog.create_table(other, {"n": int}, exist_ok=True),
        lambda: catalog.drop_table(other),
    ):
        with pytest.raises(InvalidArgumentError, match=TAKEN):
            call()
    assert numbers(catalog.table(name)) == [1]


@PAIRS
def test_a_database_is_not_created_or_dropped_under_another_spelling(catalog, first, second):
    catalog.create_database(first)
    with pytest.raises(InvalidArgumentError, match=TAKEN):
        catalog.create_database(second)
    with pytest.raises(NotFoundError):
        catalog.drop_database(second)
    assert catalog.databases() == [first]


@PAIRS
def test_a_tag_is_not_read_or_deleted_under_another_spelling(table, first, second):
    table.create_tag(first)
    with pytest.raises(InvalidArgumentError, match=TAKEN):
        table.create_tag(second)
    for call in (lambda: table.read(tag=second), lambda: table.delete_tag(second)):
        with pytest.raises(NotFoundError):
            call()
    assert numbers(table, tag=first) == [1]


@PAIRS
async def test_a_consumer_id_is_not_resumed_reset_or_deleted_under_another_spelling(table, first, second):
    table.reset_consumer(first, "earliest", create=True)
    with pytest.raises(InvalidArgumentError, match=TAKEN):
        await consumed(table, second)
    for call in (lambda: table.reset_consumer(second, "latest"), lambda: table.delete_consumer(second)):
        with pytest.raises(InvalidArgumentError, match=TAKEN):
            call()
    with pytest.raises(InvalidArgumentError, match=TAKEN):
        ConsumerId.named(store_of(table), second).read()
    assert await consumed(table, first) == [(0, 0, 1)]


def test_paimons_pin_is_not_taken_over_under_another_spelling(table):
    pin = Path(table.location, "consumer/consumer-Flink")
    pin.parent.mkdir()
    pin.write_text('{"nextSnapshot": 1}')
    with pytest.raises(InvalidArgumentError, match=TAKEN):
        asyncio.run(consumed(table, "flink"))
    with pytest.raises(InvalidArgumentError, match=TAKEN):
        table.delete_consumer("flink")
    assert pin.read_text() == '{"nextSnapshot": 1}'


@PAIRS
async def test_producer_ids_of_any_spelling_are_kept_apart(table, first, second):
    async with Producer(table, producer_id=first) as one, Producer(table, producer_id=second) as other:
        await one.send_and_wait({"n": 2})
        await other.send_and_wait({"n": 3})
        await one.send_and_wait({"n": 4})
    assert numbers(table) == [1, 2, 3, 4]


@PAIRS
def test_a_disk_that_tells_them_apart_takes_both_spellings(tmp_path, first, second):
    catalog = catalog_at(tmp_path)
    for name in (first, second):
        catalog.create_table(name, {"n": int})
    assert len(catalog.tables()) == 2
