"""`value` and `fail` nodes, which only evaluate a template."""

from typing import Any

from sandrun.errors import FailError
from sandrun.nodes.leaf import Action, LeafNode, PrepareContext, RunContext
from sandrun.workflow.fields import Data, Text


class ValueNode(LeafNode):
    kind = "value"
    output_form = "data"

    value: Data
    """Evaluates a template."""

    def templates(self) -> dict[str, Any]:
        return {"value": self.value}

    def output_templates(self) -> list[Any]:
        """Returns the YAML that the node's output is rendered from."""
        return [self.value]

    def prepare(self, context: PrepareContext) -> Action:
        async def perform(_: RunContext) -> Any:
            return context.render.value(self.value, "value")

        return Action({"value": self.value}, perform)


class FailNode(LeafNode):
    kind = "fail"

    fail: Text
    """Fails with this message; goes with `when`."""

    def templates(self) -> dict[str, Any]:
        return {"fail": self.fail}

    def prepare(self, context: PrepareContext) -> Action:
        message = context.render.text(self.fail, "fail").strip()

        async def perform(_: RunContext) -> Any:
            raise FailError(message)

        return Action({"fail": message}, perform)
