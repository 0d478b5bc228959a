"""What the stored tables were given. The tests go on from where the maker stopped, with the same programs."""

import json
import os
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

from consumers import Consumer
from producers.cdc import ChangeWriter, apply_files
from producers.files import FileLoader
from tests.spark_source.driving import FORMAT, drain, read_stream

STORED = Path(__file__).with_name("stored")
NOON = datetime(2025, 3, 30, 12, tzinfo=UTC)
# In the past, so that the tests meet today the ages that they will meet in years.
STORED_AT = NOON + timedelta(days=2)

EVERY_TYPE = {
    "flag": ("BOOLEAN", True),
    "tiny": ("TINYINT", -128),
    "small": ("SMALLINT", 32767),
    "medium": ("INT", -(2**31)),
    "large": ("BIGINT", 2**63 - 1),
    "single": ("FLOAT", 0.5),
    "double": ("DOUBLE", 0.1),
    "wide": ("DECIMAL(38, 2)", Decimal("-123456789012345678901234567890.25")),
    "text": ("STRING", "Zoë\r\n\U0001f600"),
    "raw": ("BYTES", b"\0\xff\r\n"),
    "day": ("DATE", date(1969, 12, 31)),
    "clock": ("TIME(3)", time(23, 59, 59, 999_000)),
    "local": ("TIMESTAMP(3)", datetime(2025, 3, 30, 2, 30)),
    "instant": ("datetime", NOON + timedelta(microseconds=1)),
    "items": ("ARRAY<INT>", [1, None]),
    "pairs": ("MAP<STRING, INT>", [("a", 1)]),
    "member": ("ROW<a INT, b STRING>", {"a": 1, "b": None}),
}


def clock_from(start):
    """A running clock to stand in for `Runtime.now_ms`."""
    behind = datetime.now(UTC) - start
    return lambda _: round(1000 * (datetime.now(UTC) - behind).timestamp())


def order(number, **more):
    """Two users take turns. The first four are of one day, and the rest of the next."""
    day = date(2025, 3, 30 if number < 4 else 31)
    return {
        "id": number,
        "user": ("ada", "barbara")[number % 2],
        "day": day,
        "at": NOON + timedelta(minutes=number),
        **more,
    }


async def write_invoices(catalog):
    async with Consumer(catalog.table("shop.orders"), consumer_id="invoicing", follow=False) as consumer:
        await consumer.transform(
            lambda batch: [{"order": record.value["id"]} for record in batch],
            into=catalog.table("shop.invoices"),
        )


def load_readings(catalog, folder, count):
    """A receipt names its file's real path, so that is made the same on every machine."""
    path = folder / "readings.csv"
    path.write_bytes(b"n\n" + b"".join(b"%d\n" % number for number in range(count)))
    real = os.path.realpath

    def neutral(given, **options):
        return "/inbox/readings.csv" if str(given) == str(path) else real(given, **options)

    with patch("os.path.realpath", neutral):
        return FileLoader(catalog, "readings").load(path)


def apply_customer_events(catalog, folder, count):
    ada, grace, alan = ({"id": key, "name": name} for key, name in enumerate(["ada", "grace", "alan"]))
    changes = [
        ("c", None, ada),
        ("c", None, grace),
        ("u", ada, {**ada, "name": "Ada"}),
        ("d", grace, None),
        ("c", None, alan),
    ]
    events = (
        {"before": before, "after": after, "op": op, "source": {"db": "shop", "table": "customers"}}
        for op, before, after in changes[:count]
    )
    path = folder / "customers.jsonl"
    path.write_bytes(b"".join(json.dumps(event).encode() + b"\n" for event in events))
    return apply_files(ChangeWriter(catalog, "customers", "debezium-json", primary_key="id"), path)


def run_spark_queries(spark, catalog, checkpoints):
    """One copies an append table, and the other a primary-key table with its changes."""
    for source, columns, copy in [
        ("shop.orders", "id", "order_ids"),
        ("accounts", "*, _kind", "accounts_copy"),
    ]:
        stream = read_stream(spark, catalog.table(source), {"consumer-id": "spark", "columns": columns})
        drain(stream.writeStream.format(FORMAT), checkpoints / copy, catalog.table(copy).location)
