"""The shortcut for Produce requests of one batch gives what the codec gives."""

import random
import uuid

import pytest

from queue_gateway.kafka._apis import VERSIONS, Api
from queue_gateway.kafka._errors import CloseConnectionError
from queue_gateway.kafka._lone_batches import ProduceDecoder, encode_acknowledgement
from queue_gateway.kafka._wire import Header, decode_request, encode_response
from tests.queue_gateway.kafka.wire import producing, request, with_topic_id

ALL_VERSIONS = range(VERSIONS[Api.PRODUCE][0], VERSIONS[Api.PRODUCE][1] + 1)
TOPIC_ID = uuid.UUID(int=5)


def result(decode, *arguments):
    try:
        return decode(*arguments)
    except CloseConnectionError:
        return "refused"


@pytest.mark.parametrize("version", ALL_VERSIONS)
def test_any_request_is_decoded_as_by_the_codec_whatever_came_before(version):
    chance, decoder, header = random.Random(version), ProduceDecoder(), Header(Api.PRODUCE, version, 1)
    shapes = [producing("t", data, n) for n, data in enumerate([b"a", bytes(200), b"", None])]
    two = producing("t", b"a")
    two["topic_data"][0]["partition_data"] *= 2
    shapes += [two, producing("u", b"a"), producing("t", b"a", acks=1)]
    frames = [request(Api.PRODUCE, version, **with_topic_id(shape, TOPIC_ID)) for shape in shapes]

    for _ in range(1000):
        frame = chance.choice(frames)
        if chance.random() < 0.4:
            at = chance.randrange(8, len(frame) + 1)
            frame = frame[:at] + chance.randbytes(chance.randrange(2)) + frame[at + chance.randrange(3) :]
        expected = result(lambda one: decode_request(header, one)[1], frame)
        assert result(decoder.decode, header, frame) == expected


@pytest.mark.parametrize("version", ALL_VERSIONS)
def test_an_acknowledgement_is_encoded_as_by_the_codec(version):
    topic, header = {"name": "t", "topic_id": TOPIC_ID}, Header(Api.PRODUCE, version, -7)
    part = {"index": 99, "base_offset": 2**40, "log_append_time": -1}

    assert encode_acknowledgement(header, topic, 99, 2**40, -1) == encode_response(
        header, {"responses": [{**topic, "partition_responses": [part]}]}
    )
