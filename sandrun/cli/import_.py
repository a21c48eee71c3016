from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sandrun.report.terminal import put_text, say
from sandrun.text import canonical_path


def import_(
    file: Annotated[Path, Argument(metavar="FILE", help="What `sandrun export` wrote.")],
    workflow: Annotated[
        Path | None,
        Option(metavar="FILE", exists=True, dir_okay=False, help="Where a workflow from outside the checkout is."),
    ] = None,
) -> None:
    """Take an exported run into this checkout.

    It brings back the run's branches, worktrees and uncommitted files, and refuses to overwrite your own.

    \b
    Example:
      sandrun import ../run.zip && sandrun resume last
    """
    from sandrun.cli.records import warn
    from sandrun.engine.planning.preparation import inline_workflow_of
    from sandrun.maintenance.archive.importing import import_run
    from sandrun.process.loop import run_loop
    from sandrun.records.store import Store
    from sandrun.workflow.document import as_yaml

    imported = run_loop(import_run(Store(), canonical_path(file), Path.cwd(), workflow and canonical_path(workflow)))
    created, status = imported.state.created, imported.state.status
    for note in imported.notes:
        say(f"note: {note}")
    if inline := inline_workflow_of(imported.state):
        say(f"note: the run has no file, and brought the workflow that a resume will run:\n{as_yaml(inline).rstrip()}")
    elif not Path(created.file).exists():
        warn(f"the workflow {created.file} is not here; put it there before you resume")
    done = f"Run {created.run_id} is here already" if imported.was_here else f"Imported run {created.run_id}"
    command = "show" if status == "succeeded" else "resume"
    put_text(f"{done} ({status}). Next: sandrun {command} {created.run_id}")
