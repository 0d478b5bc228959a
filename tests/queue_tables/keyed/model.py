"""What each merge engine means, in plain dictionaries: every record is kept, and folded one by one."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal

import pyarrow as pa

ADDS, RETRACTS = ("+I", "+U"), ("-U", "-D")
EVERY_KIND = ("+I", "+I", "+U", "-U", "-D")


@dataclass(frozen=True)
class Engine:
    """`columns` has each one's type and values. `fold` takes a key's (kind, values), and gives a row or None."""

    options: dict
    columns: dict
    fold: Callable
    kinds: tuple = EVERY_KIND
    producers: tuple = ("none", "input", "lookup", "full-compaction")

    def record(self, random, earlier):
        kind = random.choice(self.kinds)
        values = {name: random.choice([None, *choices]) for name, (_, choices) in self.columns.items()}
        if "op" in values:
            values["op"] = kind
        if "product" in values and kind in RETRACTS:  # only a factor can be taken back
            factors = _factors(earlier)
            values["product"] = random.choice([None, *factors])
        return kind, values


@dataclass(frozen=True)
class Layout:
    keys: dict
    arguments: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)


class Model:
    def __init__(self, engine, layout):
        self.engine, self.layout, self.records = engine, layout, defaultdict(list)

    def create(self, catalog, name="keyed", **options):
        options = self.engine.options | self.layout.options | options
        keys, arguments = list(self.layout.keys), self.layout.arguments
        return catalog.create_table(name, self.types, primary_key=keys, options=options, **arguments)

    @property
    def types(self):
        return {name: kind for name, (kind, _) in (self.layout.keys | self.engine.columns).items()}

    def random_key(self, random):
        return tuple(random.choice(choices) for _, choices in self.layout.keys.values())

    def random_write(self, random, count, *, repeats_keys=True):
        """Rows for `write`, which the model takes as written."""
        keys = [self.random_key(random) for _ in range(count)]
        rows = []
        for key in keys if repeats_keys else dict.fromkeys(keys):
            kind, values = self.engine.record(random, self.records[key])
            self.records[key].append((kind, values))
            rows.append(self.named(key) | values | ({} if "op" in values else {"_kind": kind}))
        return rows

    def rows(self):
        folded = {key: self.engine.fold(records) for key, records in self.records.items() if records}
        return {key: self.named(key) | row for key, row in folded.items() if row is not None}

    def named(self, key):
        return dict(zip(self.layout.keys, key, strict=True))

    def key_of(self, row):
        return tuple(row[name] for name in self.layout.keys)

    def by_key(self, rows):
        keyed = {self.key_of(row): row for row in rows}
        assert len(keyed) == len(rows), "A key came twice."
        return keyed

    def replay(self, changes, rows=None):
        """Apply a complete changelog, in which every retraction is exactly the row that was there."""
        rows, updating = dict(rows or {}), set()
        for change in changes:
            row = dict(change)
            kind, key = row.pop("_kind"), self.key_of(row)
            assert (key in updating) == (kind == "+U"), change
            updating = (updating - {key}) | ({key} if kind == "-U" else set())
            if kind in RETRACTS:
                assert rows.pop(key) == row
            else:
                assert key not in rows
                rows[key] = row
        assert not updating
        return rows


def _last(records):
    kind, values = records[-1]
    return values if kind in ADDS else None


def _order(values, names):
    return [(values[name] is not None, values[name]) for name in names]


def _last_by_sequence(records):
    return _last(sorted(records, key=lambda record: _order(record[1], ["day", "version"])))


def _added(records):
    return [record for record in records if record[0] in ADDS]


def _partial(records):
    row = None
    for kind, values in records:
        if kind == "-D":
            row = None
        elif kind in ADDS:
            row = (row or dict.fromkeys(values)) | {n: v for n, v in values.items() if v is not None}
    return row


def _factors(records):
    factors = []
    for kind, values in records:
        if values["product"] is not None:
            (factors.append if kind in ADDS else factors.remove)(values["product"])
    return factors


def _without(items, retracted):
    newest_first = items[::-1]
    for item in retracted:
        if item in newest_first:
            newest_first.remove(item)
    return newest_first[::-1]


def _skipping_null(function, first=lambda value: value):
    return lambda old, new: old if new is None else first(new) if old is None else function(old, new)


def _unique(items):
    return list(dict.fromkeys(items))


def _keep(old, new):
    return old


_ADD = {
    "sum": _skipping_null(lambda old, new: old + new),
    "product": _skipping_null(lambda old, new: old * new),
    "count": lambda old, new: (old or 0) + (new is not None),
    "min": _skipping_null(min),
    "max": _skipping_null(max),
    "first_non_null_value": _skipping_null(_keep),
    "last_value": lambda old, new: new,
    "last_non_null_value": _skipping_null(lambda old, new: new),
    "listagg": _skipping_null(lambda old, new: f"{old},{new}"),
    "bool_and": _skipping_null(lambda old, new: old and new),
    "bool_or": _skipping_null(lambda old, new: old or new),
    "collect": _skipping_null(lambda old, new: old + new),
    "distinct": _skipping_null(lambda old, new: _unique(old + new)),
    "merge_map": _skipping_null(lambda old, new: old | new),
}
_RETRACT = {
    "sum": _skipping_null(lambda old, new: old - new, first=lambda value: -value),
    "product": _skipping_null(lambda old, new: old // new),
    "count": lambda old, new: (old or 0) - (new is not None),
    "last_value": lambda old, new: None,
    "last_non_null_value": lambda old, new: old if new is None else None,
    "collect": _skipping_null(_without, first=lambda value: None),
    "distinct": _skipping_null(_without, first=lambda value: None),
    "merge_map": _skipping_null(
        lambda old, new: {key: old[key] for key in old if key not in new}, first=lambda value: None
    ),
}


def _function_of(name):
    """A column is named after its function, with a prefix where there are several."""
    return name.removeprefix("float_").removeprefix("decimal_")


def _aggregated(records):
    if len(records) == 1 and records[0][0] in RETRACTS:
        return None
    row = dict.fromkeys(records[0][1])
    for kind, values in records:
        for name, value in values.items():
            step = (_ADD if kind in ADDS else _RETRACT).get(_function_of(name), _keep)
            row[name] = step(row[name], value)
    return row | ({"first_value": records[0][1]["first_value"]} if "first_value" in row else {})


_GROUPS = {("paid_at",): ["amount", "sum"], ("day", "version"): ["status", "max"]}


def _grouped(records):
    if not _added(records):
        return None
    row = dict.fromkeys(records[0][1])
    has_row = False
    for kind, values in records:
        has_row = has_row or kind in ADDS
        if kind in ADDS and values["note"] is not None:
            row["note"] = values["note"]
        for ordering, (plain, aggregated) in _GROUPS.items():
            if all(values[name] is None for name in ordering):
                continue
            if _order(values, ordering) >= _order(row, ordering):
                row |= {name: values[name] for name in ordering}
                row[plain] = values[plain] if kind in ADDS else None
            step = (_ADD if kind in ADDS else _RETRACT).get(aggregated, _keep) if has_row else _keep
            row[aggregated] = step(row[aggregated], values[aggregated])
    return row


_NUMBER, _TEXT = (pa.int64(), [-2, 1, 2, 7]), (pa.string(), ["a", "é", "a long piece of text"])
_FLAG, _LIST = (pa.bool_(), [True, True, False]), (pa.list_(pa.int32()), [[], [1], [2, 1], [3, 2]])
_PLAIN = {"number": _NUMBER, "text": _TEXT}
_AGGREGATED = {
    "sum": _NUMBER,
    "float_sum": (pa.float64(), [0.5, -1.25, 8.0]),
    "decimal_sum": (pa.decimal128(20, 2), [Decimal("0.10"), Decimal("-42949672.97"), Decimal("9e12")]),
    "product": (pa.int64(), [-1, 1, 2, 3]),
    "count": (pa.int32(), [0, 5]),
    "last_value": _TEXT,
    "last_non_null_value": _TEXT,
    "collect": (pa.list_(pa.int32()), [[], [1], [1, 1], [2, 1], [3, 2]]),
    "distinct": _LIST,
    "merge_map": (pa.map_(pa.string(), pa.int64()), [{}, {"a": 1}, {"a": 2, "b": 3}, {"c": 4, "b": 5}]),
    "max": _TEXT,
}
_NOT_RETRACTABLE = {
    "min": _NUMBER,
    "first_value": _TEXT,
    "first_non_null_value": _NUMBER,
    "listagg": _TEXT,
    "bool_and": _FLAG,
    "bool_or": _FLAG,
}


def _aggregation(columns, options, **more):
    functions = {name: _function_of(name).replace("distinct", "collect") for name in columns}
    options |= {f"fields.{name}.aggregate-function": one for name, one in functions.items() if one != "sum"}
    options |= {"fields.default-aggregate-function": "sum", "fields.distinct.distinct": "true"}
    return Engine({"merge-engine": "aggregation", **options}, columns, _aggregated, **more)


ENGINES = {
    "deduplicate": Engine({}, _PLAIN | {"items": _LIST}, _last),
    "sequence field": Engine(
        {"sequence.field": "day,version"}, _PLAIN | {"day": _TEXT, "version": _NUMBER}, _last_by_sequence
    ),
    "kind field": Engine({"rowkind.field": "op"}, _PLAIN | {"op": (pa.string(), [])}, _last),
    "ignore delete": Engine(
        {"ignore-delete": "true"}, _PLAIN, lambda records: _last(_added(records)) if _added(records) else None
    ),
    "first row": Engine(
        {"merge-engine": "first-row", "ignore-delete": "true"},
        _PLAIN,
        lambda records: next((values for _, values in _added(records)), None),
        producers=("none", "lookup"),
    ),
    "partial update": Engine({"merge-engine": "partial-update"}, _PLAIN | {"items": _LIST}, _partial, ADDS),
    "remove on delete": Engine(
        {"merge-engine": "partial-update", "partial-update.remove-record-on-delete": "true"},
        _PLAIN | {"flag": _FLAG},
        _partial,
    ),
    "sequence groups": Engine(
        {
            "merge-engine": "partial-update",
            "fields.paid_at.sequence-group": "amount,sum",
            "fields.day,version.sequence-group": "status,max",
            "fields.sum.aggregate-function": "sum",
            "fields.max.aggregate-function": "max",
            "fields.max.ignore-retract": "true",
        },
        dict.fromkeys(["paid_at", "amount", "sum", "version", "max"], _NUMBER)
        | dict.fromkeys(["day", "status", "note"], _TEXT),
        _grouped,
    ),
    "aggregation": _aggregation(_AGGREGATED | _NOT_RETRACTABLE, {}, kinds=ADDS),
    "retraction": _aggregation(_AGGREGATED, {"fields.max.ignore-retract": "true"}),
}

_IDS = (pa.int64(), [-(2**63), -300, -1, 0, 1, 2, 3, 255, 256, 2**40, 2**63 - 1])
_NAMES = (pa.string(), ["", "a", "a\0", "ab", "a much longer name", "é"])
LAYOUTS = {
    "one bucket": Layout({"id": _IDS}),
    "composite key": Layout(
        {"name": _NAMES, "id": (pa.int32(), [-1, 256])}, {"buckets": 2, "bucket_key": "name"}
    ),
    "partitions": Layout({"region": (pa.string(), ["eu", "us"]), "name": _NAMES}, {"partition_by": "region"}),
    "dynamic buckets": Layout({"id": _IDS}, {"buckets": -1}, {"dynamic-bucket.target-row-num": "6"}),
    "few levels": Layout({"id": _IDS}, {}, {"num-levels": "6", "num-sorted-run.stop-trigger": "4"}),
}


def combinations():
    """Every engine with every changelog producer that it takes. The layouts take turns."""
    pairs = [(name, producer) for name, engine in ENGINES.items() for producer in engine.producers]
    return [(*pair, list(LAYOUTS)[index % len(LAYOUTS)]) for index, pair in enumerate(pairs)]
