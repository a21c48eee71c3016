"""Where a container's keys stand, and what its `build` names."""

import os
from functools import cache
from pathlib import Path

from sandrun.errors import WorkflowError
from sandrun.workflow.graph import GraphNode


def sandbox_holder(node: GraphNode) -> GraphNode:
    """The node whose `sandbox` applies to this one, which has one."""
    sandbox = node.sandbox
    return next(each for each in reversed(node.lineage) if each.spec.sandbox is sandbox)


def containerfile_of(holder: GraphNode) -> Path | None:
    """`build` names it or its folder, from the file in which that key stands."""
    if not (holder.spec.sandbox and (build := holder.spec.sandbox.build)):
        return None
    document = holder.graph.document
    file = document.borrowed.get((*holder.location, "sandbox"), document).file
    return _containerfile_at(Path(os.path.abspath(Path(file).parent / os.path.expanduser(build))))


@cache
def _containerfile_at(path: Path) -> Path:
    """Chosen once, so that a file which a node makes does not take its place."""
    names = [path / "Containerfile", path / "Dockerfile"] if os.path.isdir(path) else [path]
    found = list(filter(os.path.exists, names))
    if len(found) > 1:  # A sandbox may have added one, for the next attempt to build.
        raise WorkflowError(f"`sandbox.build`: {path} has both a Containerfile and a Dockerfile; name the file")
    return (found or names)[0]
