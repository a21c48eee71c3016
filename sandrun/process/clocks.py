"""The idle, completion and total clocks of one process, on a single timer."""

import asyncio
import math
from collections.abc import Callable
from typing import Literal

Clock = Literal["idle", "completion", "total", "alarm"]

_REPORT_SECONDS = 0.5


class Clocks:
    """The time limits of one command, of which the first to run out ends it.

    `total` runs from the start, `idle` from the last byte of output, and `completion` from when the command said that
    its work is finished. The caller may also set an alarm for a limit of its own.
    """

    def __init__(
        self,
        total: float = math.inf,
        idle: float = math.inf,
        completion: float = math.inf,
        on_restart: Callable[[float, bool], None] = lambda limit, has_finished: None,
    ) -> None:
        """`on_restart` is called when the idle or completion clock starts anew, but not for every byte."""
        self._total = total
        self._idle = idle
        self._completion = completion
        self._on_restart = on_restart
        self._loop = asyncio.get_running_loop()
        self._started = self._last_byte = self._last_report = self._loop.time()
        self._finished: float | None = None
        self._alarm = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._on_expiry: Callable[[Clock], None] | None = None

    def start(self, on_expiry: Callable[[Clock], None]) -> None:
        self._on_expiry = on_expiry
        self._report_restart()
        self._check()

    def stop(self) -> None:
        self._on_expiry = None
        if self._timer:
            self._timer.cancel()

    def on_output(self) -> None:
        # The timer is left alone, which keeps this cheap: when it rings early it sets itself again.
        self._last_byte = self._loop.time()
        if self._last_byte - self._last_report >= _REPORT_SECONDS and self._finished is None:
            self._report_restart()

    def _report_restart(self) -> None:
        self._last_report = self._loop.time()
        if self._finished is None:
            self._on_restart(self._idle, False)
        else:
            self._on_restart(self._completion, True)

    def set_finished(self, finished: bool) -> None:
        """Says whether the process has finished its work. While it has, the completion clock replaces the idle one."""
        if finished != (self._finished is not None):
            self._finished = self._loop.time() if finished else None
            self._report_restart()
            self._set_timer()

    def set_alarm(self, seconds: float) -> None:
        """Sets the alarm to ring in this many seconds. `math.inf` takes it back."""
        if min(seconds, self._alarm) < math.inf:
            self._alarm = self._loop.time() + seconds
            self._set_timer()

    def _next(self) -> tuple[float, Clock]:
        """The clock that runs out next, and when. Of two at the same moment, the one that is listed first wins."""
        total = self._started + self._total
        deadlines: list[tuple[float, Clock]] = [(total, "total"), (self._last_byte + self._idle, "idle")]
        if self._finished is not None:
            deadlines = [(min(self._finished + self._completion, total), "completion")]
        return min([*deadlines, (self._alarm, "alarm")], key=lambda each: each[0])

    def _check(self) -> None:
        deadline, clock = self._next()
        if self._on_expiry and deadline <= self._loop.time():
            self._on_expiry(clock)
        else:
            self._set_timer()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        deadline, _ = self._next()
        if self._on_expiry and deadline < math.inf:
            self._timer = self._loop.call_at(deadline, self._check)
