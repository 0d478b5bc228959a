import pytest

from tests.queue_cli.running import Qtab


@pytest.fixture
def qtab(catalog):
    runner = Qtab(catalog.location)
    with runner.cleanup:
        yield runner


@pytest.fixture
def orders(catalog):
    """Ten rows in one bucket, in two commits."""
    table = catalog.create_table("orders", {"id": int, "user": str})
    for start in (0, 5):
        table.write([{"id": number, "user": f"user-{number % 3}"} for number in range(start, start + 5)])
    return table
