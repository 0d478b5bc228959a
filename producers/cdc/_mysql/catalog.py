"""What MySQL's catalog says about a database's tables, and about the foreign keys that change their rows."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from producers.cdc._model.activity import LoggingSwitches, TableTimes
from producers.cdc._model.pending import Change
from producers.cdc._model.row_schemas import TypedSchema
from producers.cdc._model.source import SourceTable, name_clash, signature_of
from producers.cdc._mysql.charsets import Query
from producers.cdc._mysql.types import column_for

TableName = tuple[str, str]  # with its database

_ENGINES_WITHOUT_ROWS = ("BLACKHOLE", "FEDERATED", "MRG_MYISAM")
_TABLES = """
    SELECT TABLE_NAME, ENGINE, UNIX_TIMESTAMP(CREATE_TIME), UNIX_TIMESTAMP(UPDATE_TIME)
    FROM information_schema.TABLES WHERE TABLE_SCHEMA = DATABASE() AND TABLE_TYPE = 'BASE TABLE'
    ORDER BY TABLE_NAME
"""
_COLUMNS = """
    SELECT TABLE_NAME, COLUMN_NAME, COLUMN_TYPE FROM information_schema.COLUMNS
    WHERE TABLE_SCHEMA = DATABASE() ORDER BY ORDINAL_POSITION
"""
_KEYS = """
    SELECT TABLE_NAME, COLUMN_NAME FROM information_schema.STATISTICS
    WHERE TABLE_SCHEMA = DATABASE() AND INDEX_NAME = 'PRIMARY' ORDER BY SEQ_IN_INDEX
"""
_FOREIGN_KEYS = """
    SELECT TABLE_NAME, REFERENCED_TABLE_SCHEMA, REFERENCED_TABLE_NAME, REFERENCED_COLUMN_NAME,
        DELETE_RULE IN ('CASCADE', 'SET NULL'), UPDATE_RULE IN ('CASCADE', 'SET NULL')
    FROM information_schema.KEY_COLUMN_USAGE JOIN information_schema.REFERENTIAL_CONSTRAINTS
        USING (CONSTRAINT_SCHEMA, CONSTRAINT_NAME, TABLE_NAME, REFERENCED_TABLE_NAME)
    WHERE CONSTRAINT_SCHEMA = %s
"""


class Cascade(NamedTuple):
    """One column of a foreign key, from its parent's side. `reached` has the child and the child's descendants."""

    column: str
    on_delete: bool
    on_update: bool
    reached: frozenset[TableName]

    def follows(self, updates: Sequence[Change]) -> bool:
        """Whether one of these updates of the parent changes the column."""
        return self.on_update and any(
            name.lower() == self.column
            and (name not in (one.before or ()) or (one.before or {})[name] != value)
            for one in updates
            for name, value in one.row.items()
        )


def read_tables(
    query: Query, switches: LoggingSwitches
) -> tuple[dict[str, SourceTable], dict[str, dict[str, str]]]:
    """The tables, and the SQL types of their columns."""
    listed = query(_TABLES)
    types: dict[str, dict[str, str]] = defaultdict(dict)
    keys: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for table, column, sql_type in query(_COLUMNS):
        types[table][column] = sql_type
    for table, column in query(_KEYS):
        keys[table] += (column,)
    tables = {
        name: SourceTable(
            name,
            keys[name],
            TypedSchema({column: column_for(sql_type) for column, sql_type in types[name].items()}),
            signature_of(types[name]),
            _refusal(name, engine, keys[name]) or name_clash(types[name]),
            times=TableTimes(int(defined_at or 0), int(written_at or 0), switches),
        )
        for name, engine, defined_at, written_at in listed
        if name in types
    }
    return tables, types


def read_cascades(
    query: Query, database: str, fold: Callable[[str], str]
) -> Mapping[TableName, list[Cascade]]:
    """By parent, the foreign keys whose actions can reach a table of the database, from whichever database."""
    keys, children = [], defaultdict(set)
    databases = [fold(database)]
    for one in databases:  # which grows by those of the parents
        for table, parent_database, parent_table, column, on_delete, on_update in query(_FOREIGN_KEYS, [one]):
            if on_delete or on_update:
                parent, child = (fold(parent_database), fold(parent_table)), (one, fold(table))
                keys.append((parent, child, column.lower(), bool(on_delete), bool(on_update)))
                children[parent].add(child)
                databases += {parent[0]}.difference(databases)
    cascades = defaultdict(list)
    for parent, child, column, on_delete, on_update in keys:
        reached = [child]
        for table in reached:
            reached += children[table].difference(reached)
        cascades[parent].append(Cascade(column, on_delete, on_update, frozenset(reached)))
    return dict(cascades)


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _refusal(name: str, engine: str | None, key: Sequence[str]) -> str | None:
    if not key:
        return f"It has no primary key. Run ALTER TABLE {quoted(name)} ADD PRIMARY KEY (...)."
    if (engine or "").upper() in _ENGINES_WITHOUT_ROWS:
        return f"Its engine is {engine}, which keeps no rows of its own. Sync the tables that have them."
    return None
