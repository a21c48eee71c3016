"""`uses`: leads from the scope of a node into that of the workflow file that it runs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from sandrun.engine.scope import FileScope, Scope
from sandrun.engine.secrets import add_declared_secrets, add_input_secrets
from sandrun.errors import Failure, TemplateError, WorkflowError
from sandrun.execution_id import ExecutionId
from sandrun.masking import Masker
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.templates import Renderer


def enter_file(
    node: GraphNode, outer: Scope, inputs: Mapping[str, Any], masker: Masker, kind: type[Renderer] = Renderer
) -> Scope:
    """Returns the used file's scope. The secrets in its inputs and its `env` are masked from here on."""
    loaded = outer.file.loaded.used[node.name]
    owner = f"{ExecutionId(node.id, outer.steps).key}."
    add_input_secrets(masker, loaded, inputs, owner)
    try:
        loaded = loaded.with_inputs(inputs)
    except WorkflowError as error:
        raise TemplateError(f"in `with`: {error}") from None
    file = FileScope(loaded, inputs, outer.file.definitions, caller=outer)
    scope = replace(outer, file=file, loops=replace(outer.loops, names={}, last_round=None))
    with failing_at(loaded.graph.root, "env"):
        scope = scope.with_env(scope.renderer(kind=kind).variables(loaded.workflow.env), loaded.workflow.env)
    add_declared_secrets(masker, scope, owner)
    return scope


@contextmanager
def failing_at(group: GraphNode, key: str) -> Iterator[None]:
    """A top-level key of a used file fails its `uses` node, but the line to look at is the key's own."""
    try:
        yield
    except Failure as failure:
        if group.parent and group is group.graph.root:
            failure.note(source=group.graph.place((key,)))
        raise
