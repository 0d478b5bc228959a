"""`backup` and `repair`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated

import typer

from queue_cli._arguments import TableNames, existing_catalog, pairs
from queue_cli._each_table import EachTable
from queue_cli._output import can_show_progress, is_terminal, print_result, tell
from queue_cli._text import counted, reported_text
from queue_tables import Catalog


def backup(
    context: typer.Context,
    dest: Annotated[str, typer.Argument(metavar="DEST", help="A folder, or an s3://, gs:// or az:// URL.")],
    names: TableNames = None,
    dest_options: Annotated[
        list[str] | None,
        typer.Option(
            "--dest-option",
            metavar="KEY=VALUE",
            help="A storage option for DEST, such as endpoint=URL, in the place of its environment variable.",
        ),
    ] = None,
) -> None:
    """Copy tables to another warehouse, while their writers go on.

    Run it again to bring the copy up to date. The copy is an ordinary warehouse. To restore it, back it up to the
    place where you need it.
    """
    catalog = existing_catalog(context, may_be_empty=False)
    target = Catalog(dest, storage_options=pairs("--dest-option", dest_options or ()))
    with ExitStack() as stack:
        reports = catalog.backup(target, names or None, on_progress=_progress_bars(stack))
    for report in reports:
        size = reported_text("size_bytes", report.copied_bytes)
        print_result(
            f"{report.table}: copied {counted(report.copied_files, 'file')}, {size}.", **asdict(report)
        )


def repair(
    context: typer.Context,
    names: Annotated[list[str], typer.Argument(metavar="TABLE...", help="One or more names.")],
    apply: Annotated[
        bool, typer.Option("--apply", help="Make the repair, and accept what it loses.")
    ] = False,
    skip_lost: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Let this consumer ID go on without the lost rows. Repeatable."),
    ] = None,
) -> None:
    """Bring a table with missing or damaged files back to its newest whole state.

    Without --apply it only says what is damaged and what would be lost. It exits with 1 while anything is left
    to do. Files that cannot be used are set aside in the table's folder.
    """
    with EachTable(existing_catalog(context), names) as each:
        for table, report in each.map(lambda table: table.repair(apply=apply, skip_lost=skip_lost or ())):
            if is_terminal():
                for line in str(report).splitlines():
                    print_result(line)
            else:
                print_result("", **asdict(report))
            if report.damage and not apply:
                tell(f"Nothing was changed. To accept this, run `qtab repair {table.name} --apply`.")
            each.has_failed |= bool(report.faults or (report.damage and not apply))


def _progress_bars(stack: ExitStack) -> Callable[[str, int, int], None] | None:
    """One for each table in turn, on a terminal."""
    if not can_show_progress():
        return None
    from queue_cli._terminal import progress_bar  # keeps rich off the start-up path

    bar: dict[str, Callable[[int, int], None]] = {}

    def show(name: str, done: int, total: int) -> None:
        if name not in bar:
            stack.close()
            bar.clear()
            bar[name] = stack.enter_context(progress_bar(name))
        bar[name](done, total)

    return show
