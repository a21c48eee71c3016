"""The guardian: a small program that starts a run's commands and ends them, even if the runner is killed.

It forks keepers, each of which runs one command at a time. On Linux a keeper is a subreaper, so whatever the command
starts stays below it, whichever session it moves to. The keeper ends that tree when the command exits, when the runner
asks, or when the runner's end of its socket closes, which the kernel does however the runner dies.

Runner to guardian: KEEPER with a keeper's socket, or HOLD with a descriptor to keep open.
Guardian to runner: KEEPER, as a receipt for each such socket.
Runner to keeper: START with stdin, stdout and stderr, then a length and a marshalled request; later END or KILL.
Keeper to runner: lines of `errno N`, `exit N` or `survivors PID...`; then `free`, once the tree is gone.
For a container there are also `unfinished STATUS` and `unremoved`; see delegated.py, which only its keeper loads.
A request may also name companions: work that the keeper does beside the command, such as saving a renewed login.

It runs as a script, without site-packages or anything of sandrun, so that it starts and forks quickly.
"""

import errno
import gc
import marshal
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache

TYPE_CHECKING = False  # Importing `typing` would slow every start.
if TYPE_CHECKING:
    from typing import Any

KEEPER, HOLD, START, END, KILL = b"n", b"h", b"s", b"e", b"k"
LENGTH_BYTES = 8
GRACE_SECONDS = 3.0
KILL_SECONDS = 5.0
"""How long to keep at a process that SIGKILL does not end, such as one that became another user."""
RLIMIT_LOCKS = 10
"""Linux's number for the limit that carries a command's mark; see marks.py."""

_POLL_SECONDS = 0.02
_AT_RISK_SECONDS = 10.0
_PR_SET_CHILD_SUBREAPER = 36
_ADOPTS_ORPHANS = sys.platform == "linux"
_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@cache
def _prctl() -> Callable[..., int]:
    import ctypes

    return ctypes.CDLL(None).prctl


