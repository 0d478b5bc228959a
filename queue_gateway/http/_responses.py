"""JSON responses, spelled as `qtab` spells them."""

from typing import Any

from aiohttp import web

from queue_tables.engine import json_text

JSON = "application/json"


def json_bytes(document: dict[str, Any]) -> bytes:
    return json_text.json_lines([document])[:-1]


def json_response(document: dict[str, Any], status: int = 200) -> web.Response:
    return web.Response(body=json_text.json_lines([document]), status=status, content_type=JSON)
