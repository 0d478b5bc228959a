"""What a table's options say about merging the records of one key.

Compaction merges any stretch of a key's records ahead of the rest, so a rule is accepted only if that cannot
change the result.
"""

from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa

from queue_tables.arguments import checked_columns
from queue_tables.errors import InvalidArgumentError, UnsupportedFeatureError
from queue_tables.format.schema import TableSchema
from queue_tables.options import COUNTED_FIELDS, TableOptions, field_options
from queue_tables.paimon_options import is_on

_COUNTS_BY_DEFAULT = "queue.counts-by-default"  # stands for the default function count, which is not stored
_DEFAULT_FUNCTION = "fields.default-aggregate-function"

_is = pa.types


def _is_whole(kind: pa.DataType) -> bool:
    return bool(_is.is_integer(kind) or (_is.is_decimal(kind) and not kind.scale))


_TYPES_BY_FUNCTION = {
    "sum": lambda kind: _is.is_integer(kind) or _is.is_floating(kind) or _is.is_decimal(kind),
    "product": lambda kind: _is_whole(kind) or _is.is_floating(kind),  # decimal places round at every step
    "count": _is.is_integer,
    "min": lambda kind: not _is.is_nested(kind) and not _is.is_boolean(kind) and not _is.is_binary(kind),
    "max": lambda kind: not _is.is_nested(kind) and not _is.is_boolean(kind) and not _is.is_binary(kind),
    "first_value": lambda kind: True,
    "first_non_null_value": lambda kind: True,
    "last_value": lambda kind: True,
    "last_non_null_value": lambda kind: True,
    "listagg": _is.is_string,
    "bool_and": _is.is_boolean,
    "bool_or": _is.is_boolean,
    "collect": _is.is_list,
    "merge_map": lambda kind: _is.is_map(kind) and not _is.is_nested(kind.key_type),
}
_RETRACTABLE = ("sum", "product", "last_value", "last_non_null_value", "collect", "merge_map")
_ORDER_FREE = ("sum", "product", "min", "max", "bool_and", "bool_or")


class FieldRule(NamedTuple):
    """The way in which one column's values are merged."""

    function: str = "last_non_null_value"
    ignores_retractions: bool = False
    is_distinct: bool = False
    delimiter: str = ","
    ordered_by: tuple[str, ...] = ()  # its sequence group's ordering fields


