import time
from typing import Annotated

import typer

from sandrun.cli.flags import duration_option
from sandrun.errors import UsageError
from sandrun.report.terminal import put_text
from sandrun.text import plural


def clean(
    older_than: Annotated[
        float | None, duration_option("--older-than", "Runs untouched for this long, as in 30d.")
    ] = None,
    keep: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="All but the N most recently active runs.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
) -> None:
    """Remove runs and their artifacts, never a live one. With both options, a run must meet both."""
    from sandrun.records.store import Store

    if older_than is None and keep is None:
        raise UsageError("say which runs to remove, with --older-than 30d or --keep 50")
    store = Store()
    doomed = [
        folder
        for touched, folder in store.by_last_activity()[keep or 0 :]
        if older_than is None or touched <= time.time() - older_than
    ]
    gone = [folder for folder in doomed if (not folder.is_live() if dry_run else store.remove(folder))]
    if not dry_run:
        store.remove_leftovers()
    listed = f": {', '.join(folder.id for folder in gone)}" if gone and dry_run else ""
    live = f"; kept {len(doomed) - len(gone)} still running" if len(gone) < len(doomed) else ""
    put_text(f"{'Would remove' if dry_run else 'Removed'} {plural(len(gone), 'run')}{listed}{live}.")
