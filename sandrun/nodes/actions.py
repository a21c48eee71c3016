"""From a leaf node of any kind to what it will do."""

from collections.abc import Mapping

from sandrun.errors import AgentError
from sandrun.nodes import command, value
from sandrun.nodes.agent import node as agent
from sandrun.nodes.agent.cli_version import UnsupportedVersion, as_installed
from sandrun.nodes.contexts import Action, PrepareContext
from sandrun.process.spawn import Spawner
from sandrun.providers.base import Provider
from sandrun.workflow.models import AgentNode, FailNode, HttpNode, Node, RunNode, ValueNode
from sandrun.workflow.options import DeclaredProvider


async def installed_provider(
    name: str, context: PrepareContext, declared: Mapping[str, DeclaredProvider], spawner: Spawner
) -> Provider:
    """The provider of that name, for the version of its CLI that this node would start."""
    provider = _provider_named(name, context, declared)
    if provider.for_version and context.sandbox:
        from sandrun.nodes.agent.in_sandbox import in_sandbox

        context = in_sandbox(context, provider)
    try:
        return await as_installed(provider, context.cwd, context.env, spawner, context.sandbox)
    except UnsupportedVersion as error:
        raise AgentError(str(error), retryable=False) from None


def _provider_named(name: str, context: PrepareContext, declared: Mapping[str, DeclaredProvider]) -> Provider:
    return agent.provider_named(name, declared, lambda item: context.render.text(item, "command"))


def prepare(
    spec: Node,
    context: PrepareContext,
    declared: Mapping[str, DeclaredProvider],
    session: agent.EarlierSession | None,
    provider: Provider | None = None,
) -> Action:
    match spec:
        case AgentNode():
            provider = provider or _provider_named(str(spec.agent), context, declared)
            return agent.prepare(spec, context, provider, session)
        case RunNode():
            return command.prepare(spec, context)
        case HttpNode():
            from sandrun.nodes.http import exchange as http

            return http.prepare(spec, context)
        case ValueNode():
            return value.prepare_value(spec, context)
        case FailNode():
            return value.prepare_fail(spec, context)
    raise TypeError(f"a {spec.kind} node is no leaf")
