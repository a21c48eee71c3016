"""The circuit breaker, which stops calls to a provider that keeps failing.

It opens after five failures in a row, or at once for a limit with a known reset. While it is open, one call a minute
goes through as a probe, and the first success closes it.

Each failing provider and model has a file, with an entry for each account. A provider that works has no file, so a
call costs three failed `open`s. The breaker only saves calls: whatever goes wrong with its files, the call goes ahead.
"""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

from sandrun.breaker import FOLDER, exclusively, read_json, write_json
from sandrun.breaker.account import Account
from sandrun.durations import format_duration
from sandrun.errors import BREAKER_REFUSAL, BreakerError, ErrorInfo, Fault, FaultKind
from sandrun.text import digest

FAILURES_TO_OPEN = 5
PROBE_SECONDS = 60
_OUTAGE_KINDS = ("rate_limit", "server", "network")
_FORGOTTEN_SECONDS = 3600
_CLOCK_SKEW_SECONDS = 5
_LOCK_SECONDS = 1
_LARGEST_NUMBER = 1e11
_CAUSE_CHARACTERS = 300


@dataclass(eq=False, repr=False)
class Outage:
    """One account's failures since its last success. The times are seconds since the epoch."""

    title: str
    """The provider and the model, as they are shown to people."""
    kind: FaultKind
    cause: str
    failures: int
    last_failure: float
    next_probe: float
    reset: float | None
    """The time at which the provider said that its limit would lift."""

    @property
    def is_open(self) -> bool:
        return self.reset is not None or self.failures >= FAILURES_TO_OPEN

    def is_valid(self) -> bool:
        """Checks an entry that was read from a file. A value of the wrong type raises TypeError."""
        numbers = (self.failures, self.last_failure, self.next_probe, self.reset or 0)
        has_numbers = all(0 <= number < _LARGEST_NUMBER for number in numbers)
        has_texts = isinstance(self.title + self.cause, str)
        return has_numbers and has_texts and self.kind in _OUTAGE_KINDS

    def is_current(self, now: float) -> bool:
        """Returns whether the outage still counts: until its known reset, or else for an hour after a failure."""
        if self.reset is not None:
            return now < self.reset
        return abs(now - self.last_failure) < _FORGOTTEN_SECONDS

    def refuses(self, now: float) -> bool:
        # A probe that is more than a minute away means that the clock was set back, so that probe is due.
        return self.is_open and 0 < self.next_probe - now <= PROBE_SECONDS + _CLOCK_SKEW_SECONDS

    def describe(self, now: float) -> str:
        if self.reset is not None:
            at = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(self.reset))
            return f"its limit resets at {at}, in {_in_whole_seconds(self.reset - now)}"
        probe = "with the next call"
        if self.refuses(now):
            probe = f"in {_in_whole_seconds(self.next_probe - now)}"
        return f"{self.failures} calls in a row failed ({self.kind}); the next probe is {probe}"


