from contextlib import closing
from typing import Annotated

from typer import Option

from sandrun.cli.flags import RunArgument, RunFlags, with_run_flags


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
    from sandrun.process.spawn import Spawner

    # The guardian starts before the engine is imported, so that the two get ready side by side.
    with closing(Spawner()) as spawner:
        from sandrun.cli.attempt import resume_run

        return resume_run(run, flags, from_node, failed, same_inputs, spawner)
