"""Every template in a workflow, and the stage of a node's life at which it is rendered."""

from collections.abc import Iterator
from typing import Any, Literal

from sandrun.frozen import frozen
from sandrun.workflow.document import Location
from sandrun.workflow.models import AgentNode, FailNode, GroupNode, HttpNode, Node, RunNode, ValueNode, Workflow
from sandrun.workflow.templates import as_template, is_template, strings_in

Stage = Literal["before", "place", "work", "output", "until", "commit", "rescue"]
"""`before` is outside the node's loops, and `place` outside its rounds; the last four come after its work."""


@frozen
class Slot:
    location: Location
    """From the node, or from the top of the file."""
    source: str
    stage: Stage


def node_slots(node: Node) -> Iterator[Slot]:
    if node.when:
        yield Slot(("when",), as_template(node.when), "before")
    yield from _slots("before", for_each=items_template(node))
    yield from _slots("work", cwd=node.cwd, env=node.env, expect={"files": node.expect and node.expect.files})
    yield from _isolation_slots(node)
    if node.repeat and node.repeat.until:
        yield Slot(("repeat", "until"), as_template(node.repeat.until), "until")
    if node.rescue:
        yield from _slots("rescue", on_error={"fallback": node.rescue.fallback})
    match node:
        case AgentNode():
            key = "prompt_file" if node.prompt_file else "prompt"
            yield from _slots("work", model=node.model, args=node.args, allow=node.allow, **{key: node.prompt})
        case RunNode():
            yield from _slots("work", stdin=node.stdin, run=node.run if isinstance(node.run, list) else None)
        case HttpNode(http=http):
            parts = {"url": http.url, "headers": http.headers, "query": http.query, "body": http.body}
            yield from _slots("work", http={**parts, "json": http.json_})
        case ValueNode():
            yield from _slots("work", value=node.value)
        case FailNode():
            yield from _slots("work", fail=node.fail)
        case GroupNode():
            yield from _slots("output", output=node.output)


def backup_slots(backups: list[AgentNode]) -> Iterator[Slot]:
    return _slots("work", agent=[None, *({"model": each.model, "args": each.args} for each in backups)])


def workflow_slots(workflow: Workflow) -> Iterator[Slot]:
    commands = {name: {"command": provider.command} for name, provider in workflow.providers.items()}
    yield from _slots("before", env=workflow.env, providers=commands)
    yield from _isolation_slots(workflow)
    yield from _slots("output", output=workflow.output)


def _isolation_slots(holder: Node | Workflow) -> Iterator[Slot]:
    if worktree := holder.worktree:
        yield from _slots("place", worktree={"branch": worktree.branch, "base": worktree.base, "copy": worktree.copy_})
        yield from _slots("commit", worktree={"message": worktree.message})
    if sandbox := holder.sandbox:
        mounts = [{"path": mount.path, "target": mount.target} for mount in sandbox.mounts]
        yield from _slots("place", sandbox={"mounts": mounts})


def items_template(node: Node) -> Any:
    return as_template(node.for_each) if isinstance(node.for_each, str) else node.for_each


def _slots(stage: Stage, **values: Any) -> Iterator[Slot]:
    return (Slot(location, source, stage) for location, source in strings_in(values) if is_template(source))
