"""Count clicks per minute of event time. They arrive out of order, and the watermark closes each minute."""

import asyncio
import tempfile
from collections import Counter
from datetime import UTC, datetime, timedelta

from consumers import Consumer
from producers import Producer
from queue_tables import Catalog, Table

MINUTE = timedelta(minutes=1)
START = datetime(2020, 1, 1, 12, 0, tzinfo=UTC)
END = START + 3 * MINUTE


async def click(clicks: Table) -> None:
    async with Producer(clicks) as producer:
        for second in (5, 30, 65, 58, 90, 125, 118, 150):  # out of order by less than the table's delay
            await producer.send_and_wait({"at": START + timedelta(seconds=second)})
        await producer.advance_watermark(END)  # no later click will come to close the last minute


async def count_per_minute(clicks: Table) -> None:
    counts: Counter[datetime] = Counter()
    closed_until = START
    async with Consumer(clicks, until_watermark=END) as consumer:
        while closed_until < END:
            batch = await consumer.poll()
            counts.update(record.value["at"].replace(second=0, microsecond=0) for record in batch)
            while batch.watermark is not None and closed_until + MINUTE <= batch.watermark:
                print(f"{closed_until:%H:%M} had {counts.pop(closed_until, 0)} clicks")
                closed_until += MINUTE
        print(f"{consumer.late_rows} came late")


async def main(catalog: Catalog) -> None:
    clicks = catalog.create_table(
        "clicks", {"at": datetime}, event_time="at", options={"queue.watermark-delay": "10 s"}
    )
    await asyncio.gather(click(clicks), count_per_minute(clicks))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as warehouse:
        asyncio.run(main(Catalog(warehouse)))
