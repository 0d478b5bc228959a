"""A shortcut through the codec for Produce requests of one batch, which is all that librdkafka sends.

Such requests for one topic differ only in their partition and records, and their answers in a few numbers. The
codec does the first, and its other bytes serve as a pattern for the rest. Whatever does not fit goes to the codec.
"""

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from kio.serial import readers
from kio.serial.errors import SerialError

from queue_gateway.kafka._wire import Header, Message, decode_with_last_start, encode_response

_FIRST_FLEXIBLE_VERSION = 9
_CLIENT_ID_AT = 8
_LONGEST_START_BYTES = 1024
_INDEX = struct.Struct(">i")
_ACKNOWLEDGEMENT = struct.Struct(">ihqq")  # the partition, no error, the offset and the time


class _Pattern(NamedTuple):
    """A decoded request, with the bytes of its frame before the partition and after the records."""

    version: int
    start: bytes
    end: bytes
    read_records: Callable[[bytes, int], tuple[Any, int]]
    request: Message


class ProduceDecoder:
    """The decoder of one connection's Produce requests."""

    def __init__(self) -> None:
        self._pattern: _Pattern | None = None

    def decode(self, header: Header, frame: bytes) -> Message:
        pattern = self._pattern
        if pattern is not None and pattern.version == header.version and (like := _like(pattern, frame)):
            return like
        request, batch_at = decode_with_last_start(header, frame)
        self._pattern = _pattern_of(header.version, frame, request, batch_at)
        return request


def encode_acknowledgement(
    header: Header, topic: Message, partition: int, offset: int, time_ms: int
) -> bytes:
    """The whole frame that says that a request's only batch is stored."""
    size, start, end = _answer_pattern(header.api_key, header.version, *topic.items())
    numbers = _ACKNOWLEDGEMENT.pack(partition, 0, offset, time_ms)
    return b"".join((size, _INDEX.pack(header.correlation_id), start, numbers, end))


def _like(pattern: _Pattern, frame: bytes) -> Message | None:
    if not frame.startswith(pattern.start, _CLIENT_ID_AT):
        return None
    at = _CLIENT_ID_AT + len(pattern.start)
    try:
        (index,) = _INDEX.unpack_from(frame, at)
        records, size = pattern.read_records(frame, at + _INDEX.size)
    except (SerialError, ValueError, OverflowError, struct.error):
        return None
    return (
        _with_batch(pattern.request, index, records)
        if frame[at + _INDEX.size + size :] == pattern.end
        else None
    )


def _pattern_of(version: int, frame: bytes, request: Message, batch_at: int) -> _Pattern | None:
    if [len(topic["partition_data"]) for topic in request["topic_data"]] != [
        1
    ] or batch_at > _LONGEST_START_BYTES:
        return None
    start, blank = frame[_CLIENT_ID_AT:batch_at], _with_batch(request, 0, None)
    if version < _FIRST_FLEXIBLE_VERSION:
        return _Pattern(version, start, b"", readers.read_nullable_legacy_bytes, blank)
    no_tagged_fields = bytes(3)  # in the partition, the topic and the request
    return _Pattern(version, start, no_tagged_fields, readers.read_compact_string_as_bytes_nullable, blank)


def _with_batch(request: Message, index: int, records: bytes | None) -> Message:
    topic = {**request["topic_data"][0], "partition_data": [{"index": index, "records": records}]}
    return {**request, "topic_data": [topic]}


@lru_cache(maxsize=1024)
def _answer_pattern(api_key: int, version: int, *topic: tuple[str, Any]) -> tuple[bytes, bytes, bytes]:
    """An answer's size, what follows its correlation ID, and what follows the acknowledgement."""
    part = {"index": 1, "base_offset": 2, "log_append_time": 3}
    frame = encode_response(
        Header(api_key, version, 0), {"responses": [{**dict(topic), "partition_responses": [part]}]}
    )
    start, _, end = frame[8:].rpartition(_ACKNOWLEDGEMENT.pack(1, 0, 2, 3))
    return frame[:4], start, end
