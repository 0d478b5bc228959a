"""The promises hold where partitions keep being forgotten and coming back, and where hash indexes are split."""

from collections import Counter

import pytest

from queue_tables.keyed import hash_index
from tests.simulation.kinds import COLUMNS, AppendKind, KeyedKind
from tests.simulation.soak import describe_failure
from tests.simulation.world import simulate

SEEDS = range(16)


class FleetingPartitions(AppendKind):
    def create(self, catalog, name, random, options):
        options = {**options, "queue.retention-time": "100 ms"}
        return catalog.create_table(
            name, COLUMNS, buckets=random.randint(1, 2), partition_by="part", event_time="at", options=options
        )

    def record(self, random, schema, id_, event_ms):
        return super().record(random, schema, id_, event_ms) | {"part": random.randrange(8)}


class DynamicPartitions(KeyedKind):
    def create(self, catalog, name, random, options):
        dynamic = {"dynamic-bucket.max-buckets": random.randint(1, 2), "changelog-producer": "lookup"}
        return catalog.create_table(
            name,
            {**COLUMNS, "total": int},
            primary_key=["part", "key"],
            partition_by="part",
            buckets=-1,
            event_time="at",
            options=options | dynamic,
        )


def events_of(kind):
    events = Counter()
    for seed in SEEDS:
        run = simulate(seed, kinds=[kind])
        if run.failure is not None:
            pytest.fail(describe_failure(seed, 1, run), pytrace=False)
        events += run.events
    return events


def test_partitions_that_come_and_go():
    events = events_of(FleetingPartitions())

    assert events["partition forgotten"] > 0
    assert events["partition back in a cut"] > 0


def test_indexes_that_are_split_at_any_size(monkeypatch):
    for limit in ("SMALL_INDEX_KEYS", "SMALL_PART_KEYS", "REWRITTEN_PER_NEW_KEY"):
        monkeypatch.setattr(hash_index, limit, 1)

    assert events_of(DynamicPartitions({}, ("+I", "+U", "-D")))["row got"] > 0
