"""Decides whether another attempt can help, and how long to wait for it. Nothing here does any I/O."""

import math
import random
import time
from dataclasses import dataclass

from sandrun.durations import format_duration
from sandrun.errors import ErrorInfo

_SHORTEST_PAUSE = 1.0
"""The least pause before an attempt that uses no retry, so that it uses up some of `max_wait` whatever the backoff."""
_OUTAGE_KINDS = ("rate_limit", "server", "network")
_RETRIES = 3
_RETRIES_IN_AN_OUTAGE = 5


@dataclass(eq=False, repr=False)
class RunProgress:
    """How far a run has got, after an attempt that did not succeed."""

    attempt: int
    error: ErrorInfo | None
    is_counted: bool = True
    """The attempt uses up a retry. One that ended at a limit with a known reset does not."""
    counted_attempts: int = 1
    stalled_attempts: int = 1
    """The number of attempts since the last one that finished new work, including that one."""
    waited: float = 0
    """The seconds that the run has spent in pauses so far."""
    refusal: str | None = None
    """The reason, if a resume is sure to be refused."""

    @property
    def is_outage(self) -> bool:
        """Tells whether the other end failed and named no time to come back, or a time that has already passed."""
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

    def count(self, progress: RunProgress) -> None:
        """Takes the retry, if any, that the next attempt needs."""
        if progress.stalled_attempts == 1:
            self._in_outage = 0  # The run got on, so the last outage is over.
        if progress.is_outage and self._counts_outages_apart:
            self._in_outage += 1
        elif progress.is_counted or progress.refusal:
            self._in_outage = 0
            self._ordinary += 1

    @property
    def number(self) -> int:
        """The number of the retry that was taken last."""
        return self._in_outage or self._ordinary

    @property
    def most(self) -> int:
        """The highest `number` that is allowed."""
        if self._in_outage:
            return _RETRIES_IN_AN_OUTAGE
        return self.planned

    @property
    def are_exceeded(self) -> bool:
        return self.number > self.most

    @property
    def is_last(self) -> bool:
        """Tells whether the next attempt may be the one that finds no retry left."""
        return self._ordinary == self.planned or self._in_outage == _RETRIES_IN_AN_OUTAGE


@dataclass(eq=False, repr=False)
class Pause:
    """The decision to wait and then try again."""

    seconds: float
    reason: str | None = None


@dataclass(eq=False, repr=False)
class GiveUp:
    """The decision to make no further attempt."""

    reason: str


@dataclass(eq=False, repr=False)
class Policy:
    """How long the pauses between attempts are. All values are in seconds."""

    backoff: float
    max_backoff: float
    max_wait: float = math.inf
    outage_backoff: float = 20

    def decide(self, progress: RunProgress, retry: int, now: float) -> Pause | GiveUp:
        """Returns the pause before retry number `retry`, or the reason for making none."""
        error = progress.error
        if error and error.retryable is False:
            cause = error.type
            if error.kind:
                cause += f" ({error.kind})"
            return GiveUp(f"trying again cannot help with this {cause}")
        if progress.refusal:
            return GiveUp(progress.refusal)
        pause = self._backoff(progress, retry)
        if error and error.retry_at and error.retry_at - now > pause.seconds:
            what = "the limit lifts" if error.kind == "rate_limit" else "it may be tried again"
            pause = Pause(error.retry_at - now, f"{what} at {clock_time(error.retry_at, now)}")
        if pause.seconds <= self.max_wait - progress.waited:
            return pause
        return GiveUp(self._why_too_long(pause, progress.waited))

    def _why_too_long(self, pause: Pause, waited: float) -> str:
        reason = f"a wait of {format_duration(pause.seconds)}"
        if pause.reason:
            reason = f"{pause.reason}, and {reason}"
        if waited:
            reason += f" on top of {format_duration(waited)} so far"
        return f"{reason} would pass the --max-wait of {format_duration(self.max_wait)}"

    def _backoff(self, progress: RunProgress, retry: int) -> Pause:
        """Returns the pause that doubling alone gives, before any time that the error names is considered."""
        if not progress.is_counted:
            # A run that makes progress between two limits has no cause to back off further.
            return Pause(max(self._doubled(self.backoff, progress.stalled_attempts), _SHORTEST_PAUSE))
        share = random.uniform(0.5, 1)  # The jitter spreads out runs that failed together.
        if not progress.is_outage:
            return Pause(share * self._doubled(self.backoff, retry))
        seconds = share * self._doubled(self.outage_backoff, min(retry, progress.stalled_attempts))
        # The outage may end at any time, so what is left of `max_wait` is worth one more attempt.
        left = self.max_wait - progress.waited
        if left >= _SHORTEST_PAUSE:
            seconds = min(seconds, left)
        return Pause(seconds)

    def _doubled(self, first: float, number: int) -> float:
        """Returns pause number `number` of a series that starts at `first` and doubles up to `max_backoff`."""
        doublings = min(max(number - 1, 0), 64)  # More could overflow.
        return min(self.max_backoff, first * 2.0**doublings)


def clock_time(moment: float, now: float) -> str:
    """Formats a time in the local zone, with the date unless that is today's."""
    then = time.localtime(moment)
    is_today = then[:3] == time.localtime(now)[:3]
    if is_today:
        return time.strftime("%H:%M:%S %Z", then)
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", then)
