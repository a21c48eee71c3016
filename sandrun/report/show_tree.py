"""The table of `show`: a row for each node, item and round, with long runs of them folded into one."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from sandrun.durations import format_duration
from sandrun.events import Usage
from sandrun.execution_id import ExecutionId, ends_in_item, steps_of
from sandrun.records.state import outcome
from sandrun.records.tree import ExecutionTree
from sandrun.report.tables import put_table
from sandrun.report.words import describe_cost, describe_counts, describe_ending
from sandrun.text import plural

MOST_LISTED = 20
_LISTED_AT_EACH_END = 2


def put_tree(root: ExecutionTree, in_full: bool) -> bool:
    """Returns whether rows were folded."""
    rows = list(_rows_inside(root, None, in_full))
    put_table(
        ["NODE", "STATUS", "TOOK", "TOKENS", "COST", "ERROR"], [row for _, row in rows], [lead for lead, _ in rows]
    )
    return not in_full and len(rows) < sum(1 for _ in _rows_inside(root, None, in_full=True))


def _rows_inside(tree: ExecutionTree, lead: str | None, in_full: bool) -> Iterator[tuple[str, list[str]]]:
    """Each row after the lines that lead to it. Those at the top have none."""
    entries = [*(tree.children if in_full else _folded(tree)), *([tree.items_not_run] if tree.items_not_run else [])]
    for entry in entries:
        own, below = ("", "") if lead is None else ("└ ", "  ") if entry is entries[-1] else ("├ ", "│ ")
        own, below = (lead or "") + own, (lead or "") + below
        if isinstance(entry, int):
            yield own, [plural(entry, "item"), "not run", "", "", "", ""]
        elif isinstance(entry, list):
            yield own, _sum_row(entry)
        else:
            yield own, _row(entry, tree)
            if in_full or not _is_told_by_its_row(entry, tree):
                yield from _rows_inside(entry, below, in_full)


def _is_told_by_its_row(tree: ExecutionTree, parent: ExecutionTree) -> bool:
    """The table above says what became of a backlog's item. Its rounds and checks would bury that."""
    if tree.node != parent.node or tree.record is None or not ends_in_item(tree.path):
        return False
    return ExecutionId.parse(tree.record.key).items[-1].key is not None


def _folded(tree: ExecutionTree) -> Iterator[ExecutionTree | list[ExecutionTree]]:
    """Of many items or rounds, the first, the last and those that went worst keep their rows."""
    passes = [child for child in tree.children if child.node == tree.node]
    hidden: set[ExecutionTree] = set()
    if len(passes) > MOST_LISTED:
        troubled = [each for each in passes if each.status not in ("succeeded", "skipped")]
        worst = sorted(troubled, key=lambda each: _outcome(each) != "failed")[:MOST_LISTED]
        hidden = set(passes[_LISTED_AT_EACH_END:-_LISTED_AT_EACH_END]) - set(worst)
    for is_hidden, group in groupby(tree.children, hidden.__contains__):
        neighbours = list(group)
        yield from [neighbours] if is_hidden and neighbours[1:] else neighbours


def _outcome(tree: ExecutionTree) -> str:
    return outcome(tree.status, tree.record.finished if tree.record else None)


def _row(tree: ExecutionTree, parent: ExecutionTree) -> list[str]:
    ended = tree.record.finished if tree.record else None
    status = describe_ending(ended) if ended else tree.status
    error = ended.error.type if ended and ended.error else ""
    return [_title(tree, parent), status, *_spent(tree.seconds, tree.usage), error]


def _title(tree: ExecutionTree, parent: ExecutionTree) -> str:
    """A row with nothing below it has its whole path, so that it can be copied into a command."""
    if tree.node != parent.node:
        return tree.path
    if ends_in_item(tree.path):
        return parent.path + steps_of(tree.title)
    return tree.title if tree.children else tree.path


def _sum_row(passes: list[ExecutionTree]) -> list[str]:
    noun = "item" if ends_in_item(passes[0].path) else "round"
    spent = _spent(sum(each.seconds or 0 for each in passes), sum((each.usage for each in passes), Usage()))
    return [f"... {plural(len(passes), noun)}", describe_counts(Counter(map(_outcome, passes))), *spent, ""]


def _spent(seconds: float | None, usage: Usage) -> list[str]:
    took = "" if seconds is None else format_duration(seconds)
    return [took, f"{usage.tokens:,}" if usage.tokens else "", describe_cost(usage)]
