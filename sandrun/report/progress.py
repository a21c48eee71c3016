"""Follows a run on stderr: a line for each event, and a display that shows what is still going on.

The `Board` keeps what is going on as a tree of rows. On a terminal the live view draws it, and elsewhere the
`Heartbeat` reads it out now and then.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from sandrun import events
from sandrun.durations import format_duration
from sandrun.event_values import Usage
from sandrun.events import (
    AttemptFinished,
    AttemptStarted,
    Event,
    Listener,
    LoopSized,
    NodeActivity,
    NodeEvent,
    NodeFinished,
    NodeHeard,
    NodePrinted,
    NodeStarted,
    ToolAnswered,
    UsageReported,
)
from sandrun.execution_id import steps_of
from sandrun.records.attempts import outcome
from sandrun.report.terminal import (
    STATUS_COLOURS,
    STDERR,
    Verbosity,
    after_last_break,
    never_waiting,
    one_line,
    say,
    with_guesses_masked,
)
from sandrun.report.words import describe_cause, describe_ending, notional_mark
from sandrun.workflow.graph import Graph, GraphNode

_QUIET_SECONDS = 3
_KEPT_CHARACTERS = 400


class Spending:
    """A running total from which, unlike from a `Usage`, a call's earlier figures can be taken back."""

    def __init__(self) -> None:
        self.tokens = 0
        self.usd: float = 0
        self.notional_usd: float = 0
        self.unpriced_calls = 0

    def add(self, usage: Usage, sign: int) -> None:
        """Adds the usage if `sign` is 1, and takes it back if it is -1."""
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


class Row:
    """A node, an item or a round."""

    def __init__(self, node: str, path: str, parent: "Row | None") -> None:
        self.node = node
        self.path = path
        self.parent = parent
        self.children: dict[str, Row] = {}
        self.started: NodeStarted | None = None
        self.ended: NodeFinished | None = None
        self.heard: NodeHeard | None = None
        self.size: int | None = None
        """How many items it has, or how many rounds at most."""
        self.outcomes: Counter[str] = Counter()
        """How its items or rounds have ended."""
        self.retries = 0
        """How often the CLI has retried by itself since it last made progress."""
        self.latest = ""
        """The last tool call or cause of a retry, or the end of its text."""
        self.is_mid_text = False
        self.usage = Usage()
        self.spending = Spending()

    @property
    def status(self) -> str:
        if self.ended:
            return self.ended.status
        if self.started:
            return "running"
        return "pending"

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
        """Tells whether the row is one item or round of its parent."""
        return self.parent is not None and self.parent.node == self.node

    @property
    def activity(self) -> str:
        text = self.latest.rstrip()
        if self.is_mid_text:
            text = after_last_break(text)
        line = one_line(text, 300)
        if self.retries:
            return f"CLI retry {self.retries}: {line}"
        return line

    def silence(self, now: float) -> str:
        """Returns words such as `idle 12s of 5m`, or nothing if the process has only just shown life."""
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
    if seconds < 1:
        return "0s"
    return format_duration(int(seconds))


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
        elif isinstance(event, NodeEvent) and event.key in self.running:
            self._update(self.running[event.key], event)

    def _expect(self, parent: Row, nodes: list[GraphNode], suffix: str) -> None:
        """Adds a pending row for each node. `suffix` is the part of their paths that names the items and rounds."""
        for node in nodes:
            parent.children[node.id + suffix] = Row(node.id, node.id + suffix, parent)

    def _row_of(self, event: NodeStarted | NodeFinished) -> Row | None:
        """Finds or makes the event's row. Returns None for a node inside a group that is reused whole."""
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
            row.heard = None
            row.retries = 0
            row.latest = ""
            if event.status == "succeeded" and not event.is_provisional:
                row.latest = "committing"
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
                if event.kind == "retry":
                    row.retries += 1
                else:
                    row.retries = 0
            case LoopSized():
                row.size = event.size
            case UsageReported():
                each: Row | None = row
                while each:
                    each.spending.add(row.usage, -1)
                    each.spending.add(event.usage, 1)
                    each = each.parent
                row.usage = event.usage


