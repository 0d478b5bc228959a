"""Which partitions a table has forgotten, and so what a position that leaves them out means."""

from queue_tables.core.metadata.documents import parse_bucket_text
from queue_tables.core.metadata.state import horizon_of, is_horizon
from tests.simulation.checker.violation import require


class ForgettingCheck:
    def __init__(self, history, model, note):
        self._history, self._model, self._note = history, model, note
        self._forgettings = []  # each with its version, its horizon and the ends of its buckets

    def committed(self, version):
        history, snapshot = self._history, version.snapshot
        if snapshot.id == 1 or not (horizons := history.state_section(snapshot, "horizons")):
            return
        before = history.versions[snapshot.id - 1].snapshot
        had, has = (set(history.state_section(one, "offsets")) for one in (before, snapshot))
        if gone := set(map(parse_bucket_text, had - has)):
            with_rows = {file.bucket_id.partition for file in version.files.values()}
            is_empty = not any(key.partition in with_rows for key in gone)
            require(is_empty, "Only empty partitions are forgotten", snapshot.id)
            ends = {key: self._model.ends(before.id).get(key, 0) for key in sorted(gone)}
            self._forgettings.append((version, max(end for _, end in horizons.values()), ends))
            self._note("partition forgotten")
        elif set(history.state_section(snapshot, "returned")) - had:
            self._note("partition back in a cut" if version.is_cut else "partition back")

    def spelled_out(self, offsets):
        """A position without horizons. It names the buckets that they speak for, as they were when forgotten."""
        finished = {
            key: end
            for version, horizon, ends in self._forgettings
            if self._history.holds(version.commit)
            for key, end in ends.items()
            if horizon <= offsets.get(horizon_of(key.bucket), 0)
        }
        return finished | {key: offset for key, offset in offsets.items() if not is_horizon(key)}
