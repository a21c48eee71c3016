"""What is going on in an attempt, as a tree of rows. The live view draws it and the heartbeat reads it out."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from sandrun.durations import format_duration
from sandrun.events import (
    Event,
    LoopSized,
    NodeActivity,
    NodeEvent,
    NodeFinished,
    NodeHeard,
    NodePrinted,
    NodeStarted,
    Usage,
    UsageReported,
)
from sandrun.execution_id import steps_of
from sandrun.records.attempts import outcome
from sandrun.report.terminal import after_last_break, one_line
from sandrun.report.words import notional_mark
from sandrun.workflow.graph import Graph, GraphNode

_QUIET_SECONDS = 3
_KEPT_CHARACTERS = 400


@dataclass(eq=False)
class Spending:
    """A running total from which, unlike from a `Usage`, a call's earlier figures can be taken back."""

    tokens: int = 0
    usd: float = 0
    notional_usd: float = 0
    unpriced_calls: int = 0

    def add(self, usage: Usage, sign: int) -> None:
        self.tokens += sign * usage.tokens
        self.usd += sign * usage.known_usd
        self.notional_usd += sign * usage.notional_usd
        self.unpriced_calls += sign * (usage.unpriced or usage.at_least)

    def __str__(self) -> str:
        if not self.tokens:
            return ""
        text = f"{_abbreviated(self.tokens)} tok"
        if self.usd > 1e-9:
            if self.unpriced_calls:
                text += ", at least"
            digits = 2 if self.usd >= 0.01 else 4
            text += f" ${self.usd:.{digits}f}"
        return text + notional_mark(self.notional_usd, self.usd)


@dataclass(eq=False)
class Row:
    """A node, an item or a round."""

    node: str
    path: str
    parent: "Row | None"
    children: dict[str, "Row"] = field(default_factory=dict)
    started: NodeStarted | None = None
    ended: NodeFinished | None = None
    heard: NodeHeard | None = None
    size: int | None = None
    outcomes: Counter[str] = field(default_factory=Counter)
    """How its items or rounds have ended."""
    retries: int = 0
    """How often the CLI has retried by itself since it last made progress."""
    latest: str = ""
    """The last tool call or cause of a retry, or the end of its text."""
    is_mid_text: bool = False
    usage: Usage = field(default_factory=Usage)
    spending: Spending = field(default_factory=Spending)

    @property
    def status(self) -> str:
        if self.ended:
            return self.ended.status
        return "running" if self.started else "pending"

    @property
    def labels(self) -> tuple[str, ...]:
        event = self.started or self.ended
        return event.labels if event else ()

    @property
    def passes(self) -> int:
        """The number of its items or rounds that have come to their own end."""
        return self.outcomes.total() - self.outcomes["cancelled"] - self.outcomes["waiting"]

    @property
    def is_pass(self) -> bool:
        """Whether it is one item or round of its parent."""
        return self.parent is not None and self.parent.node == self.node

    @property
    def activity(self) -> str:
        text = self.latest.rstrip()
        line = one_line(after_last_break(text) if self.is_mid_text else text, 300)
        return f"CLI retry {self.retries}: {line}" if self.retries else line

    def silence(self, now: float) -> str:
        """Says how long it has been quiet, against its limit."""
        if self.heard is None or now - self.heard.time < _QUIET_SECONDS:
            return ""
        state = "done, yet to exit" if self.heard.has_finished else "idle"
        text = f"{state} {whole_seconds(now - self.heard.time)}"
        if not math.isinf(self.heard.limit):
            text += f" of {format_duration(self.heard.limit)}"
        return text

    def walk(self) -> Iterator["Row"]:
        for child in self.children.values():
            yield child
            if child.children:
                yield from child.walk()


def _abbreviated(count: int) -> str:
    for size, unit in ((1e6, "M"), (1e3, "k")):
        if count >= size * 0.9995:  # From here on it rounds up to 1 of this unit.
            return f"{count / size:.3g}{unit}"
    return str(count)


def whole_seconds(seconds: float) -> str:
    return format_duration(int(seconds)) if seconds >= 1 else "0s"


def _rows_in(group: GraphNode) -> list[GraphNode]:
    return [*group.block("nodes"), *group.block("check"), *group.block("finally")]


class Board:
    """The tree of rows. It forgets what is inside a row that has gone well, so its size follows what is running."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.root = Row("", "", None)
        self.running: dict[str, Row] = {}
        """The rows that have started and not ended, by key."""
        self._expect(self.root, _rows_in(graph.root), "")

    def apply(self, event: Event) -> None:
        if isinstance(event, NodeStarted):
            self._start(event)
        elif isinstance(event, NodeFinished):
            self._finish(event)
        elif isinstance(event, NodeEvent) and (row := self.running.get(event.key)):
            self._update(row, event)

    def _expect(self, parent: Row, nodes: list[GraphNode], suffix: str) -> None:
        for node in nodes:
            parent.children[node.id + suffix] = Row(node.id, node.id + suffix, parent)

    def _row_of(self, event: NodeStarted | NodeFinished) -> Row | None:
        """Returns None for a node inside a group that is reused whole."""
        parent = self.root if event.parent is None else self.running.get(event.parent)
        if parent is None and event.key in self.running:
            return self.running[event.key]
        if parent is None and isinstance(event, NodeStarted):  # A check runs again after its node has ended.
            parent = self.root
        if parent is None or parent.path == event.path:  # A node and the work in its worktree share a row.
            return parent
        if event.path not in parent.children:
            parent.children[event.path] = Row(event.node, event.path, parent)
        return parent.children[event.path]

    def _start(self, event: NodeStarted) -> None:
        row = self._row_of(event)
        if row is None:
            return
        self.running[event.key] = row
        row.started = event
        row.ended = None
        if event.kind in ("group", "uses"):
            self._expect(row, _rows_in(self._graph.nodes[event.node].body), steps_of(event.path))

    def _finish(self, event: NodeFinished) -> None:
        row = self._row_of(event)
        if not event.is_provisional:
            self.running.pop(event.key, None)
        if row is None or row.parent is None:
            return
        if event.role == "work":
            row.heard, row.retries = None, 0
            row.latest = "committing" if event.status == "succeeded" and not event.is_provisional else ""
            return
        row.ended = event
        went_well = event.status in ("succeeded", "skipped")
        if went_well:
            row.children.clear()
        if row.is_pass:
            row.parent.outcomes[outcome(event.status, event)] += 1
            if went_well:
                del row.parent.children[row.path]

    def _update(self, row: Row, event: NodeEvent) -> None:
        match event:
            case NodeHeard():
                row.heard = event
            case NodePrinted() if event.text:
                if not row.is_mid_text:
                    row.latest = ""
                row.latest = (row.latest + event.text)[-_KEPT_CHARACTERS:]
                row.is_mid_text = True
                row.retries = 0
            case NodeActivity() if event.kind != "message" or not row.is_mid_text:
                row.latest = event.message
                row.is_mid_text = False
                row.retries = row.retries + 1 if event.kind == "retry" else 0
            case LoopSized():
                row.size = event.size
            case UsageReported():
                each: Row | None = row
                while each:
                    each.spending.add(row.usage, -1)
                    each.spending.add(event.usage, 1)
                    each = each.parent
                row.usage = event.usage
