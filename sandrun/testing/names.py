"""How a case names nodes: `test` is all its executions, `test[0]` those of one item, `test[0]#2` one round of that."""

import re
from collections.abc import Iterator, Mapping

from sandrun.execution_id import ExecutionId
from sandrun.text import suggest
from sandrun.workflow.graph import GraphNode

# Each as an example and as a pattern. Under `once_per`, an item goes by its key.
_ITEM = "[0]", r"\[(0|[1-9]\d*)\]"
_KEY = "[KEY]", r"\[[^\[\]]+\]"
_ROUND = "#1", r"#[1-9]\d*"


def names_for(path: str) -> list[str]:
    """Those that cover an execution, the narrowest first."""
    return [path, *reversed([path[: step.start()] for step in re.finditer(r"\[[^\]]*\]|#", path)])]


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
    steps = list(_steps_of(node))
    forms = [node_id + "".join(example for example, _ in steps[:count]) for count in range(len(steps) + 1)]
    patterns = ("".join(pattern for _, pattern in steps[:count]) for count in range(len(steps) + 1))
    if any(re.fullmatch(pattern, name.removeprefix(node_id)) for pattern in patterns):
        return None
    return f"`{name}` names no item or round of `{node_id}`; write it like {' or '.join(f'`{it}`' for it in forms)}"


def _steps_of(node: GraphNode) -> Iterator[tuple[str, str]]:
    """Its items and rounds from the outside in. An error branch runs for each item, but after the rounds."""
    for each in node.lineage:
        if each is each.graph.root:
            continue
        if each.spec.for_each is not None:
            yield _KEY if each.spec.once_per else _ITEM
        if each.spec.repeat and each.encloses(node):
            yield _ROUND
