"""The live view: draws the board at the foot of a terminal, and redraws it as the run goes.

A frame is put together from pieces of text with their styles. Only `_render` needs Rich, which is slow to load, so the
first node does not wait for that.
"""

import heapq
import math
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from sandrun.durations import format_duration
from sandrun.events import AttemptFinished, Event
from sandrun.execution_id import short_name
from sandrun.report.progress import Display, Row, whole_seconds
from sandrun.report.terminal import STDERR, can_draw, one_line, uses_colour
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

_Styled = list[tuple[str, str]]
"""Pieces of text, each with the name of its style."""


class _Line(NamedTuple):
    name: _Styled
    """This column is cut or padded to the same width in all lines."""
    rest: _Styled


class LiveView(Display):
    draws_nodes = True

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._is_due = False
        """An event has already set the timer for the next frame."""
        self._frame_cost = 0.0
        """The CPU seconds that the last frame took."""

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
        room = lines - 2
        if is_last:  # The last frame leaves room for the summary.
            room = lines // 2
        now = time.time()
        rows = list(self.board.root.walk())
        listed = _most_urgent(rows, max(0, min(room, _MOST_LINES) - 1))

        footer = []
        if not is_last:
            footer += [whole_seconds(now - self.began), str(self.board.root.spending)]
        hidden = Counter(row.status for row in rows) - Counter(row.status for row in listed)
        if hidden:
            counts = ", ".join(f"{count:,} {status}" for status, count in hidden.items())
            footer.append(f"not shown: {counts}")

        frame = _render(_table(listed, columns, now), " · ".join(filter(None, footer)), columns)
        self._frame_cost = time.process_time() - began
        return frame


def _render(lines: list[_Line], footer: str, columns: int) -> list[str]:
    """Returns the lines as a terminal takes them, each cut to its width."""
    from rich.console import Console
    from rich.text import Text

    texts = [Text.assemble(*line.name) for line in lines]
    widest_name = max((text.cell_len for text in texts), default=0)
    name_width = min(widest_name, max(16, columns * 2 // 5))
    for text, line in zip(texts, lines, strict=True):
        text.truncate(name_width, overflow="ellipsis", pad=True)
        text.append(Text.assemble(*line.rest))
    if footer:
        texts.append(Text(footer, "dim"))
    for text in texts:
        text.rstrip()
        text.truncate(max(1, columns - 1), overflow="ellipsis")
    console = Console(color_system="standard" if uses_colour(2) else None, force_terminal=True, width=10_000)
    with console.capture() as captured:
        console.print(Text("\n").join(texts), soft_wrap=True)
    return captured.get().split("\n")[: len(texts)]


def _terminal_size() -> tuple[int, int]:
    columns = lines = 0
    with suppress(OSError):
        columns, lines = os.get_terminal_size(2)
    return columns or 80, lines or 24


def _state(row: Row) -> str:
    if row.ended and row.ended.handled:
        return "handled"
    return row.status


def _colour(row: Row) -> str:
    _, colour = _MARKS[_state(row)]
    return colour


def _most_urgent(rows: list[Row], room: int) -> list[Row]:
    """Chooses the `room` rows to show: what is running or has failed, and then its neighbours.

    A row is never more urgent than its parent, so it is not shown without it.
    """
    if len(rows) <= room:
        return rows
    urgency: dict[Row | None, int] = {}
    for row in rows:
        urgency[row] = max(_URGENCY.get(_state(row), 3), urgency.get(row.parent, 0))
    centre = next((at for at, row in enumerate(rows) if urgency[row] < 3), len(rows))

    def rank(at: int) -> tuple[int, int]:
        return urgency[rows[at]], abs(at - centre)

    return [rows[at] for at in sorted(heapq.nsmallest(room, range(len(rows)), key=rank))]


def _table(rows: list[Row], columns: int, now: float) -> list[_Line]:
    last_child = {row.parent: row for row in rows}
    times = [_time(row, now) for row in rows]
    time_width = max(map(len, ["00.0s", *times]))
    spent_width = 0
    if columns >= _WIDE_COLUMNS:
        spent_width = max((len(str(row.spending)) for row in rows), default=0)
    lines = []
    for row, took in zip(rows, times, strict=True):
        figures = f"  {took.rjust(time_width)}  "
        if spent_width:
            figures += f"{str(row.spending).ljust(spent_width)}  "
        lines.append(_Line(_name(row, last_child), [(figures, "dim"), *_details(row, now)]))
    return lines


def _name(row: Row, last_child: dict[Row | None, Row]) -> _Styled:
    label = short_name(row.path, row.labels, row.is_pass)
    mark, style = _MARKS[_state(row)]
    label_style = "dim" if style == "dim" else ""
    return [(_guides(row, last_child), "dim"), (mark, style), (" ", ""), (label, label_style)]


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
    if row.ended and (row.ended.reused or row.status == "skipped"):
        return ""
    if row.ended:
        return format_duration(row.ended.seconds)
    if row.started:
        return whole_seconds(now - row.started.time)
    return ""


def _details(row: Row, now: float) -> _Styled:
    """Returns the row's progress and its remarks, with a dot between each two."""
    details = _progress(row)
    for text, style in _remarks(row, now):
        if text and details:
            details.append((" · ", ""))
        if text:
            details.append((text, style))
    return details


def _remarks(row: Row, now: float) -> Iterator[tuple[str, str]]:
    ended = row.ended
    if ended and ended.reused:
        yield "reused", "dim"
        return
    if ended and ended.status in ("skipped", "cancelled"):
        yield ended.status, "dim"
        return
    if row.started and row.started.agent:
        yield row.started.agent, "blue"
    if ended is None:
        yield row.silence(now), "yellow"
        yield row.activity, "yellow" if row.retries else ""
        return
    if ended.strategy:
        yield ended.strategy, "yellow"
    if ended.error and ended.error.node == row.path:
        yield one_line(describe_cause(ended.error), 300), _colour(row)


def _progress(row: Row) -> _Styled:
    """Returns how far a loop has got: a bar, or once that says too little, words."""
    if not row.size or not row.started:
        return []
    if row.started.kind == "repeat":
        if row.status == "succeeded":
            return [(plural(row.passes, "round"), "")]
        current = row.passes
        if row.status != "failed":
            current += 1
        count = f" round {current} of {row.size}"
    elif row.ended and row.status != "succeeded":
        not_run = Counter({"not run": row.size - row.outcomes.total()})
        return [(describe_items(row.outcomes + not_run), "")]
    else:
        failed = row.outcomes["failed"] + row.outcomes["failed but handled"]
        count = f" {row.passes:,}/{row.size:,}"
        if failed:
            count += f", {failed:,} failed"
        if row.outcomes["waiting"]:
            count += f", {row.outcomes['waiting']:,} waiting"
    filled = min(_BAR_CELLS, _BAR_CELLS * row.passes // row.size)
    return [("━" * filled, _colour(row)), ("─" * (_BAR_CELLS - filled), "dim"), (count, "")]