class Breaker:
    """The breaker of one provider, model and account."""

    def __init__(self, home: Path, provider: str, model: str, account: Account, mask: Callable[[str], str]) -> None:
        self._file = _file_of(home, provider, model)
        self._title = f"{provider} ({model})" if model else provider
        self._account = account
        self._mask = mask

    @property
    def key(self) -> tuple[Path, bytes]:
        """A value that is equal for the calls that share this breaker."""
        return self._file, self._account.identity

    def check(self) -> bool:
        """Returns whether a call would be a probe, or raises BreakerError if it would be refused."""
        salt, outages = _read_outages(self._file)
        if not any(each.is_open for each in outages.values()):
            return False
        outage = outages.get(self._account.tag(salt))
        self._raise_if_refused(outage)
        return outage is not None and outage.is_open

    def admit(self) -> bool:
        """Does what `check` does, and takes this minute's probe if the call is one.

        Taking the probe only moves the time of the next one. It holds no lock, so a prober may safely be killed.
        """
        if not self.check():
            return False
        with suppress(OSError), self._editing() as (outages, tag):
            outage = outages.get(tag)
            self._raise_if_refused(outage)
            if outage and outage.is_open:
                outage.next_probe = time.time() + PROBE_SECONDS
                return True
        return False

    def return_probe(self) -> None:
        """Makes a probe that was cancelled due again. Another open breaker could otherwise cancel it every minute."""
        with suppress(OSError), self._editing() as (outages, tag):
            if tag in outages:
                outages[tag].next_probe = time.time()

    def record_success(self) -> None:
        salt, outages = _read_outages(self._file)
        if outages and self._account.tag(salt) in outages:
            with suppress(OSError), self._editing() as (outages, tag):
                outages.pop(tag, None)

    def record_failure(self, error: ErrorInfo) -> None:
        if error.kind is None:
            return
        if error.kind not in _OUTAGE_KINDS:
            self.record_success()  # The provider answers, and the breaker must not hide what it says.
            return
        cause = self._mask(error.cause)
        cause = " ".join(cause.split())[:_CAUSE_CHARACTERS]
        with suppress(OSError), self._editing() as (outages, tag):
            now = time.time()
            latest = Outage(
                title=self._mask(self._title),
                kind=error.kind,
                cause=cause,
                failures=1,
                last_failure=now,
                next_probe=now + PROBE_SECONDS,
                reset=None,
            )
            if error.retry_at and error.retry_at > now:
                latest.reset = error.retry_at
            outages[tag] = _combine(outages.get(tag), latest)

    def _raise_if_refused(self, outage: Outage | None) -> None:
        now = time.time()
        if outage and outage.refuses(now):
            facts = Fault(outage.kind, outage.reset or outage.next_probe).facts()
            facts["hint"] = "`sandrun retry` and `sandrun wait` wait for the breaker; --no-breaker calls all the same"
            message = f"{BREAKER_REFUSAL}{self._title} is open, so it was not called (--no-breaker passes it)"
            raise BreakerError(f"{message}: {outage.describe(now)}", reported=outage.cause, **facts)

    @contextmanager
    def _editing(self) -> Iterator[tuple[dict[str, Outage], str]]:
        """Yields the file's outages and this account's tag under the lock, and saves the outages afterwards."""
        salt, _ = _read_outages(self._file)
        salt = salt or os.urandom(16).hex()
        self._account.tag(salt)  # The tag is slow and cached, so it is worked out before other runs have to wait.
        with exclusively(self._file.parent, _LOCK_SECONDS):
            stored_salt, outages = _read_outages(self._file)
            salt = stored_salt or salt
            yield outages, self._account.tag(salt)
            if outages:
                accounts = {tag: asdict(outage) for tag, outage in outages.items()}
                write_json(self._file, {"salt": salt, "accounts": accounts})
            else:
                self._file.unlink(missing_ok=True)


def open_breakers(home: Path) -> list[Outage]:
    """Returns the outages that hold calls back, for `doctor`."""
    found: list[Outage] = []
    with suppress(OSError):
        for file in sorted((home / FOLDER / "breakers").glob("*.json")):
            _, outages = _read_outages(file)
            found += [outage for outage in outages.values() if outage.is_open]
    return found


@cache
def _file_of(home: Path, provider: str, model: str) -> Path:
    return home / FOLDER / "breakers" / f"{digest(provider, model)}.json"


def _combine(earlier: Outage | None, latest: Outage) -> Outage:
    """Adds the latest failure to an account's earlier ones."""
    if earlier is None:
        return latest
    failures = earlier.failures + 1
    if earlier.reset and not latest.reset:  # A probe that fails does not make the known reset untrue.
        return replace(earlier, failures=failures, last_failure=latest.last_failure)
    if earlier.is_open:
        return replace(latest, failures=failures, next_probe=earlier.next_probe)
    return replace(latest, failures=failures)


def _read_outages(file: Path) -> tuple[str, dict[str, Outage]]:
    """Returns the file's salt, and its current outages by account tag. A damaged file has neither."""
    state = read_json(file)
    if state:
        with suppress(TypeError, KeyError, AttributeError):
            now = time.time()
            stored = {tag: Outage(**entry) for tag, entry in state["accounts"].items()}
            current = {tag: each for tag, each in stored.items() if each.is_valid() and each.is_current(now)}
            return str(state["salt"]), current
    return "", {}


def _in_whole_seconds(seconds: float) -> str:
    return format_duration(math.ceil(seconds))
