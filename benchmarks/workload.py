"""What a workload declares, and what one run of it is given."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from benchmarks.systems import KAFKA, KAFKA_SYNCING, OURS, Place

Figures = dict[str, float]


@dataclass(frozen=True)
class Comparison:
    """One line of the report: a figure of `system`, divided by that of a peer or by another of its own.

    Of several `peers`, the highest figure counts. With nothing to divide by, the bound is on the figure itself.
    With `subtracts`, it is on the difference in place of the ratio.
    """

    title: str
    figure: str
    unit: str
    peers: tuple[str, ...] = ()
    own: str | None = None
    at_least: float | None = None
    at_most: float | None = None
    system: str = OURS
    subtracts: bool = False


def beside_kafka(title: str, figure: str, unit: str, **target: float) -> list[Comparison]:
    """A line for each way to run the broker. The target is against the one that is as durable as we are."""
    return [
        Comparison(title, figure, unit, (KAFKA_SYNCING,), **target),
        Comparison(title, figure, unit, (KAFKA,)),
    ]


@dataclass(frozen=True)
class Workload:
    """`measure` runs once in an empty place, and raises WrongRowsError unless the right rows were moved.

    `tiny_size` is for the warm-up, quick runs and the test. `needs` names what it takes besides its systems.
    """

    measure: Callable[[Place, int], Figures]
    size: int
    tiny_size: int
    comparisons: list[Comparison]
    needs: tuple[str, ...] = ()
    is_slow: bool = False

    @property
    def systems(self) -> list[str]:
        return list(dict.fromkeys(name for one in self.comparisons for name in (one.system, *one.peers)))

    def with_peers(self, words: list[str]) -> Self:
        """Without the lines of peers that have none of these words in their names."""
        kept = [
            one
            for one in self.comparisons
            if not one.peers or any(word.lower() in peer.lower() for word in words for peer in one.peers)
        ]
        return replace(self, comparisons=kept)


@dataclass
class Outcome:
    """By system: the figures of each run, or why there are none."""

    name: str
    workload: Workload
    runs: dict[str, list[Figures]] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    versions: set[str] = field(default_factory=set)
