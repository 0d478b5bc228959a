"""Real references and servers for the tests. `make setup` installs what they run into `TOOLS`."""

import os
from pathlib import Path

import pytest

TOOLS = Path(__file__).resolve().parents[2] / ".tools"


def installed_tool(relative_path):
    path = TOOLS / relative_path
    if not path.exists():
        raise FileNotFoundError(f"{path} is not installed. Run `make setup`.")
    return path


def maven_tool(relative_path):
    """A tool that is installed only where there is Maven. Without it the test skips, except in CI."""
    folder = Path(relative_path).parts[0]
    if not (TOOLS / folder / "ready.stamp").exists():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{TOOLS / folder} is not installed. Put mvn on PATH, and `make test-full` will install it.")
    return TOOLS / relative_path
