"""Sets up the sandboxes of an attempt whose workflow has any.

Before any node runs, it also checks that the container images have agent CLIs that work.
"""

import os
import shlex
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from sandrun.attempt.preflight import is_sure_to_need, leaves_among
from sandrun.attempt.preparation import Preparation
from sandrun.errors import Problem, SandboxError
from sandrun.nodes.agent.in_sandbox import inner_sandbox_error
from sandrun.nodes.agent.spec import AgentNode
from sandrun.process.spawn import Command, Spawner, capture
from sandrun.sandbox.backends import Backends
from sandrun.sandbox.confinement import Confinement
from sandrun.sandbox.spec import Sandbox
from sandrun.workflow.graph import ContainerSpec, GraphNode, container_around, container_declared_by
from sandrun.workflow.load import LoadedWorkflow

_PROBE_SECONDS = 60


class AttemptSandboxes:
    """Makes the attempt's `Confinement`, and checks its images."""

    def __init__(
        self, preparation: Preparation, spawner: Spawner, images_home: Path, tell: Callable[[str], None]
    ) -> None:
        loaded = preparation.loaded
        holders = [node for node in loaded.graph.root.walk() if node.spec.sandbox]
        self.confinement = Confinement.for_run(
            spawner,
            preparation.store.home,
            run_id=preparation.folder.id,
            images_home=images_home,
            containers=list(filter(None, map(container_declared_by, holders))),
            own_files=loaded.files,
            settings_folders=loaded.settings_folders,
            all_have_network=all(node.spec.sandbox and node.spec.sandbox.network is True for node in holders),
            tell=tell,
        )
        self._loaded = loaded
        self._spawner = spawner

    async def check_images(self, done: Collection[str]) -> list[Problem]:
        """Returns a problem for each agent CLI that an image lacks, or else for one that cannot work there."""
        needs = _clis_needed(self._loaded, done)
        backends = self.confinement.backends
        missing = await _missing_in_images(needs, backends, self._spawner)
        return missing or await _inner_sandbox_problems(needs, backends, self._spawner)


def _clis_needed(loaded: LoadedWorkflow, done: Collection[str]) -> dict[GraphNode, str]:
    """Returns the agent CLI that each node is sure to look for on the PATH of its image."""
    needs = {}
    for node, spec in leaves_among(loaded.graph.nodes.values()):
        if not (spec.calls_agent and container_around(node)):
            continue
        needed = spec.needed_program(node.graph.workflow)
        if not needed:
            continue
        program, _ = needed
        may_be_mounted = os.sep in program or "PATH" in loaded.workflow.env or (node.sandbox and node.sandbox.mounts)
        if node.id not in done and not may_be_mounted and is_sure_to_need(node, program):
            needs[node] = program
    return needs


async def _missing_in_images(needs: Mapping[GraphNode, str], backends: Backends, spawner: Spawner) -> list[Problem]:
    """Returns a problem for each needed CLI that its image lacks.

    A failure of the container engine is ignored here. It fails the node later, with a SandboxError.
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
    return problems


async def _inner_sandbox_problems(nodes: Collection[GraphNode], backends: Backends, spawner: Spawner) -> list[Problem]:
    """Finds the first agent whose CLI cannot start its own sandbox inside the container."""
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
