"""Follows a run for whoever started it: a live view on a terminal, and elsewhere plain lines with a heartbeat."""

import asyncio
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from sandrun.events import AttemptFinished, AttemptStarted, Event, Listener
from sandrun.report.inert import one_line
from sandrun.report.live.board import Board, Row, whole_seconds
from sandrun.report.live.progress import Progress, Verbosity
from sandrun.report.terminal import STDERR, can_draw, never_waiting, say, uses_colour
from sandrun.workflow.graph import Graph

if TYPE_CHECKING:
    from sandrun.report.live.picture import Picture

HEARTBEAT_SECONDS = 30.0
_FRAME_SECONDS = 0.125
_MOST_LINES = 40
_MOST_IN_HEARTBEAT = 5


@contextmanager
def watching(graph: Graph, verbosity: Verbosity, draws: bool, heartbeat: float | None) -> Iterator[Listener]:
    progress = Progress(verbosity, draws)
    if verbosity == "quiet":
        with never_waiting():
            yield progress
        return
    board = Board(graph)
    display = _LiveView(board) if draws else _Heartbeat(board, heartbeat or HEARTBEAT_SECONDS)

    def listen(event: Event) -> None:
        board.apply(event)
        progress(event)
        display.note(event)

    with never_waiting():
        try:
            yield listen
        finally:
            STDERR.write("", footer=())


class _Display:
    """Is refreshed by a timer for as long as the attempt lasts."""

    def __init__(self, board: Board) -> None:
        self.board = board
        self.began = time.time()
        self._timer: asyncio.TimerHandle | None = None

    def note(self, event: Event) -> None:
        raise NotImplementedError

    def refresh(self) -> None:
        raise NotImplementedError

    def refresh_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        if seconds < math.inf:
            self._timer = asyncio.get_running_loop().call_later(seconds, self.refresh)


class _Heartbeat(_Display):
    def __init__(self, board: Board, seconds: float) -> None:
        super().__init__(board)
        self._seconds = seconds

    def note(self, event: Event) -> None:
        if isinstance(event, AttemptStarted | AttemptFinished):
            self.refresh_in(self._seconds if isinstance(event, AttemptStarted) else math.inf)

    def refresh(self) -> None:
        now, spent = time.time(), str(self.board.root.spending)
        rows = dict.fromkeys(self.board.running.values())
        lines = [f"Still running after {whole_seconds(now - self.began)}{spent and f', {spent}'}"]
        lines += [f"[{row.started.name}] {what}" for row in rows if row.started and (what := _describe(row, now))]
        if rest := lines[_MOST_IN_HEARTBEAT + 1 :]:
            lines[_MOST_IN_HEARTBEAT + 1 :] = [f"and {len(rest):,} more"]
        if not STDERR.is_holding_back:
            say("\n  ".join(lines), "dim")
        self.refresh_in(self._seconds)


def _describe(row: Row, now: float) -> str:
    assert row.started
    if row.size:
        return f"{row.passes:,} of {row.size:,} {'rounds' if row.started.kind == 'repeat' else 'items'} done"
    parts = f"running for {whole_seconds(now - row.started.time)}", row.silence(now), one_line(row.activity, 120)
    return "" if row.children else ", ".join(filter(None, parts))


class _LiveView(_Display):
    def __init__(self, board: Board) -> None:
        super().__init__(board)
        self._is_due = False
        self._frame_cost = 0.0

    @cached_property
    def _picture(self) -> "Picture":
        from sandrun.report.live.picture import Picture

        return Picture(self.board, uses_colour(2))

    def note(self, event: Event) -> None:
        if isinstance(event, AttemptFinished):
            self.refresh_in(math.inf)
            STDERR.write("".join(f"{line}\n" for line in self._frame(None)), footer=())
        elif not self._is_due:
            self._is_due = True
            # A large tree is drawn less often, so that drawing stays a small part of the work.
            self.refresh_in(max(_FRAME_SECONDS, 20 * self._frame_cost))

    def refresh(self) -> None:
        self._is_due = False
        if can_draw() and not STDERR.is_stalled and (frame := self._frame(time.time() - self.began)) != STDERR.footer:
            STDERR.write("", footer=frame)
        self.refresh_in(1)

    def _frame(self, elapsed: float | None) -> list[str]:
        columns = lines = 0
        with suppress(OSError):
            columns, lines = os.get_terminal_size(2)
        picture, began = self._picture, time.process_time()
        # The last frame leaves room for the summary.
        room = min(_MOST_LINES, (lines or 24) - 2) if elapsed is not None else min(_MOST_LINES, (lines or 24) // 2)
        frame = picture.draw(columns or 80, room, time.time(), elapsed)
        self._frame_cost = time.process_time() - began
        return frame
