"""What `qtab demo` does.

Invariant: each tick stands for a comparison of what came out with what was sent. A mismatch raises.
"""

import asyncio
import random
import shlex
import time
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.text import Text

import spark_source
from consumers import Consumer
from producers import Producer
from queue_cli._terminal import plain_console, print_table
from queue_cli._text import printable
from queue_tables import Catalog, VerificationError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession
    from pyspark.sql.streaming.query import StreamingQuery

Row = dict[str, Any]

_CUSTOMERS = ("ada", "alan", "barbara", "edsger", "grace", "leslie", "margaret", "niklaus")
_FIRST_ORDERS, _LATER_ORDERS, _STOP_AFTER = 10_000, 5_000, 4_000
_SPARK_PATIENCE_SECONDS = 240
_TOTALS_QUERY = "SELECT customer, count(*) AS orders, sum(amount) AS spent FROM demo_orders GROUP BY customer"


class Demo:
    """One run of the demo: its two tables, and what it has sent and received."""

    def __init__(self, catalog: Catalog, database: str) -> None:
        self._orders = catalog.create_table(
            f"{database}.orders",
            {"id": int, "customer": str, "amount": "DECIMAL(8, 2)"},
            buckets=4,
            bucket_key="customer",
        )
        self._totals = catalog.create_table(
            f"{database}.totals", {"customer": str, "orders": int, "spent": "DECIMAL(18, 2)"}
        )
        self._console, self._random = plain_console(), random.Random(0)
        self._sent: list[Row] = []
        self._billed: list[Row] = []
        self._dashboard: dict[str, Row] = {}

    def run(self, spark: "SparkSession", checkpoint: Path) -> None:
        self._heading("1. A producer sends orders, keyed by customer")
        asyncio.run(self._produce(_FIRST_ORDERS))

        self._heading("2. The consumer 'billing' reads some, and stops")
        asyncio.run(self._bill(stop_after=_STOP_AFTER))
        self._check_lag(_FIRST_ORDERS - _STOP_AFTER)

        self._heading(f"3. Spark streams each customer's totals into {self._totals.name}")
        query = self._start_query(spark, checkpoint)
        try:
            asyncio.run(self._watch_totals(query))
            self._heading("4. More orders arrive while the query runs")
            asyncio.run(self._produce(_LATER_ORDERS))
            asyncio.run(self._watch_totals(query))
            query.processAllAvailable()
        finally:
            query.stop()
        self._console.print()
        print_table([self._dashboard[name] for name in _CUSTOMERS], self._totals.schema.names)

        self._heading("5. 'billing' comes back, and resumes where it stopped")
        asyncio.run(self._bill(stop_after=None))
        self._check(
            f"it got all {len(self._sent):,} orders exactly once, each customer's in the order sent",
            _by_customer(self._billed) == _by_customer(self._sent),
        )
        self._check_lag(0)

    def finish(self, warehouse: str | None) -> None:
        self._heading("Every check passed")
        if warehouse is None:
            self._say("The tables were temporary. To keep them: qtab --warehouse warehouse demo")
        else:
            self._say(f"Look around: qtab --warehouse {shlex.quote(warehouse)} read {self._orders.name}")

    async def _produce(self, count: int) -> None:
        orders = [
            {
                "id": number,
                "customer": self._random.choice(_CUSTOMERS),
                "amount": Decimal(self._random.randrange(100, 20_000)) / 100,
            }
            for number in range(len(self._sent), len(self._sent) + count)
        ]
        started = time.perf_counter()
        async with Producer(self._orders) as producer:
            pending = [await producer.send(order) for order in orders]
            commits = {(await ack).snapshot for ack in pending}
            seconds = time.perf_counter() - started
        self._sent += orders
        self._say(f"{count:,} sends were durable after {seconds:.2f} s. Commits used: {len(commits)}.")
        stored = len(self._orders.read(["id"]))
        self._check(f"{self._orders.name} holds {len(self._sent):,} rows", stored == len(self._sent))

    async def _bill(self, stop_after: int | None) -> None:
        before = len(self._billed)
        async with Consumer(self._orders, consumer_id="billing", follow=False) as consumer:
            async for record in consumer:
                self._billed.append(record.value)
                if len(self._billed) == stop_after:
                    break
        self._say(f"It read {len(self._billed) - before:,} orders and committed its position.")

    def _start_query(self, spark: "SparkSession", checkpoint: Path) -> "StreamingQuery":
        spark.readStream.format("queue_tables").load(self._orders.location).createTempView("demo_orders")
        self._say(_TOTALS_QUERY.replace(" FROM ", "\nFROM "), "cyan")
        writer = spark.sql(_TOTALS_QUERY).writeStream.outputMode("update")
        writer = writer.foreachBatch(spark_source.foreach_batch(self._totals))
        return writer.option("checkpointLocation", str(checkpoint)).start()

    async def _watch_totals(self, query: "StreamingQuery") -> None:
        """Follow Spark's results until they count as many orders as were sent."""
        deadline, updates = time.monotonic() + _SPARK_PATIENCE_SECONDS, 0
        async with Consumer(self._totals, consumer_id="dashboard") as consumer:
            while self._counted_orders() < len(self._sent) and time.monotonic() < deadline:
                if failure := query.exception():
                    raise failure
                for record in await consumer.poll():
                    self._dashboard[record.value["customer"]] = record.value
                    updates += 1
        self._say(f"The async consumer 'dashboard' got {updates} new totals from Spark.")
        expected = {
            name: {"customer": name, "orders": len(orders), "spent": sum(one["amount"] for one in orders)}
            for name, orders in _by_customer(self._sent).items()
        }
        self._check(f"they match the {len(self._sent):,} orders to the cent", self._dashboard == expected)

    def _counted_orders(self) -> int:
        return sum(total["orders"] for total in self._dashboard.values())

    def _check_lag(self, expected: int) -> None:
        behind = sum(self._orders.lag()["rows_behind"].to_pylist())
        self._check(f"the table shows it {expected:,} rows behind", behind == expected)

    def _check(self, expectation: str, is_met: bool) -> None:
        if not is_met:
            raise VerificationError(
                self._orders.name, [f"The demo expected that {expectation}, but it is not so."]
            )
        tick = "ok" if self._console.options.ascii_only else "✓"
        self._console.print(Text.assemble("   ", (tick, "bold green"), " ", expectation), soft_wrap=True)

    def _heading(self, text: str) -> None:
        self._console.print(f"\n{text}", style="bold")

    def _say(self, text: str, style: str | None = None) -> None:
        for line in text.split("\n"):
            self._console.print(f"   {printable(line)}", style=style, soft_wrap=True)


def _by_customer(orders: Iterable[Row]) -> dict[str, list[Row]]:
    grouped: dict[str, list[Row]] = {}
    for order in orders:
        grouped.setdefault(order["customer"], []).append(order)
    return grouped
