import pytest

from queue_tables import Catalog
from queue_tables.runtime import Runtime
from queue_tables.storage import open_storage
from queue_tables.storage.cloud import client
from tests.support.slow_proxy import SlowProxy


@pytest.fixture
def warehouse(s3_warehouse):
    return s3_warehouse


@pytest.fixture
def proxy(minio):
    with SlowProxy(minio) as running:
        yield running


@pytest.fixture
def brief_retries(monkeypatch):
    """For a test that waits until a request is given up."""
    monkeypatch.setattr(client, "RETRY_SECONDS", 0.3)


@pytest.fixture
def options(proxy, warehouse):
    """Storage options that lead through the proxy."""
    # A user agent of its own keeps a test from sharing the client of an earlier proxy on the same port.
    return {**proxy.route(warehouse).storage_options, "user_agent": warehouse.url}


@pytest.fixture
def storage(warehouse, options):
    return open_storage(warehouse.url, options, Runtime())


@pytest.fixture
def catalog(warehouse, options):
    return Catalog(warehouse.url, storage_options=options)


@pytest.fixture
def direct(warehouse):
    """The same warehouse, out of the reach of the proxy's faults."""
    return Catalog(warehouse.url, storage_options=warehouse.storage_options)


@pytest.fixture
def table(catalog):
    return catalog.create_table("t", {"n": "BIGINT"})
