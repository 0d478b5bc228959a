"""The footer of a Parquet file into which other files' pages were copied as they are.

Pages do not depend on where they lie, so only the footer's positions change. A footer with a field that is not
listed here may hold a position that we would miss, so its file is not copied. Numbers are from `parquet.thrift`.
"""

from typing import NamedTuple

from queue_tables.format import thrift
from queue_tables.format.parquet import MAGIC, TRAILER_BYTES
from queue_tables.format.thrift import Struct

_ROWS, _ROW_GROUPS, _KEY_VALUES = 3, 4, 5  # of a file
_CHUNKS, _GROUP_ROWS, _GROUP_START, _ORDINAL = 1, 3, 5, 7  # of a row group
_CHUNK_METADATA = 3


class _Fields(NamedTuple):
    """The known field numbers of a footer's struct: those that hold positions in the file, and the rest."""

    positions: set[int]
    others: set[int]


_GROUP = _Fields({_GROUP_START}, {_CHUNKS, 2, _GROUP_ROWS, 4, 6})
_CHUNK = _Fields({2}, {_CHUNK_METADATA})
_METADATA = _Fields({9, 11}, {1, 2, 3, 4, 5, 6, 7, 12, 13, 16})


class _RowGroup(NamedTuple):
    """A row group's metadata in its final place. It is kept encoded, to save memory in a large merge."""

    start: int
    rows: int
    encoded: bytes


class Splice:
    """A record of the pages copied into one file, from which its footer is corrected.

    Footers here end with their length and the magic bytes, as in a file.
    """

    def __init__(self, model: bytes) -> None:
        """`model` is the footer of any file from the writer of this one, with its columns."""
        self._common = _common_part(_decode(model))
        self._groups: list[_RowGroup] = []
        self._insertions: list[tuple[int, int]] = []  # where in the writer's bytes, and how many

    def movable(self, footer: bytes) -> list[Struct] | None:
        """A file's row groups, unless it has other columns, another writer or an unknown field."""
        try:
            file = _decode(footer)
            groups = [_moved(group, 0) for group in file[_ROW_GROUPS].values]
        except ValueError:
            return None
        return groups if _common_part(file) == self._common else None

    def insert(self, groups: list[Struct], start: int, end: int) -> None:
        """The pages of those row groups' file now lie from `start` to `end` of this one."""
        self._groups += [_placed(group, start - len(MAGIC)) for group in groups]
        self._insertions.append((start - sum(count for _, count in self._insertions), end - start))

    def corrected(self, footer: bytes) -> bytes:
        """The true footer, from that of the writer, who knows nothing of the inserted bytes."""
        if not self._insertions:
            return footer
        file = _decode(footer)
        own = [
            _placed(group, sum(count for at, count in self._insertions if at <= group[_GROUP_START]))
            for group in file[_ROW_GROUPS].values
        ]
        groups = sorted([*own, *self._groups])
        file[_ROWS] = sum(group.rows for group in groups)
        file[_ROW_GROUPS] = thrift.structs([group.encoded for group in groups])
        data = thrift.encode(file)
        return data + len(data).to_bytes(4, "little") + MAGIC


def _decode(footer: bytes) -> Struct:
    return thrift.decode(footer[:-TRAILER_BYTES])


def _common_part(file: Struct) -> dict[int, object]:
    return {
        number: value for number, value in file.items() if number not in (_ROWS, _ROW_GROUPS, _KEY_VALUES)
    }


def _placed(group: Struct, distance: int) -> _RowGroup:
    moved = _moved(group, distance)
    return _RowGroup(moved[_GROUP_START], moved[_GROUP_ROWS], thrift.encode(moved))


def _moved(group: Struct, distance: int) -> Struct:
    group.pop(_ORDINAL, None)  # only encryption needs it
    if _GROUP_START not in group:
        raise ValueError("a row group does not say where it starts")
    _move(group, _GROUP, distance)
    for chunk in group[_CHUNKS].values:
        _move(chunk, _CHUNK, distance)
        _move(chunk[_CHUNK_METADATA], _METADATA, distance)
    return group


def _move(struct: Struct, fields: _Fields, distance: int) -> None:
    if unknown := struct.keys() - fields.positions - fields.others:
        raise ValueError(f"a Parquet footer has the unknown field {min(unknown)}")
    for number in fields.positions:
        if struct.get(number):  # 0 stands for none
            struct[number] += distance
