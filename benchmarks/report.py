"""The results as Markdown. A ratio is that of two medians, and a target is judged only on what was measured."""

import os
import platform
import subprocess
from contextlib import suppress
from operator import sub, truediv
from pathlib import Path
from statistics import median

from benchmarks import ROOT
from benchmarks.workload import Comparison, Outcome

_HEADINGS = ["Workload", "Ours", "Compared with", "Ratio", "Target", "Result", "Runs"]
_QUICK_WARNING = "**Quick run at tiny sizes: it shows that the workloads run, and its figures mean nothing.**"


def markdown(outcomes: list[Outcome], *, quick: bool) -> str:
    rows = [_cells(outcome, one, quick) for outcome in outcomes for one in outcome.workload.comparisons]
    table = [f"| {' | '.join(cells)} |" for cells in [_HEADINGS, ["---"] * len(_HEADINGS), *rows]]
    notes = [
        "Figures are medians of the runs. Without `--runs`, plain pypaimon and slow workloads run once.",
        f"Machine: {_machine()}.",
        f"Versions: Python {platform.python_version()}; {'; '.join(_versions(outcomes))}.",
    ]
    for outcome in outcomes:
        notes += [
            f"{name} was not measured in {outcome.name}: {why}." for name, why in outcome.missing.items()
        ]
        notes += [f"**{name} failed in {outcome.name}**: {why}." for name, why in outcome.failed.items()]
    return "\n".join([*([_QUICK_WARNING, ""] if quick else []), *table, "", *(f"- {note}" for note in notes)])


def _cells(outcome: Outcome, comparison: Comparison, quick: bool) -> list[str]:
    ours = _median(outcome, comparison.system, comparison.figure)
    others = {peer: _median(outcome, peer, comparison.figure) for peer in comparison.peers}
    if comparison.own:
        others[comparison.own] = _median(outcome, comparison.system, comparison.own)
    measured = [figure for figure in others.values() if figure is not None]
    judged, suffix = ours, "x" if others and not comparison.subtracts else f" {comparison.unit}"
    if others:
        compare = sub if comparison.subtracts else truediv
        judged = compare(ours, max(measured)) if ours is not None and measured else None
    if comparison.subtracts:
        suffix += " more"

    if outcome.failed.keys() & {comparison.system, *comparison.peers}:
        result = "failed"
    elif judged is None:
        result = "not measured"
    else:
        result = "quick run" if quick else _verdict(comparison, judged, len(measured) == len(others))
    return [
        comparison.title,
        _quantity(ours, comparison.unit),
        "; ".join(f"{name}: {_quantity(figure, comparison.unit)}" for name, figure in others.items()),
        f"{judged:.2f}{suffix}" if others and judged is not None else "",
        _target(comparison, suffix),
        result,
        str(len(outcome.runs.get(comparison.system, []))),
    ]


def _median(outcome: Outcome, system: str, figure: str) -> float | None:
    return median(run[figure] for run in outcome.runs[system]) if system in outcome.runs else None


def _verdict(comparison: Comparison, judged: float, has_every_peer: bool) -> str:
    if comparison.at_least is not None:
        is_met = judged >= comparison.at_least
    elif comparison.at_most is not None:
        is_met = judged <= comparison.at_most
    else:
        return ""
    if not is_met:
        return "**missed**"
    return "met" if has_every_peer else "met against those measured"


def _target(comparison: Comparison, suffix: str) -> str:
    if comparison.at_least is not None:
        return f"at least {comparison.at_least:g}{suffix}"
    return "" if comparison.at_most is None else f"at most {comparison.at_most:g}{suffix}"


def _quantity(figure: float | None, unit: str) -> str:
    if figure is None:
        return "not measured"
    rounded = float(f"{figure:.3g}")
    scale, prefix = (1e6, "M") if rounded >= 1e6 else (1e3, "k") if rounded >= 1e4 else (1, "")
    return f"{rounded / scale:g}{prefix} {unit}"


def _versions(outcomes: list[Outcome]) -> list[str]:
    return sorted({versions for outcome in outcomes for versions in outcome.versions})


def _machine() -> str:
    """The processor's name and the file system are given where Linux tells them."""
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    facts = [f"{os.cpu_count()} {platform.machine()} cores"]
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        facts += [line.partition(": ")[2] for line in lines if line.startswith("model name")][:1]
    facts += [f"{memory_gib:.0f} GiB", f"{platform.system()} {platform.release()}"]
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["df", "--output=fstype", ROOT]
        facts.append(subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).split()[-1])
    return ", ".join(facts)
