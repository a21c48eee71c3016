"""How a case names nodes: `test` is all its executions, `test[0]` those of one item, `test[0]#2` one round of that."""

import re
from collections.abc import Mapping

from sandrun.execution_id import ExecutionId
from sandrun.text import suggest
from sandrun.workflow.graph import GraphNode

_ITEM, _ROUND = "[0]", "#1"


def names_for(path: str) -> list[str]:
    """Those that cover an execution, the narrowest first."""
    return [path, *reversed([path[: step.start()] for step in re.finditer(r"[\[#]", path)])]


def name_of_call(name: str, nodes: Mapping[str, GraphNode]) -> str:
    """A node that only has a `check` makes no call but that, so `test#2` also names `test.check#2`."""
    node = nodes[ExecutionId.parse(name).node]
    if node.spec.kind == "check" and node.check:
        return node.check.id + name.removeprefix(node.id)
    return name


def name_problem(name: str, nodes: Mapping[str, GraphNode]) -> str | None:
    """Why it could never cover an execution."""
    node_id = ExecutionId.parse(name).node
    if (node := nodes.get(node_id)) is None:
        inner = [each.id for each in nodes.values() if each.name == node_id]
        return f"there is no node `{node_id}`; {suggest(inner[0] if inner else node_id, nodes)}"
    steps = re.sub(r"#[1-9]\d*", _ROUND, re.sub(r"\[(0|[1-9]\d*)\]", _ITEM, name.removeprefix(node_id)))
    if node_id + steps in (forms := names_for(_first_path(node))):
        return None
    forms.reverse()
    return f"`{name}` names no item or round of `{node_id}`; write it like {' or '.join(f'`{it}`' for it in forms)}"


def _first_path(node: GraphNode) -> str:
    """An error branch runs for each item, but after the rounds."""
    around = (each for each in node.lineage if each is not each.graph.root)
    return node.id + "".join(
        _ITEM * (each.spec.for_each is not None) + _ROUND * bool(each.spec.repeat and each.encloses(node))
        for each in around
    )
