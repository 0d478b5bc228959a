import random
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import bson
import pytest
from bson import Decimal128, Int64, ObjectId
from bson.raw_bson import RawBSONDocument
from pymongo.database import Database
from pymongo.errors import WriteError

from producers.cdc import PositionLostError, SourceError, sync
from producers.cdc._mongodb import updates
from tests.producers.cdc.sources import by_key
from tests.support.databases import HOST, MongoDb, running

pytestmark = pytest.mark.xdist_group("mongo")

OBJECT_ID = "65a000000000000000000001"


def stored(mongo):
    return by_key(mongo.table("t").read().to_pylist(), "_id")


def test_fields_become_columns_and_nested_values_become_json(mongo):
    at = datetime(2024, 6, 1, tzinfo=UTC)
    document = {"ok": True, "n": Int64(5), "at": at, "raw": b"\0", "price": Decimal128("1.50"), "none": None}
    document |= {"ref": ObjectId(OBJECT_ID), "tags": ["é", 1], "address": {"since": at}, "_kind": "x"}
    mongo.database.t.insert_one({"_id": "copied", **document})
    mongo.sync()
    mongo.database.t.insert_one({"_id": "logged", **document})

    mongo.sync()

    expected = {
        "ok": True,
        "n": 5,
        "at": at,
        "raw": b"\0",
        "price": "1.50",
        "ref": OBJECT_ID,
        "source__kind": "x",
    }
    expected |= {"tags": '["é",1]', "address": '{"since":{"$date":"2024-06-01T00:00:00Z"}}'}
    assert stored(mongo) == [{"_id": "copied", **expected}, {"_id": "logged", **expected}]


def test_a_value_of_another_type_widens_its_column_or_gets_one_beside_it(mongo):
    mongo.database.t.insert_one({"_id": "a", "age": 30, "big": 2**60, "name": "x"})
    mongo.sync()
    mongo.database.t.insert_many(
        [{"_id": "b", "age": 1.5, "big": 0.5, "Name": "y"}, {"_id": "c", "age": "old"}]
    )

    mongo.sync()

    assert [{name: value for name, value in row.items() if value is not None} for row in stored(mongo)] == [
        {"_id": "a", "age": 30.0, "big": 2**60, "name": "x"},
        {"_id": "b", "age": 1.5, "big__double": 0.5, "Name__fe11d138": "y"},
        {"_id": "c", "age__string": "old"},
    ]


def test_ids_of_mixed_types_stay_apart_and_are_all_copied(mongo):
    ids = [1, "1", "plain", OBJECT_ID, ObjectId(OBJECT_ID), {"a": 1}, True, None]
    mongo.database.t.insert_many({"_id": one} for one in ids)

    mongo.sync(chunk_rows=1)
    assert mongo.sync(recopy=True)["t"].copied_rows == 0
    mongo.database.t.delete_one({"_id": "1"})
    mongo.sync()

    expected = {"1", "plain", f'"{OBJECT_ID}"', OBJECT_ID, '{"a":1}', "true", "null"}
    assert {row["_id"] for row in stored(mongo)} == expected


def test_a_field_named_like_another_fields_column_gets_one_of_its_own(mongo):
    mongo.database.t.insert_one({"_id": "a", "age": 1, "age__string": "real", "source__kind": "own"})
    mongo.sync()
    mongo.database.t.insert_one({"_id": "b", "age": "old", "age__string": "too", "_kind": "prefixed"})

    mongo.sync()

    assert [{name: value for name, value in row.items() if value is not None} for row in stored(mongo)] == [
        {"_id": "a", "age": 1, "age__string__a9f548c8": "real", "source__kind__ffe917fd": "own"},
        {"_id": "b", "age__string": "old", "age__string__a9f548c8": "too", "source__kind": "prefixed"},
    ]


