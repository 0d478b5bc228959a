"""Works through `jobs`, printing as each begins and ends. No job ends before SIGTERM has come."""

import asyncio
import signal

from consumers import Consumer
from tests.producers.processes import catalog_from_arguments


async def main():
    signalled = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, signalled.set)

    async def handle(record):
        print("began", record.value["n"], flush=True)
        await signalled.wait()
        print("ended", record.value["n"], flush=True)

    async with Consumer(catalog_from_arguments().table("jobs"), "workers", auto_commit=False) as consumer:
        await consumer.run(handle, concurrency=4)


if __name__ == "__main__":
    asyncio.run(main())
