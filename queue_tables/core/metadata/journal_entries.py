"""The journal's entries, as values and as files.

A file is one line with a document, padded to a multiple of eight bytes, and then the commit's rows as an Arrow
stream, bucket after bucket. The rows that it parks follow as a second stream. The document has the checksum of
both, so its own stands for the whole entry.

Every client holds up to a thousand entries for seconds. Objects that the garbage collector tracks for so long bring
on full collections, which stop the user's whole process. So an entry is made of as few of those as can be.
"""

import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from operator import add
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa

from queue_tables.core.metadata.commit_marks import COMMITS_PER_SNAPSHOT, CommitMark, writer_hash
from queue_tables.core.metadata.documents import (
    bucket_text,
    decode_document,
    encode_document,
    parse_bucket_text,
)
from queue_tables.core.metadata.state import OffsetRange, StateChanges, TransactionTicket
from queue_tables.errors import CorruptFileError
from queue_tables.format.inline_rows import InlineRows, RowBlock
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.format.snapshot import Snapshot
from queue_tables.format.statistics import EMPTY_STATS

JOURNAL_FOLDER = "queue/journal"
OPENING_BYTES = 32  # the start of an entry's file, which has its checksum


class Slot(NamedTuple):
    """An entry's place: the snapshot that will hold its commit, and its number among that snapshot's, from 1."""

    snapshot_id: int
    number: int

    @classmethod
    def after(cls, commit_number: int) -> "Slot":
        done, number = divmod(commit_number, COMMITS_PER_SNAPSHOT)
        return cls(done + 1, number + 1)

    @classmethod
    def from_name(cls, name: str) -> "Slot | None":
        snapshot_id, _, number = name.partition("-")
        return cls(int(snapshot_id), int(number)) if snapshot_id.isdecimal() and number.isdecimal() else None

    @property
    def name(self) -> str:
        return f"{self.snapshot_id}-{self.number}"


class ParkedBlock(NamedTuple):
    """The rows that an entry adds to a run of parked rows."""

    key: str
    schema_id: int
    rows: RowBlock


class TransactionNote(NamedTuple):
    """What an entry says of Kafka's transactions. `open_transactions.py` explains them."""

    ticket: TransactionTicket | None = None  # of the one that its rows belong to
    verdicts: Mapping[str, bool] = {}  # by token: True for a commit
    wanted_until_ms: int = 0
    watermarks: Mapping[str, int] = {}  # by source: what its rows report if they are committed


class EntryFiles(Sequence[DataFile]):
    """A stored entry's rows, as an inline file for each bucket. Those are made when first asked for."""

    __slots__ = ("_files", "_layout", "block", "mark")

    def __init__(self, mark: CommitMark, stream: pa.Buffer, rows: Mapping[str, Any], path: str) -> None:
        self.mark, self.block = mark, RowBlock(None, stream, path, sum(mark.ends) - sum(mark.starts))
        self._layout = rows["name"], len(stream), rows["schema_id"], rows["total_buckets"]
        self._files: tuple[DataFile, ...] | None = None

    def __len__(self) -> int:
        return len(self.mark.bucket_ids)

    def __getitem__(self, index: Any) -> Any:
        return self._listed()[index]

    def __iter__(self) -> Iterator[DataFile]:
        return iter(self._listed())

    def _listed(self) -> tuple[DataFile, ...]:
        if self._files is None:
            mark, (prefix, size_bytes, schema_id, buckets) = self.mark, self._layout
            name = f"{prefix}-{mark.snapshot_id}-{mark.number}"
            counts = [(bucket_id, end - start) for bucket_id, start, end in mark.ranges]
            self._files = tuple(
                block_files(
                    self.block, name, counts, size_bytes, schema_id, buckets, mark.starts, mark.time_ms
                )
            )
        return self._files


class EntryContent(msgspec.Struct, frozen=True, gc=False):
    """What a writer puts into an entry. With only the first four fields, it is a seal."""

    writer: str
    sequence: int
    time_ms: int
    watermark_ms: int | None
    is_last: bool = True  # of its snapshot, which can then be cut
    changes: StateChanges = StateChanges()
    files: Sequence[DataFile] = ()  # with their offsets, and their rows inline in one block
    barrier: Snapshot | None = None  # the snapshot that this entry alone makes
    parked: ParkedBlock | None = None
    transactions: TransactionNote | None = None


class JournalEntry(msgspec.Struct, frozen=True, gc=False):
    """An entry as it is stored. Its content's changes lack the offsets; `changes_of` gives them all."""

    slot: Slot
    content: EntryContent
    mark: CommitMark
    previous: int  # the checksum of the entry before, or else the fingerprint of the snapshot before
    checksum: int
    opening: bytes
    size_bytes: int
    offsets: Mapping[BucketId, tuple[int, int]]  # the state's


def changes_of(entries: Sequence[JournalEntry]) -> StateChanges:
    """What these entries change in the state, one after the other."""
    edits: dict[tuple[str, Any], Any] = {}
    counters: dict[str, int] = {}
    offsets: dict[BucketId, tuple[int, int]] = {}
    for entry in entries:
        offsets.update(entry.offsets)
        edits.update(entry.content.changes.entries)
        counters.update(entry.content.changes.counters)
    moved = {("offsets", bucket_id): OffsetRange(*both) for bucket_id, both in offsets.items()}
    return StateChanges(moved | edits, counters)


