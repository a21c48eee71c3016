from contextlib import ExitStack
from typing import Annotated

import typer

from sandrun.cli.exits import SECRETS
from sandrun.cli.flags import RunArgument, RunFlags, with_run_flags
from sandrun.cli.guardian import start_guardian


@with_run_flags
def resume(
    run: RunArgument,
    flags: RunFlags,
    from_node: Annotated[
        str | None, typer.Option("--from", metavar="NODE", help="Also run this node and its followers again.")
    ] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Also run again what failed and was handled.")] = False,
    same_inputs: Annotated[bool, typer.Option("--same-inputs", hidden=True)] = False,
) -> int:
    """Make another attempt at a run, reusing what succeeded.

    \b
    Examples:
      sandrun resume last
      sandrun resume 0f3a9c --from plan
      sandrun resume last --failed
    """
    with ExitStack() as held:
        spawner = start_guardian(held)
        from sandrun.cli.attempt import carry_out, make_request
        from sandrun.engine.planning.preparation import prepare_resume

        return carry_out(
            prepare_resume(run, make_request(flags, from_node, failed), SECRETS, same_inputs, held),
            flags,
            spawner,
            held,
        )
