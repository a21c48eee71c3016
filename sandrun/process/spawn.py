"""Runs one command under the guardian: feeds it, reads it, times it, and waits until its whole tree is gone."""

import asyncio
import errno
import marshal
import os
import socket
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from dataclasses import replace
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

from sandrun.light_dataclasses import light_dataclass
from sandrun.process import guardian
from sandrun.process.clocks import Clock, Clocks
from sandrun.process.keepers import Keepers
from sandrun.process.marks import end_marked, mark_of_command, marks_of_run
from sandrun.process.pipes import LineBuffer, PipeReader, PipeWriter
from sandrun.process.shield import outlast_cancellation
from sandrun.text import to_bytes

_TAIL_BYTES = 4096

Ending = int | Clock
"""The exit code (negative for a signal), or the clock that ran out first."""


@light_dataclass
class Delegation:
    """For a command that is only an engine's client. Its work is not below the keeper, and outlives the client."""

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
    """What to raise if the work gave no exit code, from its status and the end of stderr."""


@light_dataclass
class Command:
    argv: Sequence[str]
    cwd: Path
    env: Mapping[str, str]
    stdin: bytes = b""
    seconds_to_finish: float = 0
    """For a command that does harm if cut short: how long it may go on after the runner's death."""
    terminal: int | None = None
    """A pseudo-terminal of its own, in place of all three pipes. It is not yet its controlling terminal."""
    beside: Callable[[], AbstractAsyncContextManager[None]] | None = None
    """What the runner serves from before the command starts until its tree is gone, such as a sandbox's proxy."""
    delegation: Delegation | None = None
    companions: tuple[tuple[str, str, tuple[Any, ...]], ...] = ()
    """The module, class and arguments of each `Companion` that its keeper is to make."""

    def beside_also(self, outer: Callable[[], AbstractAsyncContextManager[None]]) -> "Command":
        inner = self.beside or nullcontext

        @asynccontextmanager
        async def both() -> AsyncIterator[None]:
            async with outer(), inner():
                yield

        return replace(self, beside=both)

    def accompanied_by(self, kind: type[guardian.Companion], *arguments: Any) -> "Command":
        """The arguments must be plain values, as they are sent to the keeper."""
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
    """Runs commands. The guardian starts as it is made, and is gone once it is closed."""

    def __init__(self) -> None:
        self.warn: Callable[[str], None] = lambda _: None
        self._keepers = Keepers()
        self._stoppable: set[socket.socket] = set()
        self._ending_order = guardian.END
        self._marks, self._numbers = marks_of_run(os.urandom(16)), count()

    def hold(self, descriptor: int, marks: range) -> None:
        """Every later command gets one of `marks`, and `descriptor` stays open for as long as a keeper has its tree."""
        self._keepers.hold(descriptor)
        self._marks = marks

    def expecting_command(self) -> AbstractContextManager[None]:
        """Has a keeper forked while the caller gets its command ready."""
        return self._keepers.expecting_one()

    def close(self) -> None:
        self._keepers.close()

    def skip_grace(self) -> None:
        self._ending_order = guardian.KILL
        for keeper in self._stoppable:
            self._order_end(keeper)

    def _order_end(self, keeper: socket.socket) -> None:
        with suppress(OSError):
            keeper.send(self._ending_order)

    async def run(self, command: Command, watcher: Watcher, clocks: Clocks) -> Ending:
        if command.beside:
            async with command.beside():
                return await self.run(replace(command, beside=None), watcher, clocks)
        mark = mark_of_command(self._marks, next(self._numbers), must_finish=bool(command.seconds_to_finish))
        request = _request(command, mark)
        watch = _Watch(command, watcher, clocks)
        with ExitStack() as cleanup:
            try:
                keeper = await self._start(request, watch, cleanup)
            except OSError as error:
                raise ProcessError(f"could not be started: {error.strerror}") from None
            if not command.seconds_to_finish:
                self._stoppable.add(keeper)
                cleanup.callback(self._stoppable.discard, keeper)
            asyncio.get_running_loop().add_reader(keeper.fileno(), watch.hear, keeper)
            clocks.start(watch.end)
            try:
                await watch.over.wait()
            finally:
                clocks.stop()
                if not isinstance(watch.ending, int):
                    watcher.ending()
                    self._order_end(keeper)
                try:
                    await outlast_cancellation(watch.gone)
                finally:
                    if not watch.keeper_is_free:
                        await outlast_cancellation(asyncio.create_task(self._end_the_rest(watch, mark)))
                    if watch.is_unremoved and command.delegation:
                        self.warn(f"a container may be left, as `{' '.join(command.delegation.remove)}` failed")
        return watch.outcome()

    async def _end_the_rest(self, watch: "_Watch", mark: int) -> None:
        """A keeper that has named no survivors was killed, and perhaps the guardian with it."""
        if (delegation := watch.command.delegation) and not watch.survivors:
            from sandrun.process.delegated import ENGINE_SECONDS, remove_files

            remove_files(str(delegation.folder))
            removal = Command(delegation.remove, watch.command.cwd, watch.command.env)
            watch.is_unremoved = True
            with suppress(ProcessError):
                watch.is_unremoved = await self.run(removal, Watcher(), Clocks(ENGINE_SECONDS)) != 0
        if left := watch.survivors or await end_marked(range(mark, mark + 1)):
            self.warn(f"these processes could not be ended: {', '.join(map(str, left))}")

    async def _start(self, request: bytes, watch: "_Watch", cleanup: ExitStack) -> socket.socket:
        with ExitStack() as handed_over:
            terminal = watch.command.terminal
            streams = _pipes(watch, handed_over, cleanup) if terminal is None else [terminal] * 3
            keeper, unsent = self._keepers.engage(request, streams)
        cleanup.callback(lambda: self._keepers.release(keeper, watch.keeper_is_free))
        if unsent:
            await asyncio.get_running_loop().sock_sendall(keeper, unsent)
        return keeper


