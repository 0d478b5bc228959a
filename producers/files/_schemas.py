"""Bring the schemas that files come with into line with a table's, and with each other's."""

from collections import Counter

import pyarrow as pa

from producers.parsing.names import Names
from queue_tables import InvalidArgumentError
from queue_tables.engine import buffers, logical_types, with_text_for_null


def named_like(schema: pa.Schema, known: pa.Schema) -> pa.Schema:
    """With the names of columns and of structs' members spelled as in `known`."""
    return pa.schema(_fields_like(list(schema), list(known)), schema.metadata)


def merged(first: pa.Schema, second: pa.Schema) -> pa.Schema:
    """Columns that hold the rows of both."""
    fields = {field.name: field.with_nullable(True) for field in first}
    for field in named_like(second, first):
        if field.name not in first.names:
            fields[field.name] = field.with_nullable(True)
            continue
        earlier = first.field(field.name)
        both = [pa.schema([one.with_type(_comparable(one.type))]) for one in (earlier, field)]
        try:
            fields[field.name] = pa.unify_schemas(both, promote_options="permissive").field(0)
        except pa.ArrowException:
            raise InvalidArgumentError(
                f"Column {field.name!r} is {earlier.type} in one file and {field.type} in another. "
                "Give the table this column first, with a type that holds both."
            ) from None
    return pa.schema(fields.values())


def declarable(schema: pa.Schema) -> pa.Schema:
    """A column without values has no type of its own. It becomes text, as in CSV."""
    fields = (field.with_type(with_text_for_null(_plain(field.type))) for field in schema)
    return pa.schema(fields, schema.metadata)


def _comparable(type_: pa.DataType) -> pa.DataType:
    """As a table would store it, where Arrow would find no type for two, or one that is too narrow."""

    def stored(leaf: pa.DataType) -> pa.DataType:
        if pa.types.is_timestamp(leaf) and leaf.tz:
            return pa.timestamp(leaf.unit, "UTC")
        return pa.decimal128(20, 0) if pa.types.is_uint64(leaf) else leaf

    return buffers.with_leaf_types(_plain(type_), stored)


def _plain(type_: pa.DataType) -> pa.DataType:
    """Without the differences that are only about the layout in memory."""
    return buffers.with_leaf_types(type_, _plain_leaf)


def _plain_leaf(type_: pa.DataType) -> pa.DataType:
    if isinstance(type_, pa.BaseExtensionType):
        return _plain(logical_types.value_type(type_))
    if pa.types.is_dictionary(type_):
        return _plain(type_.value_type)
    if type_ in (pa.large_string(), pa.string_view()):
        return pa.string()
    return pa.binary() if type_ in (pa.large_binary(), pa.binary_view()) else type_


def _fields_like(fields: list[pa.Field], known: list[pa.Field]) -> list[pa.Field]:
    types = {field.name: field.type for field in known}
    found = list(map(Names(types).find, (field.name for field in fields)))
    claims = Counter(found)  # of two that match one column, only an exact match gets it
    return [
        field.with_name(name).with_type(_type_like(field.type, types[name]))
        if name is not None and (claims[name] == 1 or name == field.name)
        else field
        for field, name in zip(fields, found, strict=True)
    ]


def _type_like(type_: pa.DataType, known: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(type_) and pa.types.is_struct(known):
        return pa.struct(_fields_like(list(type_), list(known)))
    if pa.types.is_map(type_) and pa.types.is_map(known):
        return pa.map_(
            type_.key_field, type_.item_field.with_type(_type_like(type_.item_type, known.item_type))
        )
    if pa.types.is_list(known) and (pa.types.is_list(type_) or pa.types.is_large_list(type_)):
        member = type_.value_field.with_type(_type_like(type_.value_type, known.value_type))
        return pa.list_(member) if pa.types.is_list(type_) else pa.large_list(member)
    return type_
