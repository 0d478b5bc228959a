"""Types of other libraries that Arrow carries in the form of another type.

A pandas period travels as an integer, and a variant as two byte strings. Invariant: such a type is known here,
and then stands for its value, or it is refused by name. What merely encodes a value is never stored in its place.
"""

import sys
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from queue_tables.errors import InvalidRecordError
from queue_tables.format.types import MAX_DECIMAL_PRECISION

_EXTENSION_NAME = b"ARROW:extension:name"
# Extension types whose storage is the value, in a standard form that any program can read.
_STORED_AS_THEY_ARE = {"arrow.json", "arrow.uuid", "geoarrow.wkb", "geoarrow.wkt", "ogc.wkb"}
VARIANT = "arrow.parquet.variant"
_REMEDIES = {
    "pandas.period": "Convert it first, with `.dt.to_timestamp()` or `.astype(str)`.",
    "pandas.interval": "Convert it first, with `.astype(str)` or to a column for each end.",
    "arrow.fixed_shape_tensor": "Convert it to nested lists first.",
    VARIANT: "Convert it to JSON text first.",
}


def is_instance_of(value: object, library: str, class_name: str) -> bool:
    """Does not import the library: whoever holds one of its objects has done that."""
    return isinstance(value, getattr(sys.modules.get(library), class_name, ()))


def unsupported_type(path: str, type_name: str, remedy: str | None = None) -> InvalidRecordError:
    remedy = remedy or _REMEDIES.get(type_name, "Convert it to a plain type first.")
    return InvalidRecordError(path, f"has the type {type_name}, which no column can hold. {remedy}")


def value_type(extension: pa.BaseExtensionType) -> pa.DataType:
    """The plain type of the values, for an extension type that `check_logical_types` lets through."""
    return pa.bool_() if isinstance(extension, pa.Bool8Type) else extension.storage_type


def check_logical_types(fields: Iterable[pa.Field]) -> None:
    """Raise `InvalidRecordError` for an extension type, at any depth, whose values we cannot tell."""
    pending = [(field, field.name) for field in fields][::-1]
    while pending:
        field, path = pending.pop()
        kind = field.type
        # pyarrow leaves the name of an extension type that it does not know in the field's metadata.
        name = (field.metadata or {}).get(_EXTENSION_NAME, b"").decode(errors="replace")
        if isinstance(kind, pa.BaseExtensionType):
            if not _is_known(kind):
                raise unsupported_type(path, kind.extension_name)
            pending.append((pa.field("", kind.storage_type), path))
        elif name and name not in _STORED_AS_THEY_ARE:
            raise unsupported_type(path, name)
        elif isinstance(kind, pa.DictionaryType):
            pending.append((pa.field("", kind.value_type), path))
        elif isinstance(kind, pa.StructType):
            if any(b"variant" in (member.metadata or ()) for member in kind):  # as Spark marks one
                raise unsupported_type(path, VARIANT)
            pending += [(member, f"{path}.{member.name}") for member in kind][::-1]
        elif kind.num_fields:
            pending += [(kind.field(at), path) for at in range(kind.num_fields)]


def _is_known(extension: pa.BaseExtensionType) -> bool:
    if isinstance(extension, pa.FixedShapeTensorType):
        return len(extension.shape) == 1  # with more dimensions, its flat list would lose the shape
    return isinstance(extension, pa.Bool8Type) or extension.extension_name in _STORED_AS_THEY_ARE


def exportable_polars_type(path: str, dtype: Any) -> Any:
    """A Polars type with the same values that Arrow can carry: 128-bit integers become decimals."""
    polars = sys.modules["polars"]
    kind = dtype.base_type().__name__
    if kind == "Object":  # Polars would export the objects' addresses
        raise unsupported_type(path, "polars.Object", "Convert it first, as with `.map_elements(str)`.")
    if kind in ("Int128", "UInt128"):
        return polars.Decimal(MAX_DECIMAL_PRECISION, 0)
    if kind == "List":
        return polars.List(exportable_polars_type(path, dtype.inner))
    if kind == "Array":
        return polars.Array(exportable_polars_type(path, dtype.inner), dtype.size)
    if kind == "Map":
        return polars.Map(exportable_polars_type(path, dtype.key), exportable_polars_type(path, dtype.value))
    if kind == "Struct":
        return polars.Struct(
            {one.name: exportable_polars_type(f"{path}.{one.name}", one.dtype) for one in dtype.fields}
        )
    return dtype
