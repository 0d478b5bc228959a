"""Hands what happens in storage to the check of the table that it concerns."""

from tests.simulation.checker.history import History
from tests.simulation.checker.table import TableCheck


class WarehouseCheck:
    """A broken promise stops the run here, where no handler in the engine can hide it."""

    def __init__(self, scheduler):
        self._scheduler = scheduler
        self._tables = {}  # by folder

    def watch(self, definition, model_type, medium):
        folder = folder_of(definition.name)
        history = History(
            definition, lambda path: medium.peek(folder + path), lambda path: medium.is_durable(folder + path)
        )
        self._tables[folder] = TableCheck(history, model_type, self._scheduler.note)
        return self._tables[folder]

    def published(self, path, data, process):
        for folder, table in self._tables.items():
            if path.startswith(folder):
                self._run(table.published, path.removeprefix(folder), data, process)

    def deleted(self, path):
        for folder, table in self._tables.items():
            if path.startswith(folder):
                self._run(table.deleted, path.removeprefix(folder))

    def after_power_cut(self):
        for table in self._tables.values():
            self._run(table.after_power_cut)

    def _run(self, check, *arguments):
        try:
            check(*arguments)
        except Exception as error:  # noqa: BLE001 - reported as the run's failure
            self._scheduler.fail(error)


def folder_of(table_name):
    return table_name.replace(".", ".db/") + "/"
