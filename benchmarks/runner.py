"""Run a workload's systems in turn, so that a noisy minute falls on all of them."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from pathlib import Path

from benchmarks import ROOT
from benchmarks.provision import Tool, UnavailableError, provide
from benchmarks.systems import JAVA_PAIMON, PYPAIMON, Place
from benchmarks.systems.broker import free_port
from benchmarks.workload import Figures, Outcome, Workload
from benchmarks.workloads import NAMES

DEFAULT_RUNS = 3
_RUN_SECONDS = 900


class Worker:
    """A system's process for one workload, in a process group with whatever it starts."""

    def __init__(self, workload_name: str, system: str, tool: Tool) -> None:
        self._system, self._tool = system, tool
        self._process = subprocess.Popen(
            [tool.python, "-m", "benchmarks.worker", NAMES[workload_name]],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def measure(self, scratch: Path, size: int) -> Figures:
        os.sync()  # Or this run's fsyncs would pay for what the last one left unwritten.
        with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
            place = Place(self._system, folder, self._tool.program, self._tool.port or free_port())
            print(json.dumps([asdict(place), size]), file=self._process.stdin, flush=True)
            if not select.select([self._process.stdout], [], [], _RUN_SECONDS)[0]:
                raise ChildProcessError(f"a run took more than {_RUN_SECONDS} s")
            if not (reply := self._process.stdout.readline()):
                raise ChildProcessError("its error is on stderr")
        return json.loads(reply)

    def close(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGTERM)  # lets Spark remove its temporary files
            self._process.communicate()


def run(name: str, workload: Workload, scratch: Path, runs: int | None, *, quick: bool) -> Outcome:
    outcome = Outcome(name, workload)
    with ExitStack() as stack:
        workers = {
            system: stack.enter_context(closing(Worker(name, system, tool)))
            for system, tool in _tools(outcome, quick).items()
        }
        # Turn 0 is the warm-up.
        for turn in range(1 + (runs or DEFAULT_RUNS)):
            for system, worker in workers.items():
                runs_once = quick or workload.is_slow or system == PYPAIMON
                if system in outcome.failed or (turn > 1 and runs is None and runs_once):
                    continue
                print(f"{name}: {system}, {f'run {turn}' if turn else 'warm-up'}", file=sys.stderr)
                is_tiny = quick or (turn == 0 and system != JAVA_PAIMON)  # A JVM warms up only on real work.
                try:
                    figures = worker.measure(scratch, workload.tiny_size if is_tiny else workload.size)
                except (ChildProcessError, BrokenPipeError) as error:
                    worker.close()
                    outcome.failed[system] = str(error)
                    outcome.runs.pop(system, None)
                else:
                    if turn:
                        outcome.runs.setdefault(system, []).append(figures)
    return outcome


def _tools(outcome: Outcome, quick: bool) -> dict[str, Tool]:
    """Provide for each system, and note in the outcome which versions they have, or why they cannot run."""
    tools = {}
    for system in outcome.workload.systems:
        try:
            needed = [provide(name, quick=quick) for name in (system, *outcome.workload.needs)]
        except UnavailableError as error:
            outcome.missing[system] = str(error)
        else:
            tools[system] = needed[0]
            outcome.versions.update(tool.versions for tool in needed)
    return tools
