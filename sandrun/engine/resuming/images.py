"""The images that a result rests on. Another id runs a node again, whatever the image is called."""

from collections.abc import Mapping

from sandrun.engine.context import AttemptContext
from sandrun.engine.planning.images import container_around
from sandrun.errors import ResumeError, SandboxError
from sandrun.workflow.graph import GraphNode


def images_seen(attempt: AttemptContext, node: GraphNode) -> dict[str, str]:
    """Of the node and those inside it, as far as their containers have been started."""
    if attempt.confinement is None:
        return {}
    backends = attempt.confinement.backends
    specs = {each.id: container_around(each) for each in node.walk() if each.spec.starts_program}
    ids = {name: spec and backends.container(spec).image_id for name, spec in specs.items()}
    return {f"image.{name}": found.removeprefix("sha256:") for name, found in ids.items() if found}


def images_like(then: Mapping[str, str], attempt: AttemptContext, node: GraphNode) -> dict[str, str]:
    """What to compare with a record. One that names no image for a node does not rest on one."""
    return {name: found for name, found in images_seen(attempt, node).items() if name in then}


async def find_images(attempt: AttemptContext) -> None:
    """Those that earlier results rest on. If one cannot be had, that is no reason to throw the results away."""
    if attempt.confinement is None:
        return
    backends, nodes = attempt.confinement.backends, attempt.loaded.graph.nodes
    records = (*attempt.history.records.values(), *attempt.history.last_settled.values())
    names = {name.removeprefix("image.") for each in records for name in each.event.saw or () if name[:6] == "image."}
    for spec in dict.fromkeys(container_around(nodes[name]) for name in sorted(names) if name in nodes):
        try:
            if spec:
                await backends.start(backends.container(spec))
        except SandboxError as error:
            raise ResumeError(f"it cannot be checked that the run's image is the same: {error}") from None
