"""Lists every template in a workflow, with the stage of a node's life at which it is rendered."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from sandrun.workflow.document import Location
from sandrun.workflow.models import BaseNode, Block, Workflow
from sandrun.workflow.templates import as_template, is_template, strings_in

Stage = Literal["before", "setup", "work", "output", "until", "commit", "rescue"]
"""When a template is rendered, which decides what it may read.

`before` comes before the node's `for_each`, and `setup` once for each item, before the rounds of its `repeat`.
After the `work` come a group's `output`, a round's `until`, a worktree's `commit` and the fallback of a `rescue`.
"""


@dataclass(eq=False, repr=False)
class TemplateField:
    """One template in a workflow, and where it stands."""

    location: Location
    """It leads from the node, or for the workflow's own keys from the top of the file."""
    source: str
    stage: Stage


def node_fields(spec: BaseNode, backups: Sequence[BaseNode]) -> Iterator[TemplateField]:
    if spec.when:
        yield TemplateField(("when",), as_template(spec.when), "before")
    yield from _fields("before", for_each=items_template(spec))
    yield from _fields("setup", label=spec.item_label)
    if spec.once_per:
        yield from _fields("setup", once_per=as_template(spec.once_per))
    yield from _fields("work", cwd=spec.cwd, env=spec.env)
    if spec.expect:
        yield from _fields("work", expect={"files": spec.expect.files})
    yield from _isolation_fields(spec)
    if spec.repeat and spec.repeat.until:
        yield TemplateField(("repeat", "until"), as_template(spec.repeat.until), "until")
    if spec.rescue:
        yield from _fields("rescue", on_error={"fallback": spec.rescue.fallback})
    yield from _fields("work", **spec.templates())
    if isinstance(spec, Block):
        yield from _fields("output", output=spec.output)
    for number, backup in enumerate(backups, 1):
        own = {key: value for key, value in backup.templates().items() if value != spec.templates()[key]}
        for field in _fields("work", **own):
            yield replace(field, location=("agent", number, *field.location))


def workflow_fields(workflow: Workflow) -> Iterator[TemplateField]:
    commands = {name: {"command": provider.command} for name, provider in workflow.providers.items()}
    yield from _fields("before", env=workflow.env, providers=commands)
    yield from _isolation_fields(workflow)
    yield from _fields("output", output=workflow.output)


def _isolation_fields(holder: BaseNode | Workflow) -> Iterator[TemplateField]:
    worktree = holder.worktree
    if worktree:
        yield from _fields("setup", worktree={"branch": worktree.branch, "base": worktree.base, "copy": worktree.copy_})
        yield from _fields("setup", worktree={"merge": worktree.merge})
        yield from _fields("commit", worktree={"message": worktree.message})
    if holder.sandbox:
        mounts = [{"path": mount.path, "target": mount.target} for mount in holder.sandbox.mounts]
        yield from _fields("setup", sandbox={"mounts": mounts})


def items_template(spec: BaseNode) -> Any:
    """Returns `for_each` ready to render: a list as it is, and an expression in braces."""
    if isinstance(spec.for_each, str):
        return as_template(spec.for_each)
    return spec.for_each


def _fields(stage: Stage, **values: Any) -> Iterator[TemplateField]:
    for location, source in strings_in(values):
        if is_template(source):
            yield TemplateField(location, source, stage)
