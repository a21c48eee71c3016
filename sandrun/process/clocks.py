"""The idle, completion and total clocks of one process, on a single timer."""

import asyncio
import math
from collections.abc import Callable
from typing import Literal

Clock = Literal["idle", "completion", "total", "alarm"]

_TELLING_SECONDS = 0.5


class Clocks:
    def __init__(
        self,
        total: float = math.inf,
        idle: float = math.inf,
        completion: float = math.inf,
        on_restart: Callable[[float, bool], None] = lambda limit, has_finished: None,
    ) -> None:
        """`on_restart` hears when the idle or completion clock starts anew, but not of every byte."""
        self._total, self._idle, self._completion = total, idle, completion
        self._on_restart = on_restart
        self._loop = asyncio.get_running_loop()
        self._started = self._last_byte = self._last_told = self._loop.time()
        self._finished: float | None = None
        self._alarm = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._on_expiry: Callable[[Clock], None] | None = None

    def start(self, on_expiry: Callable[[Clock], None]) -> None:
        self._on_expiry = on_expiry
        self._tell()
        self._check()

    def stop(self) -> None:
        self._on_expiry = None
        if self._timer:
            self._timer.cancel()

    def note_output(self) -> None:
        # The timer is left alone, which keeps this cheap: when it rings early it sets itself again.
        self._last_byte = self._loop.time()
        if self._last_byte - self._last_told >= _TELLING_SECONDS and self._finished is None:
            self._tell()

    def _tell(self) -> None:
        self._last_told = self._loop.time()
        self._on_restart(*((self._idle, False) if self._finished is None else (self._completion, True)))

    def note_finished(self, finished: bool) -> None:
        """While the process has finished its work, the completion clock stands in for the idle clock."""
        if finished != (self._finished is not None):
            self._finished = self._loop.time() if finished else None
            self._tell()
            self._set_timer()

    def set_alarm(self, seconds: float) -> None:
        """For a limit of the caller's own. `math.inf` takes it back."""
        if min(seconds, self._alarm) < math.inf:
            self._alarm = self._loop.time() + seconds
            self._set_timer()

    def _next(self) -> tuple[float, Clock]:
        """The clock that runs out next, and when. Of two at the same moment, the first here."""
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
