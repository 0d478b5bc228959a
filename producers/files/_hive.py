"""The columns that a file keeps in its path, in Hive-style folders such as `day=mon/`.

Invariant: each such value is stored in its column, or the file is refused with the column's name.
"""

import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from producers.files._csv.columns import filled_cells
from producers.files._schemas import declarable
from producers.parsing.errors import LineError, shown
from producers.parsing.names import Names
from producers.parsing.options import ReadOptions
from producers.parsing.scalars import ScalarParser, is_datetime, is_number, is_text
from queue_tables import InvalidArgumentError

_NULL = "__HIVE_DEFAULT_PARTITION__"
_TO_IGNORE = "To ignore the folders' names, pass --no-hive-partitioning."


class HiveFolder(NamedTuple):
    """A folder such as `day=mon` in a file's path."""

    name: str
    column: str
    value: str | None

    def refusal(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"Column {self.column!r} in the folder {self.name!r} {problem} {_TO_IGNORE}"
        )


def hive_folders(path: Path, options: ReadOptions) -> list[HiveFolder]:
    """Those in the file's absolute path, the outermost first."""
    if not options.hive_partitioning:
        return []
    folders = []
    for name in Path(os.path.abspath(path)).parent.parts:
        key, sign, value = name.partition("=")
        if key and sign:
            try:
                column, text = (unquote_to_bytes(os.fsencode(one)).decode() for one in (key, value))
            except UnicodeDecodeError:
                raise HiveFolder(name, key, value).refusal("is not UTF-8. Rename the folder.") from None
            folders.append(HiveFolder(name, column, None if text in (_NULL, *options.null) else text))
    return folders


class HiveColumns:
    """The folders' values, to be put into batches of `schema`. A file that has such a column too must agree."""

    def __init__(self, folders: list[HiveFolder], schema: pa.Schema, parser: ScalarParser) -> None:
        self._schema, self._parser = schema, parser
        self._columns: list[tuple[HiveFolder, pa.Field, pa.Scalar | None]] = []
        names = Names(schema.names)
        for folder in folders:
            if (name := names.find(folder.column)) is None:
                raise folder.refusal("is not in the table. Add it with --add-columns.")
            field = next(field for field in schema if field.name == name)
            self._columns.append((folder, field, self._parsed(folder, field)))
        self.names = frozenset(field.name for _, field, _ in self._columns)
        # What the file itself is read into, which may lack these columns.
        self.file_schema = pa.schema(
            (field.with_nullable(True) if field.name in self.names else field for field in schema),
            schema.metadata,
        )

    def fill(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """`batch` has the schema's columns in order, but may lack the last ones if folders give them."""
        if not self._columns:
            return batch
        columns = batch.columns + [
            pa.nulls(len(batch), field.type) for field in list(self._schema)[batch.num_columns :]
        ]
        for folder, field, value in self._columns:
            position = self._schema.names.index(field.name)
            own = columns[position]
            if value is None:
                if own.null_count and folder.value is not None:
                    raise folder.refusal(f"is {field.type}, which a folder's name cannot give.")
            elif value.is_valid:
                columns[position] = _filled(own, value, folder)
            elif own.null_count and not field.nullable:
                raise folder.refusal("has no value, but the table requires one.")
        return pa.RecordBatch.from_arrays(columns, schema=self._schema)

    def _parsed(self, folder: HiveFolder, field: pa.Field) -> pa.Scalar | None:
        """None for a type such as bytes, which each program writes into a path in its own way."""
        type_, texts = declarable(pa.schema([field]))[0].type, pa.array([folder.value], pa.string())
        if is_number(type_) or is_datetime(type_) or pa.types.is_boolean(type_) or pa.types.is_time(type_):
            texts = filled_cells(texts, self._parser.options)
        elif not is_text(type_):
            return None
        try:
            return self._parser.parse(texts, type_, field.name, np.arange(1))[0]
        except LineError as error:
            raise folder.refusal(error.fault) from None


def _filled(own: pa.Array, value: pa.Scalar, folder: HiveFolder) -> pa.Array:
    if own.null_count < len(own):
        # Compared as text, so that NaN equals itself.
        texts = own.cast(value.type).unique().cast(pa.string())
        if len(others := texts.filter(pc.not_equal(texts, value.cast(pa.string())))):
            raise folder.refusal(f"has another value in the file: {shown(others[0].as_py())}.")
    return pa.repeat(value, len(own)).cast(own.type) if own.null_count else own
