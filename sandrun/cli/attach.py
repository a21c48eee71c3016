import os
import shlex
from typing import Annotated

from typer import Argument

from sandrun.cli.flags import RunArgument
from sandrun.errors import UsageError
from sandrun.execution_id import without_labels
from sandrun.records.state import RunState
from sandrun.records.stop_requests import is_attended
from sandrun.records.store import Claim, Store


def attach(
    run: RunArgument,
    node: Annotated[str, Argument(metavar="NODE", help="An agent node, or one round or item: `edit#2`, `task[3]`.")],
    args: Annotated[list[str] | None, Argument(metavar="[-- ARGS...]", help="Added to the CLI's command line.")] = None,
) -> int:
    """Open an agent's own CLI on a node's session, in its folder and sandbox.

    \b
    Examples:
      sandrun attach last edit
      sandrun attach 0f3a9c 'task[3]' -- --permission-mode plan
    """
    from sandrun.cli.attached import talk
    from sandrun.engine.attaching.recorded_call import find_execution, read_call

    folder, node = Store().find(run, only_nearby=True), without_labels(node)
    # The claim keeps a resume and `clean` away from the session and its folder.
    with Claim(folder) as claim:
        if folder.is_live() or is_attended(folder):
            raise UsageError(_why_not_now(folder.read(), node))
        if not claim.acquire():
            raise UsageError(f"run {folder.id} is in use, by another `sandrun attach` or by `clean`")
        state = folder.read()
        call = read_call(folder, find_execution(state, node))
        if not (os.isatty(0) and os.isatty(1)):
            read = f"to read the conversation, use `sandrun logs {folder.id} {shlex.quote(call.path)}`"
            raise UsageError(f"`attach` needs a terminal on stdin and stdout; {read}")
        return talk(call, claim, state, args or [])


def _why_not_now(state: RunState, node: str) -> str:
    run_id, fix = state.created.run_id, f"end it first with `sandrun stop {state.created.run_id}`"
    if not state.is_live:
        return f"run {run_id} is about to make another attempt; {fix}"
    executions = state.attempts[-1].executions.values() if state.attempts else ()
    if any(node in (each.node, each.path) and not each.finished for each in executions):
        return f"`{node}` is still running; watch it with `sandrun logs {run_id} {shlex.quote(node)} -f`, or {fix}"
    return f"run {run_id} is still running, and may yet use the session or the folder of `{node}`; {fix}"
