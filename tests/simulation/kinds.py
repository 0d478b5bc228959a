"""The kinds of table that a seed can choose. Every kind has the columns `id`, `key`, `part` and `at`.

A kind says how to create its table, what to send, and which model tells what the table must then hold.
"""

import pyarrow as pa

from tests.simulation.checker.append import AppendModel
from tests.simulation.checker.keyed import KeyedModel
from tests.simulation.checker.rows import FIXED_COLUMNS

MAX_BUCKETS = 3
COLUMNS = dict.fromkeys(("id", "key", "part", "at"), pa.int64())
KEYS, PARTS = range(8), range(2)
# Added to a value, so that it fits no narrower type.
_WIDTH = {pa.int32(): 0, pa.int64(): 2**40, pa.float64(): 0.5}


class AppendKind:
    model_type = AppendModel

    def create(self, catalog, name, random, options):
        retention = random.choice(
            (
                {},
                {},
                {"queue.retention-time": random.choice(("100 ms", "2 s"))},
                {"queue.retention-size": "4 kb"},
            )
        )
        return catalog.create_table(
            name,
            COLUMNS,
            buckets=random.randint(1, MAX_BUCKETS),
            bucket_key=random.choice(("key", None)),
            partition_by=random.choice((None, None, None, "part")),
            event_time="at",
            options={**options, **retention, "compaction.min.file-num": random.randint(2, 4)},
        )

    def record(self, random, schema, id_, event_ms):
        """With values for most of the columns that have been added."""
        added = {
            field.name: 10 * id_ + index + _WIDTH[field.type] if random.random() < 0.7 else None
            for index, field in enumerate(schema)
            if field.name not in FIXED_COLUMNS
        }
        return {"id": id_, "key": random.choice(KEYS), "part": random.choice(PARTS), "at": event_ms, **added}


class KeyedKind(AppendKind):
    model_type = KeyedModel

    def __init__(self, options, row_kinds):
        self._options, self._row_kinds = options, row_kinds

    def create(self, catalog, name, random, options):
        is_partitioned, buckets = random.random() < 0.2, random.choice((1, 2, MAX_BUCKETS, -1, -1))
        dynamic = {
            "dynamic-bucket.target-row-num": random.choice((2, 4)),
            "dynamic-bucket.max-buckets": MAX_BUCKETS,
        }
        return catalog.create_table(
            name,
            {**COLUMNS, "total": pa.int64()},
            primary_key=["part", "key"] if is_partitioned else "key",
            partition_by="part" if is_partitioned else None,
            buckets=buckets,
            event_time="at",
            options={
                **options,
                **(dynamic if buckets == -1 else {}),
                "changelog-producer": random.choice(("lookup", "lookup", "none", "input", "full-compaction")),
                "num-sorted-run.compaction-trigger": random.randint(2, 4),
                "num-levels": random.choice((6, 64)),
                "target-file-size": random.choice(("4 kb", "128 mb")),
                "queue.change-retention-time": random.choice(("0 ms", "2 s", "1 d")),
                **self._options,
            },
        )

    def record(self, random, schema, id_, event_ms):
        record = super().record(random, schema, id_, event_ms)
        return {**record, "total": random.randint(1, 1000), "_kind": random.choice(self._row_kinds)}


APPEND = AppendKind()
DEDUPLICATE = KeyedKind({}, ("+I", "+I", "+U", "-D"))
SUMS = {"merge-engine": "aggregation", "fields.total.aggregate-function": "sum"}
AGGREGATION = KeyedKind(SUMS, ("+I", "+U"))
KINDS = [APPEND, APPEND, APPEND, DEDUPLICATE, AGGREGATION]
