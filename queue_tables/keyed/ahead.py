"""Numbering a commit's records ahead of it, in other processes, so that the commit only checks and lists files.

Invariant: work done ahead is used only on the terms on which a commit reuses its own earlier attempt. Where
another writer has overtaken it, the commit numbers that bucket again from the staged files.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from queue_tables.core.metadata.table_store import TableStore
from queue_tables.format.manifest import BucketId, DataFile
from queue_tables.keyed.numbering import Base, Numbered, number_records
from queue_tables.keyed.record_reader import RecordReader

_NUMBERS_PER_PLACE = 2**26  # a place with more records in one bucket is numbered again by the commit


class Attempt(NamedTuple):
    """A bucket's numbered files, and the sequence numbers of the parent that they were made for."""

    target: BucketId
    parent_sequences: Mapping[BucketId, int]
    numbered: Numbered


def needs_whole_buckets(store: TableStore) -> bool:
    """Whether a bucket's new records can be numbered only all together, as they depend on the older ones."""
    return store.definition.looks_up_on_write or store.definition.is_dynamic


def number_ahead(store: TableStore, files: Sequence[DataFile], place: int = 0) -> Attempt:
    """Number one bucket's staged files as a commit would now, above those of any lower `place`."""
    (head, state), target, reader = store.latest(), files[0].bucket_id, RecordReader(store)
    headroom, sequences = (place + 1) * _NUMBERS_PER_PLACE, state.next_sequences()
    if needs_whole_buckets(store):
        sequences = {key: number for key, number in sequences.items() if key.partition == target.partition}
        base = Base(store.files(head).by_bucket, sequences, store.manifests.index_files(head), headroom)
    else:  # above every bucket's numbers, as that is where an overwrite goes on
        sequences = {target: max(sequences.values(), default=0)}
        base = Base({}, sequences, (), headroom, is_known=False)
    streams = [reader.read_run([file]) for file in files]
    numbered = number_records(store, target, streams, base, lambda: None, is_small=False)
    store.storage.write_all(numbered.unwritten)
    return Attempt(target, sequences, replace(numbered, index=None, unwritten={}))
