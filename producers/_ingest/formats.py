"""Refuse an input in a format that we do not read, which might otherwise pass for a CSV file of one column."""

import re

from producers.parsing.errors import bad_record, shown
from producers.parsing.options import ReadOptions
from producers.parsing.text import ENCODING_ADVICE
from queue_tables import InvalidArgumentError

_SAMPLE_CHARS = 65_536
_BINARY_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\xfd7zXZ\x00": "compressed with xz. Pipe it through `xz -dc`",
    b"\x04\x22\x4d\x18": "compressed with lz4. Pipe it through `lz4 -dc`",
    b"Obj\x01": "an Avro file. Convert it to Parquet",
    b"ARROW1\0": "an Arrow file. Convert it to Parquet",
    b"SQLite format 3\0": "an SQLite database. Export a table as CSV",
    b"\xff\xfe\0\0": "UTF-32. Pipe it through `iconv -f utf-32 -t utf-8`",
    b"%PDF-": "a PDF document. Export its data as CSV",
}
_TEXT_FORMATS = {
    # A tag that a delimiter follows is a column's name, as in <DATE>,<OPEN>.
    r"(?i:<\?xml|<!doctype|<!--|<html)|<[A-Za-z][^<>]*+(?<=/)>|<[A-Za-z][^<>]*+>(?![,;\t|])(?s:.*?)(?:</|/>)": (
        "XML or HTML"
    ),
    r"---\s*[\r\n]\s*(?:- |[\w\"']+:\s)|%YAML|- \w+:\s": "YAML",
    r"-- (?:MySQL|MariaDB) dump|--\s+-- PostgreSQL|PRAGMA \w+=|(?i:insert into|create table) \S+ ?(?:\(|VALUES)": (
        "an SQL script"
    ),
    r"\[?\s*\{\s*'[^'\r\n]*':": "Python's way to print a dict, with single quotes",
    r'\[\s*(?:"[^"]*+"|-?[\d.]++)\s*,': "a JSON array of values, where records are objects",
    "```": "a Markdown code block",
    # As psql, mysql, sqlcmd and Markdown draw them: a rule above the header, or below it.
    r"(?:[^\r\n]++[\r\n]++)?[ |+:]*+(?=[^\r\n]*---)--[-:]*+(?:[ |+,;\t:]++-[-:]*+)++[ |+]*+[\r\n]": (
        "a table drawn with lines"
    ),
}
# What `DataFrame.to_json` writes on one line for the orients columns (its default), index, split and table.
_WHOLE_FRAME = re.compile(
    r'\{(?:"[^"]*+":\{("\d++"):[^{}]*+(?:\},"[^"]*+":\{\1:|$)|"0":\{[^{}]*+\},"1":\{'
    r'|"columns":\[[^]]*+\],"index":\[|"schema":\{"fields":\[\{"name":)'
)


def refuse_other_formats(head: bytes) -> None:
    for magic, advice in _BINARY_FORMATS.items():
        if head.startswith(magic):
            raise InvalidArgumentError(f"The input is {advice}.")


def refuse_other_text(head: str, options: ReadOptions) -> None:
    """`head` is the start of the text. A user who names the format or the delimiter is believed."""
    start = head[:_SAMPLE_CHARS].lstrip()
    line = 1 + (options.skip_rows or 0)
    if start.startswith("\0" * 4):
        raise bad_record(
            line,
            "starts with NUL bytes, so it is no text, or is a log that was truncated while its writer was not "
            "appending. Remove them with `tr -d '\\0'`.",
        )
    if "\0" in start[:256].partition("\n")[0]:
        raise bad_record(
            line,
            f"has NUL characters, so the input is no text, or is in another encoding. {ENCODING_ADVICE}",
        )
    if options.format or options.delimiter:
        return
    if "\n" not in start.rstrip() and _WHOLE_FRAME.match(start):
        raise InvalidArgumentError(
            f"The input looks like a whole DataFrame in one JSON object: {shown(start)}. Save it with "
            'to_json(orient="records"). If it is one record after all, pass --format json.'
        )
    for pattern, name in _TEXT_FORMATS.items():
        if re.match(pattern, start):
            raise InvalidArgumentError(
                f"The input looks like {name}: {shown(start)}. Check its source, or convert it to CSV, JSON or "
                "Parquet. If it is CSV after all, pass --format csv."
            )
