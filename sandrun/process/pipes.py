"""Pipes served by the event loop, and lines cut from their chunks."""

import asyncio
import os
from collections.abc import Callable, Iterator

_CHUNK_BYTES = 256 * 1024
_LARGEST_PIPE_BYTES = 1024 * 1024


class PipeReader:
    def __init__(self, descriptor: int, on_chunk: Callable[[bytes], None]) -> None:
        self._descriptor, self._on_chunk = descriptor, on_chunk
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
            asyncio.get_running_loop().remove_reader(self._descriptor)
        return len(chunk)

    def close(self) -> None:
        """Take what the pipe holds, without waiting for whoever may still have its other end."""
        left = _LARGEST_PIPE_BYTES
        while left > 0 and (count := self._read()):
            left -= count
        asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)


class PipeWriter:
    """Writes as the reader makes room, then closes. A reader that leaves early is no error."""

    def __init__(self, descriptor: int, data: bytes) -> None:
        self._descriptor: int | None = descriptor
        self._left = memoryview(data)
        os.set_blocking(descriptor, False)
        asyncio.get_running_loop().add_writer(descriptor, self._write, descriptor)

    def _write(self, descriptor: int) -> None:
        try:
            self._left = self._left[os.write(descriptor, self._left[:_CHUNK_BYTES]) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._left = memoryview(b"")
        if not self._left:
            self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            asyncio.get_running_loop().remove_writer(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = None


class LineBuffer:
    """Cuts chunks into lines, each with its newline, in time linear in the stream."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self.waiting = 0
        """The length of the line that has not ended yet."""

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        *ended, rest = chunk.split(b"\n")
        for part in ended:
            self._parts += (part, b"\n")
            yield self.take()
        if rest:
            self._parts.append(rest)
            self.waiting += len(rest)

    def take(self) -> bytes:
        line = b"".join(self._parts)
        self._parts.clear()
        self.waiting = 0
        return line
