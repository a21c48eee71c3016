"""The pause between two attempts: a sleep that shows itself, and that a signal ends."""

import math
import os
import select
import time

from sandrun.durations import format_duration
from sandrun.harness.policy import Pause
from sandrun.report.terminal import STDERR, can_draw, say

_HEARTBEAT_SECONDS = 300
_CLEAR_LINE = "\r\x1b[K"


class Sleeper:
    """Sleeps and says so on stderr. Setting `received` and writing to the descriptor `wakeup` ends a sleep."""

    def __init__(self, command: str, quiet: bool, plain: bool, heartbeat: float | None = None) -> None:
        self._command, self._quiet, self._plain = command, quiet, plain
        self._heartbeat = heartbeat or _HEARTBEAT_SECONDS
        self.received: int | None = None
        """The first signal that told us to end."""
        self._signals, self.wakeup = os.pipe()
        os.set_blocking(self.wakeup, False)

    def sleep(self, pause: Pause, before: str) -> float:
        """Returns the seconds of the pause that have passed.

        It goes by the wall clock and looks at it every second, as a timer stands still while the machine sleeps.
        """
        began = last_said = time.time()
        because = f", as {pause.reason}" if pause.reason else ""
        self.say(f"waiting {format_duration(pause.seconds)} before {before}{because}")
        has_drawn = False
        while not self.received and (left := began + pause.seconds - (now := time.time())) > 0:
            line = f"{format_duration(math.ceil(left))} left before {before}"
            if not (self._quiet or self._plain) and can_draw():
                # One line, not wrapped and not ended, so that drawing it again never touches another.
                if not STDERR.is_stalled:
                    STDERR.write(f"{_CLEAR_LINE}\x1b[?7l{line}\x1b[?7h")
                    has_drawn = True
            elif now - last_said >= self._heartbeat:
                self.say(line)
                last_said = now
            if select.select([self._signals], [], [], left % 1 or 1)[0]:
                os.read(self._signals, 4096)
        if has_drawn and can_draw():
            STDERR.write(_CLEAR_LINE)
        return min(pause.seconds, max(0, time.time() - began))

    def say(self, message: str) -> None:
        if not self._quiet:
            say(f"sandrun {self._command}: {message}", "yellow")

    def give_up(self, reason: str) -> None:
        """It is an error, so it is said however quiet we are."""
        say(f"sandrun {self._command}: giving up, as {reason}", "red")
