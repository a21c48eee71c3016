"""`export` and `import`: the commands that carry a run to another checkout."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sandrun.archive.exporting import export_run
from sandrun.archive.importing import import_run
from sandrun.attempt.preparation import inline_workflow_of
from sandrun.cli.exits import SECRETS
from sandrun.cli.flags import RunArgument
from sandrun.cli.recorded_workflow import learn_secrets
from sandrun.process.loop import run_loop
from sandrun.records.store import Store
from sandrun.report.terminal import put_text, say, warn
from sandrun.sandbox.sessions import add_logins
from sandrun.text import canonical_path, some
from sandrun.workflow.document import as_yaml


def export(
    run: RunArgument,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="A new zip file, or an earlier export.")],
) -> None:
    """Pack a run, with its work, to go on with it elsewhere.

    The file holds the masked record, artifacts, commits and uncommitted files. Work that holds a secret is refused.

    \b
    Example:
      sandrun export last -o ../run.zip
    """

    folder = Store().find(run)
    learn_secrets(folder.read())
    add_logins(SECRETS, os.environ)
    exported = run_loop(export_run(folder, canonical_path(output), SECRETS))
    put_text(f"Exported run {folder.id} to {output}")
    put_text(
        f"Its record and sessions are masked. These parts are not masked: {', '.join(exported.not_masked) or 'none'}."
    )
    if exported.private:
        say(f"note: left out, as they may hold logins or your own data: {some(exported.private)}")
    if exported.ignored:
        say(f"note: written during the run, and left out as git ignores them: {some(exported.ignored)}")
    if exported.outside_git:
        warn(f"{exported.outside_git} is in no git repository, so its files are not in the export; copy them yourself")
    if exported.left_out:
        warn("left out, as an export holds no other repository, special file or link that leaves its folder:")
        say("\n".join(f"  {path}" for path in exported.left_out))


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

    imported = run_loop(import_run(Store(), canonical_path(file), Path.cwd(), workflow and canonical_path(workflow)))
    created = imported.state.created
    status = imported.state.status
    for note in imported.notes:
        say(f"note: {note}")
    inline = inline_workflow_of(imported.state)
    if inline:
        say(f"note: the run has no file, and brought the workflow that a resume will run:\n{as_yaml(inline).rstrip()}")
    elif not Path(created.file).exists():
        warn(f"the workflow {created.file} is not here; put it there before you resume")
    done = f"Imported run {created.run_id}"
    if imported.was_here:
        done = f"Run {created.run_id} is here already"
    command = "show" if status == "succeeded" else "resume"
    put_text(f"{done} ({status}). Next: sandrun {command} {created.run_id}")
