"""While a person talks to an agent's CLI: its terminal, our signals, and the end of its processes."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack, closing, suppress

from sandrun.cli.exits import SECRETS
from sandrun.cli.signals import ending_signals
from sandrun.engine.attaching.command import Attachment
from sandrun.engine.attaching.recorded_call import RecordedCall
from sandrun.engine.survivors import end_survivors, guard_processes
from sandrun.errors import Failure, UsageError
from sandrun.process.clocks import Clocks
from sandrun.process.loop import run_loop
from sandrun.process.spawn import Command, ProcessError, Spawner, Watcher
from sandrun.process.terminal import PseudoTerminal
from sandrun.records.state import RunState
from sandrun.records.store import Claim
from sandrun.report.terminal import say


def talk(call: RecordedCall, claim: Claim, state: RunState, extra_args: list[str]) -> int:
    """Returns the CLI's exit code, or the negative of the signal that told us to end."""

    async def open_session(spawner: Spawner) -> int:
        run, terminal = claim.folder, PseudoTerminal()
        # As the run's own, its processes are ended before a resume, and can answer none of the run's questions.
        guard_processes(claim, spawner)
        await end_survivors(run, has_crashed=state.status == "crashed")
        async with AsyncExitStack() as cleanup:
            attachment = Attachment(
                call=call, run=run, state=state, env=dict(os.environ), masker=SECRETS, spawner=spawner, cleanup=cleanup
            )
            command = await attachment.command(extra_args, terminal.descriptor)
            where = f"{call.cwd}{', in its sandbox' * call.is_sandboxed}"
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
    loop, received = asyncio.get_running_loop(), list[int]()
    running = asyncio.create_task(spawner.run(command, Watcher(), Clocks()))

    def end(number: int) -> None:
        received.append(number)
        running.cancel()

    for number in ending_signals():
        loop.add_signal_handler(number, end, number)
    loop.add_signal_handler(signal.SIGWINCH, terminal.copy_size)
    with terminal.relaying(), suppress(asyncio.CancelledError):
        code = int(await running)
    return -received[0] if received else 128 - code if code < 0 else code
