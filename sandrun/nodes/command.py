"""The nodes that run a bash script or an argv: `run`, and `check`, whose command must pass."""

import math
import os
import re
import shlex
import signal
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Self

from pydantic import Discriminator, Field, Tag, model_validator

from sandrun.errors import CommandError, DetailSource
from sandrun.event_values import Stored
from sandrun.masking.credentials import Secrecy
from sandrun.nodes.leaf import Action, LeafNode, PrepareContext, RunContext, last_line, timeout_error
from sandrun.process.end_mark import EndMark
from sandrun.process.spawn import Command, ProcessError, Watcher
from sandrun.providers.transcript import describe_exit
from sandrun.records.recorder import Log
from sandrun.text import suggest, to_bytes
from sandrun.workflow.checks import Problems
from sandrun.workflow.fields import Text, TimeLimit
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import BaseNode, Check, Workflow
from sandrun.workflow.options import Defaults, Overrides
from sandrun.workflow.settings import first_set
from sandrun.workflow.templates import Renderer, is_template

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
_TEMPLATE_IN_SCRIPT = rf"\{{[{{%][^{{}}\n]{{0,200}}?{_OUR_NAMES}[^{{}}\n]{{0,200}}[}}%]\}}"
_LONGEST_QUOTED = 80
_FROM_A_VARIABLE = r'(?a)eval "\$([A-Za-z_]\w*)"'

CommandLine = Annotated[
    Annotated[Text, Tag("<script>")] | Annotated[list[str], Field(min_length=1), Tag("<argv>")],
    Discriminator(lambda value: "<argv>" if isinstance(value, list) else "<script>"),
]


class RunNode(LeafNode):
    kind = "run"
    default_timeout = 3600.0
    starts_program = True
    output_form = "text"
    tail_lines: ClassVar[int] = 20
    """How many of the last lines of each stream its error shows."""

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
        """The first thing in its script that looks like one of our templates, which a script never is."""
        if isinstance(self.run, list):
            return None
        found = re.search(_TEMPLATE_IN_SCRIPT, self.run)
        return found[0] if found else None

    def problems(self) -> Problems:
        template = self.template_in_script
        if template:
            env = f'`env: {{VALUE: "{template}"}}`'
            fix = f'add {env} and write "$VALUE" in the script, or use `stdin` or the list form'
            yield ("run",), f"a `run` string is never a template, as the shell would read the value as code; {fix}"

    def warnings(self, node: GraphNode, loaded: LoadedWorkflow) -> Problems:
        scripts = [script for flag, script in pairwise(self._argv) if re.fullmatch(r"-\w*c", flag)]
        if scripts and os.path.basename(self._argv[0]) in _SHELLS and loaded.templates.reads(scripts[0]):
            yield ("run",), "the shell will read this value as code; pass it through `env`"

    def needed_program(self, workflow: Workflow) -> tuple[str, str] | None:
        if self._argv:
            return None
        return "bash", "install it, or use the list form of `run`"

    def prepare(self, context: PrepareContext) -> Action:
        if isinstance(self.run, str):
            argv = ["bash", "-eo", "pipefail", "-c", "--", self.run]
        else:
            argv = [context.render.text(item, "run") for item in self.run]
        stdin = None if self.stdin is None else context.render.text(self.stdin, "stdin")
        command = Command(argv, context.cwd, context.env, to_bytes(stdin or ""))
        if context.sandbox:
            command = context.sandbox.wrap(replace(command, env={**context.sandbox.variables, **context.declared}))
        if context.end_mark:
            command = command.accompanied_by(EndMark, str(context.end_mark))
        return Action({"argv": argv, "stdin": stdin}, partial(_perform, self, self.describe(context.render), command))

    def describe(self, render: Renderer) -> str:
        """What the node's errors call its command."""
        return "the script" if isinstance(self.run, str) else render.text(self.run[0], "run")

    def as_typed(self, render: Renderer) -> str:
        """The command as one would type it in a shell."""
        if isinstance(self.run, str):
            return self.run.strip()
        return shlex.join(render.text(item, "run") for item in self.run)


