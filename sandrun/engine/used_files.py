"""From the scope of a `uses` node to that of the file that it runs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sandrun.engine.planning.secrets import add_declared_secrets, add_input_secrets
from sandrun.engine.scope import FileScope, Scope
from sandrun.execution_id import ExecutionId
from sandrun.masking import Masker
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.templates import Renderer


def enter_file(
    node: GraphNode, outer: Scope, inputs: Mapping[str, Any], masker: Masker, kind: type[Renderer] = Renderer
) -> Scope:
    """The secrets in its inputs and its `env` are masked from here on."""
    loaded, owner = outer.file.loaded.used[node.name], f"{ExecutionId(node.id, outer.steps).key}."
    add_input_secrets(masker, loaded, inputs, owner)
    scope = replace(outer, file=FileScope(loaded, inputs, outer.file.definitions), loop_names={}, last_round=None)
    scope = scope.with_env(scope.renderer(kind=kind).variables(loaded.workflow.env))
    add_declared_secrets(masker, scope, owner)
    return scope
