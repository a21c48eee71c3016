from contextlib import ExitStack
from typing import Annotated

import typer

from sandrun.cli.exits import SECRETS
from sandrun.cli.flags import FileArgument, ResumeFlag, RunFlags, with_run_flags
from sandrun.cli.guardian import start_guardian


@with_run_flags
def run(
    file: FileArgument,
    flags: RunFlags,
    resume: ResumeFlag = False,
    planned_retries: Annotated[int, typer.Option("--planned-retries", hidden=True)] = 0,
) -> int:
    """Run a workflow, once.

    \b
    Examples:
      sandrun run fix.yaml -i issue=42 -i notes=@notes.md
      sandrun run fix.yaml --agent codex --dry-run
      until sandrun run fix.yaml --resume; do [ $? = 1 ] && sandrun wait last || exit 1; done
    """
    with ExitStack() as held:
        spawner = start_guardian(held)
        from sandrun.cli.attempt import carry_out, make_request
        from sandrun.engine.planning.preparation import prepare_run

        preparation = prepare_run(file, make_request(flags), SECRETS, resume and not flags.dry_run, held)
        preparation.note_if_cut_short(planned_retries)
        return carry_out(preparation, flags, spawner, held)
