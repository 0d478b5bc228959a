"""A gateway over another warehouse stands in for the Kafka cluster."""

import pytest

from queue_tables import Catalog
from tests.queue_gateway.kafka.conftest import certificate, cleanup, serve  # noqa: F401


@pytest.fixture
def remote(tmp_path):
    return Catalog(tmp_path / "remote")


@pytest.fixture
def url(serve, remote):  # noqa: F811
    return f"kafka://{serve(remote).address}/t"