def test_an_id_stays_one_key_whatever_the_type_of_its_numbers(mongo):
    ids = {
        "1": (1, 1.0),
        "0": (-0.0, Decimal128("0.00")),
        "2.5": (Decimal128("2.50"), 2.5),
        '{"$numberDecimal":"0.1"}': (Decimal128("0.10"), Decimal128("0.100")),
        '{"a":[3]}': ({"a": [3.0]}, {"a": [Int64(3)]}),
        "1e+300": (1e300, 1e300),
    }
    mongo.database.t.insert_many({"_id": old, "version": 1} for old, _ in ids.values())
    mongo.sync()
    for old, new in ids.values():
        mongo.database.t.replace_one({"_id": old}, {"_id": new, "version": 2})

    mongo.sync()

    assert {row["_id"]: row["version"] for row in stored(mongo)} == dict.fromkeys(ids, 2)
    assert mongo.sync(recopy=True)["t"].copied_rows == 0


def sync_keeping_every_change(mongo):
    def create(name, schema, key):
        return mongo.catalog.create_table(
            name, schema, primary_key=key, options={"changelog-producer": "input"}
        )

    mongo.sync(create=create)
    return [row["version"] for row in mongo.table("t").changes(0).to_pylist() if row["_kind"] != "-D"]


def test_without_post_images_each_update_arrives_once_as_it_was(mongo, monkeypatch):
    monkeypatch.setattr(updates, "ENTRIES_PER_LOOKUP", 2)
    monkeypatch.setattr(updates, "MAX_BYTES", 100)
    mongo.insert("t", 1)
    sync_keeping_every_change(mongo)
    for version in (1, 2, 3):
        mongo.update("t", 1, version)
    mongo.delete("t", 1)

    assert sync_keeping_every_change(mongo) == [0, 1, 2, 3]


def test_without_post_images_a_transaction_brings_each_of_its_updates(mongo):
    mongo.insert("t", 1, 2)
    sync_keeping_every_change(mongo)
    mongo.update("t", 1, version=1)
    with mongo.client.start_session() as session, session.start_transaction():
        for number, version in [(2, 2), (1, 3), (1, 4)]:
            mongo.database.t.update_one({"_id": number}, {"$set": {"version": version}}, session=session)

    assert sorted(sync_keeping_every_change(mongo)) == [0, 0, 1, 2, 3, 4]


@contextmanager
def history_forgotten():
    """The server keeps five minutes of history, so a sync's reads of it are answered as if those had passed."""
    ask = Database.cursor_command

    def ask_long_ago(database, command, **named):
        concern = command["readConcern"] | {"atClusterTime": bson.Timestamp(1, 1)}
        return ask(database, command | {"readConcern": concern}, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Database, "cursor_command", ask_long_ago)
        yield


def test_updates_older_than_the_servers_history_arrive_in_order(mongo):
    mongo.insert("t", 1)
    sync_keeping_every_change(mongo)
    mongo.update("t", 1, version=1)
    mongo.database.t.replace_one({"_id": 1}, {"version": 2})
    mongo.update("t", 1, version=3)
    mongo.update("t", 1, version=4)

    with history_forgotten():
        assert sync_keeping_every_change(mongo) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("is_comparing", [False, True])
def test_updates_older_than_the_servers_history_are_kept_when_they_fall_in_a_copy(mongo, is_comparing):
    mongo.insert("t", 1, 2, 3)
    if is_comparing:
        mongo.sync()
        mongo.table("t").write([{"_id": "3", "note": "tampered"}])
    mongo.sync(
        recopy=True, chunk_rows=1, should_stop=lambda: (mongo.marker("t").get("copy") or {}).get("after")
    )
    for number in (1, 3):
        mongo.update("t", number, version=1)

    with history_forgotten():
        mongo.sync()

    assert mongo.is_level("t")


def random_update(chance):
    fields = [
        "n",
        "N",
        "_kind",
        "n__string",
        "doc",
        "doc.a",
        "doc.a.b",
        "doc.7",
        "list",
        "list.1",
        "list.4.x",
    ]
    values = [
        None,
        1,
        2.5,
        "text",
        [],
        [1, {"x": 2}, 3],
        {"a": {"b": 1}},
        ObjectId(OBJECT_ID),
        b"\0",
        float("nan"),
    ]
    field, value = chance.choice(fields), chance.choice([*values, datetime(2024, 1, 1), Decimal128("1.10")])
    dotted = {"$setField": {"field": "doc.a", "input": "$$ROOT", "value": {"$literal": value}}}
    shortened = {"$cond": [{"$isArray": "$list"}, {"$slice": ["$list", 2]}, list(range(40))]}
    return chance.choice(
        [
            *[{"$set": {field: value}}] * 4,
            {"$unset": {field: ""}},
            {"$push": {"list": value}},
            {"$pop": {"list": 1}},
            {"$inc": {field: 1}},
            {"$rename": {field: "moved"}},
            [{"$replaceWith": dotted}],
            [{"$set": {"list": shortened}}],
        ]
    )


