"""A keeper's part for a command that only hands its work to an engine, as `podman run` does.

Signals to such a client end nothing, and its exit code may be the engine's own. So the work is ended through the
engine, and reports in a file. A keeper loads this module, so it imports nothing of sandrun outside this package.
"""

import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from sandrun.process import protocol
from sandrun.process.tree import Tree, send

_STATUS_BYTES = 32


class DelegatedTree(Tree):
    """The tree of an engine's client, and the work that it hands over. `spawn.Delegation` explains the arguments."""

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
        self.folder = folder
        self.script = script
        self.terminate = terminate
        self.remove = remove
        self.removes_itself = removes_itself
        self.env: dict[bytes, bytes] = {}
        self.exit_codes: dict[int | None, int] = {}

    def spawn(self, argv: list[bytes], env: dict[bytes, bytes], streams: list[int]) -> int:
        self.env = env
        os.mkdir(self.folder, 0o700)
        for name, content in ((protocol.SCRIPT, self.script), (protocol.STATUS, b"")):
            with open(os.path.join(self.folder, name), "xb") as file:
                file.write(content)
        return super().spawn(argv, env, streams)

    def status(self) -> bytes:
        """What the work has reported: nothing yet, a word such as `started`, or its exit code."""
        with suppress(OSError), open(os.path.join(self.folder, protocol.STATUS), "rb") as file:
            return file.read(_STATUS_BYTES).strip()
        return b""

    def on_exit(self, pid: int, exit_code: int) -> None:
        self.exit_codes[pid] = exit_code
        if pid != self.pid:
            return
        status = self.status()
        if exit_code == 0 and status.isdigit():
            self.report_exit(f"exit {int(status)}")
        elif status.isalpha():
            self.report_exit(f"unfinished {status.decode()}")
        elif status:
            self.report_exit("unfinished started")
        else:
            self.report_exit("unfinished -")

    def client_has_ended(self) -> bool:
        return self.pid in self.exit_codes

    def is_creation_over(self) -> bool:
        """Whether the engine is no longer in the middle of making the container."""
        return self.client_has_ended() or bool(self.status())

    def end(self) -> list[int]:
        if self.pid:
            self.end_work()
            # The engine's own helpers are still tidying up.
            self.wait_until(lambda: not self.is_alive(), protocol.KILL_SECONDS)
        survivors = super().end()
        protocol.remove_files(self.folder)
        return survivors

    def end_work(self) -> None:
        """Ends the container through the engine and removes it. Tells the runner if the removal fails."""
        if not self.client_has_ended():
            with suppress(OSError):
                os.truncate(os.path.join(self.folder, protocol.SCRIPT), 0)  # If it has not begun, it now never will.
            # A client that is cut short while it makes the container may leave half of one.
            self.wait_until(lambda: self.is_creation_over() or self.must_hurry, protocol.ENGINE_SECONDS)
            self.wait_until(self.is_creation_over, protocol.KILL_SECONDS)
        if self.status() and not (self.client_has_ended() or self.must_hurry):
            self.call(self.terminate)
            self.wait_until(lambda: self.client_has_ended() or self.must_hurry, protocol.GRACE_SECONDS)
        if self.exit_codes.get(self.pid) == 0 and self.removes_itself:
            return
        # The client may be removing it too, and then one of the two fails.
        is_removed = self.call(self.remove)
        if self.pid and not self.wait_until(self.client_has_ended, protocol.KILL_SECONDS):
            send([self.pid], signal.SIGKILL)
            is_removed = False
        if not (is_removed or self.call(self.remove)) and self.status():
            self.tell("unremoved")

    def call(self, argv: list[str]) -> bool:
        """Runs one of the engine's commands, and returns whether it succeeded."""
        with suppress(OSError), open(os.devnull, "r+b") as nothing:
            pid = super().spawn(list(map(os.fsencode, argv)), self.env, [nothing.fileno()] * 3)
            self.wait_until(lambda: pid in self.exit_codes, protocol.ENGINE_SECONDS)
            return self.exit_codes.get(pid) == 0
        return False

    def wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self.wait(0.05)
        return condition()
