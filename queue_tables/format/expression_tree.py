"""Take a pyarrow expression apart. This is the one module that relies on something private to pyarrow.

pyarrow shows an expression's structure only in its pickled form: an Arrow IPC file whose schema
metadata lists the nodes in prefix order, and whose one row holds the literals and function options.
That form is tried on a known expression before it is trusted, so a tree is either right or absent.

The public ways fall short, as of pyarrow 27. `to_substrait` refuses a filter with an implicit cast, such as an INT
column against a BIGINT one. A dataset fragment's guarantee rules nothing out through the cast of a decimal or a
timestamp, and tells neither which columns a filter reads nor which keys it lists.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from queue_tables.errors import UnsupportedFeatureError

# A chain of these is kept as one call, so that a thousand alternatives are not a thousand levels deep.
_ASSOCIATIVE = {"and_kleene", "or_kleene"}


class Reference(NamedTuple):
    """A column, or with a longer path a member inside one."""

    path: tuple[str, ...]


class Literal(NamedTuple):
    """A constant."""

    value: pa.Scalar


@dataclass
class FunctionCall:
    """A compute function, applied to its arguments."""

    function: str
    arguments: list["Node"] = field(default_factory=list)
    options: pa.StructScalar | None = None


Node = Reference | Literal | FunctionCall


def parse_expression(expression: pc.Expression) -> tuple[Node, frozenset[str]]:
    """The expression's tree and the top-level columns that it reads."""
    if not understands_pyarrow():
        raise UnsupportedFeatureError(
            f"Filters cannot be used with pyarrow {pa.__version__}, which stores expressions in a new way. "
            "Upgrade queue-tables, or install pyarrow 27."
        )
    return _parse(expression)


@cache
def understands_pyarrow() -> bool:
    """Whether an expression with every kind of node comes apart as it should."""
    probe = (pc.field("a", "b") < pa.scalar(1)) | pc.field("c").isin([2])
    expected = FunctionCall("less", [Reference(("a", "b")), Literal(pa.scalar(1))]), Reference(("c",)), [2]
    with suppress(pa.ArrowException, struct.error, ValueError, TypeError, LookupError, StopIteration):
        match _parse(probe)[0]:
            case FunctionCall("or_kleene", [less, FunctionCall("is_in", [column], options)]):
                return options is not None and (less, column, options["value_set"].as_py()) == expected
    return False


def _parse(expression: pc.Expression) -> tuple[Node, frozenset[str]]:
    _, (serialised,) = expression.__reduce__()
    reader = pa.ipc.open_file(serialised)
    constants = reader.get_batch(0)
    entries = _metadata(reader.schema)
    open_calls, columns = [FunctionCall("")], set()
    for kind, text in entries:
        if kind == "call":
            open_calls.append(FunctionCall(text))
        elif kind == "options":
            open_calls[-1].options = constants.column(int(text))[0]
        elif kind == "end":
            finished = open_calls.pop()
            _add_call(open_calls[-1], finished)
        elif kind == "literal":
            open_calls[-1].arguments.append(Literal(constants.column(int(text))[0]))
        elif kind in ("field_ref", "nested_field_ref"):
            path = (text,) if kind == "field_ref" else tuple(next(entries)[1] for _ in range(int(text)))
            open_calls[-1].arguments.append(Reference(path))
            columns.add(path[0])
        else:
            raise ValueError(f"it has a part of the unknown kind {kind!r}")
    (root,) = open_calls[0].arguments
    return root, frozenset(columns)


def _add_call(parent: FunctionCall, call: FunctionCall) -> None:
    if call.function == parent.function and call.function in _ASSOCIATIVE:
        parent.arguments += call.arguments
    else:
        parent.arguments.append(call)


def _metadata(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """The metadata in order. `Schema.metadata` drops repeated keys, so this reads the IPC flatbuffer."""
    message: bytes = schema.serialize().to_pybytes()[8:]

    def follow(at: int) -> int:
        return at + int(struct.unpack_from("<I", message, at)[0])

    def member(table: int, index: int) -> int:
        vtable = table - struct.unpack_from("<i", message, table)[0]
        return follow(table + struct.unpack_from("<H", message, vtable + 4 + 2 * index)[0])

    def length(vector: int) -> int:
        return int(struct.unpack_from("<I", message, vector)[0])

    def text(at: int) -> str:
        return message[at + 4 : at + 4 + length(at)].decode()

    # Message.header and Schema.custom_metadata are each the third member of their table.
    pairs = member(member(follow(0), 2), 2)
    for index in range(length(pairs)):
        pair = follow(pairs + 4 + 4 * index)
        yield text(member(pair, 0)), text(member(pair, 1))
