"""Whether another attempt can help, and how long to wait for it. No I/O."""

import math
import random
import time

from sandrun.durations import format_duration
from sandrun.errors import ErrorInfo
from sandrun.light_dataclasses import light_dataclass

_SHORTEST_AT_A_LIMIT = 1.0
"""An attempt that uses no retry must use up some of `max_wait`, whatever the backoff."""
_OUTAGE_KINDS = ("rate_limit", "server", "network")
_RETRIES = 3
_RETRIES_IN_AN_OUTAGE = 5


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

    @property
    def is_outage(self) -> bool:
        """Whether the other end failed and named no time to come back, or a time that has already passed."""
        return self.is_counted and self.error is not None and self.error.kind in _OUTAGE_KINDS


class Retries:
    """Counts the retries that one `sandrun retry` makes.

    A number that the user gave caps them all. Without one, each outage has retries of its own: it takes minutes to
    pass, and neither an earlier outage nor a flaky test says anything about how long it will last.
    """

    def __init__(self, max_retries: int | None) -> None:
        self._counts_outages_apart = max_retries is None
        self.planned = _RETRIES if max_retries is None else max_retries
        self._ordinary = 0
        self._in_outage = 0

    def count(self, standing: Standing) -> None:
        """Takes the retry, if any, that the next attempt needs."""
        if standing.stalled_attempts == 1:
            self._in_outage = 0  # The run got on, so the last outage is over.
        if standing.is_outage and self._counts_outages_apart:
            self._in_outage += 1
        elif standing.is_counted or standing.refusal:
            self._in_outage = 0
            self._ordinary += 1

    @property
    def number(self) -> int:
        """The number of the retry that was taken last."""
        return self._in_outage or self._ordinary

    @property
    def most(self) -> int:
        return _RETRIES_IN_AN_OUTAGE if self._in_outage else self.planned

    @property
    def are_exceeded(self) -> bool:
        return self.number > self.most

    @property
    def is_last(self) -> bool:
        """Whether the next attempt may be the one that finds no retry left."""
        return self._ordinary == self.planned or self._in_outage == _RETRIES_IN_AN_OUTAGE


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
    outage_backoff: float = 20

    def decide(self, standing: Standing, retry: int, now: float) -> Pause | GiveUp:
        """What comes before the `retry`th retry."""
        error = standing.error
        if error and error.retryable is False:
            cause = f"{error.type} ({error.kind})" if error.kind else error.type
            return GiveUp(f"trying again cannot help with this {cause}")
        if standing.refusal:
            return GiveUp(standing.refusal)
        pause = self._backoff(standing, retry)
        if error and error.retry_at and error.retry_at - now > pause.seconds:
            what = "the limit lifts" if error.kind == "rate_limit" else "it may be tried again"
            pause = Pause(error.retry_at - now, f"{what} at {clock_time(error.retry_at, now)}")
        if pause.seconds <= self.max_wait - standing.waited:
            return pause
        because = f"{pause.reason}, and " if pause.reason else ""
        so_far = f" on top of {format_duration(standing.waited)} so far" if standing.waited else ""
        wait = f"a wait of {format_duration(pause.seconds)}{so_far}"
        return GiveUp(f"{because}{wait} would pass the --max-wait of {format_duration(self.max_wait)}")

    def _backoff(self, standing: Standing, retry: int) -> Pause:
        if not standing.is_counted:
            # A run that gets on in each window has no cause to back off further.
            return Pause(max(self._doubled(self.backoff, standing.stalled_attempts), _SHORTEST_AT_A_LIMIT))
        share = random.uniform(0.5, 1)  # Many runs then spread out.
        if not standing.is_outage:
            return Pause(share * self._doubled(self.backoff, retry))
        seconds = share * self._doubled(self.outage_backoff, min(retry, standing.stalled_attempts))
        # The outage may end at any time, so what is left of `max_wait` is worth one more attempt.
        left = self.max_wait - standing.waited
        if left >= _SHORTEST_AT_A_LIMIT:
            seconds = min(seconds, left)
        return Pause(seconds)

    def _doubled(self, first: float, number: int) -> float:
        doubled: float = first * 2.0 ** min(max(number - 1, 0), 64)
        return min(self.max_backoff, doubled)


def clock_time(moment: float, now: float) -> str:
    """In the local zone, with the date unless it is today's."""
    then = time.localtime(moment)
    return time.strftime("%H:%M:%S %Z" if then[:3] == time.localtime(now)[:3] else "%Y-%m-%d %H:%M:%S %Z", then)
