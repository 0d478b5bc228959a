import pytest

from tests.queue_tables.harness import WRITE_ONLY, Clock, WatchedDisk, catalog_at


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def disk():
    return WatchedDisk()


@pytest.fixture
def catalog(tmp_path, clock, disk):
    return catalog_at(tmp_path / "warehouse", clock, disk)


@pytest.fixture
def table(catalog):
    """One bucket of numbers, maintained only on request."""
    return catalog.create_table("numbers", {"n": int}, options=WRITE_ONLY)
