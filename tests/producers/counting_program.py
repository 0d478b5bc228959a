"""Sends 0, 1, 2, ... for ever, going on from its last commit, and prints some of what is acknowledged."""

import asyncio
import itertools
import sys

from producers import Producer
from tests.producers.processes import catalog_from_arguments


async def main(name):
    async with Producer(catalog_from_arguments().table("counts"), name, buffer_bytes=5_000) as producer:
        last = producer.last_commit
        for n in itertools.count(last.marker + 1 if last else 0):
            pending = await producer.send({"name": name, "n": n}, marker=n)
            if n % 20 == 0:
                pending.add_done_callback(lambda done, n=n: print(n, done.result().offset, flush=True))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[2]))
