"""This module checks, before any node runs, that a workflow's container images have working agent CLIs."""

import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from sandrun.errors import Problem, SandboxError
from sandrun.nodes.agent.in_sandbox import inner_sandbox_error
from sandrun.nodes.agent.spec import AgentNode
from sandrun.process.spawn import Command, Spawner, capture
from sandrun.sandbox.backends import Backends
from sandrun.sandbox.spec import Sandbox
from sandrun.workflow.graph import ContainerSpec, GraphNode, container_around

_PROBE_SECONDS = 60


async def missing_in_images(needs: Mapping[GraphNode, str], backends: Backends, spawner: Spawner) -> list[Problem]:
    """Returns a problem for each program that an image lacks. `needs` gives each node's program.

    If the container engine fails, that is left to fail the node, with a SandboxError.
    """
    by_container: dict[ContainerSpec, dict[str, GraphNode]] = {}
    for node, program in needs.items():
        spec = container_around(node)
        if spec:
            by_container.setdefault(spec, {}).setdefault(program, node)
    problems = []
    for spec, nodes in by_container.items():
        container = backends.container(spec)
        with suppress(SandboxError):
            await backends.start(container)
            for program in await _missing(Sandbox(container), nodes, spawner):
                message = f"{program} is not on PATH in the image {container.image_name}; install it there"
                problems.append(nodes[program].graph.document.problem(nodes[program].location, message))
    return problems or await _unable_to_work(needs, backends, spawner)


async def _unable_to_work(nodes: Collection[GraphNode], backends: Backends, spawner: Spawner) -> list[Problem]:
    for node in nodes:
        spec = container_around(node)
        if not (spec and isinstance(node.spec, AgentNode) and backends.container(spec).image_id):
            continue
        error = await inner_sandbox_error(node.spec, Sandbox(backends.container(spec)), {}, spawner)
        if error:
            message = f"{' '.join(error.info.message.split())}; {error.info.hint}"
            return [node.graph.document.problem(node.location, message)]
    return []


async def _missing(sandbox: Sandbox, programs: Collection[str], spawner: Spawner) -> list[str]:
    script = f'for each in {shlex.join(programs)}; do command -v "$each" >/dev/null || echo "$each"; done'
    command = sandbox.wrap(Command(["/bin/sh", "-c", script], Path("/"), sandbox.variables))
    said = (await capture(spawner, command, _PROBE_SECONDS)).text.splitlines()
    return [program for program in programs if program in said]
