"""Works out the longest time that a workflow's timeouts allow it to take."""

import math
from dataclasses import dataclass

from sandrun.nodes.leaf import limit
from sandrun.workflow.graph import GraphNode, in_order
from sandrun.workflow.load import LoadedWorkflow


@dataclass(eq=False, repr=False)
class _Bound:
    """The most time that some nodes can take."""

    span: float = 0
    """The time that it takes with unlimited slots."""
    work: float = 0
    """The time that it takes with one slot."""
    width: int = 0
    """The most slots that it can use at once."""

    def then(self, other: "_Bound") -> "_Bound":
        return _Bound(self.span + other.span, self.work + other.work, max(self.width, other.width))

    def seconds(self, slots: int) -> float:
        if self.width <= slots or math.isinf(self.work):
            return self.span
        # Graham's bound: at any moment either the longest chain advances or every slot is busy.
        return self.span + (self.work - self.span) / slots


@dataclass(eq=False, repr=False)
class WorstCase:
    """The longest time that the clocks allow a workflow to take."""

    seconds: float
    """The time for the nodes and checks, which the workflow's `timeout` covers."""
    cleanup_seconds: float
    """The time for the workflow's `finally`."""
    open_lists: list[str]
    """The ids of the `for_each` nodes whose lists are not known until they run. Each is counted with one item."""


def worst_case(loaded: LoadedWorkflow) -> WorstCase:
    graph = loaded.graph
    slots = graph.top.workflow.max_parallel
    nodes = _bound_of_siblings(graph.root.block("nodes"), slots).seconds(slots)
    check = _bound_of_siblings(graph.root.block("check"), slots).seconds(slots)
    cleanup = _bound_of_siblings(graph.root.block("finally"), slots).seconds(slots)
    # Each check may have to run once more before the run ends.
    checks = (node.spec.timeout for node in graph.nodes.values() if node.section == "check")
    nodes += check + sum(map(limit, checks))
    open_lists = [node.id for node in graph.nodes.values() if isinstance(node.spec.for_each, str)]
    return WorstCase(nodes, cleanup, open_lists)


def _bound_of_siblings(nodes: list[GraphNode], slots: int) -> _Bound:
    """Returns the bound of one block of nodes.

    Its span is that of the longest chain of needs. Separate chains run side by side, so their widths add up.
    """
    ends: dict[GraphNode, float] = {}
    chains: dict[GraphNode, int] = {}  # This maps the last node of each chain to the chain's width.
    work = 0.0
    for node in in_order(nodes):
        bound = _bound_of(node, slots)
        ends[node] = max((ends[need] for need in node.needs), default=0) + bound.span
        extended = next((need for need in node.needs if need in chains), None)
        chains[node] = max(bound.width, chains.pop(extended) if extended else 0)
        work += bound.work
    return _Bound(max(ends.values(), default=0), work, sum(chains.values()))


def _bound_of(node: GraphNode, slots: int) -> _Bound:
    spec = node.spec
    seconds = limit(spec.timeout)
    if node.block("nodes"):
        body = _bound_of_siblings(node.block("nodes"), slots).then(_bound_of_siblings(node.block("check"), slots))
        if seconds < body.seconds(slots):
            body = _Bound(seconds, min(body.work, seconds * min(body.width, slots)), min(body.width, slots))
        bound = body.then(_bound_of_siblings(node.block("finally"), slots))
    else:
        bound = _Bound(seconds, seconds, 1) if spec.default_timeout else _Bound()
        bound = bound.then(_bound_of_siblings(node.block("check"), slots))
    if spec.repeat:
        bound = _Bound(bound.span * spec.repeat.max, bound.work * spec.repeat.max, bound.width)
    bound = bound.then(_bound_of_siblings(node.block("branch"), slots))
    if not isinstance(spec.for_each, list):
        return bound
    count = len(spec.for_each)
    if count == 0:
        return _Bound()
    at_once = min(count, spec.max_parallel or slots)
    return _Bound(bound.span * math.ceil(count / at_once), bound.work * count, bound.width * at_once)
