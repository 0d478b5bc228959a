"""Copying a table's folder away, and putting the copy back in its place."""

import shutil
from pathlib import Path


def backed_up(table, tmp_path):
    """Returns a function that restores the table as it is now, apart from the folders that it is told to keep."""
    folder, copy = Path(table.location), tmp_path / "backup"
    shutil.copytree(folder, copy)

    def restore(*kept):
        for name in kept:
            shutil.copytree(folder / name, copy / name, dirs_exist_ok=True)
        folder.rename(tmp_path / "lost")
        copy.rename(folder)

    return restore
