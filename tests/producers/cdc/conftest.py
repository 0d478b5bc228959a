import pytest

from producers._address import PASSWORD_VARIABLE
from tests.producers.cdc.sources import MongoSource, MySqlSource, PostgresSource
from tests.queue_cli.conftest import qtab  # noqa: F401
from tests.support.databases import PASSWORD, mongodb, mysql, postgres  # noqa: F401


@pytest.fixture(autouse=True)
def _password_in_the_environment(monkeypatch):
    monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)


@pytest.fixture
def my(mysql, catalog):  # noqa: F811
    with MySqlSource(mysql, catalog) as source:
        yield source


@pytest.fixture
def pg(postgres, catalog):  # noqa: F811
    with PostgresSource(postgres, catalog) as source:
        yield source


@pytest.fixture
def mongo(mongodb, catalog):  # noqa: F811
    with MongoSource(mongodb, catalog) as source:
        yield source


@pytest.fixture
def source(request):
    """One of the three, for tests marked with `on_each_database` or `on_sql_databases`."""
    return request.getfixturevalue(request.param)
