"""One version of a table's columns, keys and options: the file `schema/schema-<id>`.

A schema file never changes. Data files name the version that they were written under.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa

from queue_tables.errors import CorruptFileError, UnsupportedFeatureError
from queue_tables.forks import cached_property
from queue_tables.format.types import Column, column_from_arrow, columns_from_json

_VERSION = 3
_MEMBERS = (
    "version",
    "id",
    "fields",
    "highestFieldId",
    "partitionKeys",
    "primaryKeys",
    "options",
    "comment",
    "timeMillis",
)


@dataclass(frozen=True)
class TableSchema:
    """One version of a table's columns, keys and options. Its `id` counts up from 0."""

    id: int
    columns: tuple[Column, ...]
    highest_field_id: int
    partition_keys: tuple[str, ...]
    primary_keys: tuple[str, ...]
    options: Mapping[str, str]
    time_ms: int
    comment: str | None = None
    other_members: Mapping[str, Any] = field(
        default_factory=dict
    )  # unknown to us, and kept in later versions

    @classmethod
    def first(
        cls,
        arrow_schema: pa.Schema,
        *,
        partition_keys: Sequence[str],
        primary_keys: Sequence[str],
        options: Mapping[str, str],
        time_ms: int,
    ) -> Self:
        """Version 0 of a new table, whose types have been through `declare_schema`."""
        ids = itertools.count()
        columns = tuple(column_from_arrow(one, ids) for one in arrow_schema)
        return cls(
            0, columns, next(ids) - 1, tuple(partition_keys), tuple(primary_keys), dict(options), time_ms
        )

    @classmethod
    def from_json(cls, data: bytes, path: str) -> Self:
        try:
            return cls._from_document(json.loads(data))
        except (ValueError, RecursionError) as error:
            raise CorruptFileError(path, f"it is not a Paimon schema ({error})") from error

    @classmethod
    def _from_document(cls, document: Any) -> Self:
        if not isinstance(document, dict):
            raise ValueError("it holds no JSON object")
        options = _options(document)
        columns = columns_from_json(document.get("fields"))
        return cls(
            id=_member(document, "id", int),
            columns=columns,
            highest_field_id=_member(document, "highestFieldId", int),
            partition_keys=_keys(document, "partitionKeys", columns),
            primary_keys=_keys(document, "primaryKeys", columns),
            options=options,
            time_ms=_member(document, "timeMillis", int, 0),
            comment=_member(document, "comment", str, "") or None,
            other_members={key: document[key] for key in document if key not in _MEMBERS},
        )

    def to_json(self) -> bytes:
        document = {
            "version": _VERSION,
            "id": self.id,
            "fields": [column.to_json() for column in self.columns],
            "highestFieldId": self.highest_field_id,
            "partitionKeys": self.partition_keys,
            "primaryKeys": self.primary_keys,
            "options": dict(self.options),
            **({} if self.comment is None else {"comment": self.comment}),
            "timeMillis": self.time_ms,
            **self.other_members,
        }
        return json.dumps(document, indent=2).encode()

    @cached_property
    def arrow(self) -> pa.Schema:
        return pa.schema([column.arrow for column in self.columns])

    @cached_property
    def field_ids(self) -> dict[str, int]:
        return {column.name: column.id for column in self.columns}

    @cached_property
    def columns_by_id(self) -> dict[int, Column]:
        return {column.id: column for column in self.columns}


def _member(document: dict[str, Any], key: str, kind: type, default: Any = None) -> Any:
    value = default if document.get(key) is None else document[key]
    if type(value) is not kind:
        raise ValueError(f"`{key}` is missing or has the wrong type")
    return value


def _keys(document: dict[str, Any], key: str, columns: Sequence[Column]) -> tuple[str, ...]:
    keys, names = tuple(_member(document, key, list, [])), [column.name for column in columns]
    if any(name not in names for name in keys):
        raise ValueError(f"`{key}` names a column that does not exist")
    return keys


def _options(document: dict[str, Any]) -> dict[str, str]:
    """The options, with the defaults spelled out that were different when the file was written."""
    version = _member(document, "version", int, 1)
    if version > _VERSION:
        raise UnsupportedFeatureError(
            f"The table's schema has format version {version}, and {_VERSION} is the newest that this "
            "release reads. Upgrade queue-tables."
        )
    options: dict[str, str] = _member(document, "options", dict, {})
    if not all(isinstance(value, str) for value in options.values()):
        raise ValueError("an option's value is not a string")
    if version <= 1:
        options.setdefault("bucket", "1")
    if version <= 2:
        options.setdefault("file.format", "orc")
    return options
