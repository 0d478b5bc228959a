"""Run many seeds: `python -m tests.simulation.soak [--seeds N] [--first S] [--seconds T]`."""

import argparse
import gc
import sys
import time
import traceback
from collections import Counter

from tests.simulation.world import simulate


def trace_lines(run):
    return [f"{time:10.4f}  " + "  ".join(map(str, what)) for time, *what in run.trace]


def describe_failure(seed, length, run):
    replay = f"python -m tests.simulation.soak --first {seed} --seeds 1 --length {length} --trace"
    return (
        f"{''.join(traceback.format_exception(run.failure))}\nSeed {seed} failed. Replay it with:\n  {replay}"
    )


def main(arguments=None):
    options = _parser().parse_args(arguments)
    ends_at, events, passed = time.monotonic() + options.seconds, Counter(), 0
    for seed in range(options.first, options.first + options.seeds):
        run = simulate(seed, options.length)
        if options.trace:
            print(*trace_lines(run), sep="\n")
        if run.failure is not None:
            print(describe_failure(seed, options.length, run))
            return 1
        events += run.events
        passed += 1
        if passed % 100 == 0:
            print(f"Passed up to seed {seed}.", flush=True)
        if time.monotonic() >= ends_at:
            break
    for event, count in sorted(events.items()):
        print(f"{count:9}  {event}")
    print(f"{passed} seed(s) passed, from {options.first} on.")
    return 0


def _parser():
    parser = argparse.ArgumentParser(
        prog="python -m tests.simulation.soak", description="Run the simulation."
    )
    parser.add_argument("--seeds", type=int, default=5000, help="how many seeds (default: %(default)s)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no seed after this long")
    parser.add_argument("--length", type=int, default=1, help="make each run this many times as long")
    parser.add_argument("--trace", action="store_true", help="print every storage operation and fault")
    return parser


if __name__ == "__main__":
    gc.freeze()  # or each collection would walk through all that has been imported
    gc.set_threshold(50_000)
    sys.exit(main())
