import pytest

from queue_tables.keyed import record_writer


@pytest.fixture
def small_row_groups(monkeypatch):
    """So that a few rows are merged in several steps, and looked up among several row groups."""
    monkeypatch.setattr(record_writer, "MAX_ROW_GROUP_ROWS", 3)
