import math
import os
import threading
from contextlib import ExitStack

import pytest

from queue_tables.jobs import RecurringJob
from queue_tables.runtime import Runtime, ThreadStartError
from tests.queue_tables.harness import PATIENCE_SECONDS, wait_until


@pytest.fixture
def job_of():
    """Makes jobs that end with the test."""
    ending, jobs = threading.Event(), []

    def make(step, patience=3600, runtime=None):
        jobs.append(
            RecurringJob(runtime or Runtime(), "test", lambda: None if ending.is_set() else step(), patience)
        )
        return jobs[-1]

    yield make
    ending.set()
    for job in jobs:
        job.wake()
        job.wait(PATIENCE_SECONDS)


def noting(calls, pause=math.inf):
    return lambda: calls.append(threading.current_thread()) or pause


def test_a_job_runs_until_its_step_ends_it(job_of):
    pauses = [None, 0.01, 0, 0.01]
    job = job_of(pauses.pop)
    job.start()
    job.ended.result(PATIENCE_SECONDS)

    assert not pauses


def test_many_jobs_share_a_few_threads(job_of):
    calls = []
    for _ in range(500):
        job_of(noting(calls)).start(0.01)
    wait_until(lambda: len(calls) == 500)

    assert len(set(calls)) < 20


@pytest.mark.parametrize("within", [0, 0.01])
def test_a_wake_during_a_step_brings_one_more_after_it(job_of, within):
    calls, may_end = [], threading.Event()
    job = job_of(lambda: calls.append(may_end.is_set()) or (may_end.wait() and math.inf))
    job.start()
    wait_until(lambda: calls)
    job.wake(within)
    job.wake(within)
    may_end.set()

    wait_until(lambda: calls == [False, True])


@pytest.mark.parametrize(("hung", "patience"), [(4, 3600), (300, 0.05)])
def test_steps_that_hang_do_not_starve_another_job(job_of, hung, patience):
    calls, released = [], threading.Event()
    with ExitStack() as stack:
        stack.callback(released.set)
        for _ in range(hung):
            job_of(lambda: released.wait() and None).start(0.01)
        job_of(noting(calls, 0.01), patience).start(0.02)

        wait_until(lambda: len(calls) > 3)


def test_a_wake_that_finds_no_thread_is_not_lost(job_of):
    class Short(Runtime):
        refusals = 0

        def submit(self, function):
            if self.refusals:
                self.refusals -= 1
                raise ThreadStartError("injected")
            return super().submit(function)

    calls, runtime = [], Short()
    job = job_of(noting(calls), runtime=runtime)
    job.start(3600)
    runtime.refusals = 3
    job.wake()

    wait_until(lambda: calls)
    assert runtime.refusals == 0


def test_an_error_ends_only_its_own_job_and_is_logged(job_of, caplog):
    calls, failing = [], job_of(lambda: 1 / 0)
    failing.start(0.01)
    job_of(noting(calls)).start(0.01)
    failing.ended.result(PATIENCE_SECONDS)

    wait_until(lambda: calls)
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_its_own_jobs_and_not_its_parents(job_of):
    calls = []
    parents = job_of(noting(calls))
    parents.start(3600)
    if not (child := os.fork()):
        parents.wake()
        own = RecurringJob(Runtime(), "test", lambda: None, 0)
        own.start(0.05)
        own.wait(PATIENCE_SECONDS)
        os._exit(0 if own.ended.done() and not calls else 1)

    assert os.waitpid(child, 0)[1] == 0
