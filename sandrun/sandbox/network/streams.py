"""The two ends of a proxied connection, and copying between them."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

CHUNK_BYTES = 64 * 1024


class Stream(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def send(self, data: bytes) -> None:
        if self.writer.can_write_eof():  # Not TLS, where a limit of 0 stalls.
            self.writer.transport.set_write_buffer_limits(0)  # So that `close` finds nothing unsent.
        self.writer.write(data)
        await self.writer.drain()

    def close(self) -> None:
        """At once, even if the other end has stopped reading."""
        self.writer.transport.abort()

    async def read_head(self) -> bytes:
        """Of an HTTP response."""
        return await self.reader.readuntil(b"\r\n\r\n")


def status_of(head: bytes) -> int:
    return int(head[9:12])


async def copy(source: Stream, sink: Stream) -> None:
    while chunk := await source.reader.read(CHUNK_BYTES):
        await sink.send(chunk)
    if sink.writer.can_write_eof():
        sink.writer.write_eof()


async def exchange(sending: Coroutine[Any, Any, None], receiving: Coroutine[Any, Any, None]) -> None:
    """Both at once, until `receiving` ends. A server may answer, and close, before it has read all."""

    async def send() -> None:
        with suppress(OSError):
            await sending

    async with asyncio.TaskGroup() as tasks:
        sender = tasks.create_task(send())
        await receiving
        sender.cancel()
    sending.close()  # It may never have started.


async def relay(client: Stream, server: Stream) -> None:
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(copy(client, server))
        tasks.create_task(copy(server, client))
