"""Gateways, whose clients repeat a request under its idempotency key until one answers, and also afterwards."""

import itertools
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from queue_gateway._append_requests import Appended, AppendRequest, CheckedRows
from queue_gateway._shared_commit import SharedCommits
from queue_tables.core.commit.protocol import CommitDeadline
from queue_tables.table import store_of
from tests.simulation.actors.errors import surviving_faults
from tests.simulation.actors.maintainers import cut_in_passing
from tests.simulation.actors.producers import CheckedWriter, new_records
from tests.simulation.checker.rows import rows_of
from tests.simulation.checker.writers import Batch

_KEY_LENGTH = 700  # so that a few keys fill a file


class _Request(NamedTuple):
    """A client's records, which have none of the columns that can change. It is also its idempotency check."""

    records: list

    @property
    def ids(self):
        return [record["id"] for record in self.records]

    @property
    def key(self):
        return f"simulated/{self.ids[0]}".ljust(_KEY_LENGTH)

    def check(self, stored):
        return stored and Appended.from_json(stored)

    def new_value(self, stored, appended):
        return appended.to_json()


def serve(world, process, requests):
    """All gateways share `requests`. Like the real one, it goes on after any error, with the same open table."""
    store, random = store_of(world.open(process, world.source)), process.random
    writer, numbers = CheckedWriter(world, store, uses_journal=True), itertools.count(1)
    commits = SharedCommits(writer)

    def describe(staged):
        records = {record["id"]: record for request in requests for record in request.records}
        definition = store.schemas.definition_of(staged.last.schema_id)
        rows = rows_of(map(records.get, staged.last.rows["id"].to_pylist()), definition.schema)
        return Batch(process.name, False, next(numbers), rows), definition

    writer.describe = describe
    while True:
        is_last = world.is_calm
        requests.append(_Request(new_records(world, process, (), random.randint(1, 2))))
        chosen = [*random.choices(requests[-6:], k=random.randint(0, 2)), requests[-1]]
        with surviving_faults():
            _commit(world, process, commits, sorted(chosen, key=lambda request: request.ids))
        cut_in_passing(store, random)
        if is_last:
            world.retire(process)
            return
        world.think(process)


def _commit(world, process, commits, requests):
    def read(request):
        stager = commits.writer.stager
        return CheckedRows(stager.definition, pa.concat_tables(stager.check_rows(request.records)))

    waiting = [AppendRequest(read(one), partial(read, one), one, 0, answer=None) for one in requests]
    while waiting:
        outcomes = commits.commit(waiting, CommitDeadline(commits.writer.store, world.timeout(process)))
        waiting = [request for request in waiting if request not in outcomes]
        for request, outcome in outcomes.items():
            if isinstance(outcome, Exception):
                raise outcome
            is_final = not (outcome.is_duplicate and world.source.history.definition.is_dynamic)
            placement = outcome.placement if is_final else None
            world.producers.acknowledged(request.idempotency.ids, outcome.snapshot_id, placement)
            world.note("request repeated" if outcome.is_duplicate else "request stored")