def _pipes(watch: "_Watch", handed_over: ExitStack, cleanup: ExitStack) -> list[int]:
    """The command's ends of stdin, stdout and stderr."""
    stdin, feed = os.pipe()
    handed_over.callback(os.close, stdin)
    cleanup.callback(PipeWriter(feed, watch.command.stdin).close)
    streams = [stdin]
    for receive in (watch.watcher.stdout, watch.stderr if watch.command.delegation else watch.watcher.stderr):
        ours, stream = os.pipe()
        handed_over.callback(os.close, stream)
        cleanup.callback(PipeReader(ours, partial(watch.deliver, receive)).close)
        streams.append(stream)
    return streams


class _Watch:
    """Follows one command to its end. The first ending counts, but an error from the watcher beats it."""

    def __init__(self, command: Command, watcher: Watcher, clocks: Clocks) -> None:
        self.command, self.watcher, self._clocks = command, watcher, clocks
        self.over = asyncio.Event()
        self.gone: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.ending: Ending | None = None
        self.keeper_is_free = False
        self.survivors: list[int] = []
        self._error: Exception | None = None
        self._news = LineBuffer()
        self.is_unremoved = False
        self._unfinished: str | None = None
        self._tail = b""

    def stderr(self, chunk: bytes) -> None:
        self._tail = (self._tail + chunk)[-_TAIL_BYTES:]
        self.watcher.stderr(chunk)

    def hear(self, keeper: socket.socket) -> None:
        chunk = b""
        with suppress(ConnectionError):
            chunk = keeper.recv(4096)
        for line in self._news.feed(chunk):
            match line.decode().split():
                case ["exit", code]:
                    self.end(int(code))
                case ["errno", number]:
                    self.fail(ProcessError(_why_not_started(int(number), self.command)))
                case ["unfinished", status] if not self.over.is_set():
                    self._unfinished = status
                    self.over.set()
                case ["unremoved"]:
                    self.is_unremoved = True
                case ["survivors", *pids]:
                    self.survivors = list(map(int, pids))
                case ["free"]:
                    self.keeper_is_free = True
        if self.keeper_is_free or not chunk:
            asyncio.get_running_loop().remove_reader(keeper.fileno())
            self.gone.set_result(None)
            if not self.over.is_set():
                cause = "sandrun's keeper process, which watched it, was killed or could not start"
                self.fail(ProcessError(f"was lost: {cause}"))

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
        if (delegation := self.command.delegation) and isinstance(self._error, ProcessError):
            raise delegation.failure("", f"{self.command.argv[0]} {self._error}")
        if self._error:
            raise self._error
        if delegation and self._unfinished:
            # Whole lines, so that no secret is cut in two.
            tail = self._tail if len(self._tail) < _TAIL_BYTES else self._tail.partition(b"\n")[2]
            raise delegation.failure(self._unfinished, tail.decode(errors="replace").strip())
        assert self.ending is not None
        return self.ending


def _request(command: Command, mark: int) -> bytes:
    # An inherited $PWD beats the real directory in some programs.
    variables = {**command.env, "PWD": str(command.cwd)}
    variables.pop("", None)
    refuse_nul(command.argv, variables)
    env = dict(zip(_for_the_system(variables), _for_the_system(variables.values()), strict=True))
    finish = min(command.seconds_to_finish, 3600)
    work = command.delegation
    delegation = (str(work.folder), work.script, work.terminate, work.remove, work.removes_itself) if work else ()
    argv = _for_the_system(command.argv)
    return marshal.dumps((argv, bytes(command.cwd), env, finish, mark, delegation, command.companions))


def refuse_nul(argv: Sequence[str], variables: Mapping[str, str]) -> None:
    if "\0" in "".join([*argv, *variables.values()]):
        named = [(f"argument {index}", item) for index, item in enumerate(argv)]
        named += [(f"the variable {name}", value) for name, value in variables.items()]
        what = next(what for what, text in named if "\0" in text)
        raise ProcessError(f"could not be started: {what} holds a NUL character; pass such data through `stdin`")


def _for_the_system(texts: Collection[str]) -> list[bytes]:
    """All in one call where that works, as a command has many variables."""
    try:
        return os.fsencode("\0".join(texts)).split(b"\0")
    except UnicodeEncodeError:
        return list(map(encoded, texts))


def encoded(text: str) -> bytes:
    """Text that the locale cannot spell goes as UTF-8."""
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
