import pytest

from queue_tables import Catalog
from tests.interop.samples import EVENT, rows_of
from tests.support.gateway import Gateway


@pytest.fixture
def catalog(tmp_path):
    return Catalog(str(tmp_path))


@pytest.fixture
def foreign_location(tmp_path):
    """Where a reference creates the table that `catalog` knows as "foreign"."""
    return tmp_path / "default.db" / "foreign"


@pytest.fixture
def topic(catalog):
    """Merged and expired only on request, so that commit n is snapshot n."""
    return catalog.create_table("events", EVENT, buckets=3, bucket_key="user", options={"write-only": "true"})


@pytest.fixture
def rest_catalog(catalog):
    """The address of our REST catalog for `catalog`'s warehouse."""
    with Gateway(catalog.location) as gateway:
        yield gateway.url


@pytest.fixture(params=["files", "rest"])
def warehouse(request, catalog):
    """The test runs twice: an engine finds the tables in their folder, and through our REST catalog."""
    return catalog.location if request.param == "files" else request.getfixturevalue("rest_catalog")


@pytest.fixture(params=["old_java", "current_java", "pypaimon", "paimon_rust"])
def reader_name(request):
    return request.param


@pytest.fixture
def paimon_read(request, reader_name):
    """Reads one of our tables as a list of rows, with each of Paimon's implementations in turn."""
    reference = request.getfixturevalue(reader_name)
    if reader_name.endswith("java"):
        return lambda table: reference.read(table.location)
    return lambda table: rows_of(reference.read(table.location))
