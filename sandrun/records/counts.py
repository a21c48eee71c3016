"""How many of an attempt's nodes and items ended in which way."""

from collections import Counter

from sandrun.execution_id import ends_in_item
from sandrun.records.state import Attempt, RunState, outcome


def nodes_inside_items(attempt: Attempt) -> set[str]:
    """These have no one status: they may end one way in one item, and another in the next."""
    inside: set[str] = set()
    for node, around in attempt.started.nodes.items():
        if around in attempt.item_totals or around in inside:
            inside.add(node)
    return inside


def count_nodes(state: RunState, attempt: Attempt) -> Counter[str]:
    """Each node once, but for those inside items. A check is a part of its node, unless it alone has failed."""
    inside = nodes_inside_items(attempt)
    nodes = {node.id: node for node in state.nodes(attempt) if node.id not in inside}
    counts: Counter[str] = Counter()
    for node in nodes.values():
        owner = nodes.get(attempt.started.nodes.get(node.id) or "")
        has_failed_alone = node.status == "failed" and not (owner and owner.status == "failed")
        if has_failed_alone or not node.id.endswith(".check"):
            counts[outcome(node.status, node.main.finished if node.main else None)] += 1
    return counts


def count_items(state: RunState, attempt: Attempt) -> dict[str, Counter[str]]:
    """By node. Each item is counted once, also one that never started."""
    items = {node: Counter(attempt.item_outcomes.get(node)) for node in attempt.item_totals}
    for each in attempt.executions.values():
        if not each.finished and each.node in items and ends_in_item(each.path) and each.kind != "for_each":
            items[each.node][state.node_status(each, attempt)] += 1
    for node, counts in items.items():
        counts += Counter({"not run": attempt.item_totals[node] - counts.total()})
    return items
