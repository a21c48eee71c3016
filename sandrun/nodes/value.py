"""`value` and `fail` nodes, which only evaluate a template."""

from typing import Any

from sandrun.errors import FailError
from sandrun.nodes.step import Action, Setting, Step
from sandrun.workflow.models import FailNode, ValueNode


def prepare_value(node: ValueNode, setting: Setting) -> Action:
    async def perform(_: Step) -> Any:
        return setting.render.value(node.value, "value")

    return Action({"value": node.value}, perform)


def prepare_fail(node: FailNode, setting: Setting) -> Action:
    message = setting.render.text(node.fail, "fail").strip()

    async def perform(_: Step) -> Any:
        raise FailError(message)

    return Action({"fail": message}, perform)
