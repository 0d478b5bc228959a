"""SHOW and DESCRIBE, with the columns that Spark gives them."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import pyarrow as pa

from queue_tables import InvalidArgumentError, QueueTablesError, Table
from queue_tables.engine import options_to_store
from spark_source._sql.definitions import database_of
from spark_source._sql.inserts import whole_partition
from spark_source._sql.statement import SqlStatement
from spark_source._sql.syntax import SyntaxNode, quoted
from spark_source._sql.values import column_types
from spark_source._types import spark_schema


def show_databases(statement: SqlStatement, node: SyntaxNode) -> pa.Table:
    node.allow("Namespaces", "StringLit")
    return _texts(["namespace"], ([name] for name in _like(statement, node, statement.catalog.databases())))


def show_tables(statement: SqlStatement, node: SyntaxNode) -> pa.Table:
    node.allow("IdentifierReference", "StringLit", but_not="JSON")
    database = database_of(statement, node)
    names = _like(statement, node, [name.partition(".")[2] for name in statement.catalog.tables(database)])
    rows = _texts(["namespace", "tableName"], ([database, name] for name in names))
    return rows.append_column("isTemporary", pa.array([False] * len(names), pa.bool_()))


def show_columns(statement: SqlStatement, node: SyntaxNode) -> pa.Table:
    database = [one.name for one in node.all("MultipartIdentifier")]
    table = statement.names.table([*database, *statement.target_parts(node)])
    return _texts(["col_name"], ([name] for name in table.schema.names))


def show_partitions(statement: SqlStatement, node: SyntaxNode) -> pa.Table:
    node.allow("IdentifierReference", "PartitionSpec", but_not="JSON")
    table = statement.target(node)
    if not table.partition_by:
        raise InvalidArgumentError(f"Table {table.name} has no partitions.")
    wanted = whole_partition(statement, table, node.first("PartitionSpec")).items()
    found = (one for one in table.partitions().to_pylist() if wanted <= one["values"].items())
    return _texts(["partition"], ([one["partition"]] for one in found))


def show_properties(statement: SqlStatement, node: SyntaxNode) -> pa.Table:
    options = statement.target(node).options
    keys = [statement.key(one) for one in node.children[1:]] or sorted(options)
    return _texts(["key", "value"], ([key, options.get(key)] for key in keys))


def show_create_table(statement: SqlStatement, node: SyntaxNode) -> pa.Table:
    node.allow("IdentifierReference", but_not="SERDE")
    table = statement.target(node)
    elements = [spark_schema([field]).toDDL() for field in table.schema]
    elements += [f"PRIMARY KEY ({', '.join(map(quoted, table.primary_key))})"] if table.primary_key else []
    name = ".".join(map(quoted, table.name.split(".")))
    lines = [f"CREATE TABLE {name} (", ",\n".join(f"  {one}" for one in elements), ")"]
    lines += [f"PARTITIONED BY ({', '.join(map(quoted, table.partition_by))})"] if table.partition_by else []
    options = (f"  {_literal(key)} = {_literal(value)}" for key, value in _givable_options(table))
    return _texts(["createtab_stmt"], [["\n".join([*lines, "TBLPROPERTIES (", ",\n".join(options), ")"])]])


def describe(statement: SqlStatement, node: SyntaxNode) -> pa.Table | str:
    """Text is a query to run instead."""
    parts, column = statement.target_parts(node), node.first("DescribeColName")
    # Spark reads Delta's DESCRIBE HISTORY as a column of a table called `history`.
    if column is not None and [part.lower() for part in parts] == ["history"]:
        return statement.names.table(column.parts).snapshots().sort_by([("snapshot_id", "descending")])
    if statement.names.find(parts) is None and statement.is_sparks_own(parts):
        return node.text
    node.allow("IdentifierReference", but_not="JSON")
    table = statement.target(node)
    types = {name: kind.simpleString() for name, kind in column_types(table).items()}
    rows: list[list[str | None]] = [[name, kind, None] for name, kind in types.items()]
    if table.partition_by:
        rows += [["# Partition Information", "", ""], ["# col_name", "data_type", "comment"]]
        rows += [[name, types[name], None] for name in table.partition_by]
    if node.words & {"EXTENDED", "FORMATTED"}:
        details = {
            "# Detailed Table Information": "",
            "Name": table.name,
            "Location": table.location,
            "Primary Key": ", ".join(table.primary_key),
            "Table Properties": f"[{','.join(f'{key}={value}' for key, value in sorted(table.options.items()))}]",
        }
        rows.append(["", "", ""])
        rows += [[name, value, ""] for name, value in details.items()]
    return _texts(["col_name", "data_type", "comment"], rows)


def _givable_options(table: Table) -> Iterable[tuple[str, str]]:
    """Without those that a table sets for itself."""
    for key, value in sorted(table.options.items()):
        try:
            options_to_store({key: value}, has_primary_key=bool(table.primary_key))
        except QueueTablesError:
            continue
        if key != "bucket-key" or set(value.split(",")) <= set(table.schema.names):
            yield key, value


def _literal(text: str) -> str:
    return "'" + re.sub(r"['\\]", r"\\\g<0>", text) + "'"


def _like(statement: SqlStatement, node: SyntaxNode, names: list[str]) -> list[str]:
    """In Spark's patterns for names, `*` is any text and `|` separates choices."""
    pattern = node.first("StringLit")
    choices = ("*" if pattern is None else statement.constant(pattern)).lower().split("|")
    return [name for name in names if any(fnmatchcase(name.lower(), one.strip()) for one in choices)]


def _texts(names: Sequence[str], rows: Iterable[Sequence[str | None]]) -> pa.Table:
    schema = pa.schema((name, pa.string()) for name in names)
    return pa.Table.from_pylist([dict(zip(names, row, strict=True)) for row in rows], schema)
