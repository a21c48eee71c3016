"""Passes on one request in plain HTTP. What follows it on the connection is never sent, so it cannot go unchecked."""

import re

import h11

from sandrun.sandbox.network.streams import CHUNK_BYTES, Stream, copy, exchange, relay, status_of

_FOR_THE_PROXY = (b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization")
_CONNECTION_HEADER = re.compile(rb"\r\n(?:connection|keep-alive):[^\r]*", re.IGNORECASE)


class Incoming:
    """A client's request, read piece by piece."""

    def __init__(self, client: Stream, start: bytes = b"") -> None:
        self.client, self._parser = client, h11.Connection(h11.SERVER, CHUNK_BYTES)
        if start:
            self._parser.receive_data(start)

    async def next_event(self) -> h11.Event:
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            self._parser.receive_data(await self.client.reader.read(CHUNK_BYTES))
        assert isinstance(event, h11.Event)
        return event

    async def head(self) -> h11.Request:
        if not isinstance(request := await self.next_event(), h11.Request):
            raise EOFError
        return request

    @property
    def unread(self) -> bytes:
        return self._parser.trailing_data[0]


async def forward(incoming: Incoming, request: h11.Request, server: Stream, added: list[tuple[bytes, bytes]]) -> None:
    """`request` is the head to send, and `incoming` has its body. The `added` headers are for the user's own proxy."""
    client, names = incoming.client, {name for name, _ in request.headers}
    is_websocket = (b"upgrade", b"websocket") in [(name, value.lower()) for name, value in request.headers]
    # An upgrade to HTTP/2 could name other hosts, and two lengths could hide a second request.
    dropped = {*_FOR_THE_PROXY, *([] if is_websocket else [b"upgrade", b"http2-settings"])}
    dropped |= {b"content-length"} if b"transfer-encoding" in names else set()
    headers = [(name, value) for name, value in request.headers.raw_items() if name.lower() not in dropped]
    headers += [*added, (b"Connection", b"Upgrade" if is_websocket else b"close")]
    outgoing = h11.Connection(h11.CLIENT)

    async def send_body() -> None:
        while outgoing.our_state is h11.SEND_BODY:
            await server.send(outgoing.send(await incoming.next_event()) or b"")

    async def send_back() -> None:
        while 100 <= (status := status_of(head := await server.read_head())) < 200:
            await client.send(head)
            if status == 101 and is_websocket:
                await server.send(incoming.unread)
                await relay(client, server)
                return
        await client.send(_CONNECTION_HEADER.sub(b"", head)[:-2] + b"Connection: close\r\n\r\n")
        await copy(server, client)

    await server.send(outgoing.send(h11.Request(method=request.method, target=request.target, headers=headers)))
    await exchange(send_body(), send_back())


def refusal(status: str, message: str) -> bytes:
    body = f"{message}\n".encode()
    head = f"HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    return head.encode() + body
