"""Checking that a table is whole."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import pyarrow as pa

from queue_tables.core.datafiles.file_reader import FileReader, Span
from queue_tables.core.groups.consumer_ids import ConsumerId, consumer_id_names
from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.manifests import net_effect
from queue_tables.core.metadata.snapshots import snapshot_path
from queue_tables.core.metadata.state import QueueState
from queue_tables.core.metadata.table_store import Log
from queue_tables.core.pins.tags import read_tag, read_tags
from queue_tables.core.read.search import surviving_expiry
from queue_tables.errors import CorruptFileError, HistoryMismatchError, MissingFileError, OffsetGoneError
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.format.snapshot import Snapshot
from queue_tables.keyed.checks import keyed_checks
from queue_tables.keyed.keyed_store import KeyedLog
from queue_tables.maintenance.references import data_paths, tagged_paths
from queue_tables.runtime import CPU_WIDTH


def find_faults(log: Log) -> list[str]:
    """Read every live row, every kept snapshot and every position. `log` must be freshly opened."""
    try:
        live, state = surviving_expiry(log, partial(_latest, log))
    except (CorruptFileError, MissingFileError) as error:
        return [str(error)]
    checks: list[Callable[[], Iterator[str]]] = [
        partial(_head_faults, log),
        partial(_unless_expired, log, live.snapshot.id, partial(_count_faults, log, live)),
        *_row_checks(log, live, state),
        partial(_history_faults, log, live.snapshot),
        partial(_tag_faults, log),
        *(partial(_position_faults, log, name) for name in consumer_id_names(log)),
    ]
    found = log.runtime.map(_faults_of, checks, CPU_WIDTH)
    return list(dict.fromkeys(fault for faults in found for fault in faults))


def _row_checks(log: Log, live: LiveFiles, state: QueueState) -> list[Callable[[], Iterator[str]]]:
    if isinstance(log, KeyedLog):
        return [
            partial(_unless_expired, log, live.snapshot.id, check) for check in keyed_checks(log, live, state)
        ]
    reader = FileReader(log, log.definition, log.definition.schema.arrow.names)
    return [
        partial(_offset_faults, log, live, state),
        *(partial(_file_faults, log, reader, file) for file in live),
    ]


def _latest(log: Log) -> tuple[LiveFiles, QueueState]:
    live = log.latest_files()
    return live, log.state(live.snapshot)


def _faults_of(check: Callable[[], Iterator[str]]) -> list[str]:
    faults: list[str] = []
    try:
        faults += check()
    except (CorruptFileError, HistoryMismatchError, MissingFileError) as error:
        faults.append(str(error))
    return faults


def _unless_expired(log: Log, snapshot_id: int, check: Callable[[], Iterator[str]]) -> Iterator[str]:
    faults = _faults_of(check)
    if faults and snapshot_id >= log.snapshots.gate.look():
        yield from faults


def _head_faults(log: Log) -> Iterator[str]:
    """A lost snapshot can make an earlier one look like the latest."""
    seen = {log.snapshots.read_hint("LATEST") or 0, *log.snapshots.stored_ids()}
    head = log.snapshots.refresh()
    for snapshot_id in sorted(one for one in seen if one > head.id):
        log.snapshots.peek(snapshot_id)  # to learn which a dropped namesake's writer left
    highest = max(seen - log.snapshots.foreign_ids, default=0)
    if highest > head.id:
        path = log.storage.describe(snapshot_path(head.id + 1))
        yield f"{path} is missing, though the table had reached snapshot {highest}."


def _count_faults(log: Log, live: LiveFiles) -> Iterator[str]:
    snapshot, rows = live.snapshot, sum(file.row_count for file in live)
    if snapshot.total_record_count != rows:
        yield f"Snapshot {snapshot.id} counts {snapshot.total_record_count} rows, but its files have {rows}."
    for entry in net_effect(log.manifests.entries(log.manifests.of(snapshot))):
        if entry.is_delete:
            yield f"Snapshot {snapshot.id} deletes {log.definition.path_of(entry.file)}, which it never added."


def _offset_faults(log: Log, live: LiveFiles, state: QueueState) -> Iterator[str]:
    if not state.has_offsets or log.definition.options.buckets < 1:
        return
    for bucket_id in sorted({*state.offsets, *live.by_bucket}):
        start, end = state.range_of(bucket_id)
        files = live.by_bucket.get(bucket_id, ())
        ranges = sorted([*((file.start, file.end) for file in files), *state.gaps_of(bucket_id)])
        edges = [(start, start), *ranges, (end, end)]
        for (_, reached), (following, _) in pairwise(edges):
            if reached != following:
                problem = "No file has" if reached < following else "There is an overlap at"
                low, high = sorted((reached, following))
                yield f"{problem} offsets {low} to {high - 1} of {_name(log, bucket_id)}."
        for file in files:
            if file.max_sequence + 1 != file.end:
                yield f"The offsets of {log.definition.path_of(file)} do not match its {file.row_count} rows."


def _file_faults(log: Log, reader: FileReader, file: DataFile) -> Iterator[str]:
    try:
        for rows in reader.read_span(Span.of([file])):
            rows.validate(full=True)
    except OffsetGoneError:
        return  # retention removed it meanwhile
    except pa.ArrowInvalid as error:
        yield f"{log.storage.describe(log.definition.path_of(file))} holds invalid data: {error}"


def _history_faults(log: Log, head: Snapshot) -> Iterator[str]:
    """Earlier snapshots must be there without a hole, with the files that they alone need."""
    stored = {file.path for file in log.storage.walk("")}
    read_manifests: set[str] = set()
    # Paimon's expiry leaves only the hint, and ours may have been cut short before writing it.
    earliest = max(1, log.snapshots.gate.look(), log.snapshots.read_hint("EARLIEST") or 0)
    for snapshot_id in range(earliest, head.id):
        check = partial(_snapshot_faults, log, snapshot_id, stored, read_manifests)
        yield from _unless_expired(log, snapshot_id, check)


def _snapshot_faults(log: Log, snapshot_id: int, stored: set[str], read_manifests: set[str]) -> Iterator[str]:
    snapshot, successor = log.snapshots.peek(snapshot_id), log.snapshots.get(snapshot_id + 1)
    if snapshot is None:
        raise MissingFileError(log.storage.describe(snapshot_path(snapshot_id)))
    log.state(snapshot)
    unread = [manifest for manifest in log.manifests.of(snapshot) if manifest.name not in read_manifests]
    log.manifests.entries(unread)
    read_manifests.update(manifest.name for manifest in unread)
    removed = [entry.file for entry in log.manifests.delta(successor) if entry.is_delete] if successor else []
    changelog = [entry.file for entry in log.manifests.changelog(snapshot)]
    for path in _missing(log, data_paths(log, [*removed, *changelog]), stored):
        yield f"{log.storage.describe(path)} is missing, and snapshot {snapshot_id} needs it."


def _tag_faults(log: Log) -> Iterator[str]:
    tags = read_tags(log)
    stored = {file.path for file in log.storage.walk("")} if tags else set()
    for tag in tags:
        if (missing := _missing(log, tagged_paths(log, tag), stored)) and read_tag(log, tag.name) == tag:
            for path in missing:
                yield f"{log.storage.describe(path)} is missing, and tag {tag.name!r} needs it."


def _missing(log: Log, needed: set[str], stored: set[str]) -> list[str]:
    """The needed paths that lead to no file. A disk that ignores case may have listed one under another folder."""
    unlisted = [path.rpartition("/") for path in sorted(needed - stored)]
    names = {folder: set(log.storage.names(folder)) for folder in {folder for folder, _, _ in unlisted}}
    return [f"{folder}/{name}" for folder, _, name in unlisted if name not in names[folder]]


def _position_faults(log: Log, name: str) -> Iterator[str]:
    consumer_id, before = ConsumerId(log, name), log.latest()[1]
    consumer_id.read_pin()
    position, after = consumer_id.read(), log.latest()[1]
    if position is None:
        return
    for bucket_id in sorted({*before.offsets, *position.offsets}):
        offset = position.offsets.get(bucket_id, 0)
        start, end = before.range_of(bucket_id).start, after.range_of(bucket_id).end
        if offset >= 0 and not start <= offset <= end:
            place = f"offset {offset} of {_name(log, bucket_id)}"
            yield f"Consumer ID {name!r} is at {place}, which has {start} to {end}."
    consumer_id.check_history(position)


def _name(log: Log, bucket_id: BucketId) -> str:
    return log.definition.folder(bucket_id).rstrip("/")
