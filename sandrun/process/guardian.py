"""The guardian: a small program that starts a run's commands and ends them, even if the runner is killed.

For each command it forks a keeper. On Linux the keeper is a subreaper, so whatever the command starts stays
below it, whichever session it moves to. The keeper ends that tree when the command exits, when the runner
asks, or when the runner's end of its socket closes, which the kernel does however the runner dies.

Runner to guardian: one byte with four descriptors (control socket, stdin, stdout, stderr); or HOLD with one.
Runner to keeper: a JSON line with `argv`, `cwd`, `env` and `finish`; later END or KILL.
Keeper to runner: JSON lines with `errno`, `exit_code` or `survivors`. It closes when the tree is gone.

It runs as a script and imports nothing of sandrun, so that it starts and forks quickly.
"""

import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import psutil

END, KILL, HOLD = b"e", b"k", b"h"
GRACE_SECONDS = 3.0
KILL_SECONDS = 5.0
"""How long to keep at a process that SIGKILL does not end, such as one that became another user."""

_POLL_SECONDS = 0.02
_PR_SET_CHILD_SUBREAPER = 36
_ADOPTS_ORPHANS = sys.platform == "linux"
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def become_subreaper() -> int:
    """Adopt orphaned descendants. Returns a descriptor that gets the number of each signal received."""
    if _ADOPTS_ORPHANS:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, *_ENDING_SIGNALS):
        signal.signal(number, lambda *_: None)
    return signals


def reap(on_exit: Callable[[int, int], None]) -> bool:
    """Collect the children that have exited. Returns whether any child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            on_exit(ended[0], os.waitstatus_to_exitcode(ended[1]))
    except ChildProcessError:
        return False
    return True


def descendants(but: Collection[int] = ()) -> list["psutil.Process"]:
    """All that runs below this process, less the trees of the children in `but`."""
    import psutil

    if not but:
        return psutil.Process().children(recursive=True)
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            found += [] if child.pid in but else [child, *child.children(recursive=True)]
    return found


def send(processes: Collection["psutil.Process"], *signals: int) -> None:
    import psutil

    for process in processes:
        with suppress(psutil.Error):
            for number in signals:
                process.send_signal(number)


class Keeper:
    def __init__(self, control: socket.socket) -> None:
        self.control = control
        self.signals = become_subreaper()
        self.watched = [self.signals, control.fileno()]
        self.command: subprocess.Popen[bytes] | None = None
        self.ending = False
        self.hurry = False
        self.seconds_to_finish = 0.0
        self.seen: set[psutil.Process] = set()

    def keep(self, streams: list[int]) -> None:
        try:
            self.start(streams)
            while self.command and not self.ending:
                self.wait(None)
            deadline = time.monotonic() + self.seconds_to_finish
            while self.seconds_to_finish and (left := deadline - time.monotonic()) > 0:
                self.wait(left)
        finally:
            self.end_tree()

    def start(self, streams: list[int]) -> None:
        chunks = [b""]
        while b"\n" not in chunks[-1] and (chunk := self.control.recv(65536)):
            chunks.append(chunk)
        if not chunks[-1].endswith(b"\n"):
            return  # The runner has died, or has already asked for the end.
        request = json.loads(b"".join(chunks))
        stdin, stdout, stderr = streams
        try:
            self.command = subprocess.Popen(
                request["argv"],
                cwd=request["cwd"],
                env=request["env"],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
            self.seconds_to_finish = request["finish"]
        except OSError as error:
            self.tell(errno=error.errno)
        for stream in streams:
            os.close(stream)

    def tell(self, **news: Any) -> None:
        with suppress(OSError):
            self.control.sendall(json.dumps(news).encode() + b"\n")

    def wait(self, timeout: float | None) -> None:
        ready, _, _ = select.select(self.watched, [], [], timeout)
        if self.signals in ready and set(os.read(self.signals, 4096)) & set(_ENDING_SIGNALS):
            self.ending = True
        if self.control.fileno() in ready:
            orders = b""
            with suppress(OSError):
                orders = self.control.recv(4096)
            self.ending = True
            self.hurry |= KILL in orders
            if orders:
                self.seconds_to_finish = 0
            else:
                self.watched = [self.signals]
        reap(self.note_exit)

    def note_exit(self, pid: int, exit_code: int) -> None:
        if self.command and pid == self.command.pid:
            self.ending, self.seconds_to_finish = True, 0
            self.tell(exit_code=exit_code)

    def members(self) -> list["psutil.Process"]:
        """What is left of the tree. On Linux no child means no descendant, so the usual case scans nothing."""
        has_children = reap(self.note_exit)
        if _ADOPTS_ORPHANS:
            return descendants() if has_children else []
        import psutil

        # Orphans are not adopted here: go by the command's session and by what was seen below it.
        self.seen.update(descendants())
        for process in psutil.process_iter():
            with suppress(OSError):
                if self.command and os.getsid(process.pid) == self.command.pid:
                    self.seen.add(process)
        return [process for process in self.seen if process.is_running()]

    def is_alive(self) -> bool:
        return reap(self.note_exit) if _ADOPTS_ORPHANS else bool(self.members())

    def end_tree(self) -> None:
        if not self.is_alive():
            return
        send(self.members(), signal.SIGTERM, signal.SIGCONT)
        deadline = time.monotonic() + GRACE_SECONDS
        while self.is_alive() and not self.hurry and time.monotonic() < deadline:
            self.wait(_POLL_SECONDS)
        deadline = time.monotonic() + KILL_SECONDS
        while self.is_alive() and time.monotonic() < deadline:
            send(self.members(), signal.SIGKILL)
            self.wait(_POLL_SECONDS)
        if survivors := self.members():
            self.tell(survivors=[process.pid for process in survivors])


class Guardian:
    def __init__(self, requests: socket.socket) -> None:
        self.requests = requests
        self.signals = become_subreaper()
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
        """Fork a keeper for the next request. False once the runner is gone."""
        message, descriptors, _, _ = socket.recv_fds(self.requests, 1, 4)
        if message == HOLD:
            return True
        with suppress(OSError):
            if message:
                self.keepers.add(os.fork() or self.become_keeper(descriptors))
        for descriptor in descriptors:
            os.close(descriptor)
        return bool(message)

    def become_keeper(self, descriptors: list[int]) -> int:
        exit_code = 1
        try:
            self.requests.close()
            Keeper(socket.socket(fileno=descriptors[0])).keep(descriptors[1:])
            exit_code = 0
        finally:
            os._exit(exit_code)


if __name__ == "__main__":
    Guardian(socket.socket(fileno=int(sys.argv[1]))).serve()
