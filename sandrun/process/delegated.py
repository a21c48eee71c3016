"""A keeper's part for a command that only hands its work to an engine, as `podman run` does.

Signals to such a client end nothing, and its exit code may be the engine's own. So the work is ended through the
engine, and reports in a file. A keeper loads this module, so it imports nothing of sandrun but the guardian.
"""

import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from sandrun.process.guardian import GRACE_SECONDS, KILL_SECONDS, Tree, send

SCRIPT, STATUS = "script", "status"
ENGINE_SECONDS = 60.0
"""For one step of a busy engine."""
_STATUS_BYTES = 32


def remove_files(folder: str) -> None:
    for name in (SCRIPT, STATUS):
        with suppress(OSError):
            os.unlink(os.path.join(folder, name))
    with suppress(OSError):
        os.rmdir(folder)


class DelegatedTree(Tree):
    """See `Delegation` in spawn.py for the arguments."""

    def __init__(
        self,
        control: socket.socket,
        signals: int,
        folder: str,
        script: bytes,
        terminate: list[str],
        remove: list[str],
        removes_itself: bool,
    ) -> None:
        super().__init__(control, signals)
        self.folder, self.script, self.terminate, self.remove = folder, script, terminate, remove
        self.removes_itself = removes_itself
        self.env: dict[bytes, bytes] = {}
        self.exit_codes: dict[int | None, int] = {}

    def spawn(self, argv: list[bytes], env: dict[bytes, bytes], streams: list[int]) -> int:
        self.env = env
        os.mkdir(self.folder, 0o700)
        for name, content in ((SCRIPT, self.script), (STATUS, b"")):
            with open(os.path.join(self.folder, name), "xb") as file:
                file.write(content)
        return super().spawn(argv, env, streams)

    def status(self) -> bytes:
        with suppress(OSError), open(os.path.join(self.folder, STATUS), "rb") as file:
            return file.read(_STATUS_BYTES).strip()
        return b""

    def note_exit(self, pid: int, exit_code: int) -> None:
        self.exit_codes[pid] = exit_code
        if pid != self.pid:
            return
        status = self.status()
        if exit_code == 0 and status.isdigit():
            super().note_exit(pid, int(status))
        else:
            self.is_ending, self.has_exited, self.seconds_to_finish = True, True, 0
            self.tell(f"unfinished {status.decode() if status.isalpha() else 'started' if status else '-'}")

    def client_has_ended(self) -> bool:
        return self.pid in self.exit_codes

    def is_made(self) -> bool:
        return self.client_has_ended() or bool(self.status())

    def end(self) -> list[int]:
        if self.pid:
            self.end_work()
            # The engine's own helpers are still tidying up.
            self.wait_until(lambda: not self.is_alive(), KILL_SECONDS)
        survivors = super().end()
        remove_files(self.folder)
        return survivors

    def end_work(self) -> None:
        if not self.client_has_ended():
            with suppress(OSError):
                os.truncate(os.path.join(self.folder, SCRIPT), 0)  # If it has not begun, it now never will.
            # A client that is cut short while it makes the container may leave half of one.
            self.wait_until(lambda: self.is_made() or self.must_hurry, ENGINE_SECONDS)
            self.wait_until(self.is_made, KILL_SECONDS)
        if self.status() and not (self.client_has_ended() or self.must_hurry):
            self.call(self.terminate)
            self.wait_until(lambda: self.client_has_ended() or self.must_hurry, GRACE_SECONDS)
        if self.exit_codes.get(self.pid) == 0 and self.removes_itself:
            return
        # The client may be removing it too, and then one of the two fails.
        is_removed = self.call(self.remove)
        if self.pid and not self.wait_until(self.client_has_ended, KILL_SECONDS):
            send([self.pid], signal.SIGKILL)
            is_removed = False
        if not (is_removed or self.call(self.remove)) and self.status():
            self.tell("unremoved")

    def call(self, argv: list[str]) -> bool:
        """Whether it succeeded."""
        with suppress(OSError), open(os.devnull, "r+b") as nothing:
            pid = super().spawn(list(map(os.fsencode, argv)), self.env, [nothing.fileno()] * 3)
            self.wait_until(lambda: pid in self.exit_codes, ENGINE_SECONDS)
            return self.exit_codes.get(pid) == 0
        return False

    def wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self.wait(0.05)
        return condition()
