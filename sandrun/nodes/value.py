"""`value` and `fail` nodes, which only evaluate a template."""

from typing import Any

from sandrun.errors import FailError
from sandrun.nodes.contexts import Action, PrepareContext, RunContext
from sandrun.workflow.models import FailNode, ValueNode


def prepare_value(spec: ValueNode, context: PrepareContext) -> Action:
    async def perform(_: RunContext) -> Any:
        return context.render.value(spec.value, "value")

    return Action({"value": spec.value}, perform)


def prepare_fail(spec: FailNode, context: PrepareContext) -> Action:
    message = context.render.text(spec.fail, "fail").strip()

    async def perform(_: RunContext) -> Any:
        raise FailError(message)

    return Action({"fail": message}, perform)
