"""Kafka clients read a primary-key table's changes after their snapshots have expired."""

from tests.queue_gateway.kafka.clients import QUICK, Confluent
from tests.queue_gateway.kafka.wire import batch, records_in


def test_they_keep_their_offsets_envelopes_and_times(serve, connect, wire, catalog):
    def fetched(wire):
        records = []
        while len(records) < 4:
            records += records_in(wire.fetch("t", len(records)).records)
        return [(one.offset, one.key, one.value, list(one.headers), one.timestamp) for one in records]

    table = catalog.create_table("t", {"id": int}, primary_key="id")
    for number in range(2):
        wire.produce("t", batch([b'{"id": 1}'], key=b"k", headers=[("h", b"v")], timestamp=1000 + number))
    for number in range(2):
        table.write({"id": number})
    before = fetched(wire)
    table.compact(full=True)
    table.expire_snapshots(retain=1)

    fresh = connect(serve())
    assert (fetched(fresh), before[1][3:]) == (before, ([("h", b"v")], 1001))
    assert [fresh.offset_at("t", time_ms).offset for time_ms in (-2, 1001, 2000)] == [0, 1, 2]


def test_a_new_group_begins_with_the_first_that_is_kept(gateway, catalog):
    table = catalog.create_table("t", {"id": int}, primary_key="id")
    for number in range(3):
        table.write({"id": number})
    table.expire_snapshots(retain=1)

    with Confluent(gateway.address, "t", "g", **QUICK) as reader:
        assert [record.offset for record in reader.take(3)] == [0, 1, 2]
