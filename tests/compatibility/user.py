"""A user's calls, which must work with the public interface of every version.

Run as a program, it answers each pickled call on its input with a pickled reply on its output.
"""

import asyncio
import pickle
import sys
from contextlib import suppress

import queue_tables
from consumers import Consumer
from producers import Producer


class User:
    """Keeps its tables open between calls, as a running program does."""

    def __init__(self):
        self._catalog, self._tables = None, {}

    def code_folder(self):
        return queue_tables.__path__[0]

    def open(self, warehouse):
        self._catalog, self._tables = queue_tables.Catalog(warehouse), {}

    def create(self, name, columns, **arguments):
        self._tables[name] = self._catalog.create_table(name, columns, **arguments)

    def drop(self, name):
        self._catalog.drop_table(name)
        self._tables.pop(name, None)

    def call(self, name, method, *arguments, **keywords):
        """Any method of the table, with Arrow results as lists of dicts and reports left out."""
        result = getattr(self._table(name), method)(*arguments, **keywords)
        if isinstance(result, queue_tables.MaintenanceReport):
            return None
        return result.to_pylist() if hasattr(result, "to_pylist") else result

    def write_each(self, name, rows):
        for row in rows:
            self._table(name).write(row)

    def produce(self, name, producer_id, rows):
        """Send those of the rows that the producer ID has yet to store."""

        async def send():
            async with Producer(self._table(name), producer_id=producer_id) as producer:
                for index in range(producer.last_commit.marker if producer.last_commit else 0, len(rows)):
                    await producer.send(rows[index], marker=index + 1)

        asyncio.run(send())

    def consume(self, name, consumer_id):
        """The kind and value of each record up to the end, which becomes the ID's position."""

        async def read():
            async with Consumer(self._table(name), consumer_id, follow=False) as consumer:
                return [(record.kind, record.value) async for record in consumer]

        return asyncio.run(read())

    def start_clients(self, name):
        """Open a producer and a consumer, which stay open between calls."""

        async def start():
            self._producer = await Producer(self._table(name), "running").__aenter__()
            self._consumer = await Consumer(self._table(name), "running").__aenter__()

        self._loop = asyncio.Runner()
        self._loop.run(start())

    def send(self, row):
        async def send():
            return (await self._producer.send_and_wait(row)).offset

        return self._loop.run(send())

    def receive(self):
        async def receive():
            return (await anext(self._consumer)).value

        return self._loop.run(receive())

    def stop_clients(self):
        async def stop():
            for client in (self._producer, self._consumer):
                with suppress(queue_tables.QueueTablesError):  # the one that stopped it
                    await client.__aexit__(None, None, None)

        with self._loop:
            self._loop.run(stop())

    def _table(self, name):
        if name not in self._tables:
            self._tables[name] = self._catalog.table(name)
        return self._tables[name]


def serve():
    user = User()
    while sys.stdin.buffer.peek():
        method, arguments, keywords = pickle.load(sys.stdin.buffer)
        try:
            reply = getattr(user, method)(*arguments, **keywords)
        except queue_tables.QueueTablesError as error:
            reply = error
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
