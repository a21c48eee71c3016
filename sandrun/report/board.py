"""What is going on in an attempt, as a tree of rows. The live view draws it and the heartbeat reads it out."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import field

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
from sandrun.light_dataclasses import mutable_dataclass
from sandrun.records.attempts import outcome
from sandrun.report.terminal import after_last_break, one_line
from sandrun.report.words import notional_mark
from sandrun.workflow.graph import Graph, GraphNode

_QUIET_SECONDS = 3
_KEPT_CHARACTERS = 400


@mutable_dataclass
class Spending:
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
        size, unit = next(each for each in ((1e6, "M"), (1e3, "k"), (1, "")) if self.tokens >= each[0] * 0.9995)
        digits = 2 if self.usd >= 0.01 else 4
        cost = f"{', at least' * bool(self.unpriced_calls)} ${self.usd:.{digits}f}" if self.usd > 1e-9 else ""
        return f"{self.tokens / size:.3g}{unit} tok{cost}{notional_mark(self.notional_usd, self.usd)}"


@mutable_dataclass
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
    """Of its items or rounds."""
    retries: int = 0
    """The CLI's own, since it last made progress."""
    latest: str = ""
    """The last tool call or cause of a retry, or the end of its text."""
    is_mid_text: bool = False
    usage: Usage = field(default_factory=Usage)
    spending: Spending = field(default_factory=Spending)

    @property
    def status(self) -> str:
        return self.ended.status if self.ended else "running" if self.started else "pending"

    @property
    def labels(self) -> tuple[str, ...]:
        event = self.started or self.ended
        return event.labels if event else ()

    @property
    def passes(self) -> int:
        """Its items or rounds that have come to their own end."""
        return self.outcomes.total() - self.outcomes["cancelled"] - self.outcomes["waiting"]

    @property
    def is_pass(self) -> bool:
        return self.parent is not None and self.parent.node == self.node

    @property
    def activity(self) -> str:
        text = self.latest.rstrip()
        line = one_line(after_last_break(text) if self.is_mid_text else text, 300)
        return f"CLI retry {self.retries}: {line}" if self.retries else line

    def silence(self, now: float) -> str:
        """How long it has been quiet, against its limit."""
        if self.heard is None or (seconds := now - self.heard.time) < _QUIET_SECONDS:
            return ""
        limit = "" if math.isinf(self.heard.limit) else f" of {format_duration(self.heard.limit)}"
        return f"{'done, yet to exit' if self.heard.has_finished else 'idle'} {whole_seconds(seconds)}{limit}"

    def walk(self) -> Iterator["Row"]:
        for child in self.children.values():
            yield child
            if child.children:
                yield from child.walk()


def whole_seconds(seconds: float) -> str:
    return format_duration(int(seconds)) if seconds >= 1 else "0s"


def _rows_in(group: GraphNode) -> list[GraphNode]:
    return [*group.block("nodes"), *group.block("check"), *group.block("finally")]


class Board:
    """It forgets what is inside a row that has gone well, so its size follows what is running."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.root = Row("", "", None)
        self.running: dict[str, Row] = {}
        """By key."""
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
        """None inside a group that is reused whole."""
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
        if row := self._row_of(event):
            self.running[event.key], row.started, row.ended = row, event, None
            if event.kind in ("group", "uses"):
                node = self._graph.nodes[event.node].body
                self._expect(row, _rows_in(node), event.path[len(event.node) :])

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
        if went_well := event.status in ("succeeded", "skipped"):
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
                row.latest = ((row.latest if row.is_mid_text else "") + event.text)[-_KEPT_CHARACTERS:]
                row.is_mid_text, row.retries = True, 0
            case NodeActivity() if event.kind != "message" or not row.is_mid_text:
                row.latest, row.is_mid_text = event.message, False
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
