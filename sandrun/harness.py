"""The outer retry loop. It runs `sandrun` as a child and knows only the exit code and the JSON result."""

import json
import os
import random
import select
import signal
import subprocess
import sys
import time
from types import FrameType
from typing import Any

from sandrun.durations import format_duration
from sandrun.frozen import frozen
from sandrun.report.terminal import say
from sandrun.signals import ending_signals

_FAILED = 1


@frozen
class Policy:
    max_retries: int
    backoff: float
    max_backoff: float

    def wait_before(self, retry: int, retry_after: float | None) -> float:
        """Doubles up to the cap, then takes a random half to whole of that, so that many runs spread out."""
        ceiling: float = min(self.max_backoff, self.backoff * 2.0 ** min(retry - 1, 64))
        return max(ceiling * random.uniform(0.5, 1), retry_after or 0)


@frozen
class LastAttempt:
    returncode: int
    """Negative for a signal."""
    result: dict[str, Any] | None


class Harness:
    def __init__(self, policy: Policy, quiet: bool) -> None:
        self._policy, self._quiet = policy, quiet
        self._child: subprocess.Popen[bytes] | None = None
        self._received: int | None = None
        # The child watches this pipe, whose other end closes however we die.
        self._lifeline, self._kept_open = os.pipe()
        os.set_inheritable(self._lifeline, True)
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        for number in ending_signals():
            signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, _: FrameType | None) -> None:
        self._received = self._received or number
        if self._child:
            self._child.send_signal(number)

    def run(self, file: str, flags: list[str], resume: bool) -> LastAttempt:
        command, target = ["run", *(["--resume"] if resume else [])], file
        retries = 0
        while True:
            is_last = retries == self._policy.max_retries
            last = self._attempt([*command, *flags, *(["--last-attempt"] if is_last else []), "--", target])
            if self._received or last.returncode != _FAILED or not (last.result and last.result["run_id"]):
                break
            error = last.result["error"] or {}
            if error.get("retryable") is False or is_last:
                reason = "no retries are left" if is_last else f"trying again cannot help with this {error['type']}"
                self._say(f"giving up, as {reason}")
                break
            retries += 1
            wait = self._policy.wait_before(retries, error.get("retry_after"))
            self._say(f"waiting {format_duration(wait)} before retry {retries} of {self._policy.max_retries}")
            self._sleep(wait)
            if self._received:
                break
            command, target = ["resume", "--same-inputs"], last.result["run_id"]
        return LastAttempt(-self._received, last.result) if self._received else last

    def _attempt(self, arguments: list[str]) -> LastAttempt:
        command, *rest = arguments
        argv = [sys.executable, "-P", "-m", "sandrun", command, "--json", f"--lifeline={self._lifeline}", *rest]
        # In a session of its own, or Ctrl-C would reach it twice and make it skip its clean-up.
        with subprocess.Popen(argv, stdout=subprocess.PIPE, close_fds=False, start_new_session=True) as child:
            self._child = child
            if self._received:
                child.send_signal(self._received)
            printed, _ = child.communicate()
        self._child = None
        try:
            return LastAttempt(child.returncode, json.loads(printed))
        except ValueError:
            return LastAttempt(child.returncode, None)

    def _sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._received and (left := deadline - time.monotonic()) > 0:
            select.select([self._signals], [], [], min(left, 3600))

    def _say(self, message: str) -> None:
        if not self._quiet:
            say(f"sandrun retry: {message}", "yellow")