class MergeRules:
    """The way in which a table merges the records of one key: its engine, and each column's rule."""

    def __init__(self, schema: TableSchema, options: TableOptions) -> None:
        self.schema, self._options = schema, options
        self.engine = options.merge_engine
        self.sequence_fields = checked_columns("sequence.field", options.sequence_fields, schema.arrow.names)
        self.removes_on_delete = self.engine == "partial-update" and options.remove_on_delete
        # With lookup, a record above level 0 has all its key's older ones merged in, as in Paimon.
        self.stores_whole_rows = options.changelog_producer == "lookup" or is_on(
            schema.options, "force-lookup"
        )
        self.counted = options.counted_fields
        self._given = field_options(schema.options)
        self.fields: dict[str, FieldRule] = {}
        if self.engine in ("partial-update", "aggregation"):
            groups = self._sequence_groups() if self.engine == "partial-update" else {}
            names = [name for name in schema.arrow.names if name not in schema.primary_keys]
            self.fields = {name: self._rule(name, groups.get(name, ())) for name in names}
        self.groups = sorted({rule.ordered_by for rule in self.fields.values() if rule.ordered_by})
        required = (name for name in self.fields if not schema.arrow.field(name).nullable)
        self.required_in_deletes = list(required) if self.removes_on_delete else []
        self.sums, self.products = (
            [name for name, rule in self.fields.items() if rule.function == one] for one in ("sum", "product")
        )
        self.divided = [  # the products that a retraction divides
            name
            for name in self.products
            if not (self.fields[name].ignores_retractions or options.ignore_delete)
        ]

    @property
    def deletes_rows(self) -> bool:
        """Whether -D removes a row, rather than being refused, ignored, or taken off an aggregate."""
        return (self.engine == "deduplicate" or self.removes_on_delete) and not self._options.ignore_delete

    @property
    def keeps_tombstones(self) -> bool:
        """Whether a retraction matters even with nothing older left, to records that come later."""
        return bool(self.sequence_fields) or not (self.engine == "deduplicate" or self.removes_on_delete)

    @property
    def keeps_retracted_rows(self) -> bool:
        """Whether a retraction's values are merged into a row that stays."""
        return bool(self.fields) and not self.removes_on_delete and not self._options.ignore_delete

    @property
    def makes_pairs(self) -> bool:
        """Whether a stretch of records can merge to two: one that takes back, and one that adds."""
        return (self.removes_on_delete or self.engine == "aggregation") and not self.stores_whole_rows

    def columns_needed(self, names: set[str]) -> set[str]:
        groups = (self.fields[name].ordered_by for name in names if name in self.fields)
        may_overflow = not names.isdisjoint([*self.sums, *self.products])  # an error then names the whole key
        return names.union(self.sequence_fields, *groups, self.schema.primary_keys if may_overflow else ())

    def refusal_of_retractions(self) -> str | None:
        """Why -U and -D cannot be written, if so."""
        if self._options.ignore_delete or self.engine == "deduplicate" or self.removes_on_delete:
            return None
        if self.engine == "first-row" or (self.engine == "partial-update" and not self.groups):
            remove = "" if self.engine == "first-row" else " or `partial-update.remove-record-on-delete`"
            return f"a {self.engine} table takes no retractions. Set `ignore-delete`{remove} on a new table."
        for name, rule in self.fields.items():
            retractable = ("sum", "last_value") if rule.ordered_by else _RETRACTABLE
            is_nested_list = rule.function == "collect" and _is.is_nested(self._type(name).value_type)
            if not rule.ignores_retractions and (rule.function not in retractable or is_nested_list):
                return (
                    f"{rule.function} of {name!r} cannot be taken back. Set `fields.{name}.ignore-retract`."
                )
            keeps_a_value = rule.function == "sum" and not rule.ignores_retractions
            if not self.schema.arrow.field(name).nullable and not keeps_a_value:
                return f"that could leave {name!r} null, which is declared NOT NULL. Let it be null."
        return None

    def check_writable(self) -> None:
        """Refuse what would be ignored, or would make results depend on when compaction runs."""
        options, engine = self._options, self.engine
        if self.sequence_fields and engine != "deduplicate":
            raise _unstable(
                f"`sequence.field` with the {engine} engine", "Use a sequence group, or deduplicate."
            )
        for name in self.sequence_fields:
            self._check_ordering_field(name)
        if engine == "first-row" and options.changelog_producer not in ("none", "lookup"):
            raise InvalidArgumentError("A first-row table takes the `changelog-producer` none or lookup.")
        if options.remove_on_delete and (engine != "partial-update" or self.groups or options.ignore_delete):
            raise InvalidArgumentError(
                "`partial-update.remove-record-on-delete` needs the partial-update engine, without sequence "
                "groups or `ignore-delete`."
            )
        if options.row_deduplicate and options.changelog_producer not in ("lookup", "full-compaction"):
            raise InvalidArgumentError(
                "`changelog-producer.row-deduplicate` needs lookup or full-compaction."
            )
        if options.kind_field is not None:
            checked_columns("rowkind.field", options.kind_field, self.schema.arrow.names)
            if not _is.is_string(self._type(options.kind_field)):
                raise InvalidArgumentError("`rowkind.field` must name a string column.")
            if options.kind_field in self.schema.primary_keys:
                raise InvalidArgumentError(
                    "`rowkind.field` cannot be part of the key, or no delete would find its row."
                )
        self._check_fields()

    def _check_fields(self) -> None:
        if (default := self._options.default_function) is not None:
            if not self.fields:
                raise InvalidArgumentError(
                    f"`fields.default-aggregate-function` does not apply to {self.engine}."
                )
            _known_function(default)
        for name, rule in self.fields.items():
            if rule.ordered_by and not self.schema.arrow.field(name).nullable:
                raise InvalidArgumentError(
                    f"Column {name!r} is null until its sequence group is written, so it cannot be NOT NULL."
                )
        for (name, setting), value in self._given.items():
            self._check_setting(name, setting, value)

    def _check_setting(self, name: str, setting: str, value: str) -> None:
        key, rule = f"fields.{name}.{setting}", self.fields.get(name)
        if setting == "sequence-group":
            if self.engine != "partial-update":
                raise InvalidArgumentError(f"`{key}` needs the partial-update engine.")
            return
        if rule is None or name in rule.ordered_by:
            raise InvalidArgumentError(
                f"`{key}` does not name a column that the {self.engine} engine aggregates."
            )
        if setting in ("ignore-retract", "distinct") and value.lower() not in ("true", "false"):
            raise InvalidArgumentError(f"Option {key!r} is {value!r}, but must be true or false.")
        needs = {"distinct": "collect", "list-agg-delimiter": "listagg"}.get(setting, rule.function)
        if needs != rule.function:
            raise InvalidArgumentError(f"`{key}` does not apply to {rule.function}.")
        takes_nulls = rule.function in ("first_value", "last_value")
        if setting == "ignore-retract" and rule.ignores_retractions and takes_nulls:
            raise _unstable(f"`{key}` with {rule.function}", "Use its non-null form.")

    def _rule(self, name: str, ordered_by: tuple[str, ...]) -> FieldRule:
        given = {setting: value for (field, setting), value in self._given.items() if field == name}
        function = (
            None if name in ordered_by else given.get("aggregate-function", self._options.default_function)
        )
        rule = FieldRule(
            ignores_retractions=given.get("ignore-retract", "").lower() == "true",
            is_distinct=given.get("distinct", "").lower() == "true",
            delimiter=given.get("list-agg-delimiter", ","),
            ordered_by=ordered_by,
        )
        if function is not None:
            rule = rule._replace(function=self._checked_function(name, function, rule))
        if self.engine == "aggregation":
            return rule
        if not ordered_by:
            if rule.function != "last_non_null_value":
                raise InvalidArgumentError(
                    f"To aggregate {name!r} in a partial update, put it in a sequence group."
                )
            return rule._replace(ignores_retractions=True)
        if function is not None and rule.function not in (*_ORDER_FREE, "last_value"):
            raise _unstable(
                f"{function} of {name!r} in a sequence group", f"Use last_value, {', '.join(_ORDER_FREE)}."
            )
        return rule._replace(function="last_value") if function is None else rule

    def _checked_function(self, name: str, function: str, rule: FieldRule) -> str:
        function = _known_function(function)
        if function == "count":
            raise UnsupportedFeatureError(
                f"Paimon's own count of {name!r} changes with each compaction. Use sum over ones instead."
            )
        if function == "listagg" and rule.is_distinct:
            raise UnsupportedFeatureError(f"`fields.{name}.distinct` is not supported with listagg.")
        kind = self._type(name)
        is_nested_set = rule.is_distinct and _is.is_list(kind) and _is.is_nested(kind.value_type)
        shown = "count" if name in self.counted else function
        if not _TYPES_BY_FUNCTION[shown](kind) or is_nested_set:
            raise UnsupportedFeatureError(f"{shown} is not supported for {name!r}, which is {kind}.")
        return function

    def _sequence_groups(self) -> dict[str, tuple[str, ...]]:
        """The ordering fields of each field that is in a group, the ordering fields themselves included."""
        groups: dict[str, tuple[str, ...]] = {}
        columns = [name for name in self.schema.arrow.names if name not in self.schema.primary_keys]
        for (heads, setting), members in self._given.items():
            if setting == "sequence-group":
                key = f"fields.{heads}.sequence-group"
                ordering = checked_columns(key, heads.split(","), columns)
                for name in ordering:
                    self._check_ordering_field(name)
                for name in dict.fromkeys([*ordering, *checked_columns(key, members.split(","), columns)]):
                    if groups.setdefault(name, ordering) != ordering:
                        raise InvalidArgumentError(f"Column {name!r} is in two sequence groups.")
        return groups

    def _check_ordering_field(self, name: str) -> None:
        if _is.is_nested(self._type(name)):
            raise InvalidArgumentError(f"Column {name!r} cannot order records, as it is {self._type(name)}.")

    def _type(self, name: str) -> pa.DataType:
        return self.schema.arrow.field(name).type


