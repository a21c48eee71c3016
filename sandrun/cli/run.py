from contextlib import closing
from typing import Annotated

from typer import Option

from sandrun.cli.flags import FileOrPromptArgument, PromptFlags, ResumeFlag, RunFlags, with_run_flags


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
    from sandrun.process.spawn import Spawner

    task.require_to_suit(file)
    # The guardian starts before the engine is imported, so that the two get ready side by side.
    with closing(Spawner()) as spawner:
        from sandrun.cli.attempt import start_run

        return start_run(file, task, flags, resume, planned_retries, spawner)
