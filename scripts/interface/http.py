"""The routes of `qtab serve`, from its OpenAPI document."""

import json

from queue_gateway.http._app import ROUTES
from queue_gateway.http._openapi import document
from scripts.interface.markdown import code, codes, prose, table

_DOCUMENT = document(ROUTES)
_PAIMON_ROUTES = [
    f"{route.method} {route.path}" for route in ROUTES if not route.is_ours and route.method != "*"
]
_ERROR = _DOCUMENT["components"]["schemas"]["Error"]
_NEEDS = {f"{route.method} {route.path}": route.needs.name.lower() for route in ROUTES}


def _operations():
    for path, operations in _DOCUMENT["paths"].items():
        for method, operation in operations.items():
            yield f"{method.upper()} {path}", operation


def _fields(shape, prefix=""):
    """Each member at any depth, as `records[].offset`, with its shape and whether it is required."""
    if "items" in shape:
        yield from _fields(shape["items"], f"{prefix}[]")
    for name, member in shape.get("properties", {}).items():
        path = f"{prefix}.{name}".removeprefix(".")
        yield path, member, name in shape.get("required", ())
        yield from _fields(member, path)


def _type(shape):
    kinds = shape.get("type", "any")
    words = [kinds] if isinstance(kinds, str) else kinds
    return " or ".join(f"{_type(shape['items'])}[]" if word == "array" else word for word in words)


def _inputs(operation):
    for one in operation["parameters"]:
        if one["in"] != "path":
            yield (
                one["in"],
                one["name"],
                {**one["schema"], "description": one["description"]},
                one["required"],
            )
    for body in _bodies(operation).values():
        yield from (("body", *field) for field in _fields(body["schema"]))


def _bodies(operation):
    return operation.get("requestBody", {}).get("content", {})


def _answers(operation):
    successes = {status: one for status, one in operation["responses"].items() if "content" in one}
    ((media_type, content),) = next(iter(successes.values()))["content"].items()
    return list(successes), media_type, content["schema"]


def facts():
    for route, operation in _operations():
        inputs = list(_inputs(operation))
        statuses, media_type, answer = _answers(operation)
        required = ", ".join(name for _, name, _, is_required in inputs if is_required and "." not in name)
        yield route, f"permission {_NEEDS[route]}; needs {required or 'nothing'}; gives {media_type}"
        yield from ((f"{route} status {status}", "") for status in statuses)
        yield from ((f"{route} takes {one}", "") for one in _bodies(operation))
        for place, name, shape, _ in inputs:
            default = f", by default {json.dumps(shape['default'])}" if "default" in shape else ""
            yield f"{route} {place} {name}", _type(shape) + default
        yield from ((f"{route} gives {name}", _type(shape)) for name, shape, _ in _fields(answer))
    yield from ((f"HTTP error gives {name}", _type(shape)) for name, shape, _ in _fields(_ERROR))
    yield from ((route, "") for route in _PAIMON_ROUTES)


def page():
    yield "# HTTP reference"
    yield "[The HTTP API](../http.md) explains how these fit together. `GET /openapi.json` gives them as a schema."
    first_with = {}
    for route, operation in _operations():
        statuses, media_type, answer = _answers(operation)
        yield f"## {code(route)}"
        yield prose(f"{operation['summary']} {operation['description']}".strip())
        takes = f" Takes {codes(_bodies(operation))}." if _bodies(operation) else ""
        rows = [
            (code(name), place + ", required" * needed, _type(shape), _meaning(shape))
            for place, name, shape, needed in _inputs(operation)
        ]
        earlier = (
            first_with.setdefault(json.dumps(answer), route)
            if len(answer.get("properties", ())) > 3
            else route
        )
        same = "" if earlier == route else f", as {code(earlier)} does"
        yield f"Permission: {_NEEDS[route]}.{takes} Answers {' or '.join(statuses)} with {code(media_type)}{same}."
        rows += (
            []
            if same
            else [(code(name), "answer", _type(shape), _meaning(shape)) for name, shape, _ in _fields(answer)]
        )
        yield table(["Name", "In", "Type", "Meaning"], rows)
    yield "## Errors"
    yield table(
        ["Name", "Type", "Meaning"],
        [(code(name), _type(shape), _meaning(shape)) for name, shape, _ in _fields(_ERROR)],
    )
    yield table(
        ["Status", "Meaning"],
        [(status, one["description"]) for status, one in _DOCUMENT["components"]["responses"].items()],
    )
    yield "## Paimon's REST catalog"
    yield "\n".join(f"- {code(route)}" for route in _PAIMON_ROUTES)


def _meaning(shape):
    notes = [
        prose(shape.get("description")),
        f"One of {codes(shape['enum'])}." if "enum" in shape else "",
        f"From {shape['minimum']:,} to {shape['maximum']:,}."
        if shape.get("maximum", 2**63) < 2**31 - 1
        else "",
        f"Default: {code(json.dumps(shape['default']))}." if "default" in shape else "",
    ]
    return " ".join(notes)
