"""`run` and `resume`: the commands that make one attempt. `cli/attempt.py` carries them out.

The hidden flags are for the harness of `sandrun retry`, which starts these commands as children. `--planned-retries`
lets the first attempt say that `max_attempts` leaves fewer retries than that. With `--same-inputs`, a later attempt
takes only secrets from its command line.
"""

from contextlib import closing
from typing import Annotated

from typer import Option

from sandrun.cli.flags import FileOrPromptArgument, PromptFlags, ResumeFlag, RunArgument, RunFlags, with_run_flags
from sandrun.process.spawn import Spawner


@with_run_flags
def run(
    file: FileOrPromptArgument = None,
    *,
    task: PromptFlags,
    resume: ResumeFlag = False,
    planned_retries: Annotated[int, Option("--planned-retries", hidden=True)] = 0,
    flags: RunFlags,
) -> int:
    """Run a workflow or a single task, once.

    \b
    Examples:
      sandrun run -p "Fix the login bug" --check "pytest -q"
      sandrun run fix.yaml -i issue=42 -i notes=@notes.md
      sandrun run fix.yaml --agent codex --dry-run
      until sandrun run fix.yaml --resume; do [ $? = 1 ] && sandrun wait last || exit 1; done
    """

    task.require_to_suit(file)
    # The guardian starts before the engine is imported, so that the two get ready side by side.
    with closing(Spawner()) as spawner:
        from sandrun.cli.attempt import start_run

        return start_run(file, task, flags, resume, planned_retries, spawner)


@with_run_flags
def resume(
    run: RunArgument,
    from_node: Annotated[
        str | None, Option("--from", metavar="NODE", help="Also run this node and its followers again.")
    ] = None,
    failed: Annotated[bool, Option("--failed", help="Also run again what failed and was handled.")] = False,
    same_inputs: Annotated[bool, Option("--same-inputs", hidden=True)] = False,
    *,
    flags: RunFlags,
) -> int:
    """Make another attempt at a run, reusing what succeeded.

    \b
    Examples:
      sandrun resume last
      sandrun resume 0f3a9c --from plan
      sandrun resume last --failed
    """

    # The guardian starts before the engine is imported, so that the two get ready side by side.
    with closing(Spawner()) as spawner:
        from sandrun.cli.attempt import resume_run

        return resume_run(run, flags, from_node, failed, same_inputs, spawner)