class CheckCommand(RunNode):
    """The command under the key `check`. In the graph it is the child `ID.check`."""

    tail_lines = 40  # The next round's agent works from these.

    @classmethod
    def keys(cls) -> list[str]:
        return ["run", "timeout", "env"]

    @classmethod
    def explain_unknown(cls, key: str, kinds: Mapping[str, Any]) -> str:
        if key in RunNode.keys():  # noqa: SIM118
            return f"a `check` takes only `run`, `timeout` and `env`; put `{key}` on its node"
        return f"unknown key `{key}`; {suggest(key, cls.keys())}"

    def problems(self) -> Problems:
        template = self.template_in_script
        if template:
            env = f'`env: {{VALUE: "{template}"}}`'
            fix = f'add {env} to its node and write "$VALUE", or `eval "$VALUE"` if the value is the whole command'
            yield ("run",), f"a `check` string is never a template, as the shell would read the value as code; {fix}"
        # Left to fail when it runs, this would cost every round of a loop.
        if isinstance(self.run, list) and re.match(r"[\w-]+\s", self.run[0]) and not is_template(self.run[0]):
            fix = "write the command as a string, and join several with `&&`"
            yield ("run",), f"a list is the words of one command, and `{self.run[0]}` is more than a word; {fix}"

    def as_typed(self, render: Renderer) -> str:
        """The command as one would type it. For `eval "$TEST"`, that is the command which the variable holds."""
        command = super().as_typed(render)
        found = re.fullmatch(_FROM_A_VARIABLE, command)
        if found:
            return render.text(f"{{{{ env['{found[1]}'] | default('') }}}}", "check").strip() or command
        return command

    def describe(self, render: Renderer) -> str:
        command = self.as_typed(render)
        if "\n" in command or len(command) > _LONGEST_QUOTED:
            return "the check"
        return f"the check `{command}`"


class CheckNode(BaseNode):
    """It runs as a group with no nodes, and its output is its check's."""

    kind = "check"
    output_form = "text"
    command: ClassVar[type[BaseNode]] = CheckCommand

    check: Check
    """A command that must pass, now and on the files that the run delivers."""

    @model_validator(mode="after")
    def _times_its_command(self) -> Self:
        """A check node's `timeout` is meant for the command, and must hold when that runs again too."""
        if self.check.timeout is None:
            self.check.timeout, self.timeout = self.timeout, None
        return self


class _Logger(Watcher):
    """Writes a command's output to its logs, and remembers which was written last."""

    def __init__(self, stdout: Log, stderr: Log) -> None:
        self._stdout = stdout
        self._stderr = stderr
        self.latest = stdout

    def stdout(self, chunk: bytes) -> None:
        self.latest = self._stdout
        self._stdout.write(chunk)

    def stderr(self, chunk: bytes) -> None:
        self.latest = self._stderr
        self._stderr.write(chunk)


async def _perform(spec: RunNode, who: str, command: Command, context: RunContext) -> Stored:
    record = context.record
    context.effects.begin()
    with record.logs(live=True) as (stdout, stderr):
        logger = _Logger(stdout, stderr)
        try:
            ending = await context.spawner.run(command, logger, record.clocks(spec.timeout, spec.idle_timeout))
        except ProcessError as error:
            raise CommandError(f"{command.argv[0]} {error}") from None
    if not isinstance(ending, int):
        seconds = spec.idle_timeout if ending == "idle" else spec.timeout
        raise timeout_error(ending, who, seconds, last_line(logger.latest, stdout, stderr))
    record.facts.exit_code = ending
    if ending == 0:
        return stdout.trimmed
    source, detail = _detail(
        stdout.last_lines(spec.tail_lines, _TAIL_BYTES), stderr.last_lines(spec.tail_lines, _TAIL_BYTES)
    )
    message = f"{who} {describe_exit(ending)}"
    raise CommandError(message, exit_code=ending, detail=detail, detail_source=source, hint=_explain_exit(ending))


def _detail(stdout: str, stderr: str) -> tuple[DetailSource | None, str | None]:
    """What an error shows of a command's output, and where that is from."""
    if stdout and stderr:
        return "stderr", f"stdout:\n{stdout}\nstderr:\n{stderr}"
    if stderr:
        return "stderr", stderr
    if stdout:
        return "stdout", stdout
    return None, None


def _explain_exit(exit_code: int) -> str | None:
    if exit_code == _SIGNAL_BASE + signal.SIGPIPE:
        return _CLOSED_PIPE
    if exit_code == _SIGNAL_BASE + signal.SIGKILL:
        return "a program was killed (SIGKILL), as happens when memory runs out"
    return None
