"""Fills in each node's settings: a flag beats the node, the node beats `defaults`, and those beat the built-in."""

import math
from typing import TypeVar

from sandrun.workflow.graph import Graph
from sandrun.workflow.models import Workflow
from sandrun.workflow.options import Defaults, Overrides

T = TypeVar("T")


def apply_settings(workflow: Workflow, graph: Graph, flags: Overrides) -> None:
    graph.root.spec.timeout = first_set(None if graph.root.parent else flags.timeout, workflow.timeout, math.inf)
    workflow.max_parallel = first_set(flags.max_parallel, workflow.max_parallel)
    from_caller = graph.root.parent.says_idempotent if graph.root.parent else None
    for node in graph.named.values():
        spec = node.spec
        usual = spec.default_timeout and workflow.defaults.timeout
        spec.timeout = first_set(spec.timeout, usual, spec.default_timeout, math.inf)
        is_judged = spec.calls_agent and node.judges
        node.backups = spec.apply_defaults(_under_a_check(workflow.defaults) if is_judged else workflow.defaults, flags)
        declared = (each.spec.idempotent for each in reversed(node.lineage_in_file) if each.encloses(node))
        node.says_idempotent = next((value for value in declared if value is not None), from_caller)
        if node.section == "check":
            node.says_idempotent = True
    for node in graph.named.values():
        node.spec.idempotent = first_set(node.says_idempotent, node.spec.is_safe_to_repeat)
    graph.root.spec.idempotent = True  # Only now, or every node would inherit it.


def _under_a_check(defaults: Defaults) -> Defaults:
    """The check judges the work, so a denied tool need not fail it."""
    return defaults.model_copy(update={"on_denied": defaults.on_denied or "warn"})


def first_set(*choices: T | None) -> T:
    return next(choice for choice in choices if choice is not None)
