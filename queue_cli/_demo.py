"""`demo`: the folder and the Spark session in which the demo runs. It only ever adds to a warehouse."""

import itertools
import tempfile
from pathlib import Path

import typer

from queue_cli._output import tell
from queue_cli._spark import spark_session
from queue_tables import Catalog


def demo(context: typer.Context) -> None:
    """Run a producer, consumers and Spark together.

    Its tables go into a new database of the warehouse, or without one, into a temporary folder.
    """
    from queue_cli._demo_run import Demo  # slow to import, and only this command needs it

    with tempfile.TemporaryDirectory(prefix="qtab-demo-", ignore_cleanup_errors=True) as scratch:
        is_kept = context.obj is not None
        catalog = Catalog(context.obj if is_kept else Path(scratch, "warehouse"))
        tell("Starting Spark, which takes a moment...")
        with spark_session() as spark:
            steps = Demo(catalog, _unused_database(catalog))
            steps.run(spark, Path(scratch, "checkpoint"))
    steps.finish(catalog.location if is_kept else None)


def _unused_database(catalog: Catalog) -> str:
    taken = catalog.databases()
    names = itertools.chain(["demo"], (f"demo_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)
