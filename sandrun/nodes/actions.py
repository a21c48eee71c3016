"""From a leaf node of any kind to what it will do."""

from collections.abc import Mapping

from sandrun.nodes import agent, command, value
from sandrun.nodes.step import Action, Setting
from sandrun.workflow.models import AgentNode, FailNode, HttpNode, Node, RunNode, ValueNode
from sandrun.workflow.options import DeclaredProvider


def prepare(
    node: Node, setting: Setting, declared: Mapping[str, DeclaredProvider], session: agent.EarlierSession | None
) -> Action:
    match node:
        case AgentNode():
            provider = agent.provider_named(
                str(node.agent), declared, lambda item: setting.render.text(item, "command")
            )
            return agent.prepare(node, setting, provider, session)
        case RunNode():
            return command.prepare(node, setting)
        case HttpNode():
            from sandrun.nodes import http

            return http.prepare(node, setting)
        case ValueNode():
            return value.prepare_value(node, setting)
        case FailNode():
            return value.prepare_fail(node, setting)
    raise TypeError(f"a {node.kind} node is no leaf")
