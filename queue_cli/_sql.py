"""`sql`: a query over the warehouse, run by DuckDB."""

import sys
from typing import Annotated

import typer

from queue_cli._arguments import AsJson, existing_catalog
from queue_cli._read import Format, Output, print_rows


def sql(
    context: typer.Context,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One SELECT, or - to read it from stdin.")],
    as_json: AsJson = False,
    format: Format = None,
    output: Output = None,
) -> None:
    """Query the tables with DuckDB's SQL.

    A table is orders or shop.orders; its past is "orders@TAG" or "orders@SNAPSHOT"; its metadata is
    "orders$snapshots", and likewise files, consumers, tags, partitions, schemas, offsets, lag and producers.
    """
    from queue_cli._duckdb import results_of  # slow to import, and optional

    with results_of(existing_catalog(context), sys.stdin.read() if query == "-" else query) as rows:
        print_rows(rows, None, as_json, format, output)
