"""What PostgreSQL's catalog says about each table: whether its log is complete, and what its rows depend on.

DDL reaches no logical log, so a signature holds every fact whose change can alter rows or hide them from the log.
Where a fact can be changed and changed back, it comes with the `xmin` of its catalog row. No query locks a table.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from psycopg.sql import Identifier

from producers.cdc._model.errors import SourceError
from producers.cdc._model.row_schemas import SourceColumn, TypedSchema
from producers.cdc._model.source import SourceTable, name_clash, signature_of
from producers.cdc._postgres.pgoutput import ExpectedTable, table_name
from producers.cdc._postgres.types import column_for

_FIRST_WITH_PUBLISHED_SCHEMAS = 150000
_FIRST_TO_PUBLISH_GENERATED_COLUMNS = 180000
_STORED, _VIRTUAL = "s", "v"  # the kinds of generated column
_MONEY_TYPES, _FIRST_USER_TYPE = (790, 791), 16384
_PLAIN_CURRENCY = "-$1,234,567.00"  # `lc_monetary` decides both the amount and the spelling of `money`
_ACTIONS = ("insert", "update", "delete", "truncate")

# For a query of `pg_class c`.
PRIMARY_INDEX = "LEFT JOIN pg_index k ON k.indrelid = c.oid AND k.indisprimary AND k.indisvalid"
HAS_IDENTITY = "c.relreplident = 'f' OR k.indimmediate AND (c.relreplident = 'd' OR k.indisreplident)"
# `to_jsonb` reads the columns that older servers lack.
_PUBLICATION = """
    SELECT to_jsonb(p), xmin::text, pg_has_role(pubowner, 'USAGE') FROM pg_publication p WHERE pubname = %s
"""
_MEMBERS = """
    SELECT prrelid, oid, coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL
    FROM pg_publication_rel r WHERE prpubid = %s::oid
"""
_MEMBERS_BY_SCHEMA = """
    SELECT d.objid, concat_ws(' ', s.oid, d.xmin) FROM pg_publication_namespace s
        JOIN pg_depend d ON d.refclassid = 'pg_namespace'::regclass AND d.refobjid = s.pnnspid
    WHERE s.pnpubid = %s::oid AND d.classid = 'pg_class'::regclass
