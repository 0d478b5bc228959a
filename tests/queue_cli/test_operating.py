"""What an operator relies on: a check that fails when it should, and a log that says why."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.queue_cli.running import PATIENCE_SECONDS

OVER_ALL_TABLES = ["lag", "verify", "tables", "consumers", "maintain", "compact", "sql from(values(1))"]

LOGGING_COMMAND = """
import logging
from queue_cli import _app

@_app.app.command()
def log():
    try:
        raise KeyError("the cause \\x1b[2J")
    except KeyError:
        logging.getLogger("queue_tables.kafka").exception("Ours failed")
        logging.getLogger("asyncio").exception("Theirs failed")

_app.main()
"""


@pytest.mark.parametrize("command", OVER_ALL_TABLES)
def test_a_warehouse_that_does_not_exist_is_an_error(qtab, catalog, command):
    assert f"no warehouse at {catalog.location}" in qtab.error(*command.split())
    assert not os.path.exists(catalog.location)


def test_checks_fail_on_the_empty_folder_of_a_lost_mount_but_not_once_all_tables_are_dropped(qtab, catalog):
    Path(catalog.location).mkdir()
    assert "no warehouse" in qtab.error("lag")
    assert "no warehouse" in qtab.error("verify")
    assert qtab("tables") == []

    catalog.create_table("t", {"n": int})
    catalog.drop_table("t")
    assert qtab("lag") == qtab("verify") == []


def test_the_log_shows_each_cause_once_and_escaped():
    run = subprocess.run(
        [sys.executable, "-c", LOGGING_COMMAND, "log"],
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
        check=True,
    )

    assert "Error: Ours failed\nTraceback" in run.stderr
    assert "Error: Theirs failed\nTraceback" in run.stderr
    assert run.stderr.count(r"KeyError: 'the cause \x1b[2J'") == 2
