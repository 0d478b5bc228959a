"""The table that an input goes to, and how a missing one is created."""

from collections.abc import Callable
from contextlib import suppress

import pyarrow as pa

from queue_tables import AlreadyExistsError, Catalog, NotFoundError, Table
from queue_tables.engine import add_columns, drop_if_never_used, row_kinds, store_of

Create = Callable[[str, pa.Schema, tuple[str, ...]], Table]  # from a name, the columns and the key


class LoadTarget:
    """The table of a load, which may have yet to be created, or to be given columns."""

    def __init__(self, catalog: Catalog, name: str, create: Create | None) -> None:
        self._catalog, self._name = catalog, name
        self._create = create or (lambda name, schema, _: catalog.create_table(name, schema))
        self.existing: Table | None = None  # None while the table is missing
        self.is_created = False
        with suppress(NotFoundError):
            self.existing = catalog.table(name)

    @property
    def table(self) -> Table:
        self.existing = self.existing or self._catalog.table(self._name)
        return self.existing

    def ensure_columns(self, schema: pa.Schema) -> list[pa.Field]:
        """Create the table with these columns, or else add those that it lacks and return them."""
        if self.existing is None:
            try:
                self.existing, self.is_created = self._create(self._name, schema, ()), True
            except AlreadyExistsError as error:  # another load got there first
                try:
                    self.existing = self._catalog.table(self._name)
                except NotFoundError:
                    raise error from None
            return []
        known = {*self.existing.schema.names, row_kinds.KIND_COLUMN}
        new = [field for field in schema if field.name not in known]
        if new:  # together, and even if another load has just added some
            add_columns(store_of(self.existing), {field.name: field.type for field in new}, {}, exist_ok=True)
        return new

    def undo_creation(self) -> None:
        """Raises if the table has been used, by this load or by anyone else."""
        if self.is_created:
            drop_if_never_used(self._catalog, self.table)
