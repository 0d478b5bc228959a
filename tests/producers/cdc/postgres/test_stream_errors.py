import psycopg
import pytest

from producers._address import Address
from producers.cdc import SourceUnavailableError
from producers.cdc._postgres.source import Postgres
from tests.producers.cdc.postgres.replication import fail_with


@pytest.mark.parametrize(
    ("state", "is_retried"),
    [
        (None, True),
        (b"57P01", True),
        (b"08ZZZ", True),
        (b"XX000", False),
        (b"XXZZZ", False),
        (b"ZZ001", False),
    ],
)
def test_a_stream_error_is_retried_only_if_it_may_pass(monkeypatch, state, is_retried):
    source = Postgres(Address.parse("postgresql://127.0.0.1/shop", ""), print, print, "slot")

    with pytest.raises(psycopg.Error, match="refused") as raised:
        fail_with(state, monkeypatch)

    assert isinstance(source.explain(raised.value), SourceUnavailableError) == is_retried
