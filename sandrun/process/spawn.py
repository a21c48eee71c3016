"""Runs one command under the guardian: feeds it, reads it, times it, and waits until its whole tree is gone."""

import asyncio
import errno
import marshal
import os
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from sandrun.process import protocol
from sandrun.process.clocks import Clock, Clocks
from sandrun.process.keepers import Keepers
from sandrun.process.loop import outlast_cancellation
from sandrun.process.marks import end_marked, mark_of_command, marks_of_run
from sandrun.process.pipes import LineBuffer, PipeReader, PipeWriter
from sandrun.text import to_bytes

_TAIL_BYTES = 4096
_REASON_CHARACTERS = 4000
_MOST_SECONDS_TO_FINISH = 3600

Ending = int | Clock
"""The exit code (negative for a signal), or the clock that ran out first."""


class Delegation(NamedTuple):
    """Work that a command only hands to a container engine. It is not below the keeper, and outlives the command."""

    folder: Path
    """The keeper makes it, with the files `script` and `status`. The work puts a word or its exit code in `status`."""
    script: bytes
    terminate: list[str]
    """The command that asks the work to end."""
    remove: list[str]
    """The command that ends it at once, and removes what is left."""
    removes_itself: bool
    """Whether nothing is left after a client that exits 0."""
    failure: Callable[[str, str], Exception]
    """Makes the error for work that gave no exit code, from its status and the end of stderr."""


@dataclass(eq=False, repr=False)
class Command:
    """A program to run, and what must go on around it."""

    argv: Sequence[str]
    cwd: Path
    env: Mapping[str, str]
    stdin: bytes = b""
    seconds_to_finish: float = 0
    """How long it may go on after the runner's death, if it would do harm to cut it short."""
    terminal: int | None = None
    """A pseudo-terminal of its own, in place of all three pipes. It is not yet its controlling terminal."""
    beside: Callable[[], AbstractAsyncContextManager[None]] | None = None
    """What the runner serves from before the command starts until its tree is gone, such as a sandbox's proxy."""
    delegation: Delegation | None = None
    companions: tuple[tuple[str, str, tuple[Any, ...]], ...] = ()
    """The module, class and arguments of each `Companion` that its keeper is to make."""

    def beside_also(self, outer: Callable[[], AbstractAsyncContextManager[None]]) -> "Command":
        """The same command, with one more thing to serve beside it."""
        inner = self.beside or nullcontext

        @asynccontextmanager
        async def both() -> AsyncIterator[None]:
            async with outer(), inner():
                yield

        return replace(self, beside=both)

    def accompanied_by(self, kind: type[protocol.Companion], *arguments: Any) -> "Command":
        """The same command with one more companion, whose arguments must be plain values that can be sent."""
        return replace(self, companions=(*self.companions, (kind.__module__, kind.__name__, arguments)))


@cache
def inherited() -> Mapping[str, str]:
    """The variables that sandrun was started with. `os.environ` would decode them anew for each command."""
    return dict(os.environ)


class ProcessError(Exception):
    """The command could not be started, or was lost. The message follows the program's name."""


class Watcher:
    """Gets a command's output. An exception from `stdout` or `stderr` ends the command and is raised by `run`."""

    def stdout(self, chunk: bytes) -> None: ...

    def stderr(self, chunk: bytes) -> None: ...

    def ending(self) -> None:
        """The command is being ended: what it prints from now on is its reaction to that."""