def encode_entry(slot: Slot, previous: int, content: EntryContent) -> tuple[JournalEntry, bytes]:
    """The entry refers to the bytes and not to the given rows, whose memory may be a user's."""
    body: dict[str, Any] = {
        "slot": slot,
        "previous": previous,
        "writer": [content.writer, content.sequence],
        "time_ms": content.time_ms,
        "watermark_ms": content.watermark_ms,
        "is_last": content.is_last,
        "state": content.changes.to_json(),
    }
    stream: Any = b""
    if content.transactions is not None:
        body["transactions"] = content.transactions
    if content.barrier is not None:
        body["snapshot"] = content.barrier.to_json().decode()
    if content.files and (first := content.files[0]).inline is not None:
        stream = first.inline.block.encoded()
        body["rows"] = {
            "crc32": zlib.crc32(stream),
            "name": first.name,
            "schema_id": first.schema_id,
            "total_buckets": first.total_buckets,
            "buckets": [
                (bucket_text(one.bucket_id), one.min_sequence, one.row_count) for one in content.files
            ],
        }
    parked: Any = b""
    if content.parked is not None:
        key, schema_id, parked = content.parked.key, content.parked.schema_id, content.parked.rows.encoded()
        body["parked"] = {
            "crc32": zlib.crc32(parked),
            "key": key,
            "schema_id": schema_id,
            "bytes": len(parked),
        }
    header = encode_document(body)
    data = b"".join([header, b"\n" * _padding(len(header)), stream, parked])
    return _entry(slot, body, header, data, slot.name), data


def decode_entry(slot: Slot, data: bytes, path: str) -> JournalEntry:
    header = data[: data.find(b"\n")]

    def build(body: dict[str, Any]) -> JournalEntry:
        (start, end), view = _bounds_of_rows(body, header, data), memoryview(data)
        found = zlib.crc32(view[start:end]), zlib.crc32(view[end:])
        stored = tuple(body[key]["crc32"] if key in body else 0 for key in ("rows", "parked"))
        if found != stored or data[len(header) : start] != b"\n" * _padding(len(header)):
            raise CorruptFileError(path, "its checksum is wrong")
        if tuple(body["slot"]) != slot:
            raise CorruptFileError(path, f"it holds entry {Slot(*body['slot']).name}")
        return _entry(slot, body, header, data, path)

    return decode_document(header, path, build)


def _entry(slot: Slot, body: dict[str, Any], header: bytes, data: bytes, path: str) -> JournalEntry:
    (writer, sequence), time_ms, watermark_ms = body["writer"], body["time_ms"], body["watermark_ms"]
    (start, end), whole = _bounds_of_rows(body, header, data), pa.py_buffer(data)
    ranges: tuple[Any, ...] = ()
    numbers = [sequence, time_ms, watermark_ms or 0, body["previous"]]
    if rows := body.get("rows"):
        texts, starts, counts = zip(*rows["buckets"], strict=True)
        if min(array("q", starts)) < 0 or min(array("i", counts)) < 1:
            raise ValueError("a bucket has no rows, or a negative offset")
        ranges = tuple(map(parse_bucket_text, texts)), starts, tuple(map(add, starts, counts))
        numbers += rows["schema_id"], rows["total_buckets"]
    mark = CommitMark(*slot, writer_hash(writer), time_ms, watermark_ms, *ranges)
    if parked := body.get("parked"):
        parked = ParkedBlock(parked["key"], parked["schema_id"], RowBlock(None, whole.slice(end), path))
    stored = body["state"].pop("offsets", {})
    offsets = {parse_bucket_text(text): (first, after) for text, (first, after) in stored.items()}
    array("q", [*numbers, *chain.from_iterable(offsets.values())])  # it takes only whole numbers of 64 bits
    content = EntryContent(
        writer,
        sequence,
        time_ms,
        watermark_ms,
        body["is_last"],
        StateChanges.from_json(body["state"]),
        EntryFiles(mark, whole.slice(start, end - start), rows, path) if rows else (),
        Snapshot.from_json(body["snapshot"].encode(), path) if "snapshot" in body else None,
        parked,
        msgspec.convert(body["transactions"], TransactionNote) if "transactions" in body else None,
    )
    checksum, opening = zlib.crc32(header), data[:OPENING_BYTES]
    return JournalEntry(slot, content, mark, body["previous"], checksum, opening, len(data), offsets)


def block_files(
    block: RowBlock,
    name: str,
    counts: Sequence[tuple[BucketId, int]],
    size_bytes: int,
    schema_id: int,
    total_buckets: int,
    starts: Sequence[int] | None = None,
    time_ms: int | None = None,
) -> list[DataFile]:
    """An inline file for each bucket's part of a block."""
    files, first_row, row_count = [], 0, sum([count for _, count in counts])
    for (bucket_id, count), start in zip(counts, starts or repeat(0), strict=False):
        own = bucket_id, total_buckets, name, size_bytes * count // row_count, count, schema_id, EMPTY_STATS
        inline = InlineRows(block, first_row, count)
        files.append(DataFile(*own, start, start + count - 1, time_ms, stats_columns=(), inline=inline))
        first_row += count
    return files


def _padding(header_bytes: int) -> int:
    return 8 - header_bytes % 8


def _bounds_of_rows(body: Mapping[str, Any], header: bytes, data: bytes) -> tuple[int, int]:
    """Where the rows with offsets begin and end. The parked ones follow them."""
    return len(header) + _padding(len(header)), len(data) - (
        body["parked"]["bytes"] if "parked" in body else 0
    )
