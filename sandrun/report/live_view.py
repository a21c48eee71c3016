"""The live view: draws the board at the foot of a terminal, and redraws it as the run goes."""

import heapq
import math
import os
import time
from collections import Counter
from contextlib import suppress
from typing import Literal

from rich.console import Console
from rich.text import Text

from sandrun.durations import format_duration
from sandrun.events import AttemptFinished, Event
from sandrun.execution_id import short_name
from sandrun.report.progress import Display, Row, whole_seconds
from sandrun.report.terminal import (
    STDERR,
    can_draw,
    one_line,
    uses_colour,
)
from sandrun.report.words import describe_cause, describe_items
from sandrun.text import plural
from sandrun.workflow.graph import Graph

_MARKS = {
    "pending": ("○", "dim"),
    "running": ("●", "cyan"),
    "succeeded": ("✓", "green"),
    "failed": ("✗", "red"),
    "handled": ("!", "yellow"),
    "skipped": ("-", "dim"),
    "waiting": ("?", "yellow"),
    "cancelled": ("■", "yellow"),
}
_URGENCY = {"running": 0, "failed": 1, "cancelled": 2}
_BAR_CELLS = 12
_WIDE_COLUMNS = 100


_FRAME_SECONDS = 0.125
_MOST_LINES = 40


class LiveView(Display):
    draws_nodes = True

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        colours: Literal["standard"] | None = "standard" if uses_colour(2) else None
        self._console = Console(color_system=colours, force_terminal=True, width=10_000)
        self._is_due = False
        self._frame_cost = 0.0

    def on_event(self, event: Event) -> None:
        if isinstance(event, AttemptFinished):
            self.refresh_in(math.inf)
            STDERR.write("".join(f"{line}\n" for line in self._frame(is_last=True)), footer=())
        elif not self._is_due:
            self._is_due = True
            # A large tree is drawn less often, so that drawing stays a small part of the work.
            self.refresh_in(max(_FRAME_SECONDS, 20 * self._frame_cost))

    def refresh(self) -> None:
        self._is_due = False
        if can_draw() and not STDERR.is_stalled:
            frame = self._frame(is_last=False)
            if frame != STDERR.footer:
                STDERR.write("", footer=frame)
        self.refresh_in(1)

    def _frame(self, is_last: bool) -> list[str]:
        began = time.process_time()
        columns, lines = _terminal_size()
        room = lines // 2 if is_last else lines - 2  # The last frame leaves room for the summary.
        now = time.time()
        rows = list(self.board.root.walk())
        listed = _most_urgent(rows, max(0, min(room, _MOST_LINES) - 1))
        texts = _table(listed, columns, now)

        footer = []
        if not is_last:
            footer += [whole_seconds(now - self.began), str(self.board.root.spending)]
        hidden = Counter(row.status for row in rows) - Counter(row.status for row in listed)
        if hidden:
            footer.append("not shown: " + ", ".join(f"{count:,} {status}" for status, count in hidden.items()))
        if footer:
            texts.append(Text(" · ".join(filter(None, footer)), "dim"))

        frame = self._render(texts, columns)
        self._frame_cost = time.process_time() - began
        return frame

    def _render(self, texts: list[Text], columns: int) -> list[str]:
        for text in texts:
            text.rstrip()
            text.truncate(max(1, columns - 1), overflow="ellipsis")
        with self._console.capture() as captured:
            self._console.print(Text("\n").join(texts), soft_wrap=True)
        return captured.get().split("\n")[: len(texts)]


def _terminal_size() -> tuple[int, int]:
    columns = lines = 0
    with suppress(OSError):
        columns, lines = os.get_terminal_size(2)
    return columns or 80, lines or 24


def _state(row: Row) -> str:
    return "handled" if row.ended and row.ended.handled else row.status


