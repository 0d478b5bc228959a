"""A gateway's Kafka side on a loop of its own, so that blocking clients can use it."""

import asyncio
import threading
import time

from queue_gateway._tables import ServedTables
from queue_gateway.kafka import KafkaServer

PATIENCE_SECONDS = 90


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


class BackgroundLoop:
    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE_SECONDS)

    def close(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Gateway:
    def __init__(self, catalog, port=0, **settings):
        self.catalog, self._loop, self._is_open = catalog, BackgroundLoop(), True
        self._loop.run(self._start(port, settings))
        self.port = self._server.port
        self.address = f"127.0.0.1:{self.port}"
        self.memory = self._server.memory
        self.sockets = self._server.sockets

    def close(self):
        if self._is_open:
            self._is_open = False
            self._loop.run(self._server.close())
            self._loop.run(self._tables.close())
            self._loop.close()

    async def _start(self, port, settings):
        self._tables = ServedTables(self.catalog)
        self._server = KafkaServer(self._tables, port=port, **settings)
        await self._server.start()
