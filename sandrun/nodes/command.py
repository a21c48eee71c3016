"""A `run` node: a bash script or an argv."""

import math
import os
import re
import shlex
import signal
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Self

from pydantic import Discriminator, Field, Tag

from sandrun.errors import CommandError
from sandrun.events import Stored
from sandrun.masking.credentials import Secrecy
from sandrun.nodes.contexts import PrepareContext, RunContext, last_line, timeout_error
from sandrun.nodes.leaf import Action, LeafNode
from sandrun.process.spawn import Command, ProcessError, Watcher
from sandrun.providers.transcript import describe_exit
from sandrun.records.recorder import Log
from sandrun.text import to_bytes
from sandrun.workflow.checks import Problems
from sandrun.workflow.fields import Text, TimeLimit
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import Workflow
from sandrun.workflow.options import Defaults, Overrides
from sandrun.workflow.settings import first_set
from sandrun.workflow.templates import Renderer

_TAIL_BYTES = 8192
_SIGNAL_BASE = 128
"""A shell's exit code for a program that a signal ended is this plus the signal's number."""
_CLOSED_PIPE = (
    "a program wrote to a pipe that its reader had closed (SIGPIPE), as `head` and `grep -q` do; "
    "read all of it, as with `sed -n 1p` or `grep >/dev/null`, or begin the script with `set +o pipefail`"
)
_SHELLS = ("sh", "bash", "zsh", "dash")
# Go templates, as in `docker ps --format '{{.ID}}'` or `{{index .Labels "a"}}`, are not ours.
_OUR_NAMES = r"(?<![\w.$\"'])(?:(?:inputs|nodes|env|run|iteration|worktree)[.\[]|item\b|index\s*(?=\}\}|[|+*-]))"
_TEMPLATE_IN_SCRIPT = re.compile(rf"\{{[{{%][^{{}}\n]{{0,200}}?{_OUR_NAMES}[^{{}}\n]{{0,200}}[}}%]\}}")


CommandLine = Annotated[
    Annotated[Text, Tag("<script>")] | Annotated[list[str], Field(min_length=1), Tag("<argv>")],
    Discriminator(lambda value: "<argv>" if isinstance(value, list) else "<script>"),
]


class RunNode(LeafNode):
    kind, kind_keys = "run", ("run",)
    default_timeout, starts_program, output_form = 3600.0, True, "text"
    tail_lines: ClassVar[int] = 20
    """Of each stream, in its error."""

    run: CommandLine
    """A bash script, which is never a template; or an argv, whose items are."""
    stdin: str | None = None
    """Text for its standard input."""
    idle_timeout: TimeLimit | None = None
    """How long it may print nothing; no limit by default."""

    @property
    def script(self) -> str:
        return self.run if isinstance(self.run, str) else " ".join(self.run)

    @property
    def _argv(self) -> list[str]:
        return self.run if isinstance(self.run, list) else []

    def templates(self) -> dict[str, Any]:
        return {"stdin": self.stdin, "run": self._argv}

    def filtered_templates(self) -> list[tuple[str, Secrecy]]:
        others = [(template, Secrecy.NOTHING) for template in (*self._argv, *self.env.values())]
        return [(self.stdin or "", Secrecy.SECRET_IF_RANDOM), *others]

    def apply_defaults(self, defaults: Defaults, flags: Overrides) -> list[Self]:
        self.idle_timeout = first_set(flags.idle_timeout, self.idle_timeout, defaults.idle_timeout, math.inf)
        return []

    @property
    def template_in_script(self) -> str | None:
        found = _TEMPLATE_IN_SCRIPT.search(self.run) if isinstance(self.run, str) else None
        return found[0] if found else None

    def problems(self) -> Problems:
        if template := self.template_in_script:
            env = f'`env: {{VALUE: "{template}"}}`'
            fix = f'add {env} and write "$VALUE" in the script, or use `stdin` or the list form'
            yield ("run",), f"a `run` string is never a template, as the shell would read the value as code; {fix}"

    def warnings(self, node: GraphNode, loaded: LoadedWorkflow) -> Problems:
        scripts = [script for flag, script in pairwise(self._argv) if re.fullmatch(r"-\w*c", flag)]
        if scripts and os.path.basename(self._argv[0]) in _SHELLS and loaded.templates.reads(scripts[0]):
            yield ("run",), "the shell will read this value as code; pass it through `env`"

    def needed_program(self, workflow: Workflow) -> tuple[str, str] | None:
        return None if self._argv else ("bash", "install it, or use the list form of `run`")

    def prepare(self, context: PrepareContext) -> Action:
        if isinstance(self.run, str):
            argv = ["bash", "-eo", "pipefail", "-c", "--", self.run]
        else:
            argv = [context.render.text(item, "run") for item in self.run]
        stdin = None if self.stdin is None else context.render.text(self.stdin, "stdin")
        command = Command(argv, context.cwd, context.env, to_bytes(stdin or ""))
        if sandbox := context.sandbox:
            command = sandbox.wrap(replace(command, env={**sandbox.variables, **context.declared}))
        return Action({"argv": argv, "stdin": stdin}, partial(_perform, self, self.describe(context.render), command))

    def describe(self, render: Renderer) -> str:
        """What its errors call it."""
        return "the script" if isinstance(self.run, str) else render.text(self.run[0], "run")

    def as_typed(self, render: Renderer) -> str:
        """As one would give it to a shell."""
        if isinstance(self.run, str):
            return self.run.strip()
        return shlex.join(render.text(item, "run") for item in self.run)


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
    out, errors = (log.last_lines(spec.tail_lines, _TAIL_BYTES) for log in (stdout, stderr))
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
