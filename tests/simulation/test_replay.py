"""A seed decides everything, and a failing one comes with the command that replays it."""

import os
import subprocess
import sys
from pathlib import Path

from queue_tables.core.write.placer import Placer
from tests.simulation import soak
from tests.simulation.world import simulate


def test_seeds_replay_identically_in_another_process():
    expected = [line for seed in range(4) for line in soak.trace_lines(simulate(seed))]

    replayed = subprocess.run(
        [sys.executable, "-m", "tests.simulation.soak", "--seeds", "4", "--trace"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
        check=True,
    )

    assert replayed.stdout.splitlines()[: len(expected)] == expected
    assert replayed.stdout.endswith("4 seed(s) passed, from 0 on.\n")


def test_different_seeds_give_different_runs():
    assert simulate(0).trace != simulate(2).trace


def test_a_soak_stops_when_its_time_is_up(capsys):
    assert soak.main(["--first", "7", "--seconds", "0"]) == 0
    assert capsys.readouterr().out.endswith("1 seed(s) passed, from 7 on.\n")


def test_a_soak_prints_a_command_that_replays_its_failure(monkeypatch, capsys):
    placement = Placer.placement
    monkeypatch.setattr(
        Placer, "placement", lambda self, starts: placement(self, [one + 1 for one in starts])
    )
    assert soak.main(["--first", "3"]) == 1
    report = capsys.readouterr().out

    assert soak.main(report.rpartition("tests.simulation.soak")[2].split()) == 1

    assert "An acknowledgement has the true offsets" in report
    assert capsys.readouterr().out.endswith(report)