_LONGEST_HELD_LINE = 4096


class Progress:
    """Prints a line on stderr for each event that the verbosity asks for."""

    def __init__(self, verbosity: Verbosity, is_drawn: bool) -> None:
        """`is_drawn` says that the live view shows each node's start and end, so they need no lines here."""
        self._verbosity = verbosity
        self._is_drawn = is_drawn
        self._run = ""
        self._unfinished_lines: dict[str, str] = {}

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.NodeHeard() | events.UsageReported():  # These are the most frequent, and get no line.
                pass
            case events.Notice(level="error"):
                say(f"{_tag(event.name)}error: {event.message}", "red")
            case _ if self._verbosity == "quiet":
                pass
            case events.Notice(level="warning"):
                say(f"{_tag(event.name)}warning: {event.message}", "yellow")
            case events.RunCreated():
                self._run = f"run {event.run_id} of {one_line(event.workflow)}"
            case events.AttemptStarted(attempt=1):
                say(f"Starting {self._run}")
            case events.AttemptStarted():
                say(f"Resuming {self._run}, attempt {event.attempt}")
            case events.Notice():
                say(f"{_tag(event.name)}note: {event.message}")
            case events.WorkDiscarded():
                say(f"note: {event.message}")
            case events.HostBlocked() if self._verbosity == "verbose":
                say(f"[{event.by}] blocked: {one_line(event.host)}", "yellow")
            case events.NodePrinted() if self._verbosity == "verbose":
                self._show_output(event.name, event.text)
            case events.NodeActivity(kind="tool" | "denial") if self._verbosity == "verbose":
                say(f"[{event.name}] {event.kind}: {one_line(event.message)}", "dim")
            case ToolAnswered():
                _show_tool_result(event)
            case events.NodeStarted(rerun_reason=str(reason)) if event.kind not in ("value", "fail"):
                say(f"[{event.name}] runs again{_on_agent(event)}, as {reason}", "dim")
            case events.NodeFinished() if self._is_drawn:
                self._end_output(event.name)
            case _ if self._is_drawn:
                pass
            case events.WorktreeOpened(worktree=worktree):
                say(f"{_tag(event.name)}worktree {worktree.folder} on {worktree.branch}", "dim")
            case events.NodeStarted() if event.kind not in ("value", "fail", "worktree", "ask", "check"):
                say(f"[{event.name}] started{_on_agent(event)}", "dim")
            case events.NodeActivity(kind="retry"):
                say(f"[{event.name}] the CLI is retrying: {one_line(event.message)}", "dim")
            case events.NodeActivity(kind="waiting"):
                say(f"[{event.name}] {one_line(event.message)}", "dim")
            case events.QuestionAnswered():
                say(f"[{event.name}] the answer is {event.choice}", "dim")
            case events.BranchStarted():
                cause = one_line(describe_cause(event.error))
                say(f"[{event.name}] failed, taking its error branch: {cause}", "yellow")
            case events.NodeFinished() if event.role != "work":
                self._show_ending(event)

    def _show_output(self, path: str, text: str) -> None:
        text = self._unfinished_lines.pop(path, "") + text
        *lines, rest = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        if len(rest) > _LONGEST_HELD_LINE:
            lines.append(rest)
        elif rest:
            self._unfinished_lines[path] = rest
        if lines:
            say("\n".join(f"[{path}] | {line}" for line in lines))

    def _end_output(self, path: str) -> None:
        if path in self._unfinished_lines:
            self._show_output(path, "\n")

    def _show_ending(self, event: events.NodeFinished) -> None:
        self._end_output(event.name)
        line = f"[{event.name}] {describe_ending(event)}"
        if event.status == "skipped" and event.section == "check":
            line += " here, as it has passed in the worktrees that have all the work"
        elif event.status == "skipped":
            line += f", as `{one_line(event.condition or '')}` is false"
        elif not (event.reused or event.status == "waiting"):
            line += f" after {format_duration(event.seconds)}"
        is_own_error = event.error and event.error.node == event.path
        if event.error and event.handled and (is_own_error or event.role == "round"):
            line += f": {one_line(describe_cause(event.error))}"
        elif event.error and is_own_error:
            line += f": {event.error.type}"
        if event.handled:
            say(line, "yellow")
        else:
            say(line, STATUS_COLOURS.get(event.status, "dim"))


