"""The memory that all connections share: whoever finds no room is slowed down, and nothing is lost."""

import asyncio
import socket

import pyarrow as pa
import pytest

from producers.parsing import counted_columns
from queue_gateway.kafka import _connection, _memory, _produce
from queue_gateway.kafka._apis import Api
from queue_gateway.kafka._memory import MemoryShare, Pool
from tests.queue_gateway.http.client import memory_traced
from tests.queue_gateway.kafka.serving import wait_until
from tests.queue_gateway.kafka.wire import batch, fetching, producing, records_in, request, resealed

VALUE = bytes(70_000)
GZIP = 1


@pytest.fixture
def gateway(serve, monkeypatch):
    """Each pool has room for two of the values, and must be empty at the end. A waiting value counts twice."""
    for name, size_bytes in {
        "FRAMES_BYTES": 200_000,
        "ROWS_BYTES": 400_000,
        "RESPONSES_BYTES": 200_000,
    }.items():
        monkeypatch.setattr(_memory, name, size_bytes)
    running = serve()
    yield running
    running.close()
    pools = running.memory.frames, running.memory.rows, running.memory.responses
    assert [(pool.held_bytes, len(pool.waiters)) for pool in pools] == [(0, 0)] * 3


def test_producers_wait_for_memory_while_commits_are_slow_and_all_are_stored(
    gateway, connect, topic, held_commits
):
    wires, memory = [connect(gateway) for _ in range(8)], gateway.memory
    for wire in wires:
        wire.send(Api.PRODUCE, **producing("t", batch([VALUE])))
    wait_until(
        lambda: (held_commits.submitted, len(memory.rows.waiters), len(memory.frames.waiters)) == (2, 2, 4)
    )
    assert max(memory.rows.held_bytes / 2, memory.frames.held_bytes) <= 200_000
    assert connect(gateway).offset_at("t", -1).offset == 0

    held_commits.released.set()

    assert sorted(wire.produced().base_offset for wire in wires) == list(range(8))
    assert topic.read()["value"].to_pylist() == [VALUE] * 8


def test_a_compressed_batch_counts_by_its_rows(gateway, connect, topic, held_commits):
    wires = [connect(gateway) for _ in range(3)]
    for wire in wires:
        wire.send(Api.PRODUCE, **producing("t", batch([VALUE], codec=GZIP)))
    wait_until(lambda: (held_commits.submitted, len(gateway.memory.rows.waiters)) == (1, 2))
    assert gateway.memory.rows.held_bytes > len(VALUE)

    held_commits.released.set()

    assert sorted(wire.produced().base_offset for wire in wires) == [0, 1, 2]


def test_refused_batches_give_their_memory_back(wire, catalog):
    catalog.create_table("t", {"id": int})

    assert {wire.produce("t", batch([VALUE])).error_code.name for _ in range(4)} == {"invalid_record"}
    assert wire.produce("t", batch([b'{"id": 1}'])).base_offset == 0


def test_a_client_that_stalls_in_a_frame_is_closed_once_another_needs_its_memory(
    gateway, connect, topic, monkeypatch
):
    monkeypatch.setattr(_connection, "STALL_SECONDS", 0.05)
    stalled = connect(gateway)
    stalled.socket.sendall((190_000).to_bytes(4))
    wait_until(lambda: gateway.memory.frames.held_bytes)

    assert connect(gateway).produce("t", batch([VALUE])).base_offset == 0
    assert stalled.next_frame() is None


def test_a_slow_client_is_left_alone_while_nobody_waits(gateway, wire, topic, monkeypatch):
    monkeypatch.setattr(_connection, "STALL_SECONDS", 0)
    frame = request(Api.PRODUCE, 3, **producing("t", batch([VALUE])))
    wire.socket.sendall(len(frame).to_bytes(4) + frame[:1000])
    wait_until(lambda: gateway.memory.frames.held_bytes)

    wire.socket.sendall(frame[1000:])

    assert wire.next_frame() is not None
    assert len(topic.read()) == 1


def test_a_fetch_is_cut_to_the_memory_that_there_is(wire, topic):
    topic.write([{"value": VALUE}] * 5, bucket=0)

    offsets = [[record.offset for record in records_in(wire.fetch("t", at).records)] for at in (0, 2, 4)]

    assert offsets == [[0, 1], [2, 3], [4]]


