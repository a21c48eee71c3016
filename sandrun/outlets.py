"""Writes to pipes and terminals, whose readers may stall at any time, without holding up a run.

A descriptor that is shared with other programs cannot be made non-blocking, so a thread does the waiting.
"""

import errno
import os
import stat
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from sandrun.disk import write_all
from sandrun.limits import MIB

_PIECE_BYTES = 64 * 1024
_MEMORY_BYTES = MIB
_QUEUE_BYTES = 256 * MIB
_STALL_SECONDS = 2.0
_GATHERING_SECONDS = 0.02


class _Queue:
    """The bytes that wait for a reader. The first of them are kept in memory, and the rest in a temporary file."""

    def __init__(self) -> None:
        self._pieces: deque[bytes] = deque()
        self._in_memory = 0
        self._file: IO[bytes] | None = None
        # The part of the file that is still to be taken.
        self._start = 0
        self._end = 0

    def __len__(self) -> int:
        return self._in_memory + self._end - self._start

    def add(self, data: bytes) -> None:
        """Adds all of `data`, or adds nothing and raises OSError."""
        if not self._end and self._in_memory < _MEMORY_BYTES:
            self._pieces += (data[at : at + _PIECE_BYTES] for at in range(0, len(data), _PIECE_BYTES))
            self._in_memory += len(data)
            return
        if len(self) > _QUEUE_BYTES:
            raise OSError(errno.ENOBUFS, "its reader is too far behind")
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._file.seek(self._end)
        write_all(self._file.fileno(), data)
        self._end += len(data)

    def take(self) -> bytes:
        taken = bytearray()
        while self._pieces and len(taken) < _PIECE_BYTES:
            taken += self._pieces.popleft()
        self._in_memory -= len(taken)
        if taken or not self._file:
            return bytes(taken)
        piece = os.pread(self._file.fileno(), min(_PIECE_BYTES, self._end - self._start), self._start)
        self._start += len(piece)
        if self._start == self._end:
            self._file.truncate(0)
            self._start = self._end = 0
        return piece


class _Outlet:
    """One pipe, socket or terminal, and the thread that writes to it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = os.dup(descriptor)
        self._queue = _Queue()
        self.changed = threading.Condition()
        self.is_awaited = threading.Event()
        """Once it is set, the thread no longer pauses between writes."""
        self.error: OSError | None = None
        self.waiting_since: float | None = None
        """When the reader last took something. It is None while there is nothing for the reader."""
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def is_stalled(self) -> bool:
        since = self.waiting_since  # The thread may reset it at any time.
        return since is not None and time.monotonic() - since > _STALL_SECONDS

    def add(self, data: bytes) -> None:
        with self.changed:
            if self.error:
                raise self.error.with_traceback(None)
            self._queue.add(data)
            self.waiting_since = self.waiting_since or time.monotonic()
            self.changed.notify_all()

    def _serve(self) -> None:
        while not self.error:
            try:
                with self.changed:
                    self.changed.wait_for(lambda: self.waiting_since)
                    piece = self._queue.take()
                write_all(self._descriptor, piece)
            except OSError as error:
                self.error = error
            except MemoryError:  # A runaway template has used up the allowance, and is about to fail.
                continue
            with self.changed:
                if self._queue and not self.error:
                    self.waiting_since = time.monotonic()
                else:
                    self.waiting_since = None
                self.changed.notify_all()
            if self.waiting_since is None:
                # The next lines gather meanwhile, as waking this thread for each of them would slow the run down.
                self.is_awaited.wait(_GATHERING_SECONDS)


class Outlets:
    """Keeps an outlet for each pipe, socket or terminal. The program has one instance, `OUTLETS`."""

    def __init__(self) -> None:
        self._by_file: dict[tuple[int, int], _Outlet] = {}
        self._is_deferring = False
        self._is_interrupted = False

    def write(self, descriptor: int, data: bytes) -> None:
        """Writes `data`, or queues it while writes are deferred.

        In that case an OSError is that of an earlier write, or says that the queue is full.
        """
        if not (self._is_deferring or self._is_interrupted):
            write_all(descriptor, data)
            return
        file = os.fstat(descriptor)
        if stat.S_ISREG(file.st_mode):
            write_all(descriptor, data)
        elif data:
            # Two descriptors of one pipe share a thread, or their lines would be mixed.
            key = file.st_dev, file.st_ino
            if key not in self._by_file:
                self._by_file[key] = _Outlet(descriptor)
            self._by_file[key].add(data)
            if not self._is_deferring:
                self._drain(self._by_file[key])

    def is_stalled(self, descriptor: int) -> bool:
        file = os.fstat(descriptor)
        outlet = self._by_file.get((file.st_dev, file.st_ino))
        return outlet is not None and outlet.is_stalled

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Within this block no write waits. The end of the block waits until the readers have taken everything."""
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False
            for outlet in self._by_file.values():
                with suppress(OSError):
                    self._drain(outlet)

    def note_interruption(self) -> None:
        """The program has been told to end, so a reader that has stalled is no longer waited for."""
        self._is_interrupted = True

    def _drain(self, outlet: _Outlet) -> None:
        """Waits until an outlet's reader has taken everything. Raises OSError if it never will."""
        outlet.is_awaited.set()
        with outlet.changed:
            while outlet.waiting_since:
                if self._is_interrupted and outlet.is_stalled:
                    raise OSError(errno.ETIMEDOUT, "its reader has stalled")
                outlet.changed.wait(0.1)
        if outlet.error:
            raise outlet.error.with_traceback(None)


OUTLETS = Outlets()
