import pytest

from tests.queue_tables.storage.s3.conftest import catalog, direct, options
from tests.support.slow_proxy import SlowProxy

__all__ = ["catalog", "direct", "options"]


@pytest.fixture(params=["gcs", "azure"])
def cloud(request):
    return request.param


@pytest.fixture
def warehouse(request, cloud):
    return request.getfixturevalue(f"{cloud}_warehouse")


@pytest.fixture
def proxy(request, cloud):
    with SlowProxy(request.getfixturevalue("azurite" if cloud == "azure" else cloud)) as running:
        yield running
