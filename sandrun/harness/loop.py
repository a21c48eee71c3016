"""The loop of `sandrun retry`, and its sleep between two attempts.

It runs each attempt as a child process, and shares no code with the engine. The two are joined by a socket, the
lifeline. The child writes its run's id there, and stops if the socket closes, which it does however the harness dies.

A child that has made an attempt prints two lines of JSON: its result without the outputs, which the harness reads,
and then the whole result, which may be of any size and is only copied. A child that is refused prints only one.
"""

import fcntl
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile, TemporaryFile
from typing import IO, Any, Protocol

from sandrun.durations import format_duration
from sandrun.errors import ErrorInfo
from sandrun.harness.policy import GiveUp, Pause, Policy, Retries, RunProgress
from sandrun.limits import MIB, VALUE_BYTES
from sandrun.report.terminal import STDERR, OutputLost, can_draw, say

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

        `before` names what comes next, such as "retry 1 of 3". The wall clock is read every second, as a timer does not
        advance while the machine is suspended.
        """
        began = time.time()
        last_said = began
        has_drawn = False
        line = f"waiting {format_duration(pause.seconds)} before {before}"
        if pause.reason:
            line += f", as {pause.reason}"
        self.say(line)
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


_FAILED = 1


class Records(Protocol):
    """The loop's access to a run's record. Counts and waits are kept there, so they outlast the harness."""

    def progress_of(self, run_id: str, error: ErrorInfo | None) -> RunProgress: ...

    def record_wait(self, run_id: str, began: float, seconds: float) -> None: ...


@dataclass(eq=False, repr=False)
class Commands:
    """The user's arguments, for the `run` that is the first attempt and for each `resume` after it."""

    first: list[str]
    later: list[str]


@dataclass(eq=False, repr=False)
class LastAttempt:
    """How the harness's latest child process ended."""

    returncode: int
    """The child's exit code, or the negative number of the signal that ended it."""
    result: dict[str, Any] | None
    """The child's JSON result without the outputs, or None if it did not print a whole one."""


