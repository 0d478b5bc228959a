"""Writing the files of one new version, at a cost that follows what has changed since the last."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from queue_tables.core.datafiles.file_opener import FileOpener
from queue_tables.core.metadata.manifests import FAN_IN
from queue_tables.core.metadata.schemas import schema_id_after
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.metadata.tiers import crowded_runs
from queue_tables.forks import import_lock
from queue_tables.format.field_ids import FIELD_ID
from queue_tables.format.manifest import DataFile
from queue_tables.format.snapshot import Snapshot
from queue_tables.keyed.records import KIND, column_numbers
from queue_tables.maintenance.iceberg.manifests import (
    DATA,
    DELETED_PATH_ID,
    DELETED_POSITION_ID,
    DELETES,
    ListedFile,
    ListedManifest,
    Listing,
    deleting_from,
    encode_entries,
    encode_list,
    entry_of,
)
from queue_tables.maintenance.iceberg.versions import IcebergVersion, MetadataFolder, Published
from queue_tables.rows.buffers import array_of

MANIFEST_FILES = 512  # at most, as a manifest is written again when one of its files goes
_POSITIONS = pa.schema(
    [
        pa.field("file_path", pa.string(), nullable=False, metadata={FIELD_ID: str(DELETED_PATH_ID)}),
        pa.field("pos", pa.int64(), nullable=False, metadata={FIELD_ID: str(DELETED_POSITION_ID)}),
    ]
)


class VersionWriter:
    """The maker of the manifests for the version after `base`. It holds them in `unwritten`."""

    def __init__(self, store: TableStore, folder: MetadataFolder, base: IcebergVersion) -> None:
        self._store, self._folder, self._storage = store, folder, store.storage
        self._version = base.version + 1
        manifests = folder.manifests(base, base.history[-1:])
        self._earlier = list(zip(manifests, folder.listings(base, manifests), strict=True))
        self.known_paths = set[str]().union(*(listing for _, listing in self._earlier))
        self.unwritten: dict[str, bytes] = {}

    def add(self, snapshot: Snapshot, files: Sequence[DataFile], live_in: int, now_ms: int) -> Published:
        """Describe a snapshot whose rows are in these files."""
        by_path = {self._store.definition.path_of(file): file for file in files}
        with_deletes = {path: file for path, file in by_path.items() if file.delete_row_count}
        manifests = self._manifests(snapshot, DATA, by_path) + self._manifests(
            snapshot, DELETES, with_deletes
        )
        path = self._hold(encode_list(self._storage.address(), snapshot.id, manifests), ".avro")
        schema_id = schema_id_after(snapshot)
        return Published(
            snapshot.id, snapshot.fingerprint, schema_id, snapshot.time_ms, now_ms, path, live_in
        )

    def _manifests(
        self, snapshot: Snapshot, content: int, files: Mapping[str, DataFile]
    ) -> list[ListedManifest]:
        """A manifest stays if all its files do. Small ones are merged in tiers."""
        parts: list[tuple[ListedManifest | None, Listing]] = []
        for manifest, listing in self._earlier:
            if manifest.content == content and listing.keys() <= files.keys():
                parts.append((manifest, listing))
            elif manifest.content == content and not listing.keys().isdisjoint(files.keys()):
                parts.append((None, {path: one for path, one in listing.items() if path in files}))
        if new := sorted(files.keys() - set[str]().union(*(listing for _, listing in parts))):
            parts.append((None, {path: self._listed(content, path, files[path]) for path in new}))
        full = [part for part in parts if len(part[1]) > MANIFEST_FILES // 2]
        small = [part for part in parts if len(part[1]) <= MANIFEST_FILES // 2]
        for run in reversed(list(crowded_runs([len(listing) for _, listing in small], FAN_IN))):
            joined = {path: one for index in run for path, one in small[index][1].items()}
            small[run.start : run.stop] = [(None, joined)]
        return [
            one
            for kept, listing in (*full, *small)
            for one in ([kept] if kept else self._written(snapshot, content, listing, files))
        ]

    def _written(
        self, snapshot: Snapshot, content: int, listing: Listing, files: Mapping[str, DataFile]
    ) -> list[ListedManifest]:
        schemas, paths, manifests = self._store.schemas, list(listing), []
        definition = schemas.definition_of(schema_id_after(snapshot))
        for start in range(0, len(paths), MANIFEST_FILES):
            chunk = paths[start : start + MANIFEST_FILES]
            entries = (
                entry_of(
                    self._storage, listing[path], files[path], schemas.get(files[path].schema_id), content
                )
                | (deleting_from(self._storage.address(path)) if content == DELETES else {})
                for path in chunk
            )
            data = encode_entries(definition, content, snapshot.id, entries)
            counts = len(chunk), sum(listing[path].row_count for path in chunk)
            manifests.append(
                ListedManifest(self._hold(data, ".avro"), len(data), content, snapshot.id, *counts)
            )
        return manifests

    def _listed(self, content: int, path: str, file: DataFile) -> ListedFile:
        """A merged file can keep tombstones, for late records. A file of deletes then hides them."""
        if content == DATA:
            return ListedFile(path, file.size_bytes, file.row_count)
        with FileOpener(self._store.storage, self._store.definition).opened(file) as opened:
            positions = np.flatnonzero(column_numbers(opened.read([KIND.name]), KIND) & 1)
        address, sink = self._storage.address(path), pa.BufferOutputStream()
        with import_lock:  # Arrow loads pandas for this
            location = pa.scalar(address)
        with pq.ParquetWriter(sink, _POSITIONS, compression="zstd", store_schema=False) as writer:
            for part in np.array_split(positions, 1 + len(positions) // 2**17):
                columns = [pa.repeat(location, len(part)), array_of(part, pa.int64())]
                writer.write_table(pa.Table.from_arrays(columns, schema=_POSITIONS))
        data = bytes(sink.getvalue())
        return ListedFile(self._hold(data, ".parquet"), len(data), len(positions))

    def _hold(self, data: bytes, suffix: str) -> str:
        self.unwritten[path := self._folder.new_path(self._version, data, suffix)] = data
        return path
