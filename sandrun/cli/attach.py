"""`attach`: lets a person talk to an agent's CLI, and sees to its terminal, our signals and its processes."""

import asyncio
import os
import shlex
import signal
from contextlib import AsyncExitStack, closing, suppress
from typing import Annotated

from typer import Argument

from sandrun.attach import Attachment, RecordedCall, find_execution, read_call
from sandrun.cli.exits import SECRETS, ending_signals
from sandrun.cli.flags import RunArgument
from sandrun.engine.survivors import end_survivors, guard_processes
from sandrun.errors import Failure, UsageError
from sandrun.execution_id import without_labels
from sandrun.process.clocks import Clocks
from sandrun.process.loop import run_loop
from sandrun.process.spawn import Command, ProcessError, Spawner, Watcher
from sandrun.process.terminal import PseudoTerminal
from sandrun.records.side_files import is_attended
from sandrun.records.state import RunState
from sandrun.records.store import Claim, Store
from sandrun.report.terminal import say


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

    folder = Store().find(run, only_nearby=True)
    node = without_labels(node)
    # The claim keeps a resume and `clean` away from the session and its folder.
    with Claim(folder) as claim:
        if folder.is_live() or is_attended(folder.path):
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
    run_id = state.created.run_id
    fix = f"end it first with `sandrun stop {run_id}`"
    if not state.is_live:
        return f"run {run_id} is about to make another attempt; {fix}"
    executions = state.attempts[-1].executions.values() if state.attempts else ()
    if any(node in (each.node, each.path) and not each.finished for each in executions):
        return f"`{node}` is still running; watch it with `sandrun logs {run_id} {shlex.quote(node)} -f`, or {fix}"
    return f"run {run_id} is still running, and may yet use the session or the folder of `{node}`; {fix}"


def talk(call: RecordedCall, claim: Claim, state: RunState, extra_args: list[str]) -> int:
    """Runs the CLI on the call's session. Returns its exit code, or the negative of the signal that told us to end."""

    async def open_session(spawner: Spawner) -> int:
        run = claim.folder
        terminal = PseudoTerminal()
        # The CLI's processes count as the run's own, so a resume ends them and they cannot answer its questions.
        guard_processes(claim, spawner)
        await end_survivors(run, has_crashed=state.status == "crashed")
        async with AsyncExitStack() as cleanup:
            attachment = Attachment(
                call=call, run=run, state=state, env=dict(os.environ), masker=SECRETS, spawner=spawner, cleanup=cleanup
            )
            command = await attachment.command(extra_args, terminal.descriptor)
            where = str(call.cwd)
            if call.is_sandboxed:
                where += ", in its sandbox"
            say(f"Opening {call.agent} on the session of {call.path}, in {where}.", "dim")
            return await _run_on(terminal, command, spawner)

    with closing(Spawner()) as spawner:
        try:
            return run_loop(open_session(spawner))
        except Failure as failure:
            raise UsageError("\n".join(filter(None, [str(failure), failure.info.detail, failure.info.hint]))) from None
        except ProcessError as error:
            raise UsageError(f"{call.agent} {error}") from None


async def _run_on(terminal: PseudoTerminal, command: Command, spawner: Spawner) -> int:
    loop = asyncio.get_running_loop()
    received: list[int] = []
    running = asyncio.create_task(spawner.run(command, Watcher(), Clocks()))

    def end(number: int) -> None:
        received.append(number)
        running.cancel()

    for number in ending_signals():
        loop.add_signal_handler(number, end, number)
    loop.add_signal_handler(signal.SIGWINCH, terminal.copy_size)
    with terminal.relaying(), suppress(asyncio.CancelledError):
        code = int(await running)
    if received:
        return -received[0]
    if code < 0:  # A signal has ended the CLI, which a shell reports as 128 and its number.
        return 128 - code
    return code
