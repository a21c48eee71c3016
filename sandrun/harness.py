"""The outer retry loop. It runs `sandrun` as a child and knows only the exit code and the JSON result."""

import fcntl
import os
import random
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from types import FrameType
from typing import IO, Any

from sandrun.durations import format_duration
from sandrun.frozen import frozen
from sandrun.limits import MIB
from sandrun.outlets import OUTLETS
from sandrun.report.terminal import OutputLost, never_waiting, say
from sandrun.signals import ending_signals
from sandrun.skimming import skim_result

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
    """Without the outputs."""


class Printed:
    """A copy of an attempt's stdout, in a temporary file if it is large."""

    def __init__(self) -> None:
        self._file: IO[bytes] = SpooledTemporaryFile(MIB)  # noqa: SIM115
        self._error: OSError | None = None

    def add(self, chunk: bytes) -> None:
        try:
            self._file.write(chunk)
            self._file.flush()
        except OSError as error:
            self._error = error

    def chunks(self) -> Iterator[bytes]:
        if self._error:
            raise OutputLost(f"the result cannot be kept in a temporary file: {self._error.strerror}")
        self._file.seek(0)
        return iter(lambda: self._file.read(MIB), b"")


class Harness:
    def __init__(self, policy: Policy, quiet: bool, keeps_json: bool) -> None:
        self._policy, self._quiet, self._keeps_json = policy, quiet, keeps_json
        self.printed = Printed()
        self._child: subprocess.Popen[bytes] | None = None
        self._received: int | None = None
        # The child watches this pipe, whose other end closes however we die.
        self._lifeline, self._kept_open = os.pipe()
        os.set_inheritable(self._lifeline, True)
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)

    def _pass_on(self, number: int, _: FrameType | None) -> None:
        self._received = self._received or number
        OUTLETS.note_interruption()
        if self._child:
            self._child.send_signal(number)

    def _suspend(self, *_: object) -> None:
        """Ctrl-Z does not reach the child's session, where SIGTSTP would be ignored as well."""
        if child := self._child:
            self._wake_if_we_die(child.pid)
            child.send_signal(signal.SIGSTOP)
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self._suspend)
        if child:
            child.send_signal(signal.SIGCONT)

    def _wake_if_we_die(self, pid: int) -> None:
        """Has Linux send SIGCONT when the lifeline closes, which a stopped child could not notice."""
        if sys.platform == "linux":
            with suppress(OSError):
                fcntl.fcntl(self._lifeline, fcntl.F_SETOWN, pid)
                fcntl.fcntl(self._lifeline, fcntl.F_SETSIG, signal.SIGCONT)
                fcntl.fcntl(self._lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def run(self, file: str, flags: list[str], resume: bool) -> LastAttempt:
        caught = ending_signals()
        for number in caught:
            signal.signal(number, self._pass_on)
        if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            signal.signal(signal.SIGTSTP, self._suspend)
        with never_waiting():
            last = self._retry(file, flags, resume)
        for number in caught:
            signal.signal(number, signal.SIG_DFL)
        return LastAttempt(-self._received, last.result) if self._received else last

    def _retry(self, file: str, flags: list[str], resume: bool) -> LastAttempt:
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
        return last

    def _attempt(self, arguments: list[str]) -> LastAttempt:
        command, *rest = arguments
        argv = [sys.executable, "-P", "-m", "sandrun", command, "--json", f"--lifeline={self._lifeline}", *rest]
        # In a session of its own, or Ctrl-C would reach it twice and make it skip its clean-up.
        with subprocess.Popen(argv, stdout=subprocess.PIPE, close_fds=False, start_new_session=True) as child:
            self._child = child
            if self._received:
                child.send_signal(self._received)
            assert child.stdout
            result = skim_result(self._read(child.stdout.fileno()))
        self._child = None
        return LastAttempt(child.returncode, result)

    def _read(self, stdout: int) -> Iterator[bytes]:
        self.printed = Printed()
        while chunk := os.read(stdout, 64 * 1024):
            if self._keeps_json:
                self.printed.add(chunk)
            yield chunk

    def _sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._received and (left := deadline - time.monotonic()) > 0:
            if select.select([self._signals], [], [], min(left, 3600))[0]:
                os.read(self._signals, 4096)

    def _say(self, message: str) -> None:
        if not self._quiet:
            say(f"sandrun retry: {message}", "yellow")
