"""What the gateway's clients sent. The tests send it again, as clients that outlive an upgrade would."""

from contextlib import closing, contextmanager

from tests.queue_gateway.kafka.serving import Gateway
from tests.queue_gateway.kafka.wire import Wire, batch

PAYMENTS = "/v1/tables/payments/records"
PAYMENT_COUNT = 40  # enough for their idempotency keys to move to a side file
POSITION_FILE = "http-position.txt"


async def post_payment(api, number):
    body = b'{"n": %d}' % number
    headers = {"Content-Type": "application/json", "Idempotency-Key": f"payment-{number}"}
    return await api.request("POST", PAYMENTS, data=body, headers=headers)


@contextmanager
def kafka_client(catalog):
    with closing(Gateway(catalog)) as gateway, closing(Wire(gateway.port)) as wire:
        yield wire


def produce_visit(wire, sequence):
    """The offset that an idempotent producer is told."""
    answer = wire.produce("visits", batch([b"%d" % sequence], producer=(7, 0, sequence)))
    assert answer.error_code == 0
    return answer.base_offset
