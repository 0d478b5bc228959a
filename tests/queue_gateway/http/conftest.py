import pytest

from tests.producers.faults import FaultyDisk, catalog_with
from tests.queue_gateway.http.client import served


@pytest.fixture
def disk():
    return FaultyDisk()


@pytest.fixture
def catalog(tmp_path, disk):
    return catalog_with(tmp_path, disk)


@pytest.fixture
def orders(catalog):
    return catalog.create_table("orders", {"id": int, "user": str})


@pytest.fixture
async def api(catalog):
    async with served(catalog) as client:
        yield client
