"""Which container a node runs in, as far as the workflow tells. This loads none of the sandbox's code."""

from sandrun.sandbox.spec import ContainerSpec
from sandrun.workflow.graph import GraphNode, containerfile_of, sandbox_holder


def container_declared_by(holder: GraphNode) -> ContainerSpec | None:
    settings = holder.spec.sandbox
    if not settings or settings.type == "bubblewrap":
        return None
    return ContainerSpec(settings.type, settings.image, containerfile_of(holder), tuple(settings.args or ()))


def container_around(node: GraphNode) -> ContainerSpec | None:
    if not node.sandbox:
        return None
    return container_declared_by(sandbox_holder(node))
