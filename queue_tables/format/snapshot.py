"""Paimon's snapshot file."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from queue_tables.errors import CorruptFileError

CommitKind = Literal["APPEND", "COMPACT", "OVERWRITE", "ANALYZE"]
_NO_WATERMARK = -(2**63)
_BATCH_IDENTIFIER = 2**63 - 1  # Paimon's, for a commit that is not part of a stream


class Snapshot(NamedTuple):
    """One commit: the manifest lists that give the table's files as of then."""

    id: int
    schema_id: int = 0
    base_manifest_list: str = ""
    delta_manifest_list: str = ""
    commit_user: str = ""
    commit_identifier: int = 0
    commit_kind: CommitKind = "APPEND"
    time_ms: int = 0
    total_record_count: int = 0
    delta_record_count: int = 0
    watermark: int | None = None
    changelog_manifest_list: str | None = None
    changelog_record_count: int | None = None
    index_manifest: str | None = None
    statistics: str | None = None  # the file that Paimon's ANALYZE wrote
    properties: Mapping[str, str] = {}

    @property
    def manifest_lists(self) -> tuple[str, ...]:
        """The lists that give the table's files, in the order to replay them."""
        return (self.base_manifest_list, self.delta_manifest_list) if self.id else ()

    @property
    def fingerprint(self) -> int:
        """A number, never 0, that tells this commit from another with the same id. The list's name is random."""
        return zlib.crc32(self.delta_manifest_list.encode(errors="replace")) or 1

    def to_json(self) -> bytes:
        document = {key: getattr(self, name) for name, (key, _) in _FIELDS.items()}
        present = {key: value for key, value in document.items() if value is not None}
        return json.dumps({"version": 3, **present}, separators=(",", ":")).encode()

    @classmethod
    def from_json(cls, data: bytes, path: str) -> "Snapshot":
        try:
            document = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise CorruptFileError(path, f"it is not valid JSON ({error})") from error
        if not isinstance(document, dict):
            raise CorruptFileError(path, "it is not a JSON object")
        values: dict[str, Any] = {}
        for name, (key, kind) in _FIELDS.items():
            value = document.get(key)
            if isinstance(value, kind):
                values[name] = value
            elif value is not None or name in _REQUIRED:
                raise CorruptFileError(path, f"its field {key!r} is {value!r}")
        if values.get("watermark") == _NO_WATERMARK:
            del values["watermark"]
        if values.get("commit_identifier") == _BATCH_IDENTIFIER:
            # Some such commits copy another snapshot's properties, and ours hold only where we wrote them.
            values.pop("properties", None)
        return cls(**values)


_FIELDS: dict[str, tuple[str, type]] = {
    "id": ("id", int),
    "schema_id": ("schemaId", int),
    "base_manifest_list": ("baseManifestList", str),
    "delta_manifest_list": ("deltaManifestList", str),
    "commit_user": ("commitUser", str),
    "commit_identifier": ("commitIdentifier", int),
    "commit_kind": ("commitKind", str),
    "time_ms": ("timeMillis", int),
    "total_record_count": ("totalRecordCount", int),
    "delta_record_count": ("deltaRecordCount", int),
    "watermark": ("watermark", int),
    "changelog_manifest_list": ("changelogManifestList", str),
    "changelog_record_count": ("changelogRecordCount", int),
    "index_manifest": ("indexManifest", str),
    "statistics": ("statistics", str),
    "properties": ("properties", dict),
}
_REQUIRED = ("id", "base_manifest_list", "delta_manifest_list")

# Stands for a table before its first commit, so that callers need no special case.
NO_SNAPSHOT = Snapshot(id=0)
