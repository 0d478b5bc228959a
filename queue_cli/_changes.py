"""`produce` for change events: from files, a pipe, one of our topics, or Kafka.

Invariant: a topic's offsets are stored with the rows. The consumer ID only keeps unread events from being removed.
"""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

import pyarrow as pa

from queue_cli._arguments import column_names
from queue_cli._layout import Layout, existing_table
from queue_cli._output import print_result, tell_note
from queue_cli._signals import StopSignals
from queue_cli._text import counted
from queue_tables import Catalog, InvalidArgumentError, Table
from queue_tables.rows.json_text import plain_rows, to_json
from queue_tables.table import log_of

if TYPE_CHECKING:
    from consumers import Batch
    from producers.cdc import ChangeWriter

_TOPIC, _KAFKA = "topic://", "kafka://"
_WAIT_SECONDS = 0.2
_RECORDS_PER_POLL = 50_000


def is_change_format(format: str | None) -> bool:
    return format is not None and format.endswith("-json")


def create_keyed(
    layout: Layout, catalog: Catalog, name: str, schema: pa.Schema, key: tuple[str, ...]
) -> Table:
    return replace(layout, primary_key=list(key)).create(catalog, name, schema, exist_ok=True)


@dataclass(frozen=True)
class ChangeLoad:
    catalog: Catalog
    name: str
    format: str
    layout: Layout
    source_table: str | None
    decimal_encoding: str | None
    dead_letter: str | None
    encoding: str | None
    producer_id: str | None
    again: bool
    follow: bool

    def run(self, sources: Sequence[str | BinaryIO]) -> None:
        import asyncio  # these are slow to import, and only change events need them

        from producers import cdc
        from producers.cdc._cluster import Cluster

        url = next(
            (one for one in sources if isinstance(one, str) and one.startswith((_TOPIC, _KAFKA))), None
        )
        if url is not None and (len(sources) > 1 or self.again or self.encoding):
            raise InvalidArgumentError(
                "A topic is read alone, as UTF-8. Leave out files, --again and --encoding."
            )
        if url is None and self.follow:
            raise InvalidArgumentError(f"--follow is for {_TOPIC}NAME and {_KAFKA}HOST/NAME. Leave it out.")
        topic = self.catalog.table(url.removeprefix(_TOPIC)) if url and url.startswith(_TOPIC) else None
        if table := existing_table(self.catalog, self.name):
            self.layout.check(table)
        kind, name = ("topic", topic.name) if topic else ("kafka", Cluster(url).topic if url else "")
        writer = cdc.ChangeWriter(
            self.catalog,
            self.name,
            self.format,
            primary_key=column_names(self.layout.primary_key, table.schema.names if table else ()) or (),
            source_table=self.source_table,
            decimal_encoding=self.decimal_encoding,
            producer_id=self.producer_id or (_name_of(f"changes-{kind}", name) if url else None),
            create=partial(create_keyed, self.layout, self.catalog),
            dead_letter=self.dead_letter,
            on_notice=tell_note,
        )
        try:
            with StopSignals() as signals:
                if topic is not None:
                    asyncio.run(self._apply_topic(writer, topic, signals))
                elif url is not None:
                    cdc.apply_kafka(writer, url, follow=self.follow, should_stop=lambda: signals.is_requested)
                else:
                    cdc.apply_files(
                        writer,
                        *sources,
                        again=self.again,
                        encoding=self.encoding,
                        interruptible=signals.interruptible,
                    )
                signals.raise_if_cut_short(follow=self.follow)
        except BaseException as error:
            stored = writer.applied.changes
            error.add_note(
                f"Stored before that: {counted(stored, 'change')}." if stored else "Nothing was stored."
            )
            raise
        self._print(writer)

    async def _apply_topic(self, writer: "ChangeWriter", topic: Table, signals: StopSignals) -> None:
        import asyncio  # as above

        from consumers import Consumer

        if topic.primary_key or topic.partition_by:
            raise InvalidArgumentError(
                f"Table {topic.name} has a primary key or partitions, so it does not keep events in order. "
                "Use a topic made with `qtab create --topic`."
            )
        identity = topic.options.get("queue.table-id")
        stored = writer.position if isinstance(writer.position, dict) else {}
        offsets = dict(stored["offsets"]) if "offsets" in stored and stored.get("topic") == identity else {}
        if not offsets and _was_rescaled(topic):
            tell_note(
                f"Topic {topic.name} has been rescaled, and a key's events from before and after have no order. If "
                "it still has events from before, rows may end up stale: have the source send a snapshot."
            )
        consumer_id = _name_of(
            self.producer_id or "changes", self.name if "." in self.name else f"default.{self.name}"
        )
        async with Consumer(
            topic, consumer_id, auto_commit=False, follow=self.follow, pin="rows"
        ) as consumer:
            await consumer.seek(to="earliest")
            for bucket, offset in offsets.items():
                await consumer.seek(int(bucket), offset)
            while not signals.is_requested and not consumer.finished:
                if batch := await consumer.poll(_WAIT_SECONDS, _RECORDS_PER_POLL):
                    _add_batch(writer, batch, offsets)
                    await asyncio.to_thread(writer.commit, {"topic": identity, "offsets": offsets})
                    await consumer.commit()

    def _print(self, writer: "ChangeWriter") -> None:
        applied, name = writer.applied, writer.table.name if writer.table else self.name
        changes = counted(applied.changes, "change")
        sentence = (
            f"Created {name} and applied {changes}." if applied.created else f"Applied {changes} to {name}."
        )
        if applied.bad_events:
            sentence += f" {counted(applied.bad_events, 'bad event')} went to {self.dead_letter}."
        print_result(
            sentence,
            table=name,
            rows=applied.changes,
            snapshot_id=applied.snapshot,
            created=applied.created,
            bad_rows=applied.bad_events,
        )


def _was_rescaled(topic: Table) -> bool:
    log = log_of(topic)
    earlier = map(log.schemas.get, range(log.definition.schema.id))
    return any(schema.options.get("bucket") != str(topic.buckets) for schema in earlier)


def _add_batch(writer: "ChangeWriter", batch: "Batch", offsets: dict[str, int]) -> None:
    """A row holds an event in its `value`, or is one."""
    from producers.cdc import Origin  # as above

    rows = batch.to_arrow(offsets=True)
    buckets, numbers = rows["_bucket"].to_pylist(), rows["_offset"].to_pylist()
    rows = rows.drop_columns(["_bucket", "_offset"])
    values = rows["value"].to_pylist() if "value" in rows.column_names else map(to_json, plain_rows(rows))
    keys = rows["key"].to_pylist() if "key" in rows.column_names else [None] * len(rows)
    origins = [Origin(f"bucket {bucket}", at, "offset") for bucket, at in zip(buckets, numbers, strict=True)]
    writer.add_batch(list(values), keys, origins=origins)
    offsets.update((str(bucket), at + 1) for bucket, at in zip(buckets, numbers, strict=True))


def _name_of(prefix: str, name: str) -> str:
    """A producer or consumer ID, which must be short and plain."""
    plain = re.sub(r"[^\w.-]", "_", f"{prefix}-{name}")
    return plain if len(plain.encode()) <= 200 else f"{plain[:40]}-{zlib.crc32(plain.encode()):08x}"
