"""One attempt as a tree of its nodes, items and rounds, in the order of the run."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from sandrun.event_values import Usage
from sandrun.events import NodeFinished
from sandrun.execution_id import ExecutionId, short_name, steps_of, with_labels
from sandrun.records.attempts import Attempt, ExecutionRecord
from sandrun.records.state import RunState, status_if_not_run


@dataclass(eq=False, repr=False)
class ExecutionTree:
    """A node, an item or a round, with those inside it. Its names are masked, but are still someone else's text."""

    node: str
    path: str
    """The address of the execution, such as `test[0]#2`."""
    name: str
    """The path with its labels, such as `test[0: login]#2`."""
    title: str
    """What is enough to name it under its parent: `test`, `task[0: login]` or `round 2`."""
    status: str
    record: ExecutionRecord | None = None
    """This is None if it has not run in this attempt."""
    seconds: float | None = None
    """The time over all attempts, or None if it never ran."""
    usage: Usage = field(default_factory=Usage)
    """The usage over all attempts, with that of all that is or was inside it."""
    children: list["ExecutionTree"] = field(default_factory=list)
    items_not_run: int = 0
    """The number of items that never started, which have no place in `children`."""

    @property
    def finished(self) -> NodeFinished | None:
        return self.record.finished if self.record else None

    def walk(self, depth: int = 0) -> Iterator[tuple[int, "ExecutionTree"]]:
        """Yields all that is inside it, each before its children, with its depth."""
        for child in self.children:
            yield depth, child
            yield from child.walk(depth + 1)


class Totals:
    """What each execution took over all attempts. It goes by key, as an item's path changes with its list."""

    def __init__(self, state: RunState) -> None:
        self.seconds: dict[str, float] = {}
        self.usage: dict[str, Usage] = defaultdict(Usage)
        for attempt in state.attempts:
            parents = {each.key: each.parent for each in attempt.executions.values()}
            for each in attempt.executions.values():
                seconds = attempt.seconds_in(each)
                if seconds is not None:
                    self.seconds[each.key] = round(self.seconds.get(each.key, 0) + seconds, 3)
                call = attempt.usage.get(each.path)
                key: str | None = each.key
                while call and key is not None:
                    self.usage[key] += call.usage
                    key = parents.get(key)

    def of(self, key: str) -> tuple[float | None, Usage]:
        return self.seconds.get(key), self.usage[key]


def _place_in_list(item: ExecutionTree) -> int:
    """Returns an item's index, to sort by. A backlog's items all get 0, to stay in the order they were taken in."""
    if item.record and ExecutionId.parse(item.record.key).items[-1].key:
        return 0
    return int(ExecutionId.parse(item.path).items[-1].name)


def execution_tree(state: RunState, attempt: Attempt) -> ExecutionTree:
    """Returns the tree whose root is the run. Nodes that were not reached come after those that were."""
    name = state.created.workflow
    root = ExecutionTree("", "", name, name, state.status_of(attempt), None, state.seconds, state.usage)
    _TreeBuilder(state, attempt).add_children(root)
    return root


class _TreeBuilder:
    def __init__(self, state: RunState, attempt: Attempt) -> None:
        self._state = state
        self._attempt = attempt
        self._totals = Totals(state)
        self._executions_in: dict[str | None, list[ExecutionRecord]] = defaultdict(list)
        keys = {each.key for each in attempt.executions.values()}
        for each in attempt.executions.values():
            if each.parent in keys:
                self._executions_in[each.parent].append(each)
            else:
                self._executions_in[None].append(each)
        self._nodes_in: dict[str, list[str]] = defaultdict(list)
        for node, around in attempt.started.nodes.items():
            self._nodes_in[around or ""].append(node)

    def add_children(self, tree: ExecutionTree) -> None:
        record = tree.record
        for execution in self._executions_in[record.key if record else None]:
            child = self._tree_of(execution, tree)
            tree.children.append(child)
            self.add_children(child)
        if record and record.kind == "for_each":
            tree.children.sort(key=_place_in_list)
            tree.items_not_run = max(0, (record.size or 0) - len(tree.children))
        elif not record or (record.kind in ("group", "uses") and tree.status not in ("succeeded", "skipped")):
            reached = {child.node for child in tree.children}
            tree.children += [self._not_run(node, tree) for node in self._nodes_in[tree.node] if node not in reached]

    def _tree_of(self, execution: ExecutionRecord, parent: ExecutionTree) -> ExecutionTree:
        title = short_name(execution.path, execution.labels, is_pass=execution.node == parent.node)
        status = self._state.node_status(execution, self._attempt)
        seconds, usage = self._totals.of(execution.key)
        return ExecutionTree(execution.node, execution.path, execution.name, title, status, execution, seconds, usage)

    def _not_run(self, node: str, parent: ExecutionTree) -> ExecutionTree:
        """Makes the entry of a node that this attempt did not reach, though an earlier attempt may have run it.

        The node is inside the same items and rounds as its parent.
        """
        path = name = key = node
        status = status_if_not_run(None)
        if parent.record:
            path += steps_of(parent.path)
            key += steps_of(parent.record.key)
            name = with_labels(path, parent.record.labels)
            status = status_if_not_run(parent.status)
        seconds, usage = self._totals.of(key)
        return ExecutionTree(node, path, name, short_name(node), status, None, seconds, usage)