class SavedStdout:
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
    """Runs a workflow, and resumes it after each failure for as long as its policy says."""

    def __init__(self, policy: Policy, retries: Retries, sleeper: Sleeper, records: Records, keeps_json: bool) -> None:
        self._policy = policy
        self._retries = retries
        self._sleeper = sleeper
        self._records = records
        self._keeps_json = keeps_json
        self.printed = SavedStdout()
        """The last attempt's whole JSON result, if `keeps_json` is set."""
        self._commands = Commands([], [])
        self._keeps_stdin = False
        self._child: subprocess.Popen[bytes] | None = None
        our_end, childs_end = socket.socketpair()
        self._our_end = our_end.detach()
        self._childs_end = childs_end.detach()
        os.set_inheritable(self._childs_end, True)

    def keep_stdin(self) -> None:
        """Copies stdin to a file, so that every attempt can read it. A resume needs it if it holds a secret."""
        with TemporaryFile() as copy, open(0, "rb", closefd=False) as stdin:
            copy.write(stdin.read(VALUE_BYTES + 1))  # The attempt refuses what is past the limit.
            copy.seek(0)
            os.dup2(copy.fileno(), 0)
        self._keeps_stdin = True

    def begin(self, commands: Commands) -> None:
        """Starts the first attempt."""
        self._commands = commands
        self._start_attempt(["run", f"--planned-retries={self._retries.planned}"], commands.first)

    def run(self) -> LastAttempt:
        """Waits for the first attempt, and makes further ones until one does not fail or the policy gives up."""
        while True:
            last = self._await_attempt()
            if self._sleeper.received or last.returncode != _FAILED or not last.result:
                return last
            run_id = last.result["run_id"]
            if not run_id or not self._wait_to_retry(run_id, last.result["error"]):
                return last
            self._start_attempt(["resume", "--same-inputs"], [*self._commands.later, "--", run_id])
            if self._sleeper.received:  # The signal came while there was no child to pass it to.
                self.pass_on(self._sleeper.received)

    def _wait_to_retry(self, run_id: str, error_json: dict[str, Any] | None) -> bool:
        """Sleeps as long as the policy says, and returns whether to make another attempt."""
        error = ErrorInfo(**error_json) if error_json else None
        progress = self._records.progress_of(run_id, error)
        self._retries.count(progress)
        decision = self._decide(progress)
        if isinstance(decision, GiveUp):
            self._sleeper.give_up(decision.reason)
            return False
        if decision:
            began = time.time()
            seconds = self._sleeper.sleep(decision, self._describe_next(progress))
            self._records.record_wait(run_id, began, seconds)
        return not self._sleeper.received

    def _decide(self, progress: RunProgress) -> Pause | GiveUp | None:
        """Returns the pause or the reason to give up, or None to resume at once.

        None is for a resume that is sure to be refused, which then says why itself and exits with 2.
        """
        is_hopeless = progress.error is not None and progress.error.retryable is False
        if not is_hopeless:
            if self._retries.are_exceeded:
                return GiveUp(progress.refusal or "no retries are left")
            if progress.refusal:
                return None
        return self._policy.decide(progress, self._retries.number, time.time())

    def _describe_next(self, progress: RunProgress) -> str:
        if not progress.is_counted:
            return f"attempt {progress.attempt + 1}, which uses no retry"
        retry = f"retry {self._retries.number} of {self._retries.most}"
        if progress.is_outage:
            return f"{retry} in an outage with no known end"
        return retry

    def _start_attempt(self, command: list[str], users_arguments: list[str]) -> None:
        argv = [sys.executable, "-P", "-m", "sandrun", *command, "--json", f"--lifeline={self._childs_end}"]
        if self._retries.is_last:
            argv.append("--last-attempt")
        argv += users_arguments
        if self._keeps_stdin:
            os.lseek(0, 0, os.SEEK_SET)
        # It gets a session of its own, or Ctrl-C would reach it twice and make it skip its clean-up.
        self._child = subprocess.Popen(argv, stdout=subprocess.PIPE, close_fds=False, start_new_session=True)
        self._wake_if_we_die(self._child.pid)

    def _await_attempt(self) -> LastAttempt:
        assert self._child and self._child.stdout
        with self._child.stdout as stdout:
            result = self._read_result(stdout)
        returncode = self._child.wait()
        self._child = None
        return LastAttempt(returncode, result)

    def _read_result(self, stdout: IO[bytes]) -> dict[str, Any] | None:
        """Returns the result without its outputs, or None if the child ended before it had printed all."""
        self.printed = SavedStdout()
        first_line = stdout.readline()
        is_whole = False
        while chunk := stdout.read(MIB):
            is_whole = chunk.endswith(b"\n")
            if self._keeps_json:
                self.printed.add(chunk)
        try:
            result: dict[str, Any] = json.loads(first_line)
        except ValueError:
            return None
        if result["run_id"] is None:  # It was refused, so there is no second line.
            self.printed.add(first_line)
            return result
        if not is_whole:
            return None
        return result

    def follow_run_id(self, learn: Callable[[str], None]) -> None:
        """Calls `learn` with the run's id, on a thread of its own, as soon as an attempt has a record."""

        def follow() -> None:
            with open(self._our_end, closefd=False) as lines:
                for line in lines:
                    learn(line.strip())

        threading.Thread(target=follow, daemon=True).start()

    def pass_on(self, number: int) -> None:
        """Sends a signal to the attempt that is running."""
        child = self._child
        if child:
            child.send_signal(number)

    def wake_child(self) -> None:
        """Continues an attempt that was suspended without us, so that it can act on a signal."""
        child = self._child
        if sys.platform == "linux" and child:
            with suppress(ChildProcessError):
                if os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
                    child.send_signal(signal.SIGCONT)

    def _wake_if_we_die(self, pid: int) -> None:
        """Has Linux send SIGCONT to the child when the lifeline closes, which it could not notice while suspended."""
        if sys.platform == "linux":
            with suppress(OSError):
                fcntl.fcntl(self._childs_end, fcntl.F_SETOWN, pid)
                fcntl.fcntl(self._childs_end, fcntl.F_SETSIG, signal.SIGCONT)
                fcntl.fcntl(self._childs_end, fcntl.F_SETFL, os.O_ASYNC)
