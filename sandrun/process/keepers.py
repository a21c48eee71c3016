"""The runner's side of the guardian: starts it, and keeps its idle keepers for the next command."""

import asyncio
import errno
import os
import resource
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sandrun.process import protocol

_GUARDIAN = os.path.join(os.path.dirname(__file__), "guardian.py")
# A command has three pipes, two logs and its keeper's socket, and two more while it starts.
_DESCRIPTORS_EACH = 8
_OTHER_DESCRIPTORS = 32
_USUAL_DESCRIPTORS = 10_240
_SPARE_KEEPERS = 4


class Keepers:
    """A pool of keepers, each known by its socket. It grows as more commands run at once."""

    def __init__(self) -> None:
        self._idle: list[socket.socket] = []
        self._engaged = 0
        self._expected = 0
        self._held: list[int] = []
        # The keepers' ends of their sockets, oldest first, until the guardian says that it has them.
        # macOS may take a socket for garbage while only a message in flight refers to it.
        self._in_flight: deque[socket.socket] = deque()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._start_guardian()

    def _start_guardian(self) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._guardian = subprocess.Popen(
                [sys.executable, "-SP", _GUARDIAN, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        for descriptor in self._held:
            socket.send_fds(self._requests, [protocol.HOLD], [descriptor])

    def _order(self, order: bytes, descriptor: int) -> None:
        """Sends an order to the guardian. One that was killed is replaced, and its keepers go on without it."""
        try:
            socket.send_fds(self._requests, [order], [descriptor])
        except OSError:
            self._close_in_flight(len(self._in_flight))
            self._requests.close()
            self._guardian.poll()
            self._start_guardian()
            socket.send_fds(self._requests, [order], [descriptor])

    @contextmanager
    def expecting_one(self) -> Iterator[None]:
        """Has a keeper ready for a command that is about to come."""
        self._expected += 1
        try:
            if self._engaged + len(self._idle) < self._expected:
                self._order_spare()
            yield
        finally:
            self._expected -= 1
            # A surplus keeper is dismissed now, so that the run's end need not wait for it.
            if self._idle and self._engaged + len(self._idle) > self._expected + _SPARE_KEEPERS:
                self._idle.pop(0).close()

    def _order_spare(self) -> None:
        """Has the guardian fork a keeper while this process goes on. If that fails, the next command tries again."""
        with suppress(OSError):
            self._idle.insert(0, self._new_keeper())

    def _new_keeper(self) -> socket.socket:
        self._read_receipts()  # Many keepers may be ordered before the loop gets to them.
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        try:
            self._order(protocol.KEEPER, theirs.fileno())
        except ConnectionError:  # If no guardian stays alive, the keeper's first use says so.
            theirs.close()
            return ours
        self._in_flight.append(theirs)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._requests, self._read_receipts)
        return ours

    def _read_receipts(self) -> None:
        """Closes our copy of each socket that the guardian says it has received."""
        if not self._in_flight:
            return
        try:
            receipts = self._requests.recv(len(self._in_flight), socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except ConnectionError:
            receipts = b""
        # A guardian that was killed sends no more. Closing the rest tells each command that it has no keeper.
        self._close_in_flight(len(receipts) or len(self._in_flight))

    def _close_in_flight(self, count: int) -> None:
        for _ in range(count):
            self._in_flight.popleft().close()
        if self._loop and not self._in_flight:
            self._loop.remove_reader(self._requests)
            self._loop = None

    def hold(self, descriptor: int) -> None:
        """Has the guardian and all later keepers keep a descriptor open."""
        self._order(protocol.HOLD, descriptor)
        self._held = [descriptor]
        # Keepers outlive a guardian that is killed, and only those forked from now on have the descriptor.
        self.dismiss_idle()
        self._order_spare()

    def engage(self, request: bytes, streams: list[int]) -> tuple[socket.socket, bytes]:
        """Sends a command to a keeper. Returns its socket, and what did not fit into that at once."""
        message = protocol.START + len(request).to_bytes(protocol.LENGTH_BYTES) + request
        self._read_receipts()  # An idle keeper that was killed shows only once its end is closed here too.
        new_ones = 0
        while True:
            if self._idle:
                keeper = self._idle.pop()
            else:
                keeper = self._new_keeper()
                new_ones += 1
            try:
                sent = socket.send_fds(keeper, [message], streams)
                self._engaged += 1
                return keeper, message[sent:]
            except ConnectionError:  # An idle one may have been killed, or the guardian just as it was asked.
                keeper.close()
                if new_ones > 1:
                    raise OSError(errno.ESRCH, "sandrun's guardian process was killed or cannot fork") from None
            except OSError:
                keeper.close()
                raise

    def release(self, keeper: socket.socket, is_free: bool) -> None:
        """Takes a keeper back after its command. It is used again only if it has said that it `is_free`."""
        self._engaged -= 1
        if is_free:
            self._idle.append(keeper)
        else:
            keeper.close()

    def dismiss_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def close(self) -> None:
        self.dismiss_idle()
        self._close_in_flight(len(self._in_flight))
        # Its end of the socket closes as it exits, which is told at once; `wait` with a timeout only polls.
        with self._requests, suppress(OSError):
            self._requests.shutdown(socket.SHUT_WR)
            self._requests.settimeout(protocol.KILL_SECONDS)
            while self._requests.recv(4096):
                pass  # These are late receipts.
            self._guardian.wait()


def room_for(commands: int) -> int:
    """Raises this process's limit on open files, and returns how many of `commands` it then holds at once.

    Call it once the guardian has started, so that the commands keep the user's own limit.
    """
    soft, hard = (sys.maxsize if each < 0 else each for each in resource.getrlimit(resource.RLIMIT_NOFILE))
    # macOS refuses a high limit, whatever its hard one says.
    for wanted in (_USUAL_DESCRIPTORS, commands * _DESCRIPTORS_EACH + _OTHER_DESCRIPTORS):
        with suppress(OSError, ValueError, OverflowError):
            raised = min(wanted, hard)
            if soft < raised:
                resource.setrlimit(resource.RLIMIT_NOFILE, (raised, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
                soft = raised
    return max(1, min(commands, (soft - _OTHER_DESCRIPTORS) // _DESCRIPTORS_EACH))
