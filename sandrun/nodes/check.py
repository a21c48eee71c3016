"""`check`: the command that must pass, and the node that does nothing else."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import model_validator

from sandrun.nodes.command import RunNode
from sandrun.text import suggest
from sandrun.workflow.checks import Problems
from sandrun.workflow.models import BaseNode, Check
from sandrun.workflow.templates import Renderer, is_template

_LONGEST_QUOTED = 80
_FROM_A_VARIABLE = re.compile(r'eval "\$([A-Za-z_]\w*)"', re.ASCII)


class CheckCommand(RunNode):
    """What stands under the key `check`. In the graph it is the child `ID.check`."""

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
        if template := self.template_in_script:
            env = f'`env: {{VALUE: "{template}"}}`'
            fix = f'add {env} to its node and write "$VALUE", or `eval "$VALUE"` if the value is the whole command'
            yield ("run",), f"a `check` string is never a template, as the shell would read the value as code; {fix}"
        # Left to fail when it runs, this would cost every round of a loop.
        if isinstance(self.run, list) and re.match(r"[\w-]+\s", self.run[0]) and not is_template(self.run[0]):
            fix = "write the command as a string, and join several with `&&`"
            yield ("run",), f"a list is the words of one command, and `{self.run[0]}` is more than a word; {fix}"

    def as_typed(self, render: Renderer) -> str:
        """`eval "$TEST"` is how an input supplies the command. Agents and people are then shown that command."""
        command = super().as_typed(render)
        if found := _FROM_A_VARIABLE.fullmatch(command):
            return render.text(f"{{{{ env['{found[1]}'] | default('') }}}}", "check").strip() or command
        return command

    def describe(self, render: Renderer) -> str:
        command = self.as_typed(render)
        if "\n" in command or len(command) > _LONGEST_QUOTED:
            return "the check"
        return f"the check `{command}`"


class CheckNode(BaseNode):
    """It runs as a group with no nodes, and its output is its check's."""

    kind, kind_keys = "check", ("check",)
    output_form = "text"
    command: ClassVar[type[BaseNode]] = CheckCommand

    check: Check
    """A command that must pass, now and on the files that the run delivers."""

    @model_validator(mode="after")
    def _times_its_command(self) -> Self:
        """Its `timeout` is meant for the command, and must hold when that runs again too."""
        if self.check.timeout is None:
            self.check.timeout, self.timeout = self.timeout, None
        return self