"""
# ATTACH PARTITION updates every column's catalog row. So if one is still from the command that made the system
# columns, the table has been a partition since it was empty. Its first file is named after its OID.
_RELATIONS = f"""
    SELECT c.oid, CASE WHEN c.relispartition THEN nullif(pg_partition_root(c.oid)::oid, c.oid) ELSE c.oid END,
        n.nspname, c.relname, c.relkind = 'p', c.relpersistence = 'p', {HAS_IDENTITY},
        has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE'),
        pg_has_role(c.relowner, 'USAGE'), NOT k.indimmediate,
        ARRAY(SELECT DISTINCT attgenerated::text FROM pg_attribute
            WHERE attrelid = c.oid AND c.relreplident = 'f' AND attgenerated <> '' AND NOT attisdropped),
        c.relispartition AND c.relfilenode IN (0, c.oid) AND EXISTS (
            SELECT FROM pg_attribute a JOIN pg_attribute s ON s.attrelid = c.oid AND s.attnum = -1
            WHERE a.attrelid = c.oid AND a.attnum > 0 AND a.xmin = s.xmin AND a.cmin = s.cmin),
        concat_ws(' ', c.oid, c.relfilenode,
            (SELECT oid FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p'),
            (SELECT xmin FROM pg_inherits WHERE inhrelid = c.oid AND c.relispartition)),
        (k.indkey::int2[])[0:k.indnkeyatts - 1],
        (SELECT json_agg(json_build_array(attnum, attname, atttypid::int8, atttypmod) ORDER BY attnum)
            FROM pg_attribute
            WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated::text IN ('', %s)
                AND NOT c.relispartition)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace {PRIMARY_INDEX}
    WHERE c.relkind IN ('r', 'p') AND n.nspname !~ '^(pg_|information_schema$)'
    ORDER BY c.oid
"""
# The enum labels and the members that spell a user's type, through any arrays, domains, ranges and composites.
_SPELLINGS = """
    WITH RECURSIVE members AS NOT MATERIALIZED (
        SELECT t.oid, attnum, atttypid FROM pg_type t JOIN pg_attribute ON attrelid = typrelid
        WHERE attnum > 0 AND NOT attisdropped
    ), parts(whole, part) AS (
        SELECT atttypid, atttypid FROM pg_attribute WHERE atttypid >= 16384
        UNION SELECT whole, within.oid FROM parts, LATERAL (
            SELECT refobjid FROM pg_depend
            WHERE classid = 'pg_type'::regclass AND objid = part AND refclassid = classid
            UNION ALL SELECT atttypid FROM members WHERE oid = part) within(oid)
    )
    SELECT whole, md5(string_agg(fact, ',' ORDER BY fact)) FROM parts, LATERAL (
        SELECT concat_ws(' ', oid, xmin, enumlabel) FROM pg_enum WHERE enumtypid = part
        UNION ALL SELECT concat_ws(' ', oid, attnum, atttypid) FROM members WHERE oid = part) facts(fact)
    GROUP BY whole
"""

_Query = Callable[..., list[tuple[Any, ...]]]


class _Relation(NamedTuple):
    """A table or a partition.

    `generated_in_identity` has the kinds of generated column that a full replica identity takes in.
    `began_empty`: a partition whose rows have all come through its table's log.
    """

    oid: int
    root: int | None  # None for a partition that was detached during the query
    schema: str
    bare_name: str
    is_partitioned: bool
    is_logged: bool
    has_identity: bool | None
    is_readable: bool
    is_ours: bool
    has_deferrable_key: bool | None
    generated_in_identity: list[str]
    began_empty: bool
    storage: str
    key_numbers: list[int] | None
    columns: list[tuple[int, str, int, int]] | None

    @property
    def quoted(self) -> str:
        return Identifier(self.schema, self.bare_name).as_string()


class DescribedTable(NamedTuple):
    """A table, as a sync and as the replication stream need to know it."""

    oid: int
    identifier: Identifier
    is_partitioned: bool
    table: SourceTable
    expected: ExpectedTable


class _Publication:
    """The publication as the catalog has it. A missing one is made later, with `settings_for`."""

    def __init__(self, query: _Query, name: str, server_version: int) -> None:
        self._name = Identifier(name).as_string()
        self._is_ours = True
        self._knows_generated = server_version >= _FIRST_TO_PUBLISH_GENERATED_COLUMNS
        self._settings: dict[str, Any] = {}
        self._members: dict[int, int] = {}
        self._by_schema: dict[int, str] = {}
        self._filtered: set[int] = set()
        if found := query(_PUBLICATION, name):
            self._settings, self._version, self._is_ours = found[0]
            members = query(_MEMBERS, self._settings["oid"])
            self._members = {table: oid for table, oid, _ in members}
            self._filtered = {table for table, _, is_filtered in members if is_filtered}
            if server_version >= _FIRST_WITH_PUBLISHED_SCHEMAS:
                self._by_schema = dict(query(_MEMBERS_BY_SCHEMA, self._settings["oid"]))

    def membership(self, oid: int) -> tuple[object, ...] | None:
        """None if the table is not published. It is never the same again after a time when it was not."""
        if self._settings.get("puballtables") or oid in self._members or oid in self._by_schema:
            return self._version, self._members.get(oid), self._by_schema.get(oid)
        return None

    @property
    def sends_stored_columns(self) -> bool:
        return self._knows_generated and self._settings.get("pubgencols", _STORED) == _STORED

    def repairs(self, relations: Sequence[_Relation]) -> list[str]:
        """If we own it, the next statements to run so that the server refuses no write on its account."""
        if not self._is_ours:
            return []
        if self._knows_generated and not self.sends_stored_columns:
            return [f"ALTER PUBLICATION {self._name} SET (publish_generated_columns = stored)"]
        unwritable = {
            one.root
            for one in relations
            if (one.oid == one.root or not one.is_partitioned)
            and (not one.has_identity or self._unsent_in_identity(one))
        }
        # A table that has become a partition is followed through its root, if at all.
        return [
            f"ALTER PUBLICATION {self._name} DROP TABLE ONLY {one.quoted}"
            for one in relations
            if one.oid in self._members and (one.oid in unwritable or one.oid != one.root)
        ]

    def refusal(self, table: _Relation, parts: Sequence[_Relation]) -> str | None:
        alter = f"ALTER PUBLICATION {self._name}"
        for one in parts:
            if unsent := self._unsent_in_identity(one):
                remedy = f"{alter} SET (publish_generated_columns = stored)"
                if _VIRTUAL in unsent:
                    remedy = f"ALTER TABLE {one.quoted} REPLICA IDENTITY DEFAULT"
                return (
                    f"PostgreSQL refuses updates to {one.quoted} while it is published, as its replica identity "
                    f"is FULL and has a generated column that is not sent. Run {remedy}."
                )
        if table.is_partitioned and not self._settings.get("pubviaroot", True):
            return (
                "The publication sends its changes under the names of its partitions. "
                f"Run {alter} SET (publish_via_partition_root = true)."
            )
        if self.membership(table.oid) is None and not (table.is_ours and self._is_ours):
            adding = f"{alter} ADD" if self._settings else f"CREATE PUBLICATION {self._name} FOR"
            return (
                "It is not published, and the user does not own both it and the publication. "
                f"Have their owner run {adding} TABLE {table.quoted}."
            )
        if table.oid in self._filtered:
            return (
                "The publication has a row filter or a column list for it. "
                f"Run {alter} DROP TABLE {table.quoted}; {alter} ADD TABLE {table.quoted}."
            )
        return None

    def check(self) -> None:
        """Raise SourceError if it withholds changes from all tables."""
        if missing := [action for action in _ACTIONS if not self._settings.get(f"pub{action}", True)]:
            raise SourceError(
                f"The publication {self._name} leaves out {', '.join(missing)}, so the tables would differ from "
                f"the source. Run ALTER PUBLICATION {self._name} SET (publish = '{', '.join(_ACTIONS)}'), or "
                "give the sync a publication of its own with --slot."
            )

    def _unsent_in_identity(self, table: _Relation) -> set[str]:
        """The kinds of generated column for which the server would refuse updates. Older servers refuse none."""
        kinds = set(table.generated_in_identity if self._knows_generated else ())
        return kinds - {_STORED} if self.sends_stored_columns else kinds


class PostgresCatalog:
    """A reader of the tables' descriptions.

    `alter` runs a statement that changes the publication, or gives up after a while.
    """

    def __init__(
        self, query: _Query, alter: Callable[[str], None], publication: str, server_version: int
    ) -> None:
        self._query, self._alter = query, alter
        self._publication, self._server_version = publication, server_version
        self._domains: dict[int, tuple[int, int]] = {}

    def column(self, oid: int, modifier: int) -> SourceColumn:
        while oid in self._domains:
            oid, modifier = self._domains[oid]
        return column_for(oid, modifier)

    def tables(self) -> Iterator[DescribedTable]:
        """Every table. First the publication is repaired, where it makes the server refuse writes."""
        while True:
            publication = _Publication(self._query, self._publication, self._server_version)
            generated = _STORED if publication.sends_stored_columns else ""
            relations = [_Relation(*row) for row in self._query(_RELATIONS, generated)]
            if not (repairs := publication.repairs(relations)):
                break
            for statement in repairs:
                self._alter(statement)
        publication.check()
        ((self._currency,),) = self._query("SELECT (-1234567)::money::text")
        domains = self._query("SELECT oid, typbasetype, typtypmod FROM pg_type WHERE typtype = 'd'")
        self._domains = {oid: (base, modifier) for oid, base, modifier in domains}
        spellings: dict[int, str] = dict(self._query(_SPELLINGS))
        partitions = defaultdict(list)
        for one in relations:
            if one.oid != one.root:
                partitions[one.root].append(one)
        for one in relations:
            if one.oid == one.root:
                yield self._describe(one, partitions[one.oid], publication, spellings)

    def _describe(
        self,
        root: _Relation,
        partitions: Sequence[_Relation],
        publication: _Publication,
        spellings: dict[int, str],
    ) -> DescribedTable:
        name, columns = table_name(root.schema, root.bare_name), root.columns or []
        named = {number: column for number, column, _, _ in columns}
        key = tuple(named.get(number, "") for number in root.key_numbers or ())
        layout = [(column, kind, modifier) for _, column, kind, modifier in columns]
        row_schema = TypedSchema({column: self.column(kind, modifier) for column, kind, modifier in layout})
        parts = [root, *(one for one in partitions if not one.is_partitioned)]
        refusal = (
            _refusal(root, key, parts) or publication.refusal(root, parts) or name_clash(row_schema.columns)
        )
        membership = publication.membership(root.oid)
        own = signature_of(root.storage, columns, [spellings.get(kind) for _, kind, _ in layout], membership)
        if self._currency != _PLAIN_CURRENCY and any(_may_hold_money(kind) for _, kind, _ in layout):
            own = signature_of(own, self._currency)
        *earlier, signature = _signatures(own, partitions)
        return DescribedTable(
            root.oid,
            Identifier(root.schema, root.bare_name),
            root.is_partitioned,
            SourceTable(name, key, row_schema, signature, refusal, membership is not None, earlier),
            ExpectedTable(name, layout, frozenset(key), {one.oid for one in partitions}, refusal is not None),
        )


def settings_for(server_version: int) -> str:
    """The options of a new publication."""
    knows_generated = server_version >= _FIRST_TO_PUBLISH_GENERATED_COLUMNS
    return "publish_via_partition_root = true" + ", publish_generated_columns = stored" * knows_generated


def _may_hold_money(kind: int) -> bool:
    return kind in _MONEY_TYPES or kind >= _FIRST_USER_TYPE


def _signatures(own: int, partitions: Sequence[_Relation]) -> list[int]:
    """The table's signature, after those it had before each of its newest partitions that began empty."""
    signatures = [own]
    for one in partitions:
        following = signature_of(signatures[-1], one.storage)
        if not one.began_empty:
            signatures.clear()
        signatures.append(following)
    return signatures


def _refusal(root: _Relation, key: Sequence[str], parts: Sequence[_Relation]) -> str | None:
    name = root.quoted
    if not root.is_readable:
        return f"The user may not read it. Run GRANT SELECT ON {name} TO the user."
    if not key or not all(key):
        return f"It has no primary key of ordinary columns. Run ALTER TABLE {name} ADD PRIMARY KEY (...)."
    if root.has_deferrable_key:
        return (
            "Its primary key is deferrable, so two rows can have one key in the log. "
            f"Run ALTER TABLE {name} DROP CONSTRAINT ..., ADD PRIMARY KEY (...) NOT DEFERRABLE."
        )
    for one in parts:
        subject = "It" if one is root else f"Its partition {one.quoted}"
        if not one.is_logged:
            return f"{subject} is unlogged. Run ALTER TABLE {one.quoted} SET LOGGED."
        if not one.has_identity:
            return f"{subject} does not log its key. Run ALTER TABLE {one.quoted} REPLICA IDENTITY FULL."
    return None
