"""The command. A missed target is a result; only a run that fails makes it exit with an error."""

import argparse
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks import report
from benchmarks.plot import write_latency_plot
from benchmarks.runner import DEFAULT_RUNS, run
from benchmarks.workloads import DEFAULT_NAMES, NAMES
from tests.support import TOOLS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Measure queue_tables and its peers, and print Markdown."
    )
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"some of {', '.join(NAMES)} (default: all but endurance)",
    )
    parser.add_argument(
        "--runs", type=int, metavar="N", help=f"runs of each system (default: {DEFAULT_RUNS}; slow ones, 1)"
    )
    parser.add_argument(
        "--peer",
        action="append",
        metavar="WORD",
        help="only peers with this word in their names; may be repeated",
    )
    parser.add_argument("--quick", action="store_true", help="one tiny run, to see that a workload works")
    parser.add_argument("--plot", type=Path, metavar="PATH", help="write the curves of `load` as an SVG file")
    arguments = parser.parse_args()
    arguments.workloads = arguments.workloads or DEFAULT_NAMES
    if arguments.plot and ("load" not in arguments.workloads or arguments.peer):
        parser.error("--plot draws the workload load with all its peers. Name that one, and no --peer.")
    if unknown := [name for name in arguments.workloads if name not in NAMES]:
        parser.error(f"There is no workload {unknown[0]!r}. Choose from {', '.join(NAMES)}.")
    if arguments.runs is not None and arguments.runs < 1:
        parser.error("--runs must be at least 1.")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    TOOLS.mkdir(exist_ok=True)
    # The usual temporary folder may be in memory, where fsync costs nothing.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=TOOLS) as scratch:
        outcomes = []
        for name in arguments.workloads:
            workload = import_module(NAMES[name]).WORKLOAD
            chosen = workload.with_peers(arguments.peer) if arguments.peer else workload
            outcomes.append(run(name, chosen, Path(scratch), arguments.runs, quick=arguments.quick))
    print(report.markdown(outcomes, quick=arguments.quick))
    if arguments.plot:
        write_latency_plot(outcomes[arguments.workloads.index("load")], arguments.plot)
    return int(any(outcome.failed for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
