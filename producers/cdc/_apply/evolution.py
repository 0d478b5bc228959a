"""Growing a table's columns to hold what its source sends.

Invariant: a column is only ever added or widened, so doing it again after a crash changes nothing.
"""

from producers.cdc._model.row_schemas import ColumnTypes
from queue_tables import Table


def grow(table: Table, wanted: ColumnTypes) -> list[str]:
    """Add and widen columns, and say what was done."""
    stored, done = ColumnTypes(table), []
    for name, kind in wanted.items():
        if name not in stored:
            table.add_column(name, kind)
            done.append(f"Added column {name!r} ({kind}) to {table.name}.")
        elif kind != stored[name]:
            table.widen_column(name, kind)
            done.append(f"Widened column {name!r} of {table.name} from {stored[name]} to {kind}.")
    return done
