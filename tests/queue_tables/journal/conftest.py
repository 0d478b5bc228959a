import pytest

from tests.queue_tables.journal.helpers import NEVER_DUE


@pytest.fixture
def table(catalog):
    """One bucket of numbers, whose journal is cut only on request or at a bound."""
    return catalog.create_table("numbers", {"n": int}, options=NEVER_DUE)
