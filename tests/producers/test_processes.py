"""Producers as real processes, killed and frozen as they write through the journal, while consumers run."""

import asyncio
import random
import signal
from contextlib import asynccontextmanager

import pytest

from consumers import Consumer
from tests.producers import counting_program
from tests.producers.processes import address_of, running

PATIENCE_SECONDS = 120
# So that cuts, trims, merges and expiry are under way when a signal comes.
RESTLESS = {"queue.snapshot-interval": "50 ms", "snapshot.num-retained.max": 3, "compaction.min.file-num": 2}


class Counts:
    """A table, and what its producers have said is acknowledged."""

    def __init__(self, catalog, address):
        self.catalog, self._address = catalog, address
        self.table = catalog.create_table("counts", {"name": str, "n": int}, options=RESTLESS)
        self.acknowledged = []

    @asynccontextmanager
    async def producer(self, name):
        """A process that has had a commit acknowledged. Leaving the block kills it."""

        async def listen():
            async for line in process.stdout:
                n, offset = map(int, line.split())
                self.acknowledged.append((offset, {"name": name, "n": n}))

        async with running(counting_program, self._address, name) as process:
            listening = asyncio.create_task(listen())
            try:
                await self.more_from(name)
                yield process
            finally:
                if process.returncode is None:
                    process.kill()
                await listening

    async def more_from(self, name, count=1):
        start = len(self.acknowledged)
        await eventually(lambda: sum(row["name"] == name for _, row in self.acknowledged[start:]) >= count)

    @asynccontextmanager
    async def consumed_and_checked(self):
        """Consumers run during the block. In the end they, the table and the acknowledgements must agree."""
        received = {"billing": [], None: []}

        async def consume(consumer_id):
            async with Consumer(self.catalog.table("counts"), consumer_id) as consumer:
                async for record in consumer:
                    received[consumer_id].append((record.offset, record.value))

        async with asyncio.TaskGroup() as tasks:
            consuming = [tasks.create_task(consume(consumer_id)) for consumer_id in received]
            yield
            await asyncio.to_thread(
                self.table.maintain
            )  # on a store, the last put may land after its sender died
            rows = (await asyncio.to_thread(self.table.read)).to_pylist()
            await eventually(lambda: all(len(records) >= len(rows) for records in received.values()))
            for task in consuming:
                task.cancel()

        for records in received.values():
            assert records[: len(rows)] == list(enumerate(rows))
        assert [(offset, rows[offset]) for offset, _ in self.acknowledged] == self.acknowledged
        for name in {row["name"] for row in rows}:
            own = [row["n"] for row in rows if row["name"] == name]
            assert own == list(range(len(own)))
        self.table.verify()

    async def clean_up_past_the_head(self):
        """Wait for more of bob's commits, and free every name that a frozen writer may be about to create."""
        for _ in range(2):
            await self.more_from("bob", 3)
            await asyncio.to_thread(self.table.maintain)


async def eventually(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():  # noqa: ASYNC110 - nothing signals it
            await asyncio.sleep(0.005)


@pytest.fixture
def counts(any_catalog, request):
    return Counts(any_catalog, address_of(any_catalog, request))


async def test_producers_killed_in_mid_flight_lose_no_acknowledged_row_and_repeat_none(counts):
    async def kill_repeatedly(name):
        chance = random.Random(name)
        for _ in range(3):
            async with counts.producer(name):
                await counts.more_from(name, chance.randint(2, 30))

    async with counts.consumed_and_checked():
        await asyncio.gather(kill_repeatedly("ada"), kill_repeatedly("bob"))


async def test_a_producer_that_is_frozen_while_the_journal_is_cut_and_trimmed_goes_on(counts):
    async with counts.consumed_and_checked(), counts.producer("ada") as ada, counts.producer("bob"):
        for _ in range(2):
            ada.send_signal(signal.SIGSTOP)
            await counts.clean_up_past_the_head()
            ada.send_signal(signal.SIGCONT)
            await counts.more_from("ada", 10)


async def test_a_frozen_producer_that_has_been_replaced_stores_nothing_when_it_wakes(counts):
    async with counts.consumed_and_checked(), counts.producer("bob") as frozen:
        frozen.send_signal(signal.SIGSTOP)
        async with counts.producer("bob"):
            await counts.clean_up_past_the_head()
            frozen.send_signal(signal.SIGCONT)
            async with asyncio.timeout(PATIENCE_SECONDS):
                assert await frozen.wait() == 1
            await counts.more_from("bob", 10)
