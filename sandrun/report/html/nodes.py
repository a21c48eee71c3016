"""The tree of the latest attempt, in which each node unfolds to its work in all attempts."""

from collections import defaultdict
from collections.abc import Sequence

from sandrun.errors import CheckError
from sandrun.execution_id import before_rounds, ends_in_item
from sandrun.records.tree import ExecutionTree
from sandrun.report.html.markup import Texts, folding, section, sign, tag
from sandrun.report.html.work import Work, WorkHtml, status_class
from sandrun.report.words import describe_cause, describe_cost, describe_ending, describe_seconds
from sandrun.text import plural

_MOST_OPEN_FAILURES = 3
_MOST_OPEN_CHILDREN = 12
_TOOLS = (
    '<input id="filter" type="search" placeholder="Filter by any text" aria-label="Filter by any text" hidden>'
    '<button id="only-failed" aria-pressed="false" hidden>Only failed</button>'
    '<button id="fold" hidden>Open all</button>'
)


class NodesHtml:
    def __init__(self, texts: Texts, bodies: WorkHtml, works: Sequence[Work]) -> None:
        self._texts = texts
        self._bodies = bodies
        self._unplaced: dict[str, list[Work]] = defaultdict(list)
        """By key, the work that no node of the tree has shown yet."""
        for work in works:
            self._unplaced[work.record.key].append(work)
        self._failures_to_open = _MOST_OPEN_FAILURES
        self._failed_tool_calls = 0
        """A running count over the nodes drawn so far. A node's own count is how much this grows while it is drawn."""

    def of(self, root: ExecutionTree) -> str:
        rows = [self._node(child) for child in root.children]
        earlier = [self._earlier_node(works) for works in self._unplaced.values()]
        return (
            f'<section><div class="tools"><h2>Nodes</h2>{_TOOLS}</div>{tag("div", "card tree", *rows)}'
            '<p id="no-match" class="dim" hidden>No node matches.</p></section>'
        ) + section("Only in earlier attempts", *earlier, classes="card tree")

    def _node(self, tree: ExecutionTree) -> str:
        latest, earlier = self._take_work(tree)
        status = status_class(tree.status, tree.record)
        if latest and latest.record is tree.record:
            status = latest.status

        body = self._body(latest, earlier)
        failed_before = self._failed_tool_calls
        anchor = ""
        if latest:
            self._failed_tool_calls += latest.failed_tool_calls
            anchor = latest.anchor
        notes = [*_loop_notes(tree), *self._result_notes(tree, latest, status), *_check_notes(tree)]
        is_open = self._starts_open(tree, status)
        inside = [self._node(child) for child in tree.children]
        if tree.items_not_run:
            inside.append(tag("div", "stack dim", f"{plural(tree.items_not_run, 'more item')} did not run"))
        # An agent's own work comes before its check, while a group's few facts come after its nodes.
        if latest and latest.log:
            inside.insert(0, body)
        else:
            inside.append(body)

        failed = self._failed_tool_calls - failed_before
        took = describe_seconds(tree.seconds)
        summary = self._summary(status, tree.title, notes, took, describe_cost(tree.usage), failed)
        classes = "node item" if ends_in_item(tree.title) else "node"
        return folding(f"{classes} {status}", summary, *inside, is_open=is_open, anchor=anchor)

    def _take_work(self, tree: ExecutionTree) -> tuple[Work | None, list[Work]]:
        """Returns the work that a node's result is from, and its work before that.

        A node that is skipped now still shows its earlier work, but not as its result.
        """
        if tree.record is None:
            return None, []
        works = self._unplaced.pop(tree.record.key, [])
        is_reused = tree.finished and tree.finished.reused
        if works and (is_reused or works[-1].record is tree.record):
            return works[-1], works[:-1]
        return None, works

    def _result_notes(self, tree: ExecutionTree, latest: Work | None, status: str) -> list[str]:
        """Says in a few words how the node ended, and which attempt its result is from."""
        record = tree.record
        if latest and latest.record is record:
            return self._notes(latest)
        if latest and latest.status == "cancelled":  # Only what was inside it had ended, and is reused.
            return [self._bodies.landing(record), f"work reused from attempt {latest.attempt.number}"]
        if latest:
            return [f"reused from attempt {latest.attempt.number}", *self._notes(latest)]
        if tree.finished:
            return [describe_ending(tree.finished), tree.finished.condition or ""]
        if status == "pending":
            return ["not run"]
        return [status]

    def _starts_open(self, tree: ExecutionTree, status: str) -> bool:
        """Small groups start open, and so does the way to each of the first few failures."""
        if status in ("failed", "crashed", "waiting", "running") and self._failures_to_open:
            if not tree.children:
                self._failures_to_open -= 1
            return len(tree.children) <= 10 * _MOST_OPEN_CHILDREN
        if tree.finished and tree.finished.role in ("item", "round"):
            return False
        return 0 < len(tree.children) <= _MOST_OPEN_CHILDREN

    def _earlier_node(self, works: list[Work]) -> str:
        latest = works[-1]
        body = self._body(latest, works[:-1])
        notes = [f"attempt {latest.attempt.number}", *self._notes(latest)]
        summary = self._summary(latest.status, latest.record.name, notes, "", "", latest.failed_tool_calls)
        return folding(f"node {latest.status}", summary, body, anchor=latest.anchor)

    def _body(self, latest: Work | None, earlier: list[Work]) -> str:
        parts = []
        if latest:
            parts.append(self._bodies.of(latest))
        for work in reversed(earlier):
            body = tag("div", "stack", self._bodies.of(work))
            title = f"Attempt {work.attempt.number}"
            summary = self._summary(work.status, title, self._notes(work), "", "", work.failed_tool_calls)
            parts.append(folding("earlier", summary, body, anchor=work.anchor))
        return tag("div", "stack", *parts)

    def _notes(self, work: Work) -> list[str]:
        record = work.record
        ended = record.finished
        notes = []
        if work.status not in ("succeeded", "failed"):  # For these two, the sign is enough.
            notes.append(describe_ending(ended) if ended else work.status)
        if ended and ended.error:
            place = ended.error.node or record.path
            is_its_own = before_rounds(place) == before_rounds(record.path)
            if is_its_own or (ended.handled == "repeat" and ended.error.type == CheckError.__name__):
                return [*notes, describe_cause(ended.error)]
            return [*notes, f"failure at {work.attempt.name_of(place)}"]
        agents = [start.started.agent for start in record.starts if start.started.agent]
        if not agents and ended and ended.agent:
            agents = [ended.agent]
        notes += [self._bodies.landing(record), ", then ".join(agents)]
        if record.waits:
            notes.append(record.waits[-1].message)
        if work.tool_calls:
            notes.append(plural(work.tool_calls, "tool call"))
        if work.changed_files:
            notes.append(f"{plural(len(work.changed_files), 'file')} changed")
        return notes

    def _summary(self, status: str, title: str, notes: list[str], took: str, cost: str, failed: int) -> str:
        brief = self._texts.line(_dotted(notes))
        if failed:
            alert = tag("span", "alert", f"{plural(failed, 'tool call')} failed")
            brief = _dotted([alert, brief])
        return (
            f'{sign(status)}<b>{self._texts.line(title)}</b><span class="brief">{brief}</span>'
            f'<span class="number wide">{cost}</span><span class="number">{took}</span>'
        )


def _dotted(parts: list[str]) -> str:
    return " · ".join(part for part in parts if part)


def _loop_notes(tree: ExecutionTree) -> list[str]:
    count = len(tree.children) + tree.items_not_run
    if tree.record and tree.record.kind == "for_each":
        return [plural(count, "item")]
    if tree.record and tree.record.kind == "repeat":
        return [plural(count, "round")]
    return []


def _check_notes(tree: ExecutionTree) -> list[str]:
    """Returns a note if the node's check passed. A failed check needs none, as the node's error tells of it."""
    for child in tree.children:
        ended = child.finished
        if child.record and ended and ended.section == "check" and ended.status == "succeeded":
            if len(child.record.starts) > 1:
                return ["check passed, also on later files"]
            return ["check passed"]
    return []
