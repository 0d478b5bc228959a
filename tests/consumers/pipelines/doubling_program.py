"""Transforms `source` into `results` a few rows at a time, and prints a line for each batch."""

import asyncio

from consumers import Consumer
from tests.producers.processes import catalog_from_arguments


def doubled(batch):
    return [{"n": 2 * record.value["n"]} for record in batch]


async def announce_and_double(batch):
    print(len(batch), flush=True)
    return doubled(batch)


async def main():
    catalog = catalog_from_arguments()
    async with Consumer(catalog.table("source"), "doubler", session_timeout=0.6) as consumer:
        await consumer.transform(announce_and_double, into=catalog.table("results"), max_records=5)


if __name__ == "__main__":
    asyncio.run(main())
