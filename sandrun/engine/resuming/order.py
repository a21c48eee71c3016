"""Which executions come after which: by `needs`, within one item, and from one round to the next."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from sandrun.execution_id import ExecutionId, InWorktree, Item, Round, Step
from sandrun.workflow.graph import GraphNode

Steps = tuple[Step, ...]


class Predecessors:
    """Some executions, kept so that it is quick to tell whether another comes after any of them."""

    def __init__(self, nodes: Mapping[str, GraphNode], executions: Iterable[ExecutionId]) -> None:
        self._nodes = nodes
        self._by_node: dict[GraphNode, list[Steps]] = defaultdict(list)
        for each in executions:
            self._by_node[nodes[each.node]].append(_items_and_rounds(each))
        self._by_item: dict[tuple[GraphNode, int], dict[Step | None, set[Steps]]] = {}

    def precede(self, execution: ExecutionId) -> bool:
        node, steps = self._nodes[execution.node], _items_and_rounds(execution)
        for earlier in self._by_node:
            shared = steps[: _loops_around_both(node, earlier)]
            for other in self._in_the_same_item(earlier, shared):
                if _comes_after(node, shared, earlier, other):
                    return True
        return False

    def _in_the_same_item(self, node: GraphNode, shared: Steps) -> set[Steps]:
        if (node, len(shared)) not in self._by_item:
            by_item = self._by_item[node, len(shared)] = defaultdict(set)
            for steps in self._by_node[node]:
                by_item[_first_item(steps[: len(shared)])].add(steps[: len(shared)])
        return self._by_item[node, len(shared)][_first_item(shared)]


def _comes_after(node: GraphNode, steps: Steps, other_node: GraphNode, other_steps: Steps) -> bool:
    for mine, theirs in zip(steps, other_steps, strict=False):
        if mine != theirs:
            return isinstance(mine, Round) and isinstance(theirs, Round) and mine.number > theirs.number
    return node.follows(other_node)


def _items_and_rounds(execution: ExecutionId) -> Steps:
    return tuple(step for step in execution.steps if not isinstance(step, InWorktree))


def _first_item(steps: Steps) -> Step | None:
    return next((step for step in steps if isinstance(step, Item)), None)


def _loops_around_both(one: GraphNode, other: GraphNode) -> int:
    """An error branch runs for each item, but after the rounds."""
    count = 0
    for mine, theirs in zip(one.lineage, other.lineage, strict=False):
        if mine is not theirs:
            break
        if mine.spec.for_each is not None:
            count += 1
        if mine.spec.repeat and mine.encloses(one) and mine.encloses(other):
            count += 1
    return count
