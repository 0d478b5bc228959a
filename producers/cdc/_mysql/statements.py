"""What a statement in the binary log does to rows, where no row event says so.

Invariant: an ALTER TABLE counts as rewriting rows unless each of its clauses is known not to. A needless
comparison with the source only takes time.
"""

import re

from producers.cdc._model.source import Doubt, LogEntry
from producers.cdc._mysql.binlog_events import Statement

_NAME = r"`(?:[^`]|``)+`|\"(?:[^\"]|\"\")+\"|[\w$]+"
_TEXT = r"'(?:[^'\\]|\\.)*+'"
# The server runs what is inside /*! */, so of those only the marks go.
_COMMENTS = re.compile(rf"({_NAME}|{_TEXT})|/\*!\d*|/\*.*?\*/|\*/|(?:--\s|#)[^\n]*", re.DOTALL)
_QUOTED = re.compile(rf"(?=[`\"])(?:{_NAME})|(?:{_TEXT})+", re.DOTALL)
_BRACKETS = re.compile(r"\([^()]*\)")
_TRUNCATE = re.compile(rf"TRUNCATE\s*(?:TABLE\b\s*)?(?:({_NAME})\s*\.\s*)?({_NAME})[\s;]*", re.IGNORECASE)
_DROP_DATABASE = re.compile(r"DROP\s+(?:DATABASE|SCHEMA)\b", re.IGNORECASE)
_REWRITES = re.compile(r"TRUNCATE|(?:ALTER|RENAME|DROP)\s+TABLE|REPAIR", re.IGNORECASE)
_REDEFINES = re.compile(r"ALTER\s+TABLE|OPTIMIZE|(?:CREATE|DROP)\s+(?:\w+\s+)?INDEX\b", re.IGNORECASE)
_WRITES = re.compile(r"INSERT|REPLACE|UPDATE|DELETE|WITH|LOAD|SELECT", re.IGNORECASE)
_AS_STATEMENT = "A session has logged a write as a statement. Keep binlog_format=ROW in every session."
_ALTER_TABLE = re.compile(r"ALTER TABLE [\w$]+(?: ?\. ?[\w$]+)? (.*)", re.IGNORECASE)
_HARMLESS_CLAUSE = re.compile(
    r"(?:ADD|DROP|ALTER|RENAME) (?:CONSTRAINT (?:[\w$]+ )?)?(?:INDEX|KEY|UNIQUE|FULLTEXT|SPATIAL|CHECK) .*"
    r"|ALTER (?:COLUMN )?[\w$]+ (?:SET|DROP) DEFAULT\b.*|ADD PARTITION .*|(?:ENABLE|DISABLE) KEYS"
    r"|(?:ALGORITHM|LOCK|COMMENT|AUTO_INCREMENT)[ =]+\w+",
    re.IGNORECASE,
)


def with_effects_of(query: str, statement: Statement, database: str, entry: LogEntry) -> LogEntry:
    """The entry, saying which tables of `database` the statement empties or may have changed."""
    plain, ours = _COMMENTS.sub(lambda match: match[1] or " ", query).strip(), database.lower()
    default_database = statement.default_database
    if match := _TRUNCATE.fullmatch(plain):
        owner, name = _unquoted(match[1]) if match[1] else default_database, _unquoted(match[2])
        if owner.lower() != ours:
            return entry
        exact = [name] if owner == database else []
        # A server with `lower_case_table_names` takes other spellings too.
        return entry._replace(
            truncated=exact,
            redefined=exact.__contains__,
            stale=lambda table: table.lower() == name.lower() and table not in exact,
        )
    if _DROP_DATABASE.match(plain) and ours in _names_in(plain):
        return entry._replace(stale=lambda _: True)
    if _WRITES.match(plain):  # triggers, views and functions can write tables that it does not name
        is_ours = not statement.databases or ours in map(str.lower, statement.databases)
        return entry._replace(doubt=Doubt(_AS_STATEMENT, lambda _: True)) if is_ours else entry
    rewrites = _REWRITES.match(plain) and not _alters_no_row(plain)
    if rewrites or _REDEFINES.match(plain):
        names = _names_in(query) | _names_in(plain)

        def is_named(table: str) -> bool:
            return table.lower() in names

        if ours in names | {default_database.lower()}:
            return entry._replace(stale=is_named if rewrites else None, redefined=is_named)
    return entry


def _alters_no_row(query: str) -> bool:
    if "\\" in query or not query.upper().startswith("ALTER"):  # sql_mode decides what a backslash means
        return False
    outline, count = _QUOTED.sub(" _ ", query), 1
    while count:
        outline, count = _BRACKETS.subn(" _ ", outline)
    match = _ALTER_TABLE.fullmatch(" ".join(outline.split()))
    return match is not None and all(_HARMLESS_CLAUSE.fullmatch(one.strip()) for one in match[1].split(","))


def _names_in(query: str) -> set[str]:
    return {_unquoted(name).lower() for name in re.findall(_NAME, query)}


def _unquoted(name: str) -> str:
    return name[1:-1].replace(name[0] * 2, name[0]) if name[0] in '`"' else name
