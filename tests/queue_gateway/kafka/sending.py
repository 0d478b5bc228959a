"""Rows that arrive over Kafka's protocol, for the tests of other readers."""

import json
from contextlib import closing

from tests.queue_gateway.kafka.serving import Gateway
from tests.queue_gateway.kafka.wire import Wire, batch


def produce_with_envelopes(catalog, topic, rows):
    """One commit for each row."""
    with closing(Gateway(catalog)) as gateway, closing(Wire(gateway.port)) as wire:
        for row in rows:
            sent = batch([json.dumps(row).encode()], key=b"key", headers=[("trace", b"1")])
            assert wire.produce(topic, sent).error_code == 0
