"""How many of an attempt's nodes and items ended in which way."""

from collections import Counter

from sandrun.records.state import Attempt, RunState, outcome


def nodes_inside_items(attempt: Attempt) -> set[str]:
    """These have no one status: they may end one way in one item, and another in the next."""
    inside: set[str] = set()
    for node, around in attempt.started.nodes.items():
        if around in attempt.item_totals or around in inside:
            inside.add(node)
    return inside


def count_nodes(state: RunState, attempt: Attempt) -> Counter[str]:
    """Each node once, but for those inside items."""
    inside = nodes_inside_items(attempt)
    nodes = (node for node in state.nodes(attempt) if node.id not in inside)
    return Counter(outcome(node.status, node.main.finished if node.main else None) for node in nodes)


def count_items(state: RunState, attempt: Attempt) -> dict[str, Counter[str]]:
    """By node. Each item is counted once, also one that never started."""
    items = {node: Counter(attempt.item_outcomes.get(node)) for node in attempt.item_totals}
    for each in attempt.executions.values():
        if not each.finished and each.node in items and each.path.endswith("]") and each.kind != "for_each":
            items[each.node][state.node_status(each, attempt)] += 1
    for node, counts in items.items():
        counts += Counter({"not run": attempt.item_totals[node] - counts.total()})
    return items