def _show_tool_result(event: ToolAnswered) -> None:
    heading = f"[{event.name}] result: {event.outcome}"
    lines = with_guesses_masked(event.text).splitlines()
    text = "\n".join(f"[{event.name}]   {line}" for line in lines)
    if event.is_error:
        say(heading, "red")
    else:
        say(heading, "dim")
    if text:
        say(text, None if event.is_error else "dim")


def _on_agent(event: events.NodeStarted) -> str:
    if event.agent:
        return f" on {event.agent}"
    return ""


def _tag(path: str | None) -> str:
    if path:
        return f"[{path}] "
    return ""


HEARTBEAT_SECONDS = 30.0
_MOST_IN_HEARTBEAT = 5


class Display:
    """Shows what is going on in an attempt. A timer refreshes it for as long as the attempt lasts."""

    draws_nodes = False
    """The display shows the start and end of each node, which then need no lines of their own."""

    def __init__(self, graph: Graph) -> None:
        self.board = Board(graph)
        self.began = time.time()
        self._timer: asyncio.TimerHandle | None = None

    def on_event(self, event: Event) -> None:
        raise NotImplementedError

    def refresh(self) -> None:
        raise NotImplementedError

    def refresh_in(self, seconds: float) -> None:
        """Sets the timer anew, or stops it if `seconds` is infinite."""
        if self._timer:
            self._timer.cancel()
        if seconds < math.inf:
            self._timer = asyncio.get_running_loop().call_later(seconds, self.refresh)


class Heartbeat(Display):
    """Says now and then what is still running, so that a log does not look hung."""

    def __init__(self, graph: Graph, seconds: float | None) -> None:
        super().__init__(graph)
        self._seconds = seconds or HEARTBEAT_SECONDS

    def on_event(self, event: Event) -> None:
        if isinstance(event, AttemptStarted):
            self.refresh_in(self._seconds)
        elif isinstance(event, AttemptFinished):
            self.refresh_in(math.inf)

    def refresh(self) -> None:
        now = time.time()
        heading = f"Still running after {whole_seconds(now - self.began)}"
        spent = str(self.board.root.spending)
        if spent:
            heading += f", {spent}"
        lines = []
        for row in dict.fromkeys(self.board.running.values()):
            description = _describe_running(row, now)
            if row.started and description:
                lines.append(f"[{row.started.name}] {description}")
        if len(lines) > _MOST_IN_HEARTBEAT:
            lines[_MOST_IN_HEARTBEAT:] = [f"and {len(lines) - _MOST_IN_HEARTBEAT:,} more"]
        if not STDERR.is_holding_back:
            say("\n  ".join([heading, *lines]), "dim")
        self.refresh_in(self._seconds)


def _describe_running(row: Row, now: float) -> str:
    """Says how far a running row has got. It is empty for a group, whose nodes have their own lines."""
    if row.started is None:
        return ""
    if row.size and row.started.kind == "repeat":
        return f"{row.passes:,} of {row.size:,} rounds done"
    if row.size:
        return f"{row.passes:,} of {row.size:,} items done"
    if row.children:
        return ""
    parts = [f"running for {whole_seconds(now - row.started.time)}", row.silence(now), one_line(row.activity, 120)]
    return ", ".join(filter(None, parts))


@contextmanager
def watching(display: Display | None, verbosity: Verbosity) -> Iterator[Listener]:
    """Yields the listener that shows a run's events."""
    progress = Progress(verbosity, is_drawn=display is not None and display.draws_nodes)
    if display is None:
        with never_waiting():
            yield progress
        return

    def listen(event: Event) -> None:
        display.board.apply(event)
        progress(event)
        display.on_event(event)

    with never_waiting():
        try:
            yield listen
        finally:
            STDERR.write("", footer=())
