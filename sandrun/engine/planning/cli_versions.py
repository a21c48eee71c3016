"""Finds, before any node runs, the agent CLIs of a version that sandrun will not run."""

from collections.abc import Callable, Mapping
from pathlib import Path

from sandrun.engine.planning.preflight import is_sure_to_need
from sandrun.errors import Problem
from sandrun.nodes.agent.cli_version import UnsupportedVersion, as_installed
from sandrun.process.spawn import Spawner
from sandrun.providers.registry import CLIS
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import AgentNode


async def unsupported_clis(
    loaded: LoadedWorkflow, env: Mapping[str, str], is_done: Callable[[str], bool], spawner: Spawner
) -> list[Problem]:
    problems: dict[str, Problem] = {}
    for node in loaded.graph.nodes.values():
        name = str(node.spec.agent) if isinstance(node.spec, AgentNode) else ""
        provider = None if name in loaded.workflow.providers or name in problems else CLIS.get(name)
        if provider and provider.for_version and not is_done(node.id) and is_sure_to_need(node, name):
            try:
                # A sandboxed node's CLI is never started outside its sandbox.
                await as_installed(provider, Path.cwd(), env, None if node.sandbox_within(loaded.workflow) else spawner)
            except UnsupportedVersion as error:
                problems[name] = loaded.document.problem(node.location, str(error))
    return [*problems.values()]
