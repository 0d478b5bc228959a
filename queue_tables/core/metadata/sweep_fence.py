"""Which uncommitted files orphan clean-up may have deleted, told by the time of writing in their names.

The fence is one time, and all files from before it are refused. Long spans in which the clean-up found no file are
left open, or one orphan from a clock that was a year fast would stop every commit for a year.
"""

from collections.abc import Collection
from itertools import pairwise

from queue_tables.core.metadata.state import OpenSpan, QueueState, StateEditor

SHORTEST_SPAN_MS = 60_000
_KEPT_OF_EACH_KIND = 4


def is_behind_fence(state: QueueState, written_ms: int) -> bool:
    return written_ms < state.swept_before_ms and not any(
        start_ms <= written_ms < span.end_ms for start_ms, span in state.open_spans.items()
    )


def raise_fence(editor: StateEditor, times_ms: Collection[int], now_ms: int) -> None:
    """Refuse the files that were written at these times."""
    if not times_ms:
        return
    state, swept = editor.state, sorted(set(times_ms))
    before = [(start_ms, span.end_ms) for start_ms, span in state.open_spans.items()]
    pieces = [
        (low + 1, high)
        for start_ms, end_ms in [*before, (state.swept_before_ms, swept[-1])]
        for low, high in pairwise([start_ms - 1, *(ms for ms in swept if start_ms <= ms < end_ms), end_ms])
        if high - low > SHORTEST_SPAN_MS
    ]
    latest = sorted(pieces)[-_KEPT_OF_EACH_KIND:]
    longest = sorted(pieces, key=lambda piece: piece[1] - piece[0])[-_KEPT_OF_EACH_KIND:]
    current = [(low, high) for low, high in pieces if low <= now_ms < high]
    editor.put_all("open_spans", {low: OpenSpan(high) for low, high in (*latest, *longest, *current)})
    editor.raise_counter("swept_before_ms", swept[-1] + 1)
