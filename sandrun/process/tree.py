"""A keeper's hold on one command and all that it starts: it starts the tree, waits for it, and ends it.

This runs in the guardian's processes, so it imports nothing of sandrun but the protocol.
"""

import errno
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

from sandrun.process.protocol import GRACE_SECONDS, KILL, KILL_SECONDS, RLIMIT_LOCKS, Companion

POLL_SECONDS = 0.02
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")

_AT_RISK_SECONDS = 10.0
_PR_SET_CHILD_SUBREAPER = 36
_ADOPTS_ORPHANS = sys.platform == "linux"


class Tree:
    """One command and all that it starts."""

    def __init__(self, control: socket.socket, signals: int) -> None:
        self.control = control
        self.signals = signals
        self.watched = [signals, control.fileno()]
        self.companions: list[Companion] = []
        self.pid: int | None = None
        self.has_exited = False
        self.is_ending = False
        self.must_hurry = False
        """The runner has asked for an end with no grace."""
        self.seconds_to_finish = 0.0
        self.seen: dict[int, Callable[[], bool]] = {}
        """Where orphans are not adopted: each process that was seen in the tree, with a test of whether it runs."""

    def start(
        self, streams: list[int], argv: list[bytes], cwd: bytes, env: dict[bytes, bytes], finish: float, mark: int
    ) -> None:
        """Starts the command, or tells the runner why it cannot. `finish` is `Command.seconds_to_finish`."""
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
        # posix_spawn would not do, as it cannot start a session in portable builds of Python, such as conda's.
        stdin, stdout, stderr = streams
        process = subprocess.Popen(argv, stdin=stdin, stdout=stdout, stderr=stderr, env=env, start_new_session=True)
        process.returncode = 0  # Or Popen would take its exit code away from `reap`.
        return process.pid

    def tell(self, news: str) -> None:
        """Sends a line to the runner, if that is still there."""
        with suppress(OSError):
            self.control.sendall(f"{news}\n".encode())

    def await_ending(self) -> None:
        """Returns once the command has exited, or is to be ended and has had the time that it is owed."""
        while self.pid and not self.is_ending:
            self.wait(None)
        deadline = time.monotonic() + self.seconds_to_finish
        while self.seconds_to_finish and time.monotonic() < deadline:
            self.wait(max(0, deadline - time.monotonic()))
        deadline = time.monotonic() + _AT_RISK_SECONDS
        while self.is_at_risk() and not self.must_hurry and time.monotonic() < deadline:
            self.wait(POLL_SECONDS)

    def is_at_risk(self) -> bool:
        return bool(self.pid) and not self.has_exited and any(each.is_at_risk() for each in self.companions)

    def wait(self, timeout: float | None) -> None:
        """Waits for a signal, an order or a companion's next step, and deals with what has come."""
        limits = [timeout, *(companion.step() for companion in self.companions)]
        timeout = min((each for each in limits if each is not None), default=None)
        ready, _, _ = select.select(self.watched, [], [], timeout)
        if self.signals in ready and set(os.read(self.signals, 4096)).intersection(ENDING_SIGNALS):
            self.is_ending = True
        if self.control.fileno() in ready:
            order, _ = receive(self.control)
            self.is_ending = True
            self.must_hurry |= order == KILL
            if order:
                self.seconds_to_finish = 0
            else:
                self.watched = [self.signals]
        reap(self.on_exit)

    def on_exit(self, pid: int, exit_code: int) -> None:
        if pid == self.pid:
            self.report_exit(f"exit {exit_code}")

    def report_exit(self, news: str) -> None:
        self.has_exited = True
        self.is_ending = True
        self.seconds_to_finish = 0
        self.tell(news)

    def end(self) -> list[int]:
        """Sends SIGTERM, and SIGKILL after a grace. Returns the processes that survive even that."""
        if not self.is_alive():
            return []
        send(self.members(), signal.SIGTERM, signal.SIGCONT)
        deadline = time.monotonic() + GRACE_SECONDS
        while self.is_alive() and not self.must_hurry and time.monotonic() < deadline:
            self.wait(POLL_SECONDS)
        deadline = time.monotonic() + KILL_SECONDS
        while self.is_alive() and time.monotonic() < deadline:
            send(self.members(), signal.SIGKILL)
            self.wait(POLL_SECONDS)
        return self.members()

    def is_alive(self) -> bool:
        if _ADOPTS_ORPHANS:
            return reap(self.on_exit)
        return bool(self.members())

    def members(self) -> list[int]:
        """The tree's processes. On Linux no child means no descendant, so the usual case scans nothing."""
        has_children = reap(self.on_exit)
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


def become_subreaper() -> int:
    """Has this process adopt its orphaned descendants. Returns a descriptor that gets the number of each signal."""
    if _ADOPTS_ORPHANS:
        _prctl()(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    return signals


@cache
def _prctl() -> Callable[..., int]:
    import ctypes

    return ctypes.CDLL(None).prctl


def receive(source: socket.socket) -> tuple[bytes, list[int]]:
    """Reads one order and its descriptors, which no command inherits. No order means that the runner is gone."""
    try:
        order, descriptors, _, _ = socket.recv_fds(source, 1, 3)
    except ConnectionError:
        return b"", []
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return order, descriptors


def reap(on_exit: Callable[[int, int], None]) -> bool:
    """Collects the children that have exited. Returns whether any child is left."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        if not pid:
            return True
        on_exit(pid, os.waitstatus_to_exitcode(status))


def descendants(but: Collection[int] = ()) -> list[int]:
    """All that runs below this process, less the trees of the children in `but`."""
    found = [pid for pid in _children_of(os.getpid()) if pid not in but]
    for pid in found:
        found += _children_of(pid)
    return found


def _children_of(pid: int) -> list[int]:
    found: list[int] = []
    if not LISTS_CHILDREN:
        import psutil

        with suppress(psutil.Error):
            found += [child.pid for child in psutil.Process(pid).children()]
        return found
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as listing:
                found += map(int, listing.read().split())
    return found


def send(pids: Collection[int], *signals: int) -> None:
    for pid in pids:
        with suppress(OSError):
            for number in signals:
                os.kill(pid, number)
