"""The pause between two attempts: a sleep that shows a countdown, and that a signal ends."""

import math
import os
import select
import time

from sandrun.durations import format_duration
from sandrun.harness.policy import Pause
from sandrun.report.terminal import STDERR, can_draw, say

_HEARTBEAT_SECONDS = 300
_CLEAR_LINE = "\r\x1b[K"
_WRAP_OFF = "\x1b[?7l"
_WRAP_ON = "\x1b[?7h"


class Sleeper:
    """Sleeps and says so on stderr. To end a sleep, set `received` and write to the descriptor `wakeup`."""

    def __init__(self, command: str, quiet: bool, plain: bool, heartbeat: float | None = None) -> None:
        self._command = command
        self._quiet = quiet
        self._plain = plain
        self._heartbeat = heartbeat or _HEARTBEAT_SECONDS
        self.received: int | None = None
        """The first signal that told us to end."""
        self._signals, self.wakeup = os.pipe()
        os.set_blocking(self.wakeup, False)

    def sleep(self, pause: Pause, before: str) -> float:
        """Sleeps until the pause is over or a signal comes, and returns the seconds that have passed.

        It reads the wall clock every second, as a timer does not advance while the machine is suspended.
        """
        began = time.time()
        last_said = began
        has_drawn = False
        because = f", as {pause.reason}" if pause.reason else ""
        self.say(f"waiting {format_duration(pause.seconds)} before {before}{because}")
        while not self.received:
            now = time.time()
            left = began + pause.seconds - now
            if left <= 0:
                break
            line = f"{format_duration(math.ceil(left))} left before {before}"
            if not (self._quiet or self._plain) and can_draw():
                if not STDERR.is_stalled:
                    # The line is neither wrapped nor ended, so drawing it again never touches another.
                    STDERR.write(f"{_CLEAR_LINE}{_WRAP_OFF}{line}{_WRAP_ON}")
                    has_drawn = True
            elif now - last_said >= self._heartbeat:
                self.say(line)
                last_said = now
            until_next_second = left % 1 or 1
            self._wait_for_signal(until_next_second)
        if has_drawn and can_draw():
            STDERR.write(_CLEAR_LINE)
        return min(pause.seconds, max(0, time.time() - began))

    def _wait_for_signal(self, seconds: float) -> None:
        ready, _, _ = select.select([self._signals], [], [], seconds)
        if ready:
            os.read(self._signals, 4096)

    def say(self, message: str) -> None:
        if not self._quiet:
            say(f"sandrun {self._command}: {message}", "yellow")

    def give_up(self, reason: str) -> None:
        """Says why no further attempt is made. That is an error, so `--quiet` does not hide it."""
        say(f"sandrun {self._command}: giving up, as {reason}", "red")
