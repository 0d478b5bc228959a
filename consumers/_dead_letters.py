"""Storing a record that a handler could not process."""

import traceback
from contextlib import suppress
from typing import Any

import pyarrow as pa

from queue_tables import CommitUnknownError, InvalidArgumentError, OffsetGoneError, Table
from queue_tables.engine import (
    DEFAULT_KIND,
    KIND_COLUMN,
    ReadBatch,
    is_widening,
    store_of,
    to_datetime,
    to_dicts,
)
from queue_tables.schema.alterations import add_columns, widen_column
from queue_tables.schema.new_tables import DEAD_LETTER_FIELDS

_MAX_TEXT_CHARACTERS = 16_000


class DeadLetters:
    def __init__(self, source: Table, target: Table, consumer_id: str | None) -> None:
        self._store, self._target, self._consumer_id = store_of(source), target, consumer_id
        have = store_of(target).definition.visible
        for field in (*self._store.definition.visible, *DEAD_LETTER_FIELDS):
            is_newer = (
                field.name in self._store.definition.schema.field_ids and self._store.definition.schema.id
            )
            if not is_newer and (field.name not in have.names or have.field(field.name).type != field.type):
                raise InvalidArgumentError(
                    f"{target.name} cannot hold dead letters of {source.name}, as it has no column {field.name!r} "
                    f"of type {field.type}. Create one with `catalog.create_dead_letter_table`."
                )
        if target.location == source.location:
            raise InvalidArgumentError("A table cannot be its own dead-letter table.")

    def store(self, in_hand: ReadBatch, error: Exception, attempts: int) -> None:
        """Blocks. `in_hand` is the record's row."""
        store, bucket_id, offset = self._store, in_hand.bucket_id, in_hand.start
        rows = self._whole(in_hand)
        row = to_dicts(rows)[0]
        facts: dict[str, Any] = {
            "_origin_table": store.name,
            "_origin_bucket": bucket_id.bucket,
            "_origin_offset": None if offset < 0 else offset,
            "_origin_kind": row.pop(KIND_COLUMN, DEFAULT_KIND),
            "_consumer_id": self._consumer_id,
            "_error": _storable(
                "".join(traceback.format_exception_only(error)).strip()[:_MAX_TEXT_CHARACTERS]
            ),
            "_traceback": _storable("".join(traceback.format_exception(error))[-_MAX_TEXT_CHARACTERS:]),
            "_attempts": attempts,
            "_failed_at": to_datetime(store.runtime.now_ms()),
        }
        self._follow(rows.schema)
        self._target.write(row | facts)

    def _whole(self, in_hand: ReadBatch) -> pa.Table:
        """The row is read again, as the consumer may read only some columns. It may have been removed since."""
        head, store = self._store.head(), self._store.frozen()
        source, offset = store.kind.row_source(store.definition.visible.names), in_hand.start
        with suppress(OffsetGoneError):
            if len(rows := next(source.read(head, in_hand.bucket_id, offset, offset + 1, 1)).rows):
                return rows.slice(0, 1)
        return in_hand.rows

    def _follow(self, columns: pa.Schema) -> None:
        """Give the dead-letter table the columns that the source has gained or widened, and allow for lost ones."""
        target = store_of(self._target)
        wanted = {field.name: field for field in columns if field.name != KIND_COLUMN}
        names = self._target.schema.names
        if new := {name: field.type for name, field in wanted.items() if name not in names}:
            add_columns(target, new, {}, exist_ok=True)
        for have in target.definition.visible:
            field = wanted.get(have.name, have.with_nullable(True))
            if have.name in DEAD_LETTER_FIELDS.names:
                continue
            kind = have.type if is_widening(field.type, have.type) else field.type
            if not is_widening(have.type, kind):
                raise InvalidArgumentError(
                    f"Column {have.name!r} is {have.type} in {target.name}, but is now {kind} in "
                    f"{self._store.name}. Rename it in {target.name}, and run again."
                )
            if kind != have.type or field.nullable > have.nullable:
                widen_column(target, have.name, kind)

    def unknown_outcome(self) -> CommitUnknownError:
        return CommitUnknownError(
            f"The store did not answer in time, so a dead letter may or may not be in {self._target.name}. "
            "Its record will be delivered again. Run again, or raise the consumer's `timeout`."
        )


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
