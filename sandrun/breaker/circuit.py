"""The circuit breaker: a file for each provider and model that is failing, with an entry for each account.

A provider that works has no file, so a call costs three failed `open`s. The breaker only saves calls: whatever goes
wrong with its files, the call goes ahead.
"""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

from sandrun.breaker.account import Account
from sandrun.breaker.refusals import BREAKER_REFUSAL
from sandrun.breaker.shared_files import FOLDER, exclusively, read_json, write_json
from sandrun.durations import format_duration
from sandrun.errors import BreakerError, ErrorInfo, Fault, FaultKind
from sandrun.light_dataclasses import mutable_dataclass
from sandrun.text import digest

FAILURES_TO_OPEN = 5
PROBE_SECONDS = 60
_OUTAGES = ("rate_limit", "server", "network")
_FORGOTTEN_SECONDS = 3600
_CLOCK_SKEW_SECONDS = 5
_LOCK_SECONDS = 1


@mutable_dataclass
class Outage:
    """One account's failures since its last success."""

    title: str
    """The provider and model, for people."""
    kind: FaultKind
    cause: str
    failures: int
    last_failure: float
    next_probe: float
    reset: float | None

    @property
    def is_open(self) -> bool:
        return self.reset is not None or self.failures >= FAILURES_TO_OPEN

    def is_current(self, now: float) -> bool:
        """Raises TypeError for a damaged entry."""
        times = self.failures, self.last_failure, self.next_probe, self.reset or 0
        is_sound = all(0 <= each < 1e11 for each in times) and isinstance(self.title + self.cause, str)
        lasts = abs(now - self.last_failure) < _FORGOTTEN_SECONDS if self.reset is None else now < self.reset
        return is_sound and self.kind in _OUTAGES and lasts

    def refuses(self, now: float) -> bool:
        """A probe that is more than a minute off means that the clock was set back, so it is due."""
        return self.is_open and 0 < self.next_probe - now <= PROBE_SECONDS + _CLOCK_SKEW_SECONDS

    def describe(self, now: float) -> str:
        probe = f"in {_whole(self.next_probe - now)}" if self.refuses(now) else "with the next call"
        if self.reset is None:
            return f"{self.failures} calls in a row failed ({self.kind}); the next probe is {probe}"
        at = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(self.reset))
        return f"its limit resets at {at}, in {_whole(self.reset - now)}"


def _whole(seconds: float) -> str:
    return format_duration(math.ceil(seconds))


def _read(file: Path) -> tuple[str, dict[str, Outage]]:
    """The salt, and the outages by account."""
    if state := read_json(file):
        with suppress(TypeError, KeyError, AttributeError):
            outages, now = {tag: Outage(**each) for tag, each in state["accounts"].items()}, time.time()
            return str(state["salt"]), {tag: each for tag, each in outages.items() if each.is_current(now)}
    return "", {}


def open_breakers(home: Path) -> list[Outage]:
    with suppress(OSError):
        files = sorted((home / FOLDER / "breakers").glob("*.json"))
        return [outage for file in files for outage in _read(file)[1].values() if outage.is_open]
    return []


class Breaker:
    def __init__(self, home: Path, provider: str, model: str, account: Account, mask: Callable[[str], str]) -> None:
        self._file = home / FOLDER / "breakers" / f"{digest(provider, model)}.json"
        self._title, self._account, self._mask = f"{provider} ({model})" if model else provider, account, mask

    @property
    def key(self) -> tuple[Path, bytes]:
        """The same for calls that share a breaker."""
        return self._file, self._account.identity

    def check(self) -> bool:
        """Raises BreakerError, or says whether a call would be a probe."""
        salt, outages = _read(self._file)
        if not any(each.is_open for each in outages.values()):
            return False
        outage = outages.get(self._account.tag(salt))
        self._raise_if_refused(outage)
        return outage is not None and outage.is_open

    def admit(self) -> bool:
        """Like `check`, but takes this minute's probe. It is a time and no lock, so a killed prober holds nothing."""
        if self.check():
            with suppress(OSError), self._changing() as (outages, tag):
                self._raise_if_refused(outage := outages.get(tag))
                if outage and outage.is_open:
                    outage.next_probe = time.time() + PROBE_SECONDS
                    return True
        return False

    def return_probe(self) -> None:
        """It was cut off with no verdict, perhaps by another breaker, which could happen to it every minute."""
        with suppress(OSError), self._changing() as (outages, tag):
            if tag in outages:
                outages[tag].next_probe = time.time()

    def note_success(self) -> None:
        salt, outages = _read(self._file)
        if outages and self._account.tag(salt) in outages:
            with suppress(OSError), self._changing() as (outages, tag):
                outages.pop(tag, None)

    def note_failure(self, error: ErrorInfo) -> None:
        if error.kind is None:
            return
        if error.kind not in _OUTAGES:
            self.note_success()  # The provider answers, and the breaker must not hide what it says.
            return
        cause = " ".join(self._mask(error.reported or error.detail or error.message).split())[:300]
        with suppress(OSError), self._changing() as (outages, tag):
            now, before = time.time(), outages.get(tag)
            reset = error.retry_at if error.retry_at and error.retry_at > now else None
            outage = Outage(self._mask(self._title), error.kind, cause, 1, now, now + PROBE_SECONDS, reset)
            if before and before.reset and not reset:
                outage = replace(before, last_failure=now)
            elif before and before.is_open:
                outage.next_probe = before.next_probe
            outage.failures = before.failures + 1 if before else 1
            outages[tag] = outage

    def _raise_if_refused(self, outage: Outage | None) -> None:
        if outage and outage.refuses(now := time.time()):
            facts = Fault(outage.kind, outage.reset or outage.next_probe).facts()
            facts["hint"] = "`sandrun retry` and `sandrun wait` wait for the breaker; --no-breaker calls all the same"
            message = f"{BREAKER_REFUSAL}{self._title} is open, so it was not called (--no-breaker passes it)"
            raise BreakerError(f"{message}: {outage.describe(now)}", reported=outage.cause, **facts)

    @contextmanager
    def _changing(self) -> Iterator[tuple[dict[str, Outage], str]]:
        """Yields the outages to change, and this account's tag."""
        salt = _read(self._file)[0] or os.urandom(16).hex()
        self._account.tag(salt)  # It is slow and cached, so it is worked out before the others have to wait.
        with exclusively(self._file.parent, _LOCK_SECONDS):
            stored_salt, outages = _read(self._file)
            salt = stored_salt or salt
            yield outages, self._account.tag(salt)
            if outages:
                write_json(self._file, {"salt": salt, "accounts": {tag: asdict(each) for tag, each in outages.items()}})
            else:
                self._file.unlink(missing_ok=True)
