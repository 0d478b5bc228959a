"""Rows as CSV, JSON Lines or Parquet, on stdout or in a file.

Invariant: a file appears whole or not at all, so a failed export leaves the earlier one in place.
"""

import io
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from queue_cli._output import is_terminal, write
from queue_cli._text import printable_json, printable_lines
from queue_tables import InvalidArgumentError, StorageError
from queue_tables.engine import gathered, json_text

Write = Callable[[bytes], object]

_FORMATS = ("csv", "jsonl", "parquet")
_EXTENSIONS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
_CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
_ROW_GROUP_BYTES = 32 * 2**20


def chosen_format(given: str | None, output: Path | None) -> str:
    if given is None and output is not None:
        name = output.with_suffix("") if output.suffix.lower() in _CODECS else output
        if (given := _EXTENSIONS.get(name.suffix.lower())) is None:
            raise InvalidArgumentError(f"{output} names no format. Pass --format with {', '.join(_FORMATS)}.")
    if given not in _FORMATS:
        raise InvalidArgumentError(f"--format must be one of {', '.join(_FORMATS)}, not {given!r}.")
    return given


def export(pages: Iterable[pa.Table], schema: pa.Schema, format: str, output: Path | None) -> None:
    if output is None:
        _encode(pages, schema, format, _escaping(write, format) if is_terminal() else write)
        return
    try:
        with _replacing(output) as file:
            write_bytes: Write = file.write
            if file.isatty():
                _encode(pages, schema, format, _escaping(write_bytes, format))
            elif codec := _CODECS.get(output.suffix.lower()):
                with pa.CompressedOutputStream(_FileOutput(write_bytes), codec) as compressed:
                    _encode(pages, schema, format, compressed.write)
            else:
                _encode(pages, schema, format, write_bytes)
    except OSError as error:
        raise StorageError(
            f"Cannot write {output}: {error.strerror or error}. Check where it goes."
        ) from error


def _escaping(write_bytes: Write, format: str) -> Write:
    """For a terminal, which would obey the control sequences in stored text."""
    if format == "parquet":
        raise InvalidArgumentError("Parquet is not for a terminal. Name a file with --output.")
    escape = printable_lines if format == "csv" else printable_json
    return lambda lines: write_bytes(escape(lines.decode()).encode())


def _encode(pages: Iterable[pa.Table], schema: pa.Schema, format: str, write_bytes: Write) -> None:
    if format == "parquet":
        _encode_parquet(pages, schema, write_bytes)
    elif format == "csv":
        from queue_cli._csv_text import csv_header, csv_lines  # keeps pyarrow.csv off the start-up path

        write_bytes(csv_header(schema))
        for rows in pages:
            write_bytes(csv_lines(rows))
    else:
        for rows in pages:
            write_bytes(json_text.json_lines(json_text.plain_rows(rows)))


def _encode_parquet(pages: Iterable[pa.Table], schema: pa.Schema, write_bytes: Write) -> None:
    sink = _FileOutput(write_bytes)
    with pq.ParquetWriter(sink, schema, compression="zstd") as writer:
        try:
            for rows in gathered(pages, _ROW_GROUP_BYTES):
                writer.write_table(rows)
        except BaseException:
            sink.write_bytes = len  # a footer would make some of the rows look like all of them
            raise


class _FileOutput(io.RawIOBase):
    """A file object for pyarrow that passes its bytes to a function."""

    def __init__(self, write_bytes: Write) -> None:
        self.write_bytes = write_bytes

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.write_bytes(bytes(data))
        return len(data)


@contextmanager
def _replacing(output: Path) -> Iterator[BinaryIO]:
    if output.exists() and (not output.is_file() or str(output).startswith(("/dev/std", "/dev/fd/"))):
        with output.open("ab") as device:
            yield device
        return
    final = output.resolve()
    temporary = final.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(final, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(final)
    finally:
        temporary.unlink(missing_ok=True)
