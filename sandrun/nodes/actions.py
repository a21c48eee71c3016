"""From a leaf node of any kind to what it will do."""

from collections.abc import Mapping

from sandrun.errors import AgentError
from sandrun.nodes import command, value
from sandrun.nodes.agent import node as agent
from sandrun.nodes.agent.cli_version import UnsupportedVersion, as_installed
from sandrun.nodes.step import Action, Setting
from sandrun.process.spawn import Spawner
from sandrun.providers.base import Provider
from sandrun.workflow.models import AgentNode, FailNode, HttpNode, Node, RunNode, ValueNode
from sandrun.workflow.options import DeclaredProvider


async def installed_provider(
    name: str, setting: Setting, declared: Mapping[str, DeclaredProvider], spawner: Spawner
) -> Provider:
    """The provider of that name, for the version of its CLI that this node would start."""
    provider = _provider_named(name, setting, declared)
    if provider.for_version and setting.sandbox:
        from sandrun.nodes.agent.in_sandbox import in_sandbox

        setting = in_sandbox(setting, provider)
    try:
        return await as_installed(provider, setting.cwd, setting.env, spawner, setting.sandbox)
    except UnsupportedVersion as error:
        raise AgentError(str(error), retryable=False) from None


def _provider_named(name: str, setting: Setting, declared: Mapping[str, DeclaredProvider]) -> Provider:
    return agent.provider_named(name, declared, lambda item: setting.render.text(item, "command"))


def prepare(
    node: Node,
    setting: Setting,
    declared: Mapping[str, DeclaredProvider],
    session: agent.EarlierSession | None,
    provider: Provider | None = None,
) -> Action:
    match node:
        case AgentNode():
            provider = provider or _provider_named(str(node.agent), setting, declared)
            return agent.prepare(node, setting, provider, session)
        case RunNode():
            return command.prepare(node, setting)
        case HttpNode():
            from sandrun.nodes.http import exchange as http

            return http.prepare(node, setting)
        case ValueNode():
            return value.prepare_value(node, setting)
        case FailNode():
            return value.prepare_fail(node, setting)
    raise TypeError(f"a {node.kind} node is no leaf")
