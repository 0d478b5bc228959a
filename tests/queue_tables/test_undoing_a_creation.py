import pytest

from queue_tables import AlreadyExistsError, NotFoundError
from queue_tables.catalog import drop_if_never_used


def test_a_table_that_another_writer_has_used_is_kept(catalog):
    table = catalog.create_table("events", {"id": int})
    catalog.table("events").write({"id": 1})

    with pytest.raises(AlreadyExistsError):
        drop_if_never_used(catalog, table)

    assert table.read().to_pylist() == [{"id": 1}]


def test_a_write_just_before_the_removal_is_refused_rather_than_lost(catalog, monkeypatch):
    table = catalog.create_table("events", {"id": int})
    other, drop = catalog.table("events"), catalog.drop_table

    def write_and_drop(name):
        with pytest.raises(NotFoundError, match="being dropped"):
            other.write({"id": 1})
        drop(name)

    monkeypatch.setattr(catalog, "drop_table", write_and_drop)
    drop_if_never_used(catalog, table)

    assert catalog.tables() == []