def _most_urgent(rows: list[Row], room: int) -> list[Row]:
    """Chooses what is running or has failed, then its neighbours. A row's parent is never less urgent than it."""
    if len(rows) <= room:
        return rows
    urgency: dict[Row | None, int] = {}
    for row in rows:
        urgency[row] = max(_URGENCY.get(_state(row), 3), urgency.get(row.parent, 0))
    centre = next((at for at, row in enumerate(rows) if urgency[row] < 3), len(rows))

    def rank(at: int) -> tuple[int, int]:
        return urgency[rows[at]], abs(at - centre)

    return [rows[at] for at in sorted(heapq.nsmallest(room, range(len(rows)), key=rank))]


def _table(rows: list[Row], columns: int, now: float) -> list[Text]:
    last_child = {row.parent: row for row in rows}
    names = [_name(row, last_child) for row in rows]
    times = [_time(row, now) for row in rows]
    spent = [str(row.spending) if columns >= _WIDE_COLUMNS else "" for row in rows]
    name_width = min(max((name.cell_len for name in names), default=0), max(16, columns * 2 // 5))
    time_width, spent_width = (max(map(len, column), default=0) for column in (["00.0s", *times], spent))
    for row, name, took, spending in zip(rows, names, times, spent, strict=True):
        name.truncate(name_width, overflow="ellipsis", pad=True)
        name.append(f"  {took:>{time_width}}  " + (f"{spending:<{spent_width}}  " if spent_width else ""), "dim")
        name.append(Text(" · ", "").join(part for part in _details(row, now) if part))
    return names


def _name(row: Row, last_child: dict[Row | None, Row]) -> Text:
    label = short_name(row.path, row.labels, row.is_pass)
    mark, style = _MARKS[_state(row)]
    label_style = "dim" if style == "dim" else ""
    return Text.assemble((_guides(row, last_child), "dim"), (mark, style), " ", (label, label_style))


def _guides(row: Row, last_child: dict[Row | None, Row]) -> str:
    """Returns the tree's lines to the left of a row."""
    guides = ""
    each = row
    while each.parent and each.parent.parent:
        is_last = last_child.get(each.parent) is each
        if each is row:
            guides = "└ " if is_last else "├ "
        elif is_last:
            guides = f"  {guides}"
        else:
            guides = f"│ {guides}"
        each = each.parent
    return guides


def _time(row: Row, now: float) -> str:
    if row.ended:
        return "" if row.ended.reused or row.status == "skipped" else format_duration(row.ended.seconds)
    return whole_seconds(now - row.started.time) if row.started else ""


def _details(row: Row, now: float) -> list[Text]:
    agent = Text((row.started and row.started.agent) or "", "blue")
    ended = row.ended
    if ended is None:
        activity = Text(row.activity, "yellow" if row.retries else "")
        return [_progress(row), agent, Text(row.silence(now), "yellow"), activity]
    if ended.reused or ended.status in ("skipped", "cancelled"):
        return [_progress(row), Text("reused" if ended.reused else ended.status, "dim")]
    cause = one_line(describe_cause(ended.error), 300) if ended.error and ended.error.node == row.path else ""
    return [_progress(row), agent, Text(ended.strategy or "", "yellow"), Text(cause, _MARKS[_state(row)][1])]


def _progress(row: Row) -> Text:
    if not row.size or not row.started:
        return Text()
    filled = min(_BAR_CELLS, _BAR_CELLS * row.passes // row.size)
    if row.started.kind == "repeat":
        if row.status == "succeeded":
            return Text(plural(row.passes, "round"))
        count = f" round {row.passes + (row.status != 'failed')} of {row.size}"
    elif row.ended and row.status != "succeeded":
        return Text(describe_items(row.outcomes + Counter({"not run": row.size - row.outcomes.total()})))
    else:
        failed = row.outcomes["failed"] + row.outcomes["failed but handled"]
        count = f" {row.passes:,}/{row.size:,}"
        if failed:
            count += f", {failed:,} failed"
        if row.outcomes["waiting"]:
            count += f", {row.outcomes['waiting']:,} waiting"
    return Text.assemble(("━" * filled, _MARKS[_state(row)][1]), ("─" * (_BAR_CELLS - filled), "dim"), count)
