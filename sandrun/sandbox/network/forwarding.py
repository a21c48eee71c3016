"""Moves bytes between a sandbox's client and a server, once `connection.py` has allowed that.

A tunnel is relayed as it is. Of plain HTTP, one request is passed on; what follows it on the connection is never sent,
so it cannot go unchecked. If the user has a proxy of their own, both go through that.
"""

import asyncio
import re
from base64 import b64encode
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.request import getproxies

import h11

from sandrun.workflow.hosts import Host

CHUNK_BYTES = 64 * 1024

Headers = list[tuple[bytes, bytes]]

_HEADERS_FOR_THE_PROXY = (b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization")
_CONNECTION_HEADER = re.compile(rb"\r\n(?:connection|keep-alive):[^\r]*", re.IGNORECASE)
_SWITCHING_PROTOCOLS = 101


class Stream(NamedTuple):
    """One end of a proxied connection."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def send(self, data: bytes) -> None:
        if self.writer.can_write_eof():  # Otherwise it is TLS, where a limit of 0 stalls.
            self.writer.transport.set_write_buffer_limits(0)  # Then `close` finds nothing unsent.
        self.writer.write(data)
        await self.writer.drain()

    def close(self) -> None:
        """Closes at once, even if the other end has stopped reading."""
        self.writer.transport.abort()

    async def read_response_head(self) -> bytes:
        return await self.reader.readuntil(b"\r\n\r\n")


async def relay(client: Stream, server: Stream) -> None:
    """Copies in both directions, until both have ended."""
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_copy(client, server))
        tasks.create_task(_copy(server, client))


async def _copy(source: Stream, sink: Stream) -> None:
    while chunk := await source.reader.read(CHUNK_BYTES):
        await sink.send(chunk)
    if sink.writer.can_write_eof():
        sink.writer.write_eof()


class Incoming:
    """A client's request, read piece by piece."""

    def __init__(self, client: Stream, already_read: bytes = b"") -> None:
        self.client = client
        self._parser = h11.Connection(h11.SERVER, CHUNK_BYTES)
        if already_read:
            self._parser.receive_data(already_read)

    async def next_event(self) -> h11.Event:
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            self._parser.receive_data(await self.client.reader.read(CHUNK_BYTES))
        assert isinstance(event, h11.Event)
        return event

    async def head(self) -> h11.Request:
        request = await self.next_event()
        if not isinstance(request, h11.Request):
            raise EOFError
        return request

    @property
    def unread(self) -> bytes:
        return self._parser.trailing_data[0]


async def forward(incoming: Incoming, request: h11.Request, server: Stream, added: Headers) -> None:
    """Sends `request` with the body from `incoming`, and sends the response back.

    The `added` headers are for the user's own proxy.
    """
    is_websocket = any(name == b"upgrade" and value.lower() == b"websocket" for name, value in request.headers)
    headers = [*_headers_to_pass_on(request, is_websocket), *added]
    headers.append((b"Connection", b"Upgrade" if is_websocket else b"close"))
    outgoing = h11.Connection(h11.CLIENT)
    await server.send(outgoing.send(h11.Request(method=request.method, target=request.target, headers=headers)))
    await _send_while_receiving(_send_body(incoming, outgoing, server), _send_back(incoming, server, is_websocket))


def _headers_to_pass_on(request: h11.Request, is_websocket: bool) -> Headers:
    dropped = set(_HEADERS_FOR_THE_PROXY)
    if not is_websocket:  # An upgrade to HTTP/2 could name other hosts.
        dropped |= {b"upgrade", b"http2-settings"}
    if any(name == b"transfer-encoding" for name, _ in request.headers):  # Two lengths could hide a second request.
        dropped.add(b"content-length")
    return [(name, value) for name, value in request.headers.raw_items() if name.lower() not in dropped]


async def _send_body(incoming: Incoming, outgoing: h11.Connection, server: Stream) -> None:
    while outgoing.our_state is h11.SEND_BODY:
        event = await incoming.next_event()
        await server.send(outgoing.send(event) or b"")


async def _send_back(incoming: Incoming, server: Stream, is_websocket: bool) -> None:
    client = incoming.client
    head = await server.read_response_head()
    while 100 <= _status_of(head) < 200:
        await client.send(head)
        if _status_of(head) == _SWITCHING_PROTOCOLS and is_websocket:
            await server.send(incoming.unread)
            await relay(client, server)
            return
        head = await server.read_response_head()
    other_lines = _CONNECTION_HEADER.sub(b"", head).removesuffix(b"\r\n")
    await client.send(other_lines + b"Connection: close\r\n\r\n")
    await _copy(server, client)


async def _send_while_receiving(sending: Coroutine[Any, Any, None], receiving: Coroutine[Any, Any, None]) -> None:
    """Runs both until `receiving` ends. A server may answer, and close, before it has read all."""

    async def send() -> None:
        with suppress(OSError):
            await sending

    async with asyncio.TaskGroup() as tasks:
        sender = tasks.create_task(send())
        await receiving
        sender.cancel()
    sending.close()  # It may never have started.


def _status_of(head: bytes) -> int:
    return int(head[9:12])  # It follows "HTTP/1.1 ".


@dataclass(eq=False, repr=False)
class Upstream:
    """The user's own proxy. Only sandrun's own variables name it, never a workflow's."""

    host: Host
    is_tls: bool
    headers: Headers

    async def connect(self) -> Stream:
        return Stream(*await asyncio.open_connection(self.host.name, self.host.port, ssl=self.is_tls or None))

    async def open_tunnel(self, stream: Stream, target: Host) -> None:
        lines = [f"CONNECT {target} HTTP/1.1".encode(), f"Host: {target}".encode()]
        lines += [name + b": " + value for name, value in self.headers]
        await stream.send(b"\r\n".join(lines) + b"\r\n\r\n")
        status = _status_of(await stream.read_response_head())
        if not 200 <= status < 300:
            raise OSError(f"your own proxy answered {status}")


def upstream_for(scheme: str, target: Host) -> Upstream | None:
    """Returns the user's proxy for `target`, if any. Raises OSError if the variables name one that cannot be used."""
    proxies = getproxies()
    address = proxies.get(scheme) or proxies.get("all")
    if not address:
        return None
    if "://" not in address:
        address = f"http://{address}"
    # httpx is slow to load, and only a user who has a proxy needs it.
    import httpx

    from sandrun.process.no_proxy import is_exempt

    try:
        if is_exempt(httpx.URL(f"{scheme}://{target}"), proxies.get("no", "")):
            return None
        url = httpx.URL(address)
    except httpx.InvalidURL:
        raise OSError("the proxy variables are not usable") from None  # httpx's message may hold the password.
    if url.scheme not in ("http", "https"):
        raise OSError("your own proxy must be an http:// or https:// one")
    headers = []
    if url.userinfo:
        login = b64encode(f"{url.username}:{url.password}".encode())
        headers.append((b"Proxy-Authorization", b"Basic " + login))
    is_tls = url.scheme == "https"
    default_port = 443 if is_tls else 80
    return Upstream(Host(url.host, url.port or default_port), is_tls, headers)
