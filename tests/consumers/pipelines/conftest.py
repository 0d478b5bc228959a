import pytest

from tests.producers.faults import FaultyDisk, MovableClock, catalog_with


@pytest.fixture
def clock():
    return MovableClock()


@pytest.fixture
def disk():
    return FaultyDisk()


@pytest.fixture
def catalog(tmp_path, disk, clock):
    return catalog_with(tmp_path, disk, clock)
