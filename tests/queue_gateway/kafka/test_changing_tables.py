"""Tables that are rescaled or altered while real clients use them."""

from kio.schema.errors import ErrorCode

from queue_gateway import _tables
from tests.queue_gateway.kafka.clients import QUICK, Sent, numbered, numbers
from tests.queue_gateway.kafka.wire import batch


def test_a_group_reads_each_record_once_while_its_topic_grows(gateway, topic, client):
    client.send(gateway.address, "t", numbered(10, partitions=2))
    with client(gateway.address, "t", "g", **QUICK, metadata_max_age_ms=200) as reader:
        found = reader.take(10)
        reader.commit()

        topic.rescale(3)
        acks = client.send(gateway.address, "t", numbered(9, start=10, partitions=3))
        found += reader.take(9)

    assert sorted(numbers(found)) == list(range(19))
    assert sorted(acks) == sorted((one.partition, one.offset) for one in found[10:])


def test_a_partition_that_a_rescale_closed_is_still_read_and_its_keys_go_by_hash(gateway, topic, client):
    client.send(gateway.address, "t", numbered(4, partitions=2))
    topic.rescale(1)

    client.send(gateway.address, "t", [Sent(b"%d" % n, b"key", partition=1) for n in (4, 5)])

    with client(gateway.address, "t", "g", **QUICK) as reader:
        found = reader.take(6)
    assert [numbers(one for one in found if one.partition == n) for n in range(2)] == [[0, 2, 4, 5], [1, 3]]


def test_a_topic_with_a_column_of_its_own_is_still_written_and_read(gateway, topic, client):
    client.send(gateway.address, "t", numbered(1, partitions=1))
    topic.add_column("note", str)
    topic.write([{"value": b"1", "note": "from Python"}], bucket=0)

    client.send(gateway.address, "t", numbered(1, start=2, partitions=1))

    with client(gateway.address, "t", "g", **QUICK) as reader:
        assert numbers(reader.take(3)) == [0, 1, 2]
    assert topic.read()["note"].to_pylist() == [None, "from Python", None]


def test_a_record_sent_after_a_schema_change_is_read_under_it(wire, catalog, monkeypatch):
    monkeypatch.setattr(_tables, "TRUSTED_SECONDS", 600)
    catalog.create_table("t", {"price": int, "weight": "FLOAT"})
    wire.produce("t", batch([b"{}"]))
    table = catalog.table("t")

    table.rename_column("price", "old_price")
    table.add_column("price", int)
    wire.produce("t", batch([b'{"price": 5}'], codec=1))
    table.widen_column("weight", float)
    wire.produce("t", batch([b'{"weight": 0.1}'], producer=(7, 0, 0)))
    table.rename_column("price", "cost")

    assert wire.produce("t", batch([b'{"price": 5}'])).error_code == ErrorCode.invalid_record
    assert table.read().to_pylist()[1:] == [
        {"old_price": None, "weight": None, "cost": 5},
        {"old_price": None, "weight": 0.1, "cost": None},
    ]


def test_a_record_for_a_partition_that_has_just_been_closed_goes_by_its_key(wire, topic, monkeypatch):
    monkeypatch.setattr(_tables, "TRUSTED_SECONDS", 600)
    wire.produce("t", batch([b"0"]))
    topic.rescale(1)

    answer = wire.produce("t", batch([b"1"], key=b"key"), partition=1)

    assert (answer.error_code, answer.base_offset, len(topic.read())) == (0, -1, 2)
