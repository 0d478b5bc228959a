"""The ways by which a library's rows reach a table: in memory or through Parquet, to a new table or not.

Each takes a catalog, the rows and the columns of the existing table, and returns the table.
"""

import io
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from producers.files import FileLoader
from queue_tables.rows import to_dicts


def parquet_of(data):
    """As the rows' own library writes them by default."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "rows.parquet")
        if isinstance(data, pd.DataFrame):
            data.to_parquet(path)
        elif isinstance(data, pl.DataFrame | duckdb.DuckDBPyRelation):
            data.write_parquet(str(path))
        else:
            pq.write_table(data, path)
        return io.BytesIO(path.read_bytes())


def _written(table, data, **arguments):
    table.write(data, **arguments)
    return table


def to_existing_table(catalog, data, columns):
    return _written(catalog.create_table("t", columns), data)


def to_table_of_its_schema(catalog, data, columns):
    schema = data.schema if isinstance(data, pl.DataFrame | pa.Table) else pa.table(data).schema
    return _written(catalog.create_table("t", schema), data)


def to_added_columns(catalog, data, columns):
    table = _written(catalog.create_table("t", {"other": int}), data, add_columns=True)
    table.drop_column("other")
    return table


def by_file_to_new_table(catalog, data, columns):
    return FileLoader(catalog, "t").load(parquet_of(data)).table


def by_file_to_existing_table(catalog, data, columns):
    catalog.create_table("t", columns)
    return by_file_to_new_table(catalog, data, columns)


IN_MEMORY = [to_existing_table, to_table_of_its_schema, to_added_columns]
BY_FILE = [by_file_to_new_table, by_file_to_existing_table]


def rows_of(table):
    return to_dicts(table.read())
