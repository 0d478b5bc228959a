"""The bytes of 30 daily tags of a 2M-row keyed table, with 1% of its rows changed a day, against 30 full copies.

Changes are spread over all keys, which is the worst case. A full copy is the table as first written.

The run takes seconds, so the table still has all 30 days' changes, which it keeps for a day. It is measured again
without them.
"""

import numpy as np
import pyarrow as pa

from benchmarks.footprint import folder_bytes
from benchmarks.rows import check_rows, make_rows, with_ids
from benchmarks.systems import Place
from benchmarks.systems.ours import Ours
from benchmarks.workload import Comparison, Figures, Workload

_DAYS = 30
_CHECKED_DAYS = (1, _DAYS // 2, _DAYS)


def measure(place: Place, count: int) -> Figures:
    ours, random, ids = Ours(place), np.random.default_rng(0), np.arange(count)
    ours.create(keyed=True)
    table, commits = ours.table(), [make_rows(count)]
    table.write(commits[0])
    copies = _DAYS * folder_bytes(place.location)
    newest, tagged = ids.copy(), {}  # where each id's newest row is among all that were written
    for day in range(1, _DAYS + 1):
        changed = random.choice(count, count // 100, replace=False)
        newest[changed] = sum(map(len, commits)) + np.arange(len(changed))
        commits.append(with_ids(make_rows(len(changed), day), changed))
        table.write(commits[-1])
        table.create_tag(f"day-{day}")
        if day in _CHECKED_DAYS:
            tagged[f"day-{day}"] = newest.copy()
    table.expire_snapshots(retain=1)
    stored = folder_bytes(place.location)
    table.set_options({"queue.change-retention-time": "1 ms"})
    table.expire_snapshots(retain=1)
    later = folder_bytes(place.location)
    for tag, positions in tagged.items():
        check_rows(ours.table().read(tag=tag), pa.concat_tables(commits).take(positions))
    return {"saving": copies / stored, "later saving": copies / later}


WORKLOAD = Workload(
    measure,
    size=2_000_000,
    tiny_size=100,
    comparisons=[
        Comparison("30 daily tags, against full copies", "saving", "times less", at_least=15),
        Comparison("30 daily tags, once the changes have expired", "later saving", "times less"),
    ],
    is_slow=True,
)
