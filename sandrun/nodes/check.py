"""`check`: the command that must pass, and the node that does nothing else."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from sandrun.nodes.command import RunNode
from sandrun.text import suggest
from sandrun.workflow.models import BaseNode, Check
from sandrun.workflow.options import Defaults, Overrides

_LONGEST_QUOTED = 80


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

    def describe(self, argv: list[str]) -> str:
        command = self.run.strip() if isinstance(self.run, str) else " ".join(argv)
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

    def apply_defaults(self, defaults: Defaults, flags: Overrides) -> list[Self]:
        if "timeout" in self.model_fields_set and self.check.timeout is None:
            self.check.timeout, self.timeout = self.timeout, float("inf")
        return []