def test_a_fetch_waits_for_a_client_that_reads_nothing_until_that_is_closed(
    gateway, connect, topic, monkeypatch
):
    monkeypatch.setattr(_connection, "STALL_SECONDS", 0.05)
    gateway.sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    topic.write([{"value": bytes(900_000)}], bucket=0)
    stalled = connect(gateway)
    stalled.send(Api.FETCH, **fetching("t", 0))
    wait_until(lambda: gateway.memory.responses.held_bytes)

    assert len(records_in(connect(gateway).fetch("t", 0, max_wait=30_000).records)) == 1
    assert gateway.memory.responses.waits == 1


async def test_room_goes_to_the_first_who_asked_and_passes_over_one_who_has_left():
    pool = Pool(10)
    holder, large, small = (MemoryShare(pool) for _ in range(3))
    await holder.take(5)
    waits = [asyncio.create_task(large.take(8)), asyncio.create_task(small.take(1))]
    await asyncio.sleep(0)
    assert (pool.held_bytes, len(pool.waiters)) == (5, 2)

    waits[0].cancel()
    await waits[1]

    assert (pool.held_bytes, large.size_bytes, small.size_bytes) == (6, 0, 1)


def test_a_refused_batch_of_json_is_never_parsed_whole_and_is_freed_at_once(wire, catalog):
    catalog.create_table("t", {"lists": list[list[int]]})
    values = [b'{"lists": [%b[]]}' % (b"[]," * 200)] * 7000
    data, size_bytes = batch([b'{"unknown": 1}', *values], codec=GZIP), sum(map(len, values))
    wire.produce("t", batch([b"x"]))

    with memory_traced() as traced:
        assert wire.produce("t", data).record_errors[0].batch_index == 0
        held_bytes, most_bytes = traced()

    assert (held_bytes < size_bytes / 2, most_bytes < 12 * size_bytes) == (True, True), (
        held_bytes,
        most_bytes,
    )


def test_a_large_batch_of_json_is_stored_whole_or_names_its_bad_record(wire, catalog):
    table = catalog.create_table("t", {"id": int, "note": str})
    values = [b'{"id": %d, "note": "%b"}' % (n, b"x" * 1000) for n in range(3000)]

    for bad in (b'{"id": "x"}', b'{"note": [%b0]}' % (b"0," * 2**20)):
        (error,) = wire.produce("t", batch([*values, bad])).record_errors
        assert (error.batch_index, "keys and values" in error.batch_index_error_message) == (
            3000,
            len(bad) > 20,
        )
    wire.produce("t", batch(values))

    assert table.read()["id"].to_pylist() == list(range(3000))


def test_a_batch_of_too_many_records_is_refused_by_its_header(wire, topic):
    data, count = batch([b""]), 1_000_001
    claiming = data[:23] + (count - 1).to_bytes(4) + data[27:57] + count.to_bytes(4) + data[61:]

    assert wire.produce("t", resealed(claiming)).error_code.name == "message_too_large"


@pytest.mark.parametrize("records", [1, 1000])
def test_a_batch_of_too_many_headers_is_refused_before_they_are_decoded(wire, topic, records):
    data = batch([None] * records, key=b"key", headers=[("", None)] * (1_001_000 // records))
    wire.produce("t", batch([b"x"]))

    with memory_traced() as traced:
        assert wire.produce("t", data).error_code.name == "message_too_large"
        assert traced()[1] < 12 * len(data)


def test_a_large_batch_keeps_its_headers(wire, topic):
    wire.produce("t", batch([VALUE, None] * 40, headers=[("a", b"b"), ("c", None)]))

    assert (
        topic.read()["headers"].to_pylist()
        == [[{"key": "a", "value": b"b"}, {"key": "c", "value": None}]] * 80
    )


def test_sparse_json_is_converted_in_pieces_and_refused_only_past_the_limits(wire, catalog, monkeypatch):
    monkeypatch.setattr(counted_columns, "MAX_VALUES", 10_000)
    monkeypatch.setattr(_produce, "MAX_ROWS_BYTES", 2**20)
    wide = pa.struct([(f"f{n}", pa.int64()) for n in range(100)])
    table = catalog.create_table("t", pa.schema({"id": pa.int64(), "one": wide, "many": pa.list_(wide)}))
    values = [b'{"id": %d}' % n for n in range(300)]

    (error,) = wire.produce("t", batch([*values, b'{"many": [%b{}]}' % (b"null," * 100)])).record_errors
    assert (error.batch_index, "10,000 values" in error.batch_index_error_message) == (300, True)
    assert (
        wire.produce("t", batch([b'{"one": {"f0": 1}, "many": [{}]}'] * 3000)).error_code.name
        == "message_too_large"
    )
    wire.produce("t", batch(values))

    assert table.read()["id"].to_pylist() == list(range(300))
