"""`produce`: flags and output around `producers.files.FileLoader`."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, BinaryIO

import pyarrow as pa
import typer

from queue_cli import _layout
from queue_cli._arguments import TableName, catalog_of, parse_duration, parse_time, partition_values
from queue_cli._changes import ChangeLoad, is_change_format
from queue_cli._layout import Layout, existing_table
from queue_cli._output import can_show_progress, print_result, tell, tell_error, tell_note
from queue_cli._signals import Interrupted, StopSignals
from queue_cli._text import counted
from queue_tables import AlreadyExistsError, Catalog, InvalidArgumentError, Table
from queue_tables.engine import KAFKA_SCHEMA

if TYPE_CHECKING:
    from producers.files import FileLoader, LoadResult

_TEXT_FLAGS = (
    "delimiter",
    "date_order",
    "decimal_comma",
    "timezone",
    "null",
    "skip_rows",
    "quoting",
    "as_numbers",
)
_CHANGE_FLAGS = ("source_table", "decimal_encoding", "toast_nulls", "follow", "allow_missing_start", "append")
_FILE_FLAGS = (
    "hive_partitioning",
    "watch",
    "settle",
    "topic",
    "overwrite",
    "partition",
    "force",
    "delay",
    "at",
)


def produce(
    context: typer.Context,
    name: TableName,
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE...", help="Files or patterns such as 'data/*.csv'; standard input by default."
        ),
    ] = None,
    buckets: _layout.Buckets = None,
    bucket_key: _layout.BucketKey = None,
    primary_key: _layout.PrimaryKey = None,
    partition_by: _layout.PartitionBy = None,
    event_time: _layout.EventTime = None,
    options: _layout.Options = None,
    topic: _layout.Topic = False,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="csv, tsv, json, jsonl, parquet, debezium-json, debezium-flat-json, canal-json or maxwell-json.",
        ),
    ] = None,
    delimiter: Annotated[str | None, typer.Option(metavar="CHAR", help="One character, or tab.")] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Such as utf-8 or cp1251.")] = None,
    date_order: Annotated[
        str | None, typer.Option(metavar="ORDER", help="dmy or mdy, for 03/04/2025.")
    ] = None,
    decimal_comma: Annotated[
        bool | None, typer.Option("--decimal-comma/--no-decimal-comma", help="Read 1.234,5, or 1,234.5.")
    ] = None,
    timezone: Annotated[str | None, typer.Option(metavar="ZONE", help="For times that name no zone.")] = None,
    null: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A CSV cell that means null; repeatable.")
    ] = None,
    skip_rows: Annotated[int | None, typer.Option(metavar="N", help="The lines above the header.")] = None,
    quoting: Annotated[
        bool | None,
        typer.Option("--quoting/--no-quoting", help="Quotes enclose cells, or are part of their values."),
    ] = None,
    hive_partitioning: Annotated[
        bool,
        typer.Option(
            "--hive-partitioning/--no-hive-partitioning", help="Take columns from folders such as day=mon."
        ),
    ] = True,
    as_numbers: Annotated[
        bool, typer.Option("--as-numbers", help="Store 007 as 7 in a column of numbers that a file created.")
    ] = False,
    dead_letter: Annotated[
        str | None, typer.Option(metavar="TABLE", help="Store bad rows there, and the others as usual.")
    ] = None,
    add_columns: Annotated[
        bool, typer.Option("--add-columns", help="Give the table the columns that only the input has.")
    ] = False,
    again: Annotated[bool, typer.Option("--again", help="Also store rows that were stored before.")] = False,
    producer_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Lets a pipe that is replayed go on where it stopped.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the table's rows, in one commit.")
    ] = False,
    partition: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=VALUE", help="Overwrite only this partition; repeatable."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Overwrite rows that a consumer ID has yet to read.")
    ] = False,
    delay: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Store the rows now, and deliver them after '10 min'."),
    ] = None,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="Or deliver them at 2027-03-31T14:30Z.")
    ] = None,
    watch: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Keep loading each finished file of a folder, once.")
    ] = None,
    settle: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="How long a watched file must rest; 2 by default.")
    ] = None,
    source_table: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Apply only this table's change events; may be a pattern."),
    ] = None,
    decimal_encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="base64 or plain, for Debezium's decimals without an envelope."),
    ] = None,
    toast_nulls: Annotated[
        str | None,
        typer.Option(
            metavar="WHAT", help="keep or store, for a Debezium null that may be an unchanged value."
        ),
    ] = None,
    append: Annotated[
        bool,
        typer.Option("--append", help="Store each change event as a row, as for a source without a key."),
    ] = False,
    allow_missing_start: Annotated[
        bool, typer.Option("--allow-missing-start", help="Apply a topic whose first change events are gone.")
    ] = False,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep waiting for a topic's change events.")
    ] = False,
) -> None:
    """Store the rows of CSV, JSON or Parquet files, or apply change events.

    A missing table is created from the input. Files are stored whole or not at all, and only once. A pipe is
    stored as its lines arrive. Change events may also come from topic://NAME or kafka://HOST:PORT/NAME, where a
    pattern such as 'pg.public.*' fills a table for each topic, if TABLE has a * too.
    """
    from producers.files import FileLoader, ReadOptions  # slow to import, and only this command needs it

    reading = ReadOptions(
        format=None if is_change_format(format) else format,
        delimiter=delimiter,
        encoding=encoding,
        date_order=date_order,
        decimal_comma=decimal_comma,
        timezone=timezone,
        null=tuple(null or ()),
        skip_rows=skip_rows,
        quoting=quoting,
        hive_partitioning=hive_partitioning,
        as_numbers=as_numbers,
    )
    layout = Layout(buckets, bucket_key, primary_key, partition_by, event_time, options, topic)
    if format is not None and is_change_format(format):
        _refuse_flags(context, (*_TEXT_FLAGS, *_FILE_FLAGS), "does not apply to change events")
        load = ChangeLoad(
            catalog_of(context),
            name,
            format,
            layout,
            source_table,
            decimal_encoding,
            dead_letter,
            encoding,
            producer_id,
            again,
            follow,
            toast_nulls,
            allow_missing_start,
            append,
        )
        load.run([_source(file) for file in files or ["-"]])
        return
    _refuse_flags(context, _CHANGE_FLAGS, "is for change events, such as --format debezium-json")
    if watch is not None and (files or again or overwrite or partition or force or producer_id is not None):
        raise InvalidArgumentError(
            "--watch takes each file once. Leave out FILE, --again, --overwrite and --producer-id."
        )
    if watch is None and settle is not None:
        raise InvalidArgumentError("--settle is for --watch. Leave it out, or name a folder to watch.")
    catalog = catalog_of(context)
    if (table := existing_table(catalog, name)) is not None:
        layout.check(table)
    with StopSignals() as signals:
        loader = FileLoader(
            catalog,
            name,
            read_options=reading,
            dead_letter=dead_letter,
            add_columns=add_columns,
            schema=KAFKA_SCHEMA if topic else None,
            create=lambda name, schema, _: _create(layout, catalog, name, schema),
            delay=None
            if delay is None
            else parse_duration("--delay", f"{delay} s" if delay.isdecimal() else delay),
            at=None if at is None else parse_time("--at", at, "a time such as 2027-03-31T14:30Z"),
            on_notice=tell_note,
            interruptible=signals.interruptible,
        )
        if watch is not None:
            _watch(loader, watch, settle)
            return
        sources = [_source(file) for file in files or ["-"]]
        with _progress(name, sources[0]) as on_progress:
            result = replace(loader, on_progress=on_progress).load(
                *sources,
                again=again,
                producer_id=producer_id,
                overwrite=overwrite,
                partition=partition_values(catalog.table(name), partition) if partition else None,
                force=force,
            )
    _print(result, dead_letter)


def _refuse_flags(context: typer.Context, names: Iterable[str], reason: str) -> None:
    for name in names:
        if (source := context.get_parameter_source(name)) is not None and source.name == "COMMANDLINE":
            raise InvalidArgumentError(f"--{name.replace('_', '-')} {reason}. Leave it out.")


def _create(layout: Layout, catalog: Catalog, name: str, schema: pa.Schema) -> Table:
    try:
        return layout.create(catalog, name, pa.schema([]) if layout.is_topic else schema)
    except AlreadyExistsError:  # another load got there first, and its table will do if the flags agree
        try:
            layout.check(catalog.table(name))
        except AlreadyExistsError as difference:
            raise InvalidArgumentError(str(difference)) from None
        raise


def _watch(loader: "FileLoader", folder: str, settle: float | None) -> None:
    given = {} if settle is None else {"settle": settle}
    with suppress(Interrupted):
        for result in loader.watch(folder, should_stop=lambda: False, on_error=tell_error, **given):
            _print(result, loader.dead_letter, file=str(result.files[0]))


def _print(result: "LoadResult", dead_letter: str | None, **more: str) -> None:
    name = result.table.name
    rows = counted(result.rows, "row") + (f" of {more['file']}" if more else "")
    sentence = f"Created {name} and stored {rows}." if result.created else f"Stored {rows} in {name}."
    if result.bad_rows:
        sentence += f" {counted(result.bad_rows, 'bad row')} went to {dead_letter}."
    print_result(
        sentence,
        table=name,
        rows=result.rows,
        snapshot_id=result.snapshot,
        created=result.created,
        bad_rows=result.bad_rows,
        skipped_files=len(result.skipped_files),
        **more,
    )


def _source(file: str) -> str | BinaryIO:
    if file != "-":
        return file
    if sys.stdin is None:
        raise InvalidArgumentError("There is no standard input. Name a file.")
    if sys.stdin.isatty():
        tell("Type JSON Lines, or CSV with a header. Ctrl-D ends the input.")
    return sys.stdin.buffer


def _progress(label: str, source: str | BinaryIO) -> AbstractContextManager[Callable[..., None] | None]:
    is_typed = not isinstance(source, str) and source.isatty()
    if is_typed or not can_show_progress():
        return nullcontext()
    from queue_cli._terminal import progress_bar  # keeps rich off the start-up path

    return progress_bar(label)
