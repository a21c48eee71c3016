"""Whether another attempt can help, and how long to wait for it. No I/O."""

import math
import random
import time

from sandrun.durations import format_duration
from sandrun.errors import ErrorInfo
from sandrun.light_dataclasses import light_dataclass

_SHORTEST_AT_A_LIMIT = 1.0
"""An attempt that uses no retry must use up some of `max_wait`, whatever the backoff."""


@light_dataclass
class Standing:
    """Where a run stands after an attempt that did not succeed."""

    attempt: int
    error: ErrorInfo | None
    is_counted: bool = True
    """False for an attempt that ended at a limit whose end was known."""
    counted_attempts: int = 1
    stalled_attempts: int = 1
    """The attempts since the last that finished new work, that one included."""
    waited: float = 0
    refusal: str | None = None
    """Why a resume is sure to be refused."""


@light_dataclass
class Pause:
    seconds: float
    reason: str | None = None


@light_dataclass
class GiveUp:
    reason: str


@light_dataclass
class Policy:
    backoff: float
    max_backoff: float
    max_wait: float = math.inf

    def decide(self, standing: Standing, retry: int, now: float) -> Pause | GiveUp:
        """What comes before the `retry`th retry."""
        error = standing.error
        if error and error.retryable is False:
            cause = f"{error.type} ({error.kind})" if error.kind else error.type
            return GiveUp(f"trying again cannot help with this {cause}")
        if standing.refusal:
            return GiveUp(standing.refusal)
        if standing.is_counted:
            # A random half to whole, so that many runs spread out.
            backoff = self._doubled(retry) * random.uniform(0.5, 1)
        else:
            # A run that gets on in each window has no cause to back off further.
            backoff = max(self._doubled(standing.stalled_attempts), _SHORTEST_AT_A_LIMIT)
        pause = Pause(backoff)
        if error and error.retry_at and error.retry_at - now > backoff:
            what = "the limit lifts" if error.kind == "rate_limit" else "it may be tried again"
            pause = Pause(error.retry_at - now, f"{what} at {clock_time(error.retry_at, now)}")
        if standing.waited + pause.seconds <= self.max_wait:
            return pause
        because = f"{pause.reason}, and " if pause.reason else ""
        so_far = f" on top of {format_duration(standing.waited)} so far" if standing.waited else ""
        wait = f"a wait of {format_duration(pause.seconds)}{so_far}"
        return GiveUp(f"{because}{wait} would pass the --max-wait of {format_duration(self.max_wait)}")

    def _doubled(self, number: int) -> float:
        doubled: float = self.backoff * 2.0 ** min(max(number - 1, 0), 64)
        return min(self.max_backoff, doubled)


def clock_time(moment: float, now: float) -> str:
    """In the local zone, with the date unless it is today's."""
    then = time.localtime(moment)
    return time.strftime("%H:%M:%S %Z" if then[:3] == time.localtime(now)[:3] else "%Y-%m-%d %H:%M:%S %Z", then)