def become_subreaper() -> int:
    """Adopt orphaned descendants. Returns a descriptor that gets the number of each signal received."""
    if _ADOPTS_ORPHANS:
        _prctl()(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    return signals


def receive(source: socket.socket) -> tuple[bytes, list[int]]:
    """One order and its descriptors, which no command inherits. No order means that the runner is gone."""
    try:
        order, descriptors, _, _ = socket.recv_fds(source, 1, 3)
    except ConnectionError:
        return b"", []
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return order, descriptors


def reap(on_exit: Callable[[int, int], None]) -> bool:
    """Collect the children that have exited. Returns whether any child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            on_exit(ended[0], os.waitstatus_to_exitcode(ended[1]))
    except ChildProcessError:
        return False
    return True


def children_of(pid: int) -> list[int]:
    found: list[int] = []
    if not _LISTS_CHILDREN:
        import psutil

        with suppress(psutil.Error):
            found += [child.pid for child in psutil.Process(pid).children()]
        return found
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as listing:
                found += map(int, listing.read().split())
    return found


def descendants(but: Collection[int] = ()) -> list[int]:
    """All that runs below this process, less the trees of the children in `but`."""
    found = [pid for pid in children_of(os.getpid()) if pid not in but]
    for pid in found:
        found += children_of(pid)
    return found


def send(pids: Collection[int], *signals: int) -> None:
    for pid in pids:
        with suppress(OSError):
            for number in signals:
                os.kill(pid, number)


class Keeper:
    def __init__(self, control: socket.socket) -> None:
        self.control = control
        self.signals = become_subreaper()

    def serve(self) -> None:
        while True:
            ready, _, _ = select.select([self.signals, self.control.fileno()], [], [])
            if self.signals in ready:
                os.read(self.signals, 4096)  # With no command, there is nothing for a signal to end.
                continue
            order, streams = receive(self.control)
            if not order or (order == START and not self.keep(streams)):
                return

    def keep(self, streams: list[int]) -> bool:
        """Returns whether it can take another command."""
        length = int.from_bytes(self.read(LENGTH_BYTES))
        if not length or len(request := self.read(length)) < length:
            return False
        *command, delegation, companions = marshal.loads(request)
        kind = _load("sandrun.process.delegated", "DelegatedTree") if delegation else Tree
        tree = kind(self.control, self.signals, *delegation)
        tree.companions = [_load(module, name)(*arguments) for module, name, arguments in companions]
        try:
            tree.start(streams, *command)
            tree.await_ending()
        finally:
            survivors = tree.end()
            for companion in tree.companions:
                companion.stop()
        tree.tell(" ".join(["survivors", *map(str, survivors)]) if survivors else "free")
        return not survivors

    def read(self, length: int) -> bytearray:
        data = bytearray()
        while len(data) < length and (chunk := self.control.recv(length - len(data))):
            data += chunk
        return data


class Companion:
    """Work that a keeper does from before its command starts until the tree is gone, even if the runner is killed."""

    def start(self) -> None:
        """An OSError keeps the command from starting."""

    def step(self) -> float | None:
        """Returns the most seconds until the next step, if one is needed. Any signal brings it forward."""
        return None

    def is_at_risk(self) -> bool:
        """Whether ending the command just now would do harm. It then gets a few seconds more."""
        return False

    def stop(self) -> None: ...


class Tree:
    """One command and all that it starts."""

    def __init__(self, control: socket.socket, signals: int) -> None:
        self.control, self.signals = control, signals
        self.watched = [signals, control.fileno()]
        self.pid: int | None = None
        self.is_ending = self.must_hurry = self.has_exited = False
        self.companions: list[Companion] = []
        self.seconds_to_finish = 0.0
        self.seen: dict[int, Callable[[], bool]] = {}

    def start(
        self, streams: list[int], argv: list[bytes], cwd: bytes, env: dict[bytes, bytes], finish: float, mark: int
    ) -> None:
        if sys.platform == "linux":
            with suppress(OSError, ValueError):
                resource.setrlimit(RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))
        try:
            for companion in self.companions:
                companion.start()
            os.chdir(cwd)
            self.pid = self.spawn(argv, env, streams)
            self.seconds_to_finish = finish
        except (OSError, ValueError) as error:
            self.tell(f"errno {getattr(error, 'errno', errno.ENOENT)}")
        os.chdir("/")
        for stream in streams:
            os.close(stream)

    def spawn(self, argv: list[bytes], env: dict[bytes, bytes], streams: list[int]) -> int:
        # Not posix_spawn, which cannot start a session in portable builds of Python, such as conda's.
        stdin, stdout, stderr = streams
        process = subprocess.Popen(argv, stdin=stdin, stdout=stdout, stderr=stderr, env=env, start_new_session=True)
        process.returncode = 0  # Or Popen would take its exit code away from `reap`.
        return process.pid

    def tell(self, news: str) -> None:
        with suppress(OSError):
            self.control.sendall(f"{news}\n".encode())

    def await_ending(self) -> None:
        while self.pid and not self.is_ending:
            self.wait(None)
        deadline = time.monotonic() + self.seconds_to_finish
        while self.seconds_to_finish and (left := deadline - time.monotonic()) > 0:
            self.wait(left)
        deadline = time.monotonic() + _AT_RISK_SECONDS
        while self.is_at_risk() and not self.must_hurry and time.monotonic() < deadline:
            self.wait(_POLL_SECONDS)

    def is_at_risk(self) -> bool:
        return bool(self.pid) and not self.has_exited and any(each.is_at_risk() for each in self.companions)

    def wait(self, timeout: float | None) -> None:
        limits = [timeout, *(companion.step() for companion in self.companions)]
        timeout = min((each for each in limits if each is not None), default=None)
        ready, _, _ = select.select(self.watched, [], [], timeout)
        if self.signals in ready and set(os.read(self.signals, 4096)).intersection(_ENDING_SIGNALS):
            self.is_ending = True
        if self.control.fileno() in ready:
            order, _ = receive(self.control)
            self.is_ending = True
            self.must_hurry |= order == KILL
            if order:
                self.seconds_to_finish = 0
            else:
                self.watched = [self.signals]
        reap(self.note_exit)

    def note_exit(self, pid: int, exit_code: int) -> None:
        if pid == self.pid:
            self.is_ending, self.has_exited, self.seconds_to_finish = True, True, 0
            self.tell(f"exit {exit_code}")

    def members(self) -> list[int]:
        """What is left of it. On Linux no child means no descendant, so the usual case scans nothing."""
        has_children = reap(self.note_exit)
        if _ADOPTS_ORPHANS:
            return descendants() if has_children else []
        import psutil

        # Orphans are not adopted here: go by the command's session and by what was seen below it.
        below = psutil.Process().children(recursive=True)
        for process in psutil.process_iter():
            with suppress(OSError):
                if process in below or os.getsid(process.pid) == self.pid:
                    self.seen[process.pid] = process.is_running
        return [pid for pid, is_running in self.seen.items() if is_running()]

    def is_alive(self) -> bool:
        return reap(self.note_exit) if _ADOPTS_ORPHANS else bool(self.members())

    def end(self) -> list[int]:
        """Returns the survivors."""
        if not self.is_alive():
            return []
        send(self.members(), signal.SIGTERM, signal.SIGCONT)
        deadline = time.monotonic() + GRACE_SECONDS
        while self.is_alive() and not self.must_hurry and time.monotonic() < deadline:
            self.wait(_POLL_SECONDS)
        deadline = time.monotonic() + KILL_SECONDS
        while self.is_alive() and time.monotonic() < deadline:
            send(self.members(), signal.SIGKILL)
            self.wait(_POLL_SECONDS)
        return self.members()


@cache
def _load(module: str, name: str) -> "Callable[..., Any]":
    """A class of sandrun's, which only the keepers that need it import."""
    sys.path.append(__file__.rsplit(os.sep, 3)[0])
    sys.modules["sandrun.process.guardian"] = sys.modules[__name__]
    kind: Callable[..., Any] = getattr(__import__(module, fromlist=[name]), name)
    return kind


class Guardian:
    def __init__(self, requests: socket.socket) -> None:
        self.requests = requests
        self.signals = become_subreaper()
        for number in (signal.SIGCHLD, signal.SIGIO, *_ENDING_SIGNALS):  # The keepers inherit this.
            signal.signal(number, lambda *_: None)
        self.keepers: set[int] = set()
        self.has_strays = False

    def serve(self) -> None:
        watched = [self.signals, self.requests.fileno()]
        while reap(self.note_exit) or len(watched) > 1:
            if self.has_strays:
                strays = descendants(but=self.keepers)
                send(strays, signal.SIGKILL)
                self.has_strays = bool(strays)
            elif not self.keepers and len(watched) == 1:
                return
            ready, _, _ = select.select(watched, [], [], _POLL_SECONDS if self.has_strays else None)
            if self.signals in ready:
                os.read(self.signals, 4096)
            if self.requests.fileno() in ready and not self.accept():
                watched = [self.signals]

    def note_exit(self, pid: int, exit_code: int) -> None:
        if pid in self.keepers:
            self.keepers.remove(pid)
            # A keeper that was itself killed leaves its tree to us.
            self.has_strays |= exit_code != 0

    def accept(self) -> bool:
        """False once the runner is gone."""
        order, descriptors = receive(self.requests)
        if order == KEEPER:
            with suppress(OSError):
                self.requests.send(KEEPER)
            with suppress(OSError):
                self.keepers.add(os.fork() or self.become_keeper(descriptors[0]))
            os.close(descriptors[0])
        return bool(order)

    def become_keeper(self, control: int) -> int:
        exit_code = 1
        try:
            self.requests.close()
            Keeper(socket.socket(fileno=control)).serve()
            exit_code = 0
        finally:
            os._exit(exit_code)


if __name__ == "__main__":
    if not _LISTS_CHILDREN:
        import site

        site.main()  # For psutil.
    gc.freeze()  # Or a keeper's first collection would copy every page that it shares.
    os.chdir("/")
    Guardian(socket.socket(fileno=int(sys.argv[1]))).serve()
    os._exit(0)
