"""The console's files. They hold no data, so they need no token."""

from pathlib import Path

from aiohttp import web

_FOLDER = Path(__file__).parents[1] / "console" / "static"
_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}


def console_files() -> dict[str, Path]:
    """The files by their path in a URL. Nothing that a client sends is ever joined to a folder."""
    files = {
        f"/{file.relative_to(_FOLDER).as_posix()}": file
        for file in _FOLDER.rglob("*")
        if file.suffix in _TYPES
    }
    return files | {"/": _FOLDER / "index.html"}


async def file_response(file: Path, request: web.Request) -> web.FileResponse:
    return web.FileResponse(file, headers={"Content-Type": _TYPES[file.suffix], "Cache-Control": "no-cache"})
