"""Follows a run on stderr: a line for each event, and a display that shows what is still going on.

The display is the live view on a terminal, and elsewhere a heartbeat.
"""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from sandrun import events
from sandrun.durations import format_duration
from sandrun.events import AttemptFinished, AttemptStarted, Event, Listener, ToolAnswered
from sandrun.report.board import Board, Row, whole_seconds
from sandrun.report.terminal import (
    STDERR,
    Colour,
    never_waiting,
    one_line,
    say,
    with_guesses_masked,
)
from sandrun.report.words import describe_cause, describe_ending
from sandrun.workflow.graph import Graph

Verbosity = Literal["quiet", "normal", "verbose"]

_LONGEST_HELD_LINE = 4096
STATUS_COLOURS: dict[str, Colour] = {"succeeded": "green", "failed": "red", "waiting": "yellow"}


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
                say(f"[{event.name}] result: {event.outcome}", "red" if event.is_error else "dim")
                if lines := with_guesses_masked(event.text).splitlines():
                    say("\n".join(f"[{event.name}]   {line}" for line in lines), None if event.is_error else "dim")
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
        if event.status == "skipped":
            line += f", as `{one_line(event.condition or '')}` is false"
        elif not (event.reused or event.status == "waiting"):
            line += f" after {format_duration(event.seconds)}"
        is_own_error = event.error and event.error.node == event.path
        if event.error and event.handled and (is_own_error or event.role == "round"):
            line += f": {one_line(describe_cause(event.error))}"
        elif event.error and is_own_error:
            line += f": {event.error.type}"
        say(line, "yellow" if event.handled else STATUS_COLOURS.get(event.status, "dim"))


def _on_agent(event: events.NodeStarted) -> str:
    return f" on {event.agent}" if event.agent else ""


def _tag(path: str | None) -> str:
    return f"[{path}] " if path else ""


HEARTBEAT_SECONDS = 30.0
_MOST_IN_HEARTBEAT = 5


class Display:
    """Shows what is going on in an attempt. A timer refreshes it for as long as the attempt lasts."""

    draws_nodes = False
    """Whether it shows the start and end of each node, which then need no lines of their own."""

    def __init__(self, graph: Graph) -> None:
        self.board = Board(graph)
        self.began = time.time()
        self._timer: asyncio.TimerHandle | None = None

    def on_event(self, event: Event) -> None:
        raise NotImplementedError

    def refresh(self) -> None:
        raise NotImplementedError

    def refresh_in(self, seconds: float) -> None:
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
    """A group gets no description, as the nodes inside it have their own."""
    if row.started is None:
        return ""
    if row.size:
        noun = "rounds" if row.started.kind == "repeat" else "items"
        return f"{row.passes:,} of {row.size:,} {noun} done"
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
