"""A table's metadata as Arrow tables."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

import pyarrow as pa

from queue_tables.core.groups.consumer_pins import ConsumerPin, read_consumer_pins
from queue_tables.core.metadata.clock import timeline_of
from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.schemas import schema_id_after
from queue_tables.core.metadata.state import STATE_PROPERTY
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.pins.pinned_bytes import pinned_bytes
from queue_tables.core.pins.tag_lifetimes import TagLifetimes
from queue_tables.core.pins.tags import read_tags
from queue_tables.core.read.search import commit_time_of, earliest_offsets, rows_behind, surviving_expiry
from queue_tables.errors import MissingFileError
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.format.schema import TableSchema
from queue_tables.format.snapshot import Snapshot
from queue_tables.format.type_text import type_text

NAMES = ("snapshots", "files", "offsets", "consumers", "lag", "producers", "tags", "partitions", "schemas")

_TIME = pa.timestamp("ms", "UTC")
_TEXT, _INT, _DURATION = pa.string(), pa.int64(), pa.duration("ms")


def _table(rows: Iterator[tuple[Any, ...]], /, **types: pa.DataType) -> pa.Table:
    columns = list(zip(*rows, strict=True)) or [()] * len(types)
    return pa.table(
        {name: pa.array(values, kind) for (name, kind), values in zip(types.items(), columns, strict=True)}
    )


def snapshots(store: TableStore) -> pa.Table:
    def rows() -> Iterator[tuple[Any, ...]]:
        timeline, head = timeline_of(store), store.snapshots.head
        found = store.runtime.map(
            store.snapshots.peek, range(max(1, store.snapshots.earliest_id()), head.id + 1)
        )
        boundary = store.snapshots.boundary.look()
        for one in found:
            if one is not None and one.id >= boundary:
                counts = one.total_record_count, one.delta_record_count
                facts = one.watermark, _late_rows(store, one), schema_id_after(one)
                yield one.id, one.commit_kind, timeline.snapshot_ms(one), *counts, *facts

    return _table(
        rows(),
        snapshot_id=_INT,
        kind=_TEXT,
        committed_at=_TIME,
        total_rows=_INT,
        added_rows=_INT,
        watermark=_TIME,
        late_rows=_INT,
        schema_id=_INT,
    )


def files(store: TableStore) -> pa.Table:
    timeline = timeline_of(store)
    rows = (
        (
            *_place(store, file.bucket_id),
            store.definition.path_of(file),
            file.row_count,
            file.size_bytes,
            *((file.start, file.end) if store.kind.offsets_in_files else (None, None)),
            file.level,
            file.creation_ms and timeline.stored_ms(file.creation_ms),
        )
        for file in store.latest_files()
    )
    return _table(
        rows,
        partition=_TEXT,
        bucket=_INT,
        path=_TEXT,
        rows=_INT,
        size_bytes=_INT,
        start_offset=_INT,
        end_offset=_INT,
        level=_INT,
        committed_at=_TIME,
    )


def partitions(store: TableStore) -> pa.Table:
    grouped: dict[str, list[DataFile]] = {}
    timeline = timeline_of(store)
    for file in store.latest_files() if store.definition.schema.partition_keys else ():
        grouped.setdefault(_place(store, file.bucket_id)[0], []).append(file)
    rows = (
        (
            name,
            store.definition.partition_of(files[0].bucket_id),
            sum(file.row_count for file in files),
            len(files),
            sum(file.size_bytes for file in files),
            max((timeline.stored_ms(file.creation_ms) for file in files if file.creation_ms), default=None),
        )
        for name, files in sorted(grouped.items())
    )
    keys = store.definition.schema_of(store.definition.schema.partition_keys)
    values = pa.struct(keys) if len(keys) else pa.null()
    return _table(
        rows, partition=_TEXT, values=values, rows=_INT, files=_INT, size_bytes=_INT, updated_at=_TIME
    )


def tags(store: TableStore) -> pa.Table:
    timeline, lifetimes = timeline_of(store), TagLifetimes(store)
    rows = (
        (*facts, tag.created_ms, lifetimes.expires_ms(tag))
        for tag in read_tags(store)
        for one in [tag.snapshot]
        for facts in [(tag.name, one.id, timeline.snapshot_ms(one), one.total_record_count, one.watermark)]
    )
    return _table(
        rows,
        tag=_TEXT,
        snapshot_id=_INT,
        committed_at=_TIME,
        total_rows=_INT,
        watermark=_TIME,
        created_at=_TIME,
        expires_at=_TIME,
    )


def schemas(store: TableStore) -> pa.Table:
    store.snapshots.refresh()
    rows = (
        (schema.id, schema.time_ms, _columns(store, schema), dict(schema.options))
        for schema in map(store.schemas.get, range(store.schemas.refresh().schema.id + 1))
    )
    column = pa.struct({"id": _INT, "name": _TEXT, "type": _TEXT, "nullable": pa.bool_()})
    return _table(
        rows, schema_id=_INT, created_at=_TIME, columns=pa.list_(column), options=pa.map_(_TEXT, _TEXT)
    )


def _columns(store: TableStore, schema: TableSchema) -> list[tuple[int, str, str, bool]]:
    return [
        (schema.field_ids[field.name], field.name, type_text(field.with_nullable(True)), field.nullable)
        for field in store.schemas.definition_of(schema.id).visible
    ]


def offsets(store: TableStore) -> pa.Table:
    starts, ends = earliest_offsets(store), store.latest()[1].ends()
    rows = ((*_place(store, key), starts.get(key, 0), ends[key]) for key in sorted(ends))
    return _table(rows, partition=_TEXT, bucket=_INT, start_offset=_INT, end_offset=_INT)


def producers(store: TableStore) -> pa.Table:
    marks = store.latest()[1].producers
    rows = (
        (
            name,
            mark.snapshot_id or None,
            mark.rows,
            None if mark.marker is None else json.dumps(mark.marker),
        )
        for name, mark in sorted(marks.items())
    )
    return _table(rows, producer_id=_TEXT, snapshot_id=_INT, rows=_INT, marker=_TEXT)


def lag(store: TableStore) -> pa.Table:
    def rows() -> list[tuple[Any, ...]]:
        pins, live = read_consumer_pins(store), store.latest_files()
        return [
            (pin.consumer_id.name, *_place(store, bucket_id), *figures)
            for pin in pins
            for bucket_id, *figures in _lags(store, live, pin)
        ]

    return _table(
        iter(surviving_expiry(store, rows)),
        consumer_id=_TEXT,
        partition=_TEXT,
        bucket=_INT,
        offset=_INT,
        end_offset=_INT,
        rows_behind=_INT,
        time_behind=_DURATION,
    )


def consumers(store: TableStore) -> pa.Table:
    def rows() -> list[tuple[Any, ...]]:
        pins, live = read_consumer_pins(store), store.latest_files()
        return [_consumer_row(store, live, pin) for pin in pins]

    return _table(
        iter(surviving_expiry(store, rows)),
        consumer_id=_TEXT,
        members=_INT,
        rows_behind=_INT,
        time_behind=_DURATION,
        pin=_TEXT,
        next_snapshot=_INT,
        pinned_snapshots=_INT,
        held_bytes=_INT,
        updated_at=_TIME,
    )


def _consumer_row(store: TableStore, live: LiveFiles, pin: ConsumerPin) -> tuple[Any, ...]:
    state, pinned = pin.state, pin.pinned_snapshot
    lags = list(_lags(store, live, pin))
    unread = (file for key, offset, end, *_ in lags for file in live.holding(key, offset or 0, end))
    held_bytes = sum(file.size_bytes for file in unread) if store.kind.offsets_in_files else 0
    if pinned is not None:
        held_bytes += pinned_bytes(store, pinned, live.snapshot.id)
    return (
        pin.consumer_id.name,
        len(state.members) if state and state.has_live_members(store.runtime.now_ms()) else 0,
        sum(rows for *_, rows, _ in lags),
        max((time for *_, time in lags), default=timedelta()),
        "rows" if pinned is None else "snapshot",
        state.next_snapshot if state else pinned,
        0 if pinned is None else max(0, live.snapshot.id - pinned + 1),
        held_bytes,
        pin.updated_ms,
    )


def _lags(
    store: TableStore, live: LiveFiles, pin: ConsumerPin
) -> Iterator[tuple[BucketId, int | None, int, int, timedelta]]:
    """Each bucket's position, end, rows behind, and how long its oldest unconsumed row has waited."""
    positions, ends, now_ms = pin.offsets(store), store.state(live.snapshot).ends(), store.runtime.now_ms()
    for bucket_id, end in sorted(ends.items()):
        offset = positions.get(bucket_id, 0)
        rows = rows_behind(store, bucket_id, offset, end)
        since_ms = commit_time_of(store, live, bucket_id, offset) if rows else None
        waited = timedelta(milliseconds=max(0, now_ms - (since_ms or now_ms)))
        yield bucket_id, None if offset < 0 else offset, end, rows, waited


def _place(store: TableStore, bucket_id: BucketId) -> tuple[str, int]:
    return store.definition.partition_text(bucket_id), bucket_id.bucket


def _late_rows(store: TableStore, snapshot: Snapshot) -> int | None:
    if STATE_PROPERTY in snapshot.properties:
        with suppress(MissingFileError):
            return store.stored_state(snapshot).late_rows
    return None
