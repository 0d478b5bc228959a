"""A table is dropped and created again, time after time, under writers and maintainers that are not told."""

from collections import defaultdict
from contextlib import suppress

from queue_tables.core.metadata.schemas import schema_path
from queue_tables.errors import AlreadyExistsError, CorruptFileError, NotFoundError, QueueTablesError
from queue_tables.table import store_of
from tests.simulation.actors import maintainers
from tests.simulation.checker.violation import require
from tests.simulation.checker.warehouse import folder_of
from tests.simulation.worlds.base import World, eager_maintenance, journal_options, write_in_any_way

_NAME = "default.jobs"


class Namesakes(World):
    def __init__(self, scheduler, *, is_on_disk):
        super().__init__(scheduler, is_on_disk=is_on_disk)
        self._options = eager_maintenance(self._random)
        self._primary_key = self._random.choice((None, None, "id"))
        self._options |= {} if self._primary_key else journal_options(self._random)
        # By a table's first schema file, which tells it from its namesakes:
        self._sent, self._acknowledged = defaultdict(set), defaultdict(set)
        self._is_dropping = False
        self._create(self._director)

    def cast(self):
        roles = [("producer", Namesakes._produce)] * self._random.randint(1, 3)
        roles += [("maintainer", Namesakes._maintain)] * self._random.randint(0, 1)
        return [*roles, ("dropper", Namesakes._drop_and_create), ("reader", Namesakes._read)]

    def finish(self):
        table = self.catalog(self._director).table(_NAME)
        self._write(table, self._current)
        self._check_rows(self._director)
        table.maintain()  # which replaces a hint that a namesake's maintainer was killed before taking back
        table.verify()

    @property
    def _current(self):
        return self.medium.peek(folder_of(_NAME) + schema_path(0))

    def _create(self, process):
        self.catalog(process).create_table(
            _NAME, {"id": int}, primary_key=self._primary_key, buckets=1, options=self._options, exist_ok=True
        )

    def _while_it_stands(self, process, action):
        """Open the table, and repeat the action until it is dropped. Only a drop excuses an unusual error."""
        before = None if self._is_dropping else self._current
        try:
            table = self.catalog(process).table(_NAME)
            first_schema = store_of(table).schemas.get(0).to_json()
            while not self.is_calm:
                action(table, first_schema)
                self.think(process)
        except QueueTablesError as error:
            if self._is_dropping or before is None or before != self._current:
                self.note("dropped under a client", type(error).__name__)
                return
            require(not isinstance(error, NotFoundError), "A table that stands is found", error)
            require(not isinstance(error, CorruptFileError), "A namesake does a table no damage", error)
            raise
        self.retire(process)

    def _produce(self, process):
        self._while_it_stands(process, self._write)

    def _maintain(self, process):
        self._while_it_stands(
            process, lambda table, _: process.random.choice(maintainers.CHORES)(self, table, process.random)
        )

    def _read(self, process):
        self._while_it_stands(process, lambda *_: self._check_rows(process))

    def _write(self, table, first_schema):
        (id_,) = self.new_ids(1)
        self._sent[first_schema].add(id_)
        was_dropped = first_schema != self._current and not self._is_dropping
        store = store_of(table)
        write_in_any_way(table, [{"id": id_}], store.runtime.random)
        require(not was_dropped, "A dropped table acknowledges nothing", id_)
        self._acknowledged[first_schema].add(id_)
        maintainers.cut_in_passing(store, store.runtime.random)

    def _check_rows(self, process):
        table = self.catalog(process).table(_NAME)
        first_schema = store_of(table).schemas.get(0).to_json()
        acknowledged = set(self._acknowledged[first_schema])
        ids = table.read()["id"].to_pylist()
        require(set(ids) <= self._sent[first_schema], "A table has none of its namesake's rows", ids)
        if first_schema == self._current and not self._is_dropping:
            is_whole = acknowledged <= set(ids) and len(ids) == len(set(ids))
            require(is_whole, "A new table keeps its acknowledged rows", sorted(acknowledged), ids)

    def _drop_and_create(self, process):
        while self._is_dropping or not self.is_calm:
            if not self._is_dropping:
                process.sleep(process.random.uniform(0.2, 2))
            self._is_dropping = True
            self.catalog(process).drop_table(_NAME, missing_ok=True)
            with suppress(AlreadyExistsError):  # clients have left something behind, so it is dropped again
                self._create(process)
                self._is_dropping = False
                self.note("table created again")
        self.retire(process)
