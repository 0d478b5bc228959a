import shutil
from pathlib import Path

import pytest

from tests.queue_tables.harness import WRITE_ONLY, Clock, WatchedDisk, another_handle, catalog_at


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


@pytest.fixture(params=[True, False], ids=["journal", "no journal"])
def any_table(request, catalog):
    """As `table`, for a test of races: the journal decides them by other files."""
    return catalog.create_table("numbers", {"n": int}, options={**WRITE_ONLY, "queue.journal": request.param})


@pytest.fixture
def back_up(tmp_path):
    """Copies a table, and returns the function that restores it and opens it again."""

    def copy(table):
        backup = shutil.copytree(table.location, tmp_path / f"copy of {table.name}")

        def restore(*, keeping=()):
            for folder in keeping:
                shutil.copytree(Path(table.location, folder), backup / folder, dirs_exist_ok=True)
            shutil.rmtree(table.location)
            shutil.copytree(backup, table.location)
            return another_handle(table)

        return restore

    return copy
