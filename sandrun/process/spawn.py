"""Runs one command under the guardian: feeds it, reads it, times it, and waits until its whole tree is gone."""

import asyncio
import errno
import json
import os
import resource
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sandrun.process import guardian
from sandrun.process.clocks import Clock, Clocks
from sandrun.process.pipes import LineBuffer, PipeReader, PipeWriter
from sandrun.process.shield import outlast_cancellation
from sandrun.text import to_bytes

Ending = int | Clock
"""The exit code (negative for a signal), or the clock that ran out first."""


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    cwd: Path
    env: Mapping[str, str]
    stdin: bytes = b""
    seconds_to_finish: float = 0
    """For a command that does harm if cut short: how long it may go on after the runner's death."""


class ProcessError(Exception):
    """The command could not be started, or was lost. The message follows the program's name."""


class Watcher:
    """Gets a command's output. An exception from `stdout` or `stderr` ends the command and is raised by `run`."""

    def stdout(self, chunk: bytes) -> None: ...

    def stderr(self, chunk: bytes) -> None: ...

    def ending(self) -> None:
        """The command is being ended: what it prints from now on is its reaction to that."""


class Spawner:
    """The runner's side of the guardian."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._keepers: set[socket.socket] = set()
        self._hurry = False
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._guardian = subprocess.Popen(
                [sys.executable, "-P", guardian.__file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        # A command takes several descriptors here. The guardian has started, so commands keep the user's limit.
        with suppress(OSError, ValueError):
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10_240)), hard))

    def hold(self, descriptor: int) -> None:
        """It stays open until every later command's tree is gone, however the runner ends."""
        socket.send_fds(self._requests, [guardian.HOLD], [descriptor])

    def close(self) -> None:
        self._requests.close()
        with suppress(subprocess.TimeoutExpired):
            self._guardian.wait(guardian.KILL_SECONDS)

    def skip_grace(self) -> None:
        self._hurry = True
        for control in self._keepers:
            self._order_end(control)

    def _order_end(self, control: socket.socket) -> None:
        with suppress(OSError):
            if self._hurry:
                control.send(guardian.KILL)
            else:
                control.send(guardian.END)

    async def run(self, command: Command, watcher: Watcher, clocks: Clocks) -> Ending:
        request = _request(command)
        watch = _Watch(command, watcher, clocks)
        with ExitStack() as cleanup:
            try:
                control = self._start_keeper(command, watch, cleanup)
                await asyncio.get_running_loop().sock_sendall(control, request)
            except OSError as error:
                raise ProcessError(f"could not be started: {error.strerror}") from None
            if not command.seconds_to_finish:
                self._keepers.add(control)
                cleanup.callback(self._keepers.discard, control)
            gone = asyncio.ensure_future(self._listen(control, watch))
            clocks.start(watch.end)
            try:
                await watch.over.wait()
            finally:
                clocks.stop()
                if not isinstance(watch.ending, int):
                    watcher.ending()
                    self._order_end(control)
                await outlast_cancellation(gone)
        return watch.outcome()

    def _start_keeper(self, command: Command, watch: "_Watch", cleanup: ExitStack) -> socket.socket:
        with ExitStack() as handed_over:
            control, theirs = socket.socketpair()
            cleanup.enter_context(control).setblocking(False)
            descriptors = [handed_over.enter_context(theirs).fileno()]
            stdin, feed = os.pipe()
            handed_over.callback(os.close, stdin)
            cleanup.callback(PipeWriter(feed, command.stdin).close)
            descriptors.append(stdin)
            for receive in (watch.watcher.stdout, watch.watcher.stderr):
                ours, stream = os.pipe()
                handed_over.callback(os.close, stream)
                cleanup.callback(PipeReader(ours, partial(watch.deliver, receive)).close)
                descriptors.append(stream)
            socket.send_fds(self._requests, [b"."], descriptors)
        return control

    async def _listen(self, control: socket.socket, watch: "_Watch") -> None:
        lines = LineBuffer()
        with suppress(ConnectionError):
            while chunk := await asyncio.get_running_loop().sock_recv(control, 4096):
                for line in lines.feed(chunk):
                    match json.loads(line):
                        case {"exit_code": exit_code}:
                            watch.end(exit_code)
                        case {"errno": number}:
                            watch.fail(ProcessError(_why_not_started(number, watch.command)))
                        case {"survivors": pids}:
                            self._warn(f"these processes could not be ended: {', '.join(map(str, pids))}")
        if not watch.over.is_set():
            watch.fail(ProcessError("was lost: the process that watched it was killed or could not start"))


class _Watch:
    """How one command ended. The first ending counts, but an error from the watcher beats it."""

    def __init__(self, command: Command, watcher: Watcher, clocks: Clocks) -> None:
        self.command, self.watcher, self._clocks = command, watcher, clocks
        self.over = asyncio.Event()
        self.ending: Ending | None = None
        self._error: Exception | None = None

    def deliver(self, receive: Callable[[bytes], None], chunk: bytes) -> None:
        self._clocks.note_output()
        try:
            receive(chunk)
        except Exception as error:
            self.fail(error)

    def end(self, ending: Ending) -> None:
        if not self.over.is_set():
            self.ending = ending
            self.over.set()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self.over.set()

    def outcome(self) -> Ending:
        if self._error:
            raise self._error
        assert self.ending is not None
        return self.ending


def _request(command: Command) -> bytes:
    # An inherited $PWD beats the real directory in some programs.
    env = {**command.env, "PWD": str(command.cwd)}
    named = [(f"argument {index}", item) for index, item in enumerate(command.argv)]
    for what, text in [*named, *((f"the variable {name}", value) for name, value in env.items())]:
        if "\0" in text:
            raise ProcessError(f"could not be started: {what} holds a NUL character; pass such data through `stdin`")
    argv, variables = list(map(_for_the_system, command.argv)), {n: _for_the_system(v) for n, v in env.items()}
    request = {"argv": argv, "cwd": str(command.cwd), "env": variables, "finish": min(command.seconds_to_finish, 3600)}
    return json.dumps(request).encode() + b"\n"


def _for_the_system(text: str) -> str:
    """Text that the locale cannot spell goes as UTF-8."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(to_bytes(text))
    return text


def _why_not_started(number: int, command: Command) -> str:
    if number == errno.E2BIG:
        reason = "an argument or variable is too long for the system (128 KiB on Linux); pass it through `stdin`"
    elif not command.cwd.is_dir():
        reason = f"its working directory {command.cwd} does not exist"
    elif number == errno.ENOENT and os.sep not in command.argv[0]:
        reason = "it is not on PATH"
    elif number == errno.ENOENT and (command.cwd / command.argv[0]).exists():
        reason = "the interpreter on its #! line does not exist, or that line ends in CRLF"
    else:
        reason = os.strerror(number)
    return f"could not be started: {reason}"
