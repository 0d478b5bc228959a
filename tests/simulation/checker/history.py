"""A table's true line of snapshots, and the files that each needs. It knows nothing of what rows mean.

A snapshot is genuine if it is the first to appear under the id after the head. Any other is a stray.
"""

import json
from dataclasses import dataclass

from queue_tables.format.index_manifest import decode_index_manifest
from queue_tables.format.manifest import decode_manifest, decode_manifest_list
from queue_tables.format.schema import TableSchema
from queue_tables.format.snapshot import NO_SNAPSHOT, Snapshot
from tests.simulation.checker.rows import rows_in
from tests.simulation.checker.violation import require


@dataclass(frozen=True)
class Version:
    snapshot: Snapshot
    process: object  # that committed it
    schema: TableSchema  # in force once it exists
    files: dict  # the live data files by path
    changelog: list
    table_paths: frozenset  # everything that a tag on it needs
    paths: frozenset  # those, its changelog and its own file


class History:
    def __init__(self, definition, peek):
        self.definition, self.peek = definition, peek
        self.versions = [
            Version(NO_SNAPSHOT, None, definition.schema, {}, [], frozenset(), frozenset())
        ]  # by snapshot id
        self.contents = {}
        self.rollbacks = {}  # by process, the snapshot that it is rolling back to
        self.has_reset_watermark = False
        self.passes_on_resets = lambda: False  # for a transform's output, whether its input has had one
        self._decoded = {}
        self._revealed_id = 0

    @property
    def head(self):
        return self.versions[-1].snapshot

    @property
    def revealed_id(self):
        """The newest snapshot that a user has been told of, or has seen something from."""
        return self._revealed_id

    def reveal(self, snapshot_id):
        require(snapshot_id <= self.head.id, "A reported snapshot exists", snapshot_id)
        self._revealed_id = max(self._revealed_id, snapshot_id)

    def schemas_since(self, snapshot_id):
        return list({one.schema.id: one.schema for one in self.versions[snapshot_id:]}.values())

    def rollback_target(self, version):
        return self.rollbacks.get(version.process)

    def has_lost_files(self, snapshot_id):
        return any(self.peek(path) is None for path in self.versions[snapshot_id].files)

    def rows_in(self, file):
        def decode(data, path):
            rows = rows_in(data, self.schemas_since(0)[file.schema_id])
            require(len(rows) == file.row_count, "A manifest counts a file's rows", path)
            return rows

        return self._decode(self.definition.path_of(file), decode)

    def extend(self, path, data, process):
        """The new version, or None for a stray."""
        snapshot, before = Snapshot.from_json(data, path), self.head
        if snapshot.id <= before.id:
            return None
        require(snapshot.id == before.id + 1, "Snapshot ids have no hole", snapshot.id, before.id)
        if (snapshot.watermark or 0) < (before.watermark or 0):
            require(
                snapshot.time_ms < before.time_ms or self.passes_on_resets(),
                "A watermark goes back only with the clock",
                snapshot.id,
            )
            self.has_reset_watermark = True
        metadata, entries = self._listed(snapshot.manifest_lists)
        files = self._live_files(entries)
        table_paths = frozenset({*metadata, *files, *_side_files(snapshot), *self._index_paths(snapshot)})
        metadata, entries = self._listed(filter(None, [snapshot.changelog_manifest_list]))
        changelog = [entry.file for entry in entries]
        paths = table_paths.union([path], metadata, map(self.definition.path_of, changelog))
        announced = snapshot.properties.get("queue.next-schema")
        schema = TableSchema.from_json(announced.encode(), path) if announced else self.versions[-1].schema
        self.contents.pop(path, None)  # a power cut may have taken an earlier one
        for needed in sorted(paths):
            self._content(needed)
        self.versions.append(Version(snapshot, process, schema, files, changelog, table_paths, paths))
        return self.versions[-1]

    def check_deletion(self, path, first_kept_id):
        for version in self.versions[min(first_kept_id, self.head.id) :]:
            require(path not in version.paths, "A kept snapshot keeps its files", version.snapshot.id, path)

    def after_power_cut(self, first_kept_id):
        """Forget the snapshots that were lost, which nobody may have heard of. True if there were any."""
        count = len(self.versions)
        while self.head.id and self.peek(f"snapshot/snapshot-{self.head.id}") is None:
            require(self.head.id > self._revealed_id, "What a user was given is durable", self.head.id)
            self.versions.pop()
        for version in self.versions[min(first_kept_id, self.head.id) :]:
            for path in sorted(version.paths):
                require(self.peek(path) == self.contents[path], "A snapshot's files are durable", path)
        return len(self.versions) < count

    def first_with_watermark(self, watermark_ms):
        reaching = (one.snapshot.id for one in self.versions if (one.snapshot.watermark or 0) >= watermark_ms)
        snapshot_id = next(reaching, None)
        require(snapshot_id is not None, "A reported watermark has been stored", watermark_ms)
        return snapshot_id

    def _listed(self, list_names):
        """The paths of some manifest lists and their manifests, and the entries."""
        lists = [f"manifest/{name}" for name in list_names]
        manifests = [
            f"manifest/{one.name}" for name in lists for one in self._decode(name, decode_manifest_list)
        ]
        return lists + manifests, [entry for one in manifests for entry in self._decode(one, decode_manifest)]

    def _live_files(self, entries):
        files = {}
        for entry in entries:
            identity = entry.file.identity
            require(
                (identity in files) == entry.is_delete, "A file is added once, then deleted once", identity
            )
            if entry.is_delete:
                del files[identity]
            else:
                files[identity] = entry.file
        by_path = {self.definition.path_of(file): file for file in files.values()}
        require(len(by_path) == len(files), "A file is on one level")
        return by_path

    def _index_paths(self, snapshot):
        if snapshot.index_manifest is None:
            return []
        path = f"manifest/{snapshot.index_manifest}"
        return [path, *(file.path for file in self._decode(path, decode_index_manifest))]

    def _decode(self, path, decode):
        if path not in self._decoded:
            self._decoded[path] = decode(self._content(path), path)
        return self._decoded[path]

    def _content(self, path):
        data = self.peek(path)
        require(data is not None, "A new snapshot's files exist", path)
        require(self.contents.setdefault(path, data) == data, "A file never changes", path)
        return data


def _side_files(snapshot):
    name = json.loads(snapshot.properties["queue.state"])["body"].get("side_file")
    return [f"queue/state/{name}"] if name else []
