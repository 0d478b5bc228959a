import queue
import threading

from queue_tables import runtime
from tests.consumers.helpers import PATIENCE_SECONDS, until


def thread_of(threads, barrier=None):
    found = queue.SimpleQueue()

    def job():
        if barrier:
            barrier.wait(PATIENCE_SECONDS)
        found.put(threading.current_thread())

    threads.run(job)
    return lambda: found.get(timeout=PATIENCE_SECONDS)


async def test_jobs_in_turn_keep_to_the_oldest_thread_and_idle_ones_end():
    threads, barrier = runtime.WorkerThreads(), threading.Barrier(6)
    started = [wait() for wait in [thread_of(threads, barrier) for _ in range(6)]]
    assert len(set(started)) == 6

    for _ in range(10):
        await until(lambda: threads.idle_count == 6)
        assert thread_of(threads)() is started[0]

    alone = runtime.WorkerThreads(idle_seconds=0.001)
    for _ in range(50):  # some of these meet a thread that is just giving up
        last = thread_of(alone)()
    await until(lambda: not last.is_alive())
