"""One attempt as a tree of its nodes, items and rounds, in the order of the run."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import field

from sandrun.events import Usage
from sandrun.execution_id import ExecutionId, short_name, with_labels
from sandrun.light_dataclasses import mutable_dataclass
from sandrun.records.state import Attempt, ExecutionRecord, RunState, status_if_not_run


@mutable_dataclass
class ExecutionTree:
    """A node, an item or a round, with those inside it. Its names are masked, but are still someone else's text."""

    node: str
    path: str
    """What addresses it: `test[0]#2`."""
    name: str
    """In full: `test[0: login]#2`."""
    title: str
    """Enough under its parent: `test`, `task[0: login]` or `round 2`."""
    status: str
    record: ExecutionRecord | None = None
    """None if it has not run in this attempt."""
    seconds: float | None = None
    """Over all attempts. None if it never ran."""
    usage: Usage = field(default_factory=Usage)
    """Over all attempts, with all that is or was inside it."""
    children: list["ExecutionTree"] = field(default_factory=list)
    items_not_run: int = 0
    """These have no place in `children`."""

    def walk(self, depth: int = 0) -> Iterator[tuple[int, "ExecutionTree"]]:
        """All inside it, each before its children, with its depth."""
        for child in self.children:
            yield depth, child
            yield from child.walk(depth + 1)


class Totals:
    """What each execution took over all attempts. By key, as an item's path changes if its list is reordered."""

    def __init__(self, state: RunState) -> None:
        self.seconds: dict[str, float] = {}
        self.usage: dict[str, Usage] = defaultdict(Usage)
        for attempt in state.attempts:
            parents = {each.key: each.parent for each in attempt.executions.values()}
            for each in attempt.executions.values():
                if (seconds := attempt.seconds_in(each)) is not None:
                    self.seconds[each.key] = round(self.seconds.get(each.key, 0) + seconds, 3)
                call = attempt.usage.get(each.path)
                key: str | None = each.key
                while call and key is not None:
                    self.usage[key] += call.usage
                    key = parents.get(key)

    def of(self, key: str) -> tuple[float | None, Usage]:
        return self.seconds.get(key), self.usage[key]


def _place_in_list(item: ExecutionTree) -> int:
    """A backlog's items, whose paths do not tell, stay in the order in which they were taken."""
    if item.record and ExecutionId.parse(item.record.key).items[-1].key:
        return 0
    return int(ExecutionId.parse(item.path).items[-1].name)


def execution_tree(state: RunState, attempt: Attempt) -> ExecutionTree:
    """Its root is the run. Nodes that were not reached come after those that were."""
    totals, status = Totals(state), state.status_of(attempt)
    name = state.created.workflow
    root = ExecutionTree("", "", name, name, status, None, state.seconds, state.usage)
    inside: dict[str | None, list[ExecutionRecord]] = defaultdict(list)
    keys = {each.key for each in attempt.executions.values()}
    for each in attempt.executions.values():
        inside[each.parent if each.parent in keys else None].append(each)
    members: dict[str, list[str]] = defaultdict(list)
    for node, around in attempt.started.nodes.items():
        members[around or ""].append(node)

    def not_run(node: str, parent: ExecutionTree) -> ExecutionTree:
        around = parent.record
        path, key = node + parent.path[len(parent.node) :], node + (around.key[len(around.node) :] if around else "")
        status = status_if_not_run(parent.status if around else None)
        name = with_labels(path, around.labels if around else ())
        return ExecutionTree(node, path, name, short_name(node), status, None, *totals.of(key))

    def grow(tree: ExecutionTree) -> None:
        record = tree.record
        for each in inside[record.key if record else None]:
            title = short_name(each.path, each.labels, is_pass=each.node == tree.node)
            status = state.node_status(each, attempt)
            child = ExecutionTree(each.node, each.path, each.name, title, status, each, *totals.of(each.key))
            tree.children.append(child)
            grow(child)
        if record and record.kind == "for_each":
            tree.children.sort(key=_place_in_list)
            tree.items_not_run = max(0, (record.size or 0) - len(tree.children))
        elif not record or (record.kind in ("group", "uses") and tree.status not in ("succeeded", "skipped")):
            reached = {child.node for child in tree.children}
            tree.children += [not_run(node, tree) for node in members[tree.node] if node not in reached]

    grow(root)
    return root
