"""A `run` node: a bash script or an argv."""

import signal
from dataclasses import replace
from functools import partial

from sandrun.errors import CommandError
from sandrun.events import Stored
from sandrun.nodes.contexts import Action, PrepareContext, RunContext, last_line, timeout_error
from sandrun.process.spawn import Command, ProcessError, Watcher
from sandrun.providers.verdict import describe_exit
from sandrun.records.recorder import Log
from sandrun.text import to_bytes
from sandrun.workflow.models import RunNode

_TAIL_LINES = 20
_TAIL_BYTES = 8192
_SIGNAL_BASE = 128
"""A shell's exit code for a program that a signal ended is this plus the signal's number."""
_CLOSED_PIPE = (
    "a program wrote to a pipe that its reader had closed (SIGPIPE), as `head` and `grep -q` do; "
    "read all of it, as with `sed -n 1p` or `grep >/dev/null`, or begin the script with `set +o pipefail`"
)


def prepare(spec: RunNode, context: PrepareContext) -> Action:
    if isinstance(spec.run, str):
        argv = ["bash", "-eo", "pipefail", "-c", "--", spec.run]
    else:
        argv = [context.render.text(item, "run") for item in spec.run]
    stdin = None if spec.stdin is None else context.render.text(spec.stdin, "stdin")
    command = Command(argv, context.cwd, context.env, to_bytes(stdin or ""))
    if sandbox := context.sandbox:
        command = sandbox.wrap(replace(command, env={**sandbox.variables, **context.declared}))
    who = "the script" if isinstance(spec.run, str) else argv[0]
    return Action({"argv": argv, "stdin": stdin}, partial(_perform, spec, who, command))


class _Logger(Watcher):
    def __init__(self, stdout: Log, stderr: Log) -> None:
        self.logs = [stdout, stderr]
        self.latest = stdout

    def stdout(self, chunk: bytes) -> None:
        self.latest = self.logs[0]
        self.latest.write(chunk)

    def stderr(self, chunk: bytes) -> None:
        self.latest = self.logs[1]
        self.latest.write(chunk)


async def _perform(spec: RunNode, who: str, command: Command, context: RunContext) -> Stored:
    context.note_acting()
    with context.logs(live=True) as (stdout, stderr):
        logger = _Logger(stdout, stderr)
        try:
            ending = await context.spawner.run(command, logger, context.clocks(spec.timeout, spec.idle_timeout))
        except ProcessError as error:
            raise CommandError(f"{command.argv[0]} {error}") from None
    if not isinstance(ending, int):
        seconds = spec.idle_timeout if ending == "idle" else spec.timeout
        raise timeout_error(ending, who, seconds, last_line(logger.latest, stdout, stderr))
    context.facts.exit_code = ending
    if ending == 0:
        return stdout.trimmed
    out, errors = (log.last_lines(_TAIL_LINES, _TAIL_BYTES) for log in (stdout, stderr))
    raise CommandError(
        f"{who} {describe_exit(ending)}",
        exit_code=ending,
        detail=f"stdout:\n{out}\nstderr:\n{errors}" if out and errors else out or errors or None,
        detail_source="stderr" if errors else "stdout" if out else None,
        hint=_explain_exit(ending),
    )


def _explain_exit(exit_code: int) -> str | None:
    if exit_code == _SIGNAL_BASE + signal.SIGPIPE:
        return _CLOSED_PIPE
    if exit_code == _SIGNAL_BASE + signal.SIGKILL:
        return "a program was killed (SIGKILL), as happens when memory runs out"
    return None
