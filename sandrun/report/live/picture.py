"""Draws the board as lines that fit a terminal."""

import heapq
from collections import Counter

from rich.console import Console
from rich.text import Text

from sandrun.durations import format_duration
from sandrun.execution_id import short_name
from sandrun.report.inert import one_line
from sandrun.report.live.board import Board, Row, whole_seconds
from sandrun.report.words import describe_cause, describe_items
from sandrun.text import plural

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


class Picture:
    def __init__(self, board: Board, coloured: bool) -> None:
        self._board = board
        self._console = Console(color_system="standard" if coloured else None, force_terminal=True, width=10_000)

    def draw(self, columns: int, lines: int, now: float, elapsed: float | None) -> list[str]:
        """With no `elapsed`, the run is over and the summary follows."""
        rows = list(self._board.root.walk())
        listed = _most_telling(rows, max(0, lines - 1))
        texts = _table(listed, columns, now)
        hidden = Counter(row.status for row in rows) - Counter(row.status for row in listed)
        more = ", ".join(f"{count:,} {status}" for status, count in hidden.items())
        parts = [] if elapsed is None else [whole_seconds(elapsed), str(self._board.root.spending)]
        if footer := " · ".join(filter(None, [*parts, more and f"not shown: {more}"])):
            texts.append(Text(footer, "dim"))
        for text in texts:
            text.rstrip()
            text.truncate(max(1, columns - 1), overflow="ellipsis")
        with self._console.capture() as captured:
            self._console.print(Text("\n").join(texts), soft_wrap=True)
        return captured.get().split("\n")[: len(texts)]


def _state(row: Row) -> str:
    return "handled" if row.ended and row.ended.handled else row.status


def _most_telling(rows: list[Row], room: int) -> list[Row]:
    """What is running or has failed, then its neighbours. A row's parent is never less urgent, and comes before it."""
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
    guides, each = "", row
    while each.parent and each.parent.parent:
        is_last = last_child.get(each.parent) is each
        guides = (("└ " if is_last else "├ ") if each is row else ("  " if is_last else "│ ")) + guides
        each = each.parent
    label = short_name(row.path, row.labels, row.is_pass)
    mark, style = _MARKS[_state(row)]
    return Text.assemble((guides, "dim"), (mark, style), " ", (label, style if style == "dim" else ""))


def _time(row: Row, now: float) -> str:
    if row.ended:
        return "" if row.ended.reused or row.status == "skipped" else format_duration(row.ended.seconds)
    return whole_seconds(now - row.started.time) if row.started else ""


def _details(row: Row, now: float) -> list[Text]:
    agent = Text((row.started and row.started.agent) or "", "blue")
    if (ended := row.ended) is None:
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
        count = f" {row.passes:,}/{row.size:,}" + (f", {failed:,} failed" if failed else "")
        count += f", {row.outcomes['waiting']:,} waiting" if row.outcomes["waiting"] else ""
    return Text.assemble(("━" * filled, _MARKS[_state(row)][1]), ("─" * (_BAR_CELLS - filled), "dim"), count)