class Spawner:
    """Runs commands. Making a spawner starts the guardian, and closing the spawner ends it."""

    def __init__(self) -> None:
        self.warn: Callable[[str], None] = lambda _: None
        self._keepers = Keepers()
        self._stoppable: set[socket.socket] = set()
        self._ending_order = protocol.END
        self._marks = marks_of_run(os.urandom(16))
        self._numbers = count()

    def hold(self, descriptor: int, marks: range) -> None:
        """Ties later commands to a run, so that its next attempt can wait for them, or find those that are left.

        Each gets one of `marks`, and `descriptor` stays open for as long as a keeper has its tree.
        """
        self._keepers.hold(descriptor)
        self._marks = marks

    def expecting_command(self) -> AbstractContextManager[None]:
        """Has a keeper forked while the caller gets its command ready."""
        return self._keepers.expecting_one()

    def expect_no_more(self) -> None:
        """Lets the idle keepers exit now, so that `close` need not wait for them. A later command gets a new one."""
        self._keepers.dismiss_idle()

    def close(self) -> None:
        self._keepers.close()

    def skip_grace(self) -> None:
        """Kills the running commands, but for those that must finish. Later ones get no grace either when ended."""
        self._ending_order = protocol.KILL
        for keeper in self._stoppable:
            self._order_end(keeper)

    def _order_end(self, keeper: socket.socket) -> None:
        with suppress(OSError):
            keeper.send(self._ending_order)

    async def run(self, command: Command, watcher: Watcher, clocks: Clocks) -> Ending:
        """Runs a command. It returns or raises only once the command's whole tree is gone, even if it is cancelled."""
        if command.beside:
            async with command.beside():
                return await self.run(replace(command, beside=None), watcher, clocks)
        mark = mark_of_command(self._marks, next(self._numbers), must_finish=bool(command.seconds_to_finish))
        request = _request(command, mark)
        running = _Running(command, watcher, clocks)
        with ExitStack() as cleanup:
            try:
                keeper = await self._start(request, running, cleanup)
            except OSError as error:
                raise ProcessError(f"could not be started: {error.strerror}") from None
            if not command.seconds_to_finish:
                self._stoppable.add(keeper)
                cleanup.callback(self._stoppable.discard, keeper)
            asyncio.get_running_loop().add_reader(keeper.fileno(), running.read_news, keeper)
            clocks.start(running.end)
            try:
                await running.is_over.wait()
            finally:
                clocks.stop()
                if not isinstance(running.ending, int):
                    watcher.ending()
                    self._order_end(keeper)
                await self._await_tree(running, mark)
        return running.outcome()

    async def _start(self, request: bytes, running: "_Running", cleanup: ExitStack) -> socket.socket:
        """Hands the command to a keeper, and returns that keeper's socket."""
        with ExitStack() as handed_over:
            terminal = running.command.terminal
            streams = running.open_pipes(handed_over, cleanup) if terminal is None else [terminal] * 3
            keeper, unsent = self._keepers.engage(request, streams)
        cleanup.callback(lambda: self._keepers.release(keeper, running.keeper_is_free))
        if unsent:
            await asyncio.get_running_loop().sock_sendall(keeper, unsent)
        return keeper

    async def _await_tree(self, running: "_Running", mark: int) -> None:
        try:
            await outlast_cancellation(running.keeper_is_done)
        finally:
            if not running.keeper_is_free:
                await outlast_cancellation(asyncio.create_task(self._end_the_rest(running, mark)))
            delegation = running.command.delegation
            if delegation and running.is_unremoved:
                self.warn(f"a container may be left, as `{' '.join(delegation.remove)}` failed")

    async def _end_the_rest(self, running: "_Running", mark: int) -> None:
        """Ends the container and the processes that a killed keeper has left, and warns of any that survive.

        A keeper that has named survivors was not killed, and has already done what can be done.
        """
        command = running.command
        if command.delegation and not running.survivors:
            protocol.remove_files(str(command.delegation.folder))
            removal = Command(command.delegation.remove, command.cwd, command.env)
            running.is_unremoved = True
            with suppress(ProcessError):
                running.is_unremoved = await self.run(removal, Watcher(), Clocks(protocol.ENGINE_SECONDS)) != 0
        left = running.survivors or await end_marked(range(mark, mark + 1))
        if left:
            self.warn(f"these processes could not be ended: {', '.join(map(str, left))}")


class _Running:
    """Follows one command to its end. The first ending counts, but an error from the watcher beats it."""

    def __init__(self, command: Command, watcher: Watcher, clocks: Clocks) -> None:
        self.command = command
        self._watcher = watcher
        self._clocks = clocks
        self._news = LineBuffer()

        self.is_over = asyncio.Event()
        """It is set once the outcome is known, although the tree may still be there."""
        self.ending: Ending | None = None
        self._error: Exception | None = None

        self.keeper_is_done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.keeper_is_free = False
        self.survivors: list[int] = []

        # These are only for a delegated command.
        self.is_unremoved = False
        self._unfinished_status: str | None = None
        self._stderr_tail = b""

    def open_pipes(self, handed_over: ExitStack, cleanup: ExitStack) -> list[int]:
        """Returns the command's ends of stdin, stdout and stderr, which `handed_over` closes."""
        stdin, feed = os.pipe()
        handed_over.callback(os.close, stdin)
        cleanup.callback(PipeWriter(feed, self.command.stdin).close)
        streams = [stdin]
        for receive in (self._watcher.stdout, self._stderr):
            ours, theirs = os.pipe()
            handed_over.callback(os.close, theirs)
            cleanup.callback(PipeReader(ours, partial(self._deliver, receive)).close)
            streams.append(theirs)
        return streams

    def _stderr(self, chunk: bytes) -> None:
        if self.command.delegation:
            self._stderr_tail = (self._stderr_tail + chunk)[-_TAIL_BYTES:]
        self._watcher.stderr(chunk)

    def _deliver(self, receive: Callable[[bytes], None], chunk: bytes) -> None:
        self._clocks.on_output()
        try:
            receive(chunk)
        except Exception as error:
            self.fail(error)

    def read_news(self, keeper: socket.socket) -> None:
        """Reads what the keeper has sent; protocol.py lists its lines."""
        chunk = b""
        with suppress(ConnectionError):
            chunk = keeper.recv(4096)
        for line in self._news.feed(chunk):
            match line.decode().split():
                case ["exit", code]:
                    self.end(int(code))
                case ["errno", number]:
                    self.fail(ProcessError(_why_not_started(int(number), self.command)))
                case ["unfinished", status] if not self.is_over.is_set():
                    self._unfinished_status = status
                    self.is_over.set()
                case ["unremoved"]:
                    self.is_unremoved = True
                case ["survivors", *pids]:
                    self.survivors = list(map(int, pids))
                case ["free"]:
                    self.keeper_is_free = True
        if self.keeper_is_free or not chunk:
            asyncio.get_running_loop().remove_reader(keeper.fileno())
            self.keeper_is_done.set_result(None)
            if not self.is_over.is_set():
                cause = "sandrun's keeper process, which watched it, was killed or could not start"
                self.fail(ProcessError(f"was lost: {cause}"))

    def end(self, ending: Ending) -> None:
        if not self.is_over.is_set():
            self.ending = ending
            self.is_over.set()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self.is_over.set()

    def outcome(self) -> Ending:
        delegation = self.command.delegation
        if delegation and isinstance(self._error, ProcessError):
            raise delegation.failure("", f"{self.command.argv[0]} {self._error}")
        if self._error:
            raise self._error
        if delegation and self._unfinished_status:
            tail = self._stderr_tail
            if len(tail) == _TAIL_BYTES:
                tail = tail.partition(b"\n")[2]  # Only whole lines are shown, so that no secret is cut in two.
            raise delegation.failure(self._unfinished_status, tail.decode(errors="replace").strip())
        assert self.ending is not None
        return self.ending


