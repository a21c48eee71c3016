"""Every template in a workflow, and the stage of a node's life at which it is rendered."""

from collections.abc import Iterator
from typing import Any, Literal

from sandrun.light_dataclasses import light_dataclass
from sandrun.workflow.document import Location
from sandrun.workflow.models import AgentNode, FailNode, GroupNode, HttpNode, Node, RunNode, ValueNode, Workflow
from sandrun.workflow.templates import as_template, is_template, strings_in

Stage = Literal["before", "place", "work", "output", "until", "commit", "rescue"]
"""`before` is outside the node's loops, and `node` outside its rounds; the last four come after its work."""


@light_dataclass
class TemplateField:
    location: Location
    """From the node, or from the top of the file."""
    source: str
    stage: Stage


def node_fields(spec: Node) -> Iterator[TemplateField]:
    if spec.when:
        yield TemplateField(("when",), as_template(spec.when), "before")
    yield from _fields("before", for_each=items_template(spec))
    yield from _fields("work", cwd=spec.cwd, env=spec.env, expect={"files": spec.expect and spec.expect.files})
    yield from _isolation_fields(spec)
    if spec.repeat and spec.repeat.until:
        yield TemplateField(("repeat", "until"), as_template(spec.repeat.until), "until")
    if spec.rescue:
        yield from _fields("rescue", on_error={"fallback": spec.rescue.fallback})
    match spec:
        case AgentNode():
            key = "prompt_file" if spec.prompt_file else "prompt"
            yield from _fields("work", model=spec.model, args=spec.args, allow=spec.allow, **{key: spec.prompt})
        case RunNode():
            yield from _fields("work", stdin=spec.stdin, run=spec.run if isinstance(spec.run, list) else None)
        case HttpNode(http=http):
            parts = {"url": http.url, "headers": http.headers, "query": http.query, "body": http.body}
            yield from _fields("work", http={**parts, "json": http.json_})
        case ValueNode():
            yield from _fields("work", value=spec.value)
        case FailNode():
            yield from _fields("work", fail=spec.fail)
        case GroupNode():
            yield from _fields("output", output=spec.output)


def backup_fields(backups: list[AgentNode]) -> Iterator[TemplateField]:
    return _fields("work", agent=[None, *({"model": each.model, "args": each.args} for each in backups)])


def workflow_fields(workflow: Workflow) -> Iterator[TemplateField]:
    commands = {name: {"command": provider.command} for name, provider in workflow.providers.items()}
    yield from _fields("before", env=workflow.env, providers=commands)
    yield from _isolation_fields(workflow)
    yield from _fields("output", output=workflow.output)


def _isolation_fields(holder: Node | Workflow) -> Iterator[TemplateField]:
    if worktree := holder.worktree:
        yield from _fields("place", worktree={"branch": worktree.branch, "base": worktree.base, "copy": worktree.copy_})
        yield from _fields("commit", worktree={"message": worktree.message})
    if sandbox := holder.sandbox:
        mounts = [{"path": mount.path, "target": mount.target} for mount in sandbox.mounts]
        yield from _fields("place", sandbox={"mounts": mounts})


def items_template(spec: Node) -> Any:
    return as_template(spec.for_each) if isinstance(spec.for_each, str) else spec.for_each


def _fields(stage: Stage, **values: Any) -> Iterator[TemplateField]:
    return (TemplateField(location, source, stage) for location, source in strings_in(values) if is_template(source))
