"""Choose one schema for several inputs, or the columns that they would add to a table.

Invariant: a column's type is inferred from its values in all the inputs, but each keeps its own way to write
numbers.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path

import numpy as np
import pyarrow as pa

from producers.files._csv.columns import bare_cells, column_names, filled_cells
from producers.files._csv.rows import Cells, CsvHeader
from producers.files._hive import HiveFolder
from producers.files._infer.guesses import CSV_TYPES, CsvGuess, JsonGuess, ScalarGuess
from producers.files._parquet.rows import ParquetInput
from producers.files._schemas import declarable, merged
from producers.parsing.errors import AmbiguityError, Notify
from producers.parsing.json_columns import keys_of
from producers.parsing.json_rows import Values
from producers.parsing.names import Names
from producers.parsing.numbers import any_match
from producers.parsing.options import ReadOptions
from producers.parsing.scalars import ScalarParser, is_number
from queue_tables import InvalidArgumentError
from queue_tables.engine import row_kinds

_VERSION = r"^\d+\.\d+0$"  # no program writes a float that way


class Inference:
    """The evidence on the types of the columns that are not in `known`, the table's schema if there is one."""

    def __init__(self, known: pa.Schema | None) -> None:
        self._known = known
        self._known_names = Names([] if known is None else [*known.names, row_kinds.KIND_COLUMN])
        self._csv: dict[str, CsvGuess] = {}
        self._unused: set[str] = set()  # columns with neither a name nor a value
        self._json: JsonGuess | None = None
        self._typed: pa.Schema | None = None
        self._null_column_types: dict[str, pa.DataType] = {}  # of Parquet columns that have only nulls
        self._types_with_values: set[tuple[str, pa.DataType]] = set()  # which need no more reading
        self._text_columns: set[str] = set()  # according to pandas
        self._hive: dict[str, list[str | None]] = {}
        self._hive_options = ReadOptions()
        self._widest = 0
        self._from_text: list[pa.Field] = []
        self._from_paths: list[pa.Field] = []
        self.has_rows = False
        self.csv_styles: dict[Path | None, dict[str, list[str]]] = {}
        self.json_styles: dict[str, list[str]] = {}

    @property
    def has_new_text_columns(self) -> bool:
        """Whether CSV or JSON has given any columns. This and the next two are valid only after `settle`."""
        return bool(self._from_text)

    @property
    def may_be_prose(self) -> bool:
        return self._widest == 1 and [field.type for field in self._from_text] == [pa.string()]

    @property
    def inferred(self) -> frozenset[str]:
        """The new columns whose types could change a later value."""
        fields = self._from_text + self._from_paths
        return frozenset(one.name for one in fields if is_number(one.type) or pa.types.is_nested(one.type))

    def observe_csv(
        self, path: Path | None, header: CsvHeader, batches: Iterator[Cells], parser: ScalarParser
    ) -> None:
        self.csv_styles[path], self._widest = parser.settled, max(self._widest, len(header.names))
        earlier, written = Names(self._csv), column_names(header)
        if repeated := [name for name, count in Counter(written).items() if count > 1]:
            raise earlier.given_twice(repeated[0], repeated[:1] * 2, header.line)
        names = {
            position: earlier.find(name) or name
            for position, name in enumerate(written)
            if self._is_new(name) and (self._known is None or header.names[position])
        }
        for position, name in names.items():
            if name not in self._csv:
                self._csv[name] = CsvGuess(name)
                self._unused |= set() if header.names[position] else {name}
        guesses = {at: self._csv[name].begin(path, header.delimiter, parser) for at, name in names.items()}
        for cells in batches if names else ():
            self.has_rows |= bool(len(cells.lines))
            for position, guess in guesses.items():
                texts = cells.columns[position]
                if guess.readings and not guess.is_confirmed_by(bare_cells(texts, parser.options)):
                    filled = filled_cells(texts, parser.options)
                    guess.observe(filled, cells.lines)
                    if filled.null_count < len(filled):
                        self._unused.discard(guess.column)

    def observe_json(self, batches: Iterator[Values], parser: ScalarParser) -> None:
        parser.settled = self.json_styles
        self._json = self._json or JsonGuess("", parser)
        for objects in batches:
            self.has_rows |= bool(objects.items)
            if self._known is not None:
                new = set(filter(self._is_new, keys_of(objects)))
                items = [{key: item[key] for key in item if key in new} for item in objects.items if new]
                objects = Values(items, objects.lines[: len(items)])
            self._json.observe(objects)

    def observe_parquet(self, file: ParquetInput) -> None:
        self.has_rows = True  # or at least types that are no guess
        self._text_columns |= file.text_columns
        fields = [field for field in file.schema if self._is_new(field.name)]
        for at, field in enumerate(fields):
            if pa.types.is_null(field.type) or (field.name, field.type) in self._types_with_values:
                continue
            if not file.has_only_nulls(field.name):
                self._types_with_values.add((field.name, field.type))
            else:
                self._null_column_types.setdefault(field.name, field.type)
                fields[at] = pa.field(field.name, pa.null())
        new = pa.schema(fields)
        self._typed = new if self._typed is None else merged(self._typed, new)

    def observe_folders(self, folders: list[HiveFolder], options: ReadOptions) -> None:
        self._hive_options = options
        for folder in folders:
            if self._is_new(folder.column):
                name = Names(self._hive).find(folder.column) or folder.column
                self._hive.setdefault(name, []).append(folder.value)

    def settle(self, notify: Notify) -> pa.Schema:
        """The known columns, and then the new ones."""
        found = []
        if used := [name for name in self._csv if name not in self._unused]:
            found.append(pa.schema((name, self._csv[name].settle(notify)) for name in used))
        if self._json and self._json.fields:
            found.append(pa.schema(list(self._json.settle(notify))))
        self._from_text = [field for schema in found for field in schema]
        found += [] if self._typed is None else [self._typed]
        new = list(declarable(pa.schema(map(self._typed_anyway, reduce(merged, found))))) if found else []
        in_files = Names(field.name for field in new)
        self._from_paths = [self._folder_field(name) for name in self._hive if in_files.find(name) is None]
        new += self._from_paths
        if self._known is not None:
            return pa.schema([*self._known, *(field.with_nullable(True) for field in new)])
        if not new:
            raise InvalidArgumentError(
                "The input has no fields to infer columns from. Create the table first."
            )
        return pa.schema(new)

    def _typed_anyway(self, field: pa.Field) -> pa.Field:
        """A column that has values in no file keeps the type that the first gave it."""
        if pa.types.is_null(field.type):
            return field.with_type(self._null_column_types.get(field.name, field.type))
        return field

    def _is_new(self, name: str) -> bool:
        return self._known_names.find(name) is None

    def _folder_field(self, name: str) -> pa.Field:
        """As for a CSV column, but stricter: programs write folders' names, and have one word for null.

        So `NA`, padded values, `3.10` and dates that fit either order stay text.
        """
        texts, options = pa.array(self._hive[name], pa.string()), self._hive_options
        may_be_typed = texts.equals(filled_cells(texts, options)) and not any_match(texts, _VERSION)
        if may_be_typed and name not in self._text_columns:
            guess = ScalarGuess("", CSV_TYPES, ScalarParser(options))
            guess.observe(texts, np.arange(len(texts)))
            with suppress(AmbiguityError):
                return pa.field(name, guess.settle(lambda _: None))
        return pa.field(name, pa.string())