def with_counts_as_sums(options: Mapping[str, str], new_columns: list[str]) -> dict[str, str]:
    """Paimon's count adds one per stored record, merged or not. We store ones and zeros, and a sum."""
    stored = dict(options)
    if stored.get(_DEFAULT_FUNCTION) == "count":
        del stored[_DEFAULT_FUNCTION]
        stored[_COUNTS_BY_DEFAULT] = "true"
    groups = (heads for heads, setting in field_options(stored) if setting == "sequence-group")
    ordering = {name for heads in groups for name in heads.split(",")}
    for name in new_columns:
        default = "count" if _COUNTS_BY_DEFAULT in stored and name not in ordering else None
        if stored.get(key := f"fields.{name}.aggregate-function", default) == "count":
            if "," in name:
                raise InvalidArgumentError(f"Column {name!r} is counted, so its name cannot have a comma.")
            stored[key] = "sum"
            stored[COUNTED_FIELDS] = ",".join(filter(None, [stored.get(COUNTED_FIELDS), name]))
    return stored


def _known_function(function: str) -> str:
    function = "first_non_null_value" if function == "first_not_null_value" else function
    if function not in _TYPES_BY_FUNCTION:
        known = ", ".join(_TYPES_BY_FUNCTION)
        raise UnsupportedFeatureError(f"The aggregate function {function!r} is not supported. Use {known}.")
    return function


def _unstable(what: str, remedy: str) -> UnsupportedFeatureError:
    return UnsupportedFeatureError(
        f"{what} is not supported: its result would depend on when compaction runs. {remedy}"
    )
