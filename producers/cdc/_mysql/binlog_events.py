"""The events of MySQL's binary log, as a replica receives them."""

import struct
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from itertools import dropwhile
from typing import Any, NamedTuple

import pyarrow as pa
import pymysql

from producers.cdc._mysql.replica import dump_packets

QUERY, ROTATE, FORMAT_DESCRIPTION, XID, LOAD_QUERY, TABLE_MAP = 2, 4, 15, 16, 18, 19
INCIDENT, HEARTBEAT, XA_PREPARE, COMPRESSED_TRANSACTION = 26, 27, 38, 40
GTID, ANONYMOUS_GTID, TAGGED_GTID = 33, 34, 42

_HEADER = struct.Struct("<IBIIIH")  # time, type, server, size, end and flags
FIRST_OFFSET = 4
# The protocol's offsets wrap at 4 GiB. A file grows past that when one transaction does, as none spans two files.
OFFSET_RANGE = 2**32
_CHECKSUM_BYTES = 4
_HEARTBEAT_NANOSECONDS = 100_000_000
_PATIENCE_SECONDS = 3600  # of the server, while the sync is busy with a copy or a commit
_PACKED_WIDTHS = {252: 2, 253: 3, 254: 8}
_COMPRESSION_FIELD, _PLAIN_SIZE_FIELD, _ZSTD = 2, 3, 0
# A statement's status variables, up to the last that is needed: those of a fixed size, and those made of texts.
_VARIABLE_BYTES = {0: 4, 1: 8, 3: 4, 4: 6, 7: 2, 8: 2, 9: 8, 10: 4}
_VARIABLE_TEXTS = {5: 1, 6: 1, 11: 2}
_CHARSET_VARIABLE, _DATABASES_VARIABLE, _TOO_MANY_DATABASES = 4, 12, 254


class BinlogEvent(NamedTuple):
    """One event of the binary log.

    `end` is the offset in `file` after it. `progress` orders the events of a transaction, even if compressed.
    """

    type: int
    timestamp: int
    body: bytes
    file: str
    end: int
    progress: int
    packet: bytes = b""


class Statement(NamedTuple):
    """A logged SQL statement.

    `databases` are those that it used, also through triggers, views and functions; none if that is unknown.
    """

    text: bytes
    collation: int | None
    default_database: str
    databases: list[str]


class Cursor:
    """A reader of bytes, from left to right."""

    def __init__(self, data: bytes, at: int = 0) -> None:
        self._data, self.at = data, at

    def __bool__(self) -> bool:
        return self.at < len(self._data)

    def take(self, count: int) -> bytes:
        start, self.at = self.at, self.at + count
        if self.at > len(self._data):
            raise ValueError("the event ends early")
        return self._data[start : self.at]

    def integer(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def packed_integer(self) -> int:
        first = self.integer(1)
        return self.integer(_PACKED_WIDTHS[first]) if first in _PACKED_WIDTHS else first

    def counted(self) -> bytes:
        """Bytes that follow their number, which is a packed integer."""
        return self.take(self.packed_integer())


def read_events(settings: Mapping[str, Any], file: str, offset: int) -> Generator[BinlogEvent, None, None]:
    """The log from there on, with a heartbeat whenever it is silent. Closing the iterator disconnects."""
    if offset < OFFSET_RANGE:
        yield from _received(settings, file, offset)
        return
    with closing(_received(settings, file, FIRST_OFFSET)) as log:
        yield from dropwhile(
            lambda one: one.file == file and one.end <= offset and one.type != HEARTBEAT, log
        )


def _received(settings: Mapping[str, Any], file: str, offset: int) -> Generator[BinlogEvent, None, None]:
    with pymysql.connect(**settings) as connection:
        for role in ("master", "source"):  # the server's word before 8.0.26, and since
            connection.query(
                f"SET @{role}_binlog_checksum = 'NONE', @{role}_heartbeat_period = {_HEARTBEAT_NANOSECONDS}"
            )
        connection.query(f"SET net_write_timeout = {_PATIENCE_SECONDS}")
        checksum_bytes = 0
        for packet in dump_packets(connection, file, offset):
            timestamp, kind, _, size, end, _ = _HEADER.unpack_from(packet, 1)
            if kind == FORMAT_DESCRIPTION:  # it says whether the events of its file have checksums
                checksum_bytes = _CHECKSUM_BYTES if packet[-_CHECKSUM_BYTES - 1] else 0
            body, start = packet[1 + _HEADER.size : len(packet) - checksum_bytes], offset
            if kind == ROTATE:
                offset, file = int.from_bytes(body[:8], "little"), body[8:].decode()
            elif (offset + size) % OFFSET_RANGE == end:
                offset += size
            elif end:  # a heartbeat is not in the file
                offset += end - offset % OFFSET_RANGE
            if kind == COMPRESSED_TRANSACTION:
                yield from _decompressed(body, file, start, offset)
            else:
                yield BinlogEvent(kind, timestamp, body, file, offset, offset, packet)
    raise ConnectionError("the server ended the binary log stream")


def statement_in(event: BinlogEvent) -> Statement:
    database_bytes, _, variable_bytes = struct.unpack_from("<BHH", event.body, 8)
    body = Cursor(event.body, 13 if event.type == QUERY else 26)
    block, database = body.take(variable_bytes), body.take(database_bytes + 1)[:-1]
    variables, collation, databases = Cursor(block), None, []
    while variables and ((code := variables.integer(1)) in _VARIABLE_BYTES or code in _VARIABLE_TEXTS):
        value = variables.take(_VARIABLE_BYTES.get(code, 0))
        for _ in range(_VARIABLE_TEXTS.get(code, 0)):
            variables.take(variables.integer(1))
        if code == _CHARSET_VARIABLE:
            collation = int.from_bytes(value[:2], "little")
    if variables and code == _DATABASES_VARIABLE and (count := variables.integer(1)) != _TOO_MANY_DATABASES:
        databases = [name.decode(errors="replace") for name in block[variables.at :].split(b"\0")[:count]]
    return Statement(event.body[body.at :], collation, database.decode(errors="replace"), databases)


def commit_time(header: BinlogEvent) -> float:
    """When a transaction was logged, by the event that begins it. A tagged GTID gives only whole seconds."""
    if header.type == TAGGED_GTID:
        return header.timestamp + 1
    return (int.from_bytes(header.body[42:49], "little") & (1 << 55) - 1) / 1e6


def marks_server_start(description: BinlogEvent) -> bool:
    """Only the first file after a start has a time of creation in its description."""
    return any(description.body[52:56])


def _decompressed(body: bytes, file: str, start: int, end: int) -> Iterator[BinlogEvent]:
    header, fields = Cursor(body), {}
    while field := header.packed_integer():
        fields[field] = Cursor(header.counted()).packed_integer()
    payload = pa.py_buffer(body)[header.at :]
    stream = pa.input_stream(payload, compression="zstd" if fields[_COMPRESSION_FIELD] == _ZSTD else None)
    done = 0
    while done < fields.get(_PLAIN_SIZE_FIELD, len(payload)):
        timestamp, kind, _, size, _, _ = _HEADER.unpack(stream.read(_HEADER.size))
        done += size
        yield BinlogEvent(kind, timestamp, stream.read(size - _HEADER.size), file, end, start + done)
