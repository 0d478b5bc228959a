"""What can go wrong at the source, split by what the caller does next."""

from queue_tables import QueueTablesError


class SourceError(QueueTablesError):
    """The source cannot be read as it is set up. The message says what to change."""


class SourceUnavailableError(SourceError):
    """The source does not answer, or changed under a query. The same call may work later."""


class PositionLostError(SourceError):
    """The source's log no longer reaches back to a table's position. The table has to be copied again."""

    def __init__(self, cause: str, prevention: str) -> None:
        super().__init__(
            f"{cause} Changes would be missed, so nothing was applied. Run the sync once with --recopy "
            f"(recopy=True) to bring the tables level with the source. {prevention}"
        )


class BadChangeError(QueueTablesError, ValueError):
    """A change cannot be read, or does not fit the table. Nothing since the last commit was stored.

    `origin` says where it came from, such as `line 7`.
    """

    def __init__(self, problem: str, origin: object = None) -> None:
        self.problem, self.origin = problem, origin
        super().__init__(problem if origin is None else f"At {origin}: {problem}")


class ColumnConflictError(BadChangeError):
    """A column whose types in the source and in the table have none in common. Correcting a row cannot help."""
