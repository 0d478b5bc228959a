"""`alter`, `rescale` and `partitions`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from queue_cli._arguments import (
    Force,
    TableName,
    catalog_of,
    name_and_type,
    pairs,
    parse_time,
    partition_values,
)
from queue_cli._layout import Options
from queue_cli._output import print_report, print_result
from queue_tables import Table
from queue_tables.engine import to_dicts

ColumnName = Annotated[str, typer.Argument(metavar="COLUMN")]
TypedColumn = Annotated[str, typer.Argument(metavar="NAME:TYPE", help="Such as note:str or n:BIGINT.")]

alter = typer.Typer(
    rich_markup_mode=None, no_args_is_help=True, help="Change a table's columns, options or watermark."
)
partitions = typer.Typer(rich_markup_mode=None, no_args_is_help=True, help="List and drop partitions.")


@alter.command()
def reset_watermark(
    context: typer.Context,
    name: TableName,
    to: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="By default, its last value that is not far beyond the clock."),
    ] = None,
) -> None:
    """Take the watermark back."""
    table = catalog_of(context).table(name)
    watermark = table.reset_watermark(None if to is None else parse_time("--to", to))
    print_result(
        f"The watermark of {table.name} is {watermark or 'unset'}.", table=table.name, watermark=watermark
    )


@alter.command()
def add_column(context: typer.Context, name: TableName, column: TypedColumn, options: Options = None) -> None:
    """Add a column, which is null in the earlier rows."""
    with _altering(context, name) as table:
        table.add_column(*name_and_type(column), options=pairs("option", options or ()))


@alter.command()
def rename_column(
    context: typer.Context,
    name: TableName,
    column: ColumnName,
    new: Annotated[str, typer.Argument(metavar="NEW")],
) -> None:
    """Rename a column, keeping its values."""
    with _altering(context, name) as table:
        table.rename_column(column, new)


@alter.command()
def drop_column(context: typer.Context, name: TableName, column: ColumnName) -> None:
    """Drop a column with its values."""
    with _altering(context, name) as table:
        table.drop_column(column)


@alter.command()
def widen_column(context: typer.Context, name: TableName, column: TypedColumn) -> None:
    """Give a column a type that holds all its values."""
    with _altering(context, name) as table:
        table.widen_column(*name_and_type(column))


@alter.command()
def set_options(
    context: typer.Context,
    name: TableName,
    options: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help="KEY= restores the default.")],
) -> None:
    """Change options."""
    with _altering(context, name) as table:
        table.set_options({key: value or None for key, value in pairs("option", options).items()})


def rescale(
    context: typer.Context,
    name: TableName,
    buckets: Annotated[int, typer.Option(metavar="N", help="The new number of buckets.")],
    force: Annotated[bool, typer.Option("--force", help="Even if a consumer ID is behind.")] = False,
) -> None:
    """Change a table's number of buckets."""
    table = catalog_of(context).table(name)
    table.rescale(buckets, force=force)
    print_result(f"{table.name} now has {buckets} bucket(s).", table=table.name, buckets=buckets)


@partitions.command("list")
def list_partitions(context: typer.Context, name: TableName) -> None:
    """List the partitions that have rows."""
    rows = to_dicts(catalog_of(context).table(name).partitions())
    # Not the folder's name, which spells a date as a number of days.
    print_report(rows, f"{name} has no partitions.", ["values", "rows", "files", "size_bytes", "updated_at"])


@partitions.command("drop")
def drop_partition(
    context: typer.Context,
    name: TableName,
    values: Annotated[list[str], typer.Argument(metavar="COLUMN=VALUE...", help="COLUMN= stands for null.")],
    force: Force = False,
) -> None:
    """Remove the partitions that have these values."""
    table = catalog_of(context).table(name)
    snapshot = table.drop_partition(partition_values(table, values), force=force)
    print_result(f"Dropped {' '.join(values)} from {table.name}.", table=table.name, snapshot_id=snapshot)


@contextmanager
def _altering(context: typer.Context, name: str) -> Iterator[Table]:
    """The table, whose columns are printed once the block has changed it."""
    table = catalog_of(context).table(name)
    yield table
    columns = table.schema.names
    sentence = f"Altered {table.name}. Its columns are {', '.join(columns)}."
    print_result(sentence, table=table.name, columns=columns)
