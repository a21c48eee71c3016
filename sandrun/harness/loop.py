"""The outer retry loop. It runs `sandrun` as a child, and shares no code with the engine."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from tempfile import SpooledTemporaryFile, TemporaryFile
from typing import IO, Any, NoReturn, Protocol

from sandrun.errors import ErrorInfo
from sandrun.harness.forking import ForkedChild
from sandrun.harness.pausing import Sleeper
from sandrun.harness.policy import GiveUp, Pause, Policy, Retries, Standing
from sandrun.harness.skimming import skim_result
from sandrun.light_dataclasses import light_dataclass
from sandrun.limits import MIB, VALUE_BYTES
from sandrun.report.terminal import OutputLost

_FAILED = 1


class Records(Protocol):
    """What the loop needs of a run's record, which outlasts it."""

    def standing(self, run_id: str, error: ErrorInfo | None) -> Standing: ...

    def note_wait(self, run_id: str, began: float, seconds: float) -> None: ...


@light_dataclass
class Commands:
    """The user's arguments, for the `run` that is the first attempt and for each `resume` after it."""

    first: list[str]
    later: list[str]


@light_dataclass
class LastAttempt:
    returncode: int
    """Negative for a signal."""
    result: dict[str, Any] | None
    """Without the outputs."""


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
        self._policy, self._retries, self._keeps_json = policy, retries, keeps_json
        self._sleeper, self._records = sleeper, records
        self.printed = SavedStdout()
        self._commands = Commands([], [])
        self._keeps_stdin = False
        self._child: subprocess.Popen[bytes] | ForkedChild | None = None
        # The child watches this socket, whose other end closes however we die. It also names its run there.
        self._lifeline, self._kept_open = (end.detach() for end in socket.socketpair())
        os.set_inheritable(self._lifeline, True)

    def follow_run_id(self, learn: Callable[[str], None]) -> None:
        """Calls `learn`, on a thread of its own, as soon as an attempt has a record."""

        def follow() -> None:
            for line in open(self._kept_open, closefd=False):  # noqa: SIM115
                learn(line.strip())

        threading.Thread(target=follow, daemon=True).start()

    def wake_child(self) -> None:
        """If the attempt alone was suspended, it could not act on a signal."""
        if sys.platform == "linux" and (child := self._child):
            with suppress(ChildProcessError):
                if os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
                    child.send_signal(signal.SIGCONT)

    def pass_on(self, number: int) -> None:
        """Sends a signal to the attempt that is running."""
        if child := self._child:
            child.send_signal(number)

    def _wake_if_we_die(self, pid: int) -> None:
        """Has Linux send SIGCONT when the lifeline closes, which a stopped child could not notice."""
        if sys.platform == "linux":
            with suppress(OSError):
                fcntl.fcntl(self._lifeline, fcntl.F_SETOWN, pid)
                fcntl.fcntl(self._lifeline, fcntl.F_SETSIG, signal.SIGCONT)
                fcntl.fcntl(self._lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def keep_stdin(self) -> None:
        """Lets every attempt read all of it. The record will not do, as it lacks an input that holds a secret."""
        with TemporaryFile() as copy, open(0, "rb", closefd=False) as stdin:
            copy.write(stdin.read(VALUE_BYTES + 1))  # The attempt refuses what is past the limit.
            copy.seek(0)
            os.dup2(copy.fileno(), 0)
        self._keeps_stdin = True

    def begin(self, commands: Commands, sandrun: Callable[[list[str]], NoReturn]) -> None:
        """Starts the first attempt. It is forked to call `sandrun`, which saves it a second start-up."""
        self._commands = commands

        def attempt() -> NoReturn:
            os.close(self._kept_open)
            sandrun(["run", f"--planned-retries={self._retries.planned}", *self._own_flags(), *commands.first])

        self._child = ForkedChild(attempt)
        self._wake_if_we_die(self._child.pid)

    def run(self) -> LastAttempt:
        while True:
            last = self._await_attempt()
            if self._sleeper.received or last.returncode != _FAILED or not (last.result and last.result["run_id"]):
                return last
            target = last.result["run_id"]
            standing = self._records.standing(target, last.result["error"] and ErrorInfo(**last.result["error"]))
            self._retries.count(standing)
            outcome = self._decide(standing)
            if isinstance(outcome, GiveUp):
                self._sleeper.give_up(outcome.reason)
                return last
            if outcome:
                began = time.time()
                self._records.note_wait(target, began, self._sleeper.sleep(outcome, self._name_next(standing)))
            if self._sleeper.received:
                return last
            if self._keeps_stdin:
                os.lseek(0, 0, os.SEEK_SET)
            arguments = ["resume", "--same-inputs", *self._own_flags(), *self._commands.later, "--", target]
            argv = [sys.executable, "-P", "-m", "sandrun", *arguments]
            # In a session of its own, or Ctrl-C would reach it twice and make it skip its clean-up.
            self._child = subprocess.Popen(argv, stdout=subprocess.PIPE, close_fds=False, start_new_session=True)
            self._wake_if_we_die(self._child.pid)
            if self._sleeper.received:
                self._child.send_signal(self._sleeper.received)

    def _decide(self, standing: Standing) -> Pause | GiveUp | None:
        """None is to go on at once: a resume that is sure to be refused says so itself, and exits 2."""
        is_hopeless = standing.error is not None and standing.error.retryable is False
        if not is_hopeless:
            if self._retries.are_exceeded:
                return GiveUp(standing.refusal or "no retries are left")
            if standing.refusal:
                return None
        return self._policy.decide(standing, self._retries.number, time.time())

    def _name_next(self, standing: Standing) -> str:
        if not standing.is_counted:
            return f"attempt {standing.attempt + 1}, which uses no retry"
        retry = f"retry {self._retries.number} of {self._retries.most}"
        if standing.is_outage:
            return f"{retry} in an outage with no known end"
        return retry

    def _own_flags(self) -> list[str]:
        last = ["--last-attempt"] if self._retries.is_last else []
        return ["--json", f"--lifeline={self._lifeline}", *last]

    def _await_attempt(self) -> LastAttempt:
        assert self._child and self._child.stdout
        with self._child.stdout as stdout:
            result = skim_result(self._read(stdout.fileno()))
        returncode, self._child = self._child.wait(), None
        return LastAttempt(returncode, result)

    def _read(self, stdout: int) -> Iterator[bytes]:
        self.printed = SavedStdout()
        while chunk := os.read(stdout, 64 * 1024):
            if self._keeps_json:
                self.printed.add(chunk)
            yield chunk
