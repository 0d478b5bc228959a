"""Notice where 1.000 may be a thousand, although no semicolons say so.

Invariant: such a value is not read as one if its file has decimal commas, or if its column could hold no three
decimals and the file has no decimal points. A value such as 0.125 in its own column puts it beyond doubt.
"""

import pyarrow as pa
import pyarrow.compute as pc

from producers.files._csv.columns import filled_cells
from producers.files._csv.rows import Cells
from producers.parsing.numbers import all_match, any_match
from producers.parsing.options import ReadOptions
from producers.parsing.scalars import ambiguity, is_number, is_text
from queue_tables import InvalidRecordError

_SAMPLE_CELLS = 64
_GROUPED = r"^[+\x{2212}-]?[1-9]\d{0,2}\.\d{3}$"
_DECIMAL_POINT = (
    r"^[+\x{2212}-]?(?:[\d,]*\.(?:\d\d?|\d{4,})|(?:0|\d{4,}|[\d,]+,\d{3})?\.\d+)(?:[eE][+-]?\d+)?$"
)
_DECIMAL_COMMA = r"\d,(?:\d\d?|\d{4,})(?:\D|$)|(?:^-?0|\d{4}|\.\d{3}),\d"
_AMOUNT = r"[^\pL\d]{0,3}\d[\d. \x{a0}]*(?:,\d+)?[^\pL\d]{0,3}"  # also with a sign such as € or %


class ThousandsCheck:
    """The evidence so far on whether a file's points are decimal points. `fields` are by position."""

    def __init__(self, fields: dict[int, pa.Field], options: ReadOptions) -> None:
        self._options = options
        # A column leaves once it has nothing more to tell, so that a clean file costs next to nothing.
        self._fields = {at: one for at, one in fields.items() if is_number(one.type) or is_text(one.type)}
        self._doubts: dict[int, InvalidRecordError] = {}
        self._unlikely: dict[int, InvalidRecordError] = {}
        self._has_commas = self._has_points = False

    def checked(self, cells: Cells) -> Cells:
        if self._options.decimal_comma is not None or cells.delimiter == ";":
            return cells  # the user has said, or the parser itself weighs both readings
        for position, field in list(self._fields.items()):
            observe = self._observe_text if is_text(field.type) else self._observe_numbers
            if not observe(cells, position):
                del self._fields[position]
        doubts = self._doubts if self._has_commas else {} if self._has_points else self._unlikely
        for position, doubt in doubts.items():
            if position in self._fields:
                raise doubt
        return cells

    def _observe_text(self, cells: Cells, position: int) -> bool:
        texts = cells.columns[position]
        if not all_match(filled_cells(texts[:_SAMPLE_CELLS], self._options), _AMOUNT):
            return False
        if b"," in _bytes_of(texts):
            if not all_match(filled := filled_cells(texts, self._options), _AMOUNT):
                return False
            self._has_commas |= any_match(filled, _DECIMAL_COMMA)
        return True

    def _observe_numbers(self, cells: Cells, position: int) -> bool:
        data, field = _bytes_of(cells.columns[position]), self._fields[position]
        if b"." not in data and b"," not in data:
            return True
        filled = filled_cells(cells.columns[position], self._options)
        if any_match(filled, _DECIMAL_POINT):
            self._has_points = True
            return False
        self._has_commas |= b"," in data and any_match(filled, _DECIMAL_COMMA)
        suspects = [(self._doubts, _GROUPED)]
        if (decimals := _decimals_if_few(field.type)) is not None:
            padded_with_zeros = r"\d" * decimals + "0" * (3 - decimals)
            suspects.append((self._unlikely, _GROUPED.replace(r"\d{3}", padded_with_zeros)))
        for doubts, pattern in suspects:
            if (row := pc.index(pc.match_substring_regex(filled, pattern), True).as_py()) >= 0:
                doubt = ambiguity(field.name, cells.lines[row], filled[row].as_py(), field.type)
                doubts.setdefault(position, doubt)
        return True


def _decimals_if_few(type_: pa.DataType) -> int | None:
    """How many decimals a type keeps, if that is under three and it has room for thousands."""
    if pa.types.is_decimal(type_):
        return max(0, int(type_.scale)) if type_.scale < 3 < type_.precision - type_.scale else None
    return 0 if pa.types.is_integer(type_) else None


def _bytes_of(texts: pa.Array) -> bytes:
    data = texts.buffers()[2]
    return b"" if data is None else bytes(data.to_pybytes())
