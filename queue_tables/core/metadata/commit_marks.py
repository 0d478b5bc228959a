"""What a snapshot that was cut from the journal remembers of the commits in it.

With these marks a late reader stops at the same row as a live one did, for a time or a watermark. They also tell
whether a position belongs to this history. After a restore every writer has a new name, so a commit is in a
snapshot exactly if its writer has made that commit or a later one there.
"""

import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import msgspec

from queue_tables.core.metadata.documents import (
    bucket_text,
    decode_document,
    encode_document,
    parse_bucket_text,
)
from queue_tables.format.manifest import BucketId
from queue_tables.format.snapshot import Snapshot

CUT_PROPERTY = "queue.cut"
# Where there can be a journal, a snapshot's commit number is its id times this, and entries count on from there.
# It shares no factor with the periods of work that is done every so many commits.
COMMITS_PER_SNAPSHOT = 1_000_003

_HASHES = 2**32


class CommitMark(msgspec.Struct, frozen=True, gc=False):
    """One commit among those that share a snapshot."""

    snapshot_id: int
    number: int  # among that snapshot's commits, from 1
    writer: int  # a hash
    time_ms: int
    watermark_ms: int | None
    # The offsets that it gave. They are columns, as thousands of small objects would slow the garbage collector.
    bucket_ids: Sequence[BucketId] = ()
    starts: Sequence[int] = ()
    ends: Sequence[int] = ()

    @property
    def ranges(self) -> list[tuple[BucketId, int, int]]:
        return list(zip(self.bucket_ids, self.starts, self.ends, strict=True))

    @property
    def fingerprint(self) -> int:
        """It is above that of any snapshot, and rises with `number`."""
        return self.number * _HASHES + self.writer


class Cut(NamedTuple):
    """The property of a snapshot that was cut from the journal."""

    last_commits: Mapping[int, int]  # by the hash of each writer, the number of its last commit
    checksum: int  # of the last entry
    marks_file: str | None  # None if no commit but the first has anything to tell

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Cut | None":
        text = snapshot.properties.get(CUT_PROPERTY)
        return None if text is None else _decoded_cut(text, snapshot.id)

    @classmethod
    def last_commits_of(cls, snapshot: Snapshot) -> Mapping[int, int]:
        return cut.last_commits if (cut := cls.of(snapshot)) else {}

    @property
    def fingerprint(self) -> int:
        """That of its last commit."""
        return max(number * _HASHES + writer for writer, number in self.last_commits.items())

    def to_text(self) -> str:
        return encode_document(self._asdict()).decode()


def writer_hash(writer: str) -> int:
    return zlib.crc32(writer.encode())


def is_of_entry(fingerprint: int) -> bool:
    return fingerprint >= _HASHES


def is_among(fingerprint: int, last_commits: Mapping[int, int]) -> bool:
    number, writer = divmod(fingerprint, _HASHES)
    return number <= last_commits.get(writer, 0)


def encode_commit_marks(marks: Sequence[CommitMark]) -> bytes:
    buckets = dict.fromkeys(chain.from_iterable(mark.bucket_ids for mark in marks))
    place_of = {bucket_id: place for place, bucket_id in enumerate(buckets)}.get
    commits = [
        [
            mark.writer,
            mark.time_ms,
            mark.watermark_ms,
            list(zip(map(place_of, mark.bucket_ids), mark.starts, mark.ends, strict=True)),
        ]
        for mark in marks
    ]
    # For so many numbers, `json` would keep the GIL from the committing thread for ten milliseconds.
    return encode_document(
        msgspec.json.encode({"buckets": list(map(bucket_text, buckets)), "commits": commits})
    )


def decode_commit_marks(snapshot_id: int, data: bytes, path: str) -> list[CommitMark]:
    def build(body: dict[str, Any]) -> list[CommitMark]:
        buckets = list(map(parse_bucket_text, body["buckets"]))
        return [
            CommitMark(
                snapshot_id,
                number,
                writer,
                time_ms,
                watermark_ms,
                *zip(*[(buckets[place], start, end) for place, start, end in ranges], strict=True),
            )
            for number, (writer, time_ms, watermark_ms, ranges) in enumerate(body["commits"], 1)
        ]

    return decode_document(data, path, build)


@lru_cache(256)
def _decoded_cut(text: str, snapshot_id: int) -> Cut:
    def build(body: dict[str, Any]) -> Cut:
        last_commits = {int(writer): number for writer, number in body["last_commits"].items()}
        return Cut(last_commits, body["checksum"], body["marks_file"])

    return decode_document(text.encode(), f"snapshot/snapshot-{snapshot_id}", build)
