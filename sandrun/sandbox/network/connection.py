"""Serves one connection from a sandbox: checks where it wants to go, then connects it."""

import asyncio
import re
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress

import h11

from sandrun.sandbox.network.plain_http import Incoming, forward, refusal
from sandrun.sandbox.network.rules import LOCALHOST, AllowList, Blocked, local_kind
from sandrun.sandbox.network.streams import CHUNK_BYTES, Stream, relay
from sandrun.sandbox.network.tls import HANDSHAKE, read_hello
from sandrun.sandbox.network.upstream import Upstream, upstream_for
from sandrun.workflow.hosts import Host, parse_host

_URL = re.compile(rb"http://(?P<authority>[^/?#]*)(?P<path>.*)", re.IGNORECASE)
_SSH_PORT = 22
_SECONDS_FOR_AN_ADDRESS = 10
_BROKEN = (OSError, EOFError, ValueError, h11.ProtocolError, asyncio.LimitOverrunError)


class Connection:
    def __init__(self, client: Stream, allowed: AllowList, on_blocked: Callable[[str, str], None]) -> None:
        self._client, self._allowed, self._on_blocked = client, allowed, on_blocked
        self._cleanup = ExitStack()

    async def serve(self, service: Host | None) -> None:
        """`service` is the loopback service that the client has connected to, if not to the proxy."""
        with self._cleanup:
            try:
                await (self._pass_to(service) if service else self._proxy())
            except* _BROKEN:
                pass  # Either end may hang up or talk nonsense. The other sees the connection close.

    async def _pass_to(self, service: Host) -> None:
        await relay(self._client, await self._connect(service, self._allowed.addresses_of(service)))

    async def _proxy(self) -> None:
        incoming = Incoming(self._client)
        request = await incoming.head()
        try:
            if request.method == b"CONNECT":
                await self._tunnel(self._target(request.target, 443), incoming.unread)
            elif url := _URL.fullmatch(request.target):
                await self._fetch(self._target(url["authority"], 80), url["path"], request, incoming)
            else:
                await self._client.send(refusal("400 Bad Request", "this proxy takes CONNECT and http:// URLs"))
        except Blocked as blocked:
            self._on_blocked(blocked.host, blocked.reason)
            await self._client.send(refusal("403 Blocked by sandbox.network", str(blocked)))

    def _target(self, authority: bytes, default_port: int) -> Host:
        """Checked before any look-up, which would carry the name out."""
        target, spelled = _parse(authority, default_port)
        if not self._allowed.allows(target):
            raise Blocked(spelled, "it is not listed")
        return target

    async def _fetch(self, target: Host, path: bytes, request: h11.Request, incoming: Incoming) -> None:
        headers = _headers_for(target, request)
        server, upstream = await self._open("http", target)
        path = path if path.startswith(b"/") else b"/" + path
        if upstream:
            path = f"http://{target}".encode() + path
        head = h11.Request(method=request.method, target=path, headers=headers)
        await forward(incoming, head, server, upstream.headers if upstream else [])

    async def _tunnel(self, target: Host, start: bytes) -> None:
        """A server may answer for many names, so the one that is asked for inside must be the target's."""
        server, _ = await self._open("https", target)
        await self._client.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
        if not (target.is_address or target.name == "localhost" or target.port == _SSH_PORT):
            if not (start := start or await self._client.reader.read(CHUNK_BYTES)):
                return
            if not start.startswith(HANDSHAKE):
                await self._fetch_in_tunnel(target, Incoming(self._client, start), server)
                return
            start, name = await read_hello(self._client.reader, start)
            if name is None:
                raise Blocked(target, "its TLS greeting names no host")
            _require_name_of(target, name.encode(), "TLS name")
        await server.send(start)
        await relay(self._client, server)

    async def _fetch_in_tunnel(self, target: Host, incoming: Incoming, server: Stream) -> None:
        """Node.js asks for a tunnel even for an http:// URL."""
        try:
            request = await incoming.head()
        except h11.ProtocolError:
            raise Blocked(target, "it was spoken to in neither TLS nor HTTP/1") from None
        if not request.target.startswith(b"/") or request.method == b"CONNECT":
            raise Blocked(target, "it was asked to act as a proxy")
        head = h11.Request(method=request.method, target=request.target, headers=_headers_for(target, request))
        await forward(incoming, head, server, [])

    async def _open(self, scheme: str, target: Host) -> tuple[Stream, Upstream | None]:
        """Connects to the very addresses that were checked, so a second look-up cannot give another."""
        try:
            addresses = self._allowed.usable(target, await _resolve(target))
            upstream = None if any(map(local_kind, addresses)) else upstream_for(scheme, target)
            if upstream is None:
                return await self._connect(target, addresses), None
            server = self._owned(await upstream.connect())
            if scheme == "https":
                await upstream.open_tunnel(server, target)
            return server, upstream
        except OSError as error:
            await self._client.send(refusal("502 Bad Gateway", f"sandrun's proxy cannot reach {target}: {error}"))
            raise

    async def _connect(self, target: Host, addresses: list[str]) -> Stream:
        failure = OSError("the name does not resolve")
        for address in addresses:
            try:
                async with asyncio.timeout(None if address == addresses[-1] else _SECONDS_FOR_AN_ADDRESS):
                    return self._owned(Stream(*await asyncio.open_connection(address, target.port)))
            except OSError as error:
                failure = error
        raise failure

    def _owned(self, server: Stream) -> Stream:
        self._cleanup.callback(server.close)
        return server


def _parse(authority: bytes, default_port: int | None) -> tuple[Host, str]:
    """The host, and how to record it: as it was spelled, or a secret in it would not be found and masked."""
    try:
        host = parse_host(text := authority.decode("ascii"), default_port)
    except ValueError:
        raise Blocked("(a malformed name)", "it is not a host") from None
    return host, text if text.endswith(f":{host.port}") else f"{text}:{host.port}"


def _require_name_of(target: Host, authority: bytes, what: str) -> None:
    named, spelled = _parse(authority, target.port)
    if named.name != target.name:
        raise Blocked(spelled, f"it was the {what} on a connection to another host")


def _headers_for(target: Host, request: h11.Request) -> list[tuple[bytes, bytes]]:
    headers = request.headers.raw_items()
    if (named := dict(request.headers).get(b"host")) is None:
        return [(b"Host", str(target).encode()), *headers]
    _require_name_of(target, named, "Host header")
    return headers


async def _resolve(target: Host) -> list[str]:
    """Empty if it is not known here. The user's own proxy may know it."""
    if target.name == "localhost":  # /etc/hosts may give it only one of them.
        return list(LOCALHOST)
    with suppress(socket.gaierror):
        found = await asyncio.get_running_loop().getaddrinfo(target.name, target.port, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(str(each[4][0]) for each in found))
    return []