def _request(command: Command, mark: int) -> bytes:
    """The command as a keeper takes it."""
    # An inherited $PWD beats the real directory in some programs.
    variables = {**command.env, "PWD": str(command.cwd)}
    variables.pop("", None)
    refuse_nul(command.argv, variables)
    argv = [encoded(word) for word in command.argv]
    env = dict(map(_encoded_variable, variables.items()))
    finish = min(command.seconds_to_finish, _MOST_SECONDS_TO_FINISH)
    delegation = None
    work = command.delegation
    if work:
        delegation = (str(work.folder), work.script, work.terminate, work.remove, work.removes_itself)
    return marshal.dumps((argv, bytes(command.cwd), env, finish, mark, delegation, command.companions))


@lru_cache(maxsize=512)
def _encoded_variable(variable: tuple[str, str]) -> tuple[bytes, bytes]:
    """Encodes a variable's name and value. It is cached, as most commands have nearly the same variables."""
    name, value = variable
    return encoded(name), encoded(value)


def refuse_nul(argv: Sequence[str], variables: Mapping[str, str]) -> None:
    """Raises ProcessError for an argument or a variable that the system cannot pass on."""
    places = [f"argument {index}" for index, word in enumerate(argv) if "\0" in word]
    places += [f"the variable {name}" for name, value in variables.items() if "\0" in value]
    if places:
        raise ProcessError(f"could not be started: {places[0]} holds a NUL character; pass such data through `stdin`")


def encoded(text: str) -> bytes:
    """Encodes text as the locale does, or as UTF-8 if the locale cannot spell it."""
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return to_bytes(text)


def _why_not_started(number: int, command: Command) -> str:
    if number == errno.E2BIG:
        reason = "an argument or variable is too long for the system (128 KiB on Linux); pass it through `stdin`"
    elif not command.argv[0]:
        reason = "the program's name is empty"
    elif not command.cwd.is_dir():
        reason = f"its working directory {command.cwd} does not exist"
    elif number == errno.ENOENT and os.sep not in command.argv[0]:
        reason = "it is not on PATH"
    elif number == errno.ENOENT and (command.cwd / command.argv[0]).exists():
        reason = "the interpreter on its #! line does not exist, or that line ends in CRLF"
    else:
        reason = os.strerror(number)
    return f"could not be started: {reason}"


class CapturedOutput(Watcher):
    """All that a command has printed. It is meant for short commands, such as git's."""

    def __init__(self) -> None:
        self._out = bytearray()
        self._errors = bytearray()
        self.code: Ending = 0
        """The exit code, or the clock that ran out first."""

    def stdout(self, chunk: bytes) -> None:
        self._out += chunk

    def stderr(self, chunk: bytes) -> None:
        self._errors += chunk

    @property
    def data(self) -> bytes:
        return bytes(self._out)

    @property
    def text(self) -> str:
        return os.fsdecode(self.data).rstrip("\n")

    @property
    def errors(self) -> str:
        return "\n".join(self._errors.decode(errors="replace").strip().splitlines()[-20:])

    @property
    def fields(self) -> list[str]:
        """The parts of stdout between NULs, as git prints them with `-z`."""
        return os.fsdecode(self.data).split("\0")[:-1]

    @property
    def reason(self) -> str:
        """The end of stderr, or else of stdout."""
        lines = (self._errors or self._out).decode(errors="replace").strip().splitlines()
        # Only whole lines are kept, so that no secret is cut in two.
        length = 0
        kept = []
        while lines and length < _REASON_CHARACTERS:
            kept.append(lines.pop())
            length += len(kept[-1]) + 1
        if lines:
            kept.append("...")
        return "\n".join(reversed(kept))


async def capture(spawner: Spawner, command: Command, seconds: float) -> CapturedOutput:
    """Runs a command to its end. Raises ProcessError if it cannot be started."""
    output = CapturedOutput()
    output.code = await spawner.run(command, output, Clocks(seconds))
    return output
