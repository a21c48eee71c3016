"""Pipes served by the event loop, and lines cut from their chunks."""

import asyncio
import os
from collections.abc import Callable

_CHUNK_BYTES = 64 * 1024
_LARGEST_PIPE_BYTES = 1024 * 1024


class PipeReader:
    """Hands on each chunk of a pipe as it comes."""

    def __init__(self, descriptor: int, on_chunk: Callable[[bytes], None]) -> None:
        self._descriptor = descriptor
        self._on_chunk = on_chunk
        self._has_ended = False
        os.set_blocking(descriptor, False)
        asyncio.get_running_loop().add_reader(descriptor, self._read)

    def _read(self) -> int:
        try:
            chunk = os.read(self._descriptor, _CHUNK_BYTES)
        except BlockingIOError:
            return 0
        if chunk:
            self._on_chunk(chunk)
        else:
            self._has_ended = True
            asyncio.get_running_loop().remove_reader(self._descriptor)
        return len(chunk)

    def close(self) -> None:
        """Takes what the pipe holds, without waiting for whoever may still have its other end."""
        left = _LARGEST_PIPE_BYTES
        while left > 0 and not self._has_ended:
            count = self._read()
            if not count:
                break
            left -= count
        if not self._has_ended:
            asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)


class PipeWriter:
    """Writes as the reader makes room, then closes. A reader that leaves early is no error."""

    def __init__(self, descriptor: int, data: bytes) -> None:
        self._descriptor: int | None = descriptor
        self._left = memoryview(data)
        os.set_blocking(descriptor, False)
        self._is_waiting = False
        self._write(descriptor)
        if self._descriptor is not None:
            self._is_waiting = True
            asyncio.get_running_loop().add_writer(descriptor, self._write, descriptor)

    def _write(self, descriptor: int) -> None:
        try:
            written = os.write(descriptor, self._left[:_CHUNK_BYTES])
            self._left = self._left[written:]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._left = memoryview(b"")
        if not self._left:
            self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            if self._is_waiting:
                asyncio.get_running_loop().remove_writer(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None


class LineBuffer:
    """Cuts chunks into lines, in time linear in the stream."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self.waiting = 0
        """The length of the line that has not ended yet."""

    def feed(self, chunk: bytes) -> list[bytes]:
        """The lines that `chunk` completes, without their newlines."""
        *lines, rest = chunk.split(b"\n")
        if lines:
            self._parts.append(lines[0])
            lines[0] = self.take()
        self._parts.append(rest)
        self.waiting += len(rest)
        return lines

    def take(self) -> bytes:
        """Removes and returns the line that has not ended yet."""
        line = b"".join(self._parts)
        self._parts.clear()
        self.waiting = 0
        return line
