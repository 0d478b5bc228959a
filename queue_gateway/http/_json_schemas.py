"""JSON Schemas, written briefly. The same ones describe the API and check what clients send."""

import re
from typing import Any

from queue_tables import InvalidArgumentError

JsonSchema = dict[str, Any]

TEXT: JsonSchema = {"type": "string"}
INTEGER: JsonSchema = {"type": "integer"}
NUMBER: JsonSchema = {"type": "number"}
BOOLEAN: JsonSchema = {"type": "boolean"}
TIME: JsonSchema = {"type": "string", "format": "date-time"}
ANY_OBJECT: JsonSchema = {"type": "object"}
OFFSET: JsonSchema = {"type": "integer", "minimum": 0, "maximum": 2**63 - 1}

_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "string": ((str,), "a string"),
    "integer": ((int,), "a whole number"),
    "number": ((int, float), "a number"),
    "boolean": ((bool,), "true or false"),
    "array": ((list,), "an array"),
    "object": ((dict,), "an object"),
    "null": ((type(None),), "null"),
}
_SURROGATE = re.compile("[\ud800-\udfff]")


def about(schema: JsonSchema, description: str, **more: Any) -> JsonSchema:
    return {**schema, "description": description, **more}


def or_null(schema: JsonSchema) -> JsonSchema:
    return {**schema, "type": [schema["type"], "null"]}


def array_of(schema: JsonSchema) -> JsonSchema:
    return {"type": "array", "items": schema}


def map_of(schema: JsonSchema) -> JsonSchema:
    return {"type": "object", "additionalProperties": schema}


def answer(**members: JsonSchema) -> JsonSchema:
    """An object that we send. It has all these members, and a later version may add more."""
    return {"type": "object", "properties": members, "required": list(members)}


def arguments(*required: str, **members: JsonSchema) -> JsonSchema:
    """An object that we take. An unknown member is refused, so that none is ever ignored."""
    return {
        "type": "object",
        "properties": members,
        "required": list(required),
        "additionalProperties": False,
    }


def check(value: Any, schema: JsonSchema, name: str) -> None:
    type_names = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    kinds = [_TYPES[type_name] for type_name in type_names]
    if not any(type(value) in types for types, _ in kinds):
        raise _wrong_value(name, " or ".join(words for _, words in kinds), value)
    if isinstance(value, dict):
        _check_members(value, schema, name)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            check(item, schema["items"], f"{name}[{index}]")
    elif isinstance(value, str):
        _check_text(value, schema, name)
    elif "minimum" in schema and not schema["minimum"] <= value <= schema["maximum"]:
        raise _wrong_value(name, f"from {schema['minimum']} to {schema['maximum']}", value)


def _check_text(text: str, schema: JsonSchema, name: str) -> None:
    if _SURROGATE.search(text):
        raise _wrong_value(name, "valid Unicode", text)
    if "maxLength" in schema and not schema["minLength"] <= len(text) <= schema["maxLength"]:
        raise _wrong_value(name, f"{schema['minLength']} to {schema['maxLength']} characters long", text)


def _check_members(members: dict[str, Any], schema: JsonSchema, name: str) -> None:
    known = schema.get("properties", {})
    for key in schema.get("required", ()):
        if key not in members:
            raise InvalidArgumentError(f"`{name}` lacks `{key}`. Add it.")
    for key, member in members.items():
        _check_text(key, TEXT, name)
        member_schema = known.get(key, schema.get("additionalProperties"))
        if member_schema is False:
            raise InvalidArgumentError(f"`{name}` has {key!r:.80}, but takes only {', '.join(known)}.")
        if member_schema is not None:
            check(member, member_schema, f"{name}.{key}")


def _wrong_value(name: str, wanted: str, value: Any) -> InvalidArgumentError:
    shown = "an array or object" if isinstance(value, list | dict) else f"{value!r:.80}"
    return InvalidArgumentError(f"`{name}` must be {wanted}, not {shown}.")
