"""Choose one schema for several inputs, or the columns that they would add to a table.

Invariant: a column's type is inferred from its values in all the inputs, as if they were one.
"""

from collections import Counter
from collections.abc import Iterator

import pyarrow as pa

from producers.files._csv_columns import bare_cells, column_names, filled_cells
from producers.files._csv_rows import Cells, Header
from producers.files._faults import Notify
from producers.files._inference import CSV_TYPES, JsonGuess, ScalarGuess
from producers.files._json_columns import keys_of
from producers.files._json_rows import Values
from producers.files._names import Names
from producers.files._scalars import ScalarParser
from queue_tables.errors import InvalidArgumentError

_KIND = "_kind"  # says what a row does to a keyed table, and is no column


class Sketch:
    """What has been seen of the columns that are not in `known`, the schema of the table if there is one."""

    def __init__(self, known: pa.Schema | None) -> None:
        self._known = known
        self._known_names = Names([] if known is None else [*known.names, _KIND])
        self._csv: dict[str, ScalarGuess] = {}
        self._unused: set[str] = set()  # columns with neither a name nor a value
        self._delimiter = ""
        self._json: JsonGuess | None = None
        self._typed: list[pa.Field] = []
        self.csv_styles: dict[str, list[str]] = {}
        self.json_styles: dict[str, list[str]] = {}

    def observe_csv(self, header: Header, blocks: Iterator[Cells], parser: ScalarParser) -> None:
        self._delimiter, parser.settled = self._delimiter or header.delimiter, self.csv_styles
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
                self._csv[name] = ScalarGuess(name, CSV_TYPES, parser)
                self._unused |= set() if header.names[position] else {name}
        for cells in blocks if names else ():
            for position, name in names.items():
                guess, texts = self._csv[name], cells.columns[position]
                if guess.undecided and not guess.is_confirmed_by(bare_cells(texts, parser.options)):
                    filled = filled_cells(texts, parser.options)
                    guess.observe(filled, cells.lines)
                    if filled.null_count < len(filled):
                        self._unused.discard(name)

    def observe_json(self, blocks: Iterator[Values], parser: ScalarParser) -> None:
        parser.settled = self.json_styles
        self._json = self._json or JsonGuess("", parser)
        for objects in blocks:
            if self._known is not None:
                new = set(filter(self._is_new, keys_of(objects)))
                items = [{key: item[key] for key in item if key in new} for item in objects.items if new]
                objects = Values(items, objects.lines[: len(items)])
            self._json.observe(objects)

    def observe_schema(self, schema: pa.Schema) -> None:
        known = [] if self._known is None else [*self._known.names, _KIND]
        self._typed += [
            field.with_nullable(field.nullable or bool(known)) for field in schema if field.name not in known
        ]

    def settle(self, notify: Notify) -> pa.Schema:
        """The known columns, and then the new ones."""
        found = [
            pa.field(name, guess.settle(notify, self._delimiter))
            for name, guess in self._csv.items()
            if name not in self._unused
        ]
        if self._json and self._json.fields:
            found += list(self._json.settle(notify))
        fields = {field.name: field for field in self._known or ()}
        for field in found + self._typed:
            if (first := fields.setdefault(field.name, field)).type != field.type:
                raise InvalidArgumentError(
                    f"Column {field.name!r} is {first.type} in one file and {field.type} in another. "
                    "Give the table this column first, with a type that holds both."
                )
        if not fields:
            raise InvalidArgumentError(
                "The input has no fields to infer columns from. Create the table first."
            )
        return pa.schema(fields.values())

    def _is_new(self, name: str) -> bool:
        return self._known_names.find(name) is None