def test_any_update_applied_to_the_previous_version_gives_the_servers_document(mongo):
    chance, ids = random.Random(3), range(12)
    mongo.database.t.insert_many({"_id": number, "padding": "x" * 500} for number in ids)
    mongo.sync()
    for _ in range(4):
        for _ in range(150):
            with suppress(WriteError):  # the path leads through a value that has no parts
                mongo.database.t.update_one({"_id": chance.choice(ids)}, random_update(chance))

        with history_forgotten():
            assert mongo.sync()["t"].copied_rows == 0

        patched = stored(mongo)
        mongo.sync(recopy=True)
        assert repr(patched) == repr(stored(mongo))


def test_a_document_that_is_not_utf8_stops_only_its_own_collection(mongo):
    mongo.insert("bad", 1)
    mongo.insert("good", 1)
    mongo.sync()
    broken = RawBSONDocument(bson.encode({"_id": 2, "note": "abc"}).replace(b"abc", b"a\xffc"))
    for name in ("bad", "unsynced"):
        mongo.database.command("insert", name, documents=[broken])
    mongo.insert("good", 2)

    with pytest.raises(SourceError, match="Table bad cannot be read"):
        mongo.sync("good", "bad")

    assert mongo.is_level("good")
    mongo.delete("bad", 2)
    mongo.sync("good", "bad")
    assert mongo.is_level("bad")


def test_a_database_spelled_in_another_case_is_refused_with_the_servers_spelling(mongo):
    mongo.insert("t", 1)

    with pytest.raises(SourceError, match=f"as {mongo.name}. Correct the URL"):
        sync(mongo.catalog, mongo.server.url(mongo.name.upper()), follow=False)


def test_without_post_images_an_update_brings_the_whole_document(mongo):
    mongo.insert("t", 1, 2, 3)
    mongo.sync()
    mongo.database.t.update_one({"_id": 1}, {"$unset": {"note": ""}})
    mongo.update("t", 2, version=1)
    mongo.delete("t", 2)
    with mongo.client.start_session() as session, session.start_transaction():
        mongo.database.t.replace_one({"_id": 3}, {"version": 9}, session=session)

    mongo.sync()

    assert mongo.mirrored("t") == [
        {"id": 1, "version": 0, "note": None},
        {"id": 3, "version": 9, "note": None},
    ]


def test_a_database_that_is_dropped_and_filled_again_is_followed(mongo):
    mongo.insert("t", 1, 2)
    mongo.sync()
    mongo.client.drop_database(mongo.name)
    mongo.insert("t", 2, 3)

    mongo.sync()

    assert mongo.mirrored("t") == mongo.rows("t")


def test_a_position_older_than_the_oplog_is_explained_and_a_recopy_mends_the_table(mongo):
    mongo.insert("t", 1, 2)
    mongo.sync()
    mongo.delete("t", 1)
    # The server trims its oplog only by the megabyte and the minute, so it is told to answer as if it had.
    history_lost = {"failCommands": ["aggregate"], "errorCode": 286}
    mongo.client.admin.command("configureFailPoint", "failCommand", mode={"times": 1}, data=history_lost)

    with pytest.raises(PositionLostError, match=r"--recopy.*oplog"):
        mongo.sync()
    mongo.sync(recopy=True)
    assert mongo.is_level("t")


@pytest.mark.full
def test_a_standalone_server_gets_the_steps_that_set_it_up(catalog):
    with running(StandaloneMongoDb) as server, pytest.raises(SourceError, match=r"--replSet.*rs\.initiate"):
        sync(catalog, f"mongodb://{HOST}:{server.port}/shop")


class StandaloneMongoDb(MongoDb):
    replica_set = ()

    def set_up(self):
        (self.folder / "data").mkdir()
        self.start()
