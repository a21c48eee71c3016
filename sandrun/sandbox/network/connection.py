"""Serves one connection from a sandbox: checks where it wants to go, then connects it.

A client names its target in up to three places: the request to the proxy, the TLS greeting and the Host header. One
server may answer for many names, so all of them must agree, and be on the list. Nothing is decrypted.
"""

import asyncio
import re
import socket
import ssl
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import h11

from sandrun.sandbox.network.forwarding import (
    CHUNK_BYTES,
    Headers,
    Incoming,
    Stream,
    Upstream,
    forward,
    relay,
    upstream_for,
)
from sandrun.workflow.hosts import Host, parse_entry, parse_host

LOCALHOST = ("127.0.0.1", "::1")
_THIS_NETWORK = ip_network("0.0.0.0/8")
_NAT64 = ip_network("64:ff9b::/96")
_CLOUD_METADATA = tuple(map(ip_address, ("100.100.100.200", "168.63.129.16", "fd00:ec2::254", "fd20:ce::254")))

_URL = re.compile(rb"http://(?P<authority>[^/?#]*)(?P<path>.*)", re.IGNORECASE)
_SSH_PORT = 22
_SECONDS_FOR_AN_ADDRESS = 10
_TLS_HANDSHAKE = b"\x16"
_LONGEST_GREETING_BYTES = 64 * 1024
_CONNECTION_FAULTS = (OSError, EOFError, ValueError, h11.ProtocolError, asyncio.LimitOverrunError)


class Blocked(Exception):
    def __init__(self, host: object, reason: str) -> None:
        super().__init__(f"sandrun's sandbox blocked {host}: {reason}")
        self.host = str(host)
        self.reason = reason


def local_kind(text: str) -> str | None:
    """Names the kind of an address that leads to this machine or its link. Private networks do not count."""
    address = ip_address(text)
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        address = IPv4Address(address.packed[-4:])
    if address.is_loopback or address.is_unspecified or address in _THIS_NETWORK:
        return "loopback"
    if address.is_link_local or address.is_multicast or address in _CLOUD_METADATA:
        return "link-local"
    return None


class AllowList:
    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = list(map(parse_entry, entries))
        for entry in list(self._entries):
            if entry.name == "localhost":
                self._entries += [Host(address, entry.port) for address in LOCALHOST]

    @property
    def loopback_services(self) -> list[Host]:
        """The listed services on loopback. They answer at the same address inside, as clients use no proxy for it."""
        return [each for each in dict.fromkeys(self._entries) if each.is_address and ip_address(each.name).is_loopback]

    def addresses_of(self, service: Host) -> list[str]:
        """Returns the addresses at which to try a loopback service.

        Inside, `localhost` answers on both IPv4 and IPv6, so a client cannot learn that the server has only the other.
        """
        if service.name in LOCALHOST and Host("localhost", service.port) in self._entries:
            return list(dict.fromkeys([service.name, *LOCALHOST]))
        return [service.name]

    def allows(self, target: Host) -> bool:
        if target.name == "localhost":
            return any(self.allows(Host(address, target.port)) for address in LOCALHOST)
        return any(entry.covers(target) for entry in self._entries)

    def usable(self, target: Host, addresses: list[str]) -> list[str]:
        """Returns those of the target's addresses that may be connected to. Raises Blocked if it has only others."""
        usable = [each for each in addresses if not local_kind(each) or self.allows(Host(each, target.port))]
        if addresses and not usable:
            kind = local_kind(addresses[0])
            first = Host(addresses[0], target.port)
            raise Blocked(target, f"it resolves to the {kind} address {first}, which is not listed")
        return usable


class Connection:
    def __init__(self, client: Stream, allowed: AllowList, on_blocked: Callable[[str, str], None]) -> None:
        self._client = client
        self._allowed = allowed
        self._on_blocked = on_blocked
        self._cleanup = ExitStack()

    async def serve(self, service: Host | None) -> None:
        """Serves the client until the connection ends.

        `service` is the loopback service that the client has connected to, or None if it has connected to the proxy.
        """
        with self._cleanup:
            try:
                if service:
                    await self._pass_to(service)
                else:
                    await self._proxy()
            except* _CONNECTION_FAULTS:
                pass  # Either end may hang up or talk nonsense. The other sees the connection close.

    async def _pass_to(self, service: Host) -> None:
        server = await self._connect(service, self._allowed.addresses_of(service))
        await relay(self._client, server)

    async def _proxy(self) -> None:
        incoming = Incoming(self._client)
        request = await incoming.head()
        try:
            if request.method == b"CONNECT":
                await self._tunnel(self._listed_target(request.target, 443), incoming.unread)
            elif url := _URL.fullmatch(request.target):
                await self._fetch(self._listed_target(url["authority"], 80), url["path"], request, incoming)
            else:
                await self._refuse("400 Bad Request", "this proxy takes CONNECT and http:// URLs")
        except Blocked as blocked:
            self._on_blocked(blocked.host, blocked.reason)
            await self._refuse("403 Blocked by sandbox.network", str(blocked))

    def _listed_target(self, authority: bytes, default_port: int) -> Host:
        """Parses the host that the client asks for, and raises Blocked if it is not listed.

        This comes before any DNS look-up, which would carry the name out of the sandbox.
        """
        target, as_spelled = _parse(authority, default_port)
        if not self._allowed.allows(target):
            raise Blocked(as_spelled, "it is not listed")
        return target

    async def _fetch(self, target: Host, path: bytes, request: h11.Request, incoming: Incoming) -> None:
        headers = _checked_headers(target, request)
        server, upstream = await self._open("http", target)
        if not path.startswith(b"/"):
            path = b"/" + path
        for_upstream = []
        if upstream:
            path = f"http://{target}".encode() + path
            for_upstream = upstream.headers
        head = h11.Request(method=request.method, target=path, headers=headers)
        await forward(incoming, head, server, for_upstream)

    async def _tunnel(self, target: Host, first_bytes: bytes) -> None:
        """Serves a CONNECT request. A server may answer for many names, so the name used inside is checked too."""
        server, _ = await self._open("https", target)
        await self._client.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
        must_check_name = not (target.is_address or target.name == "localhost" or target.port == _SSH_PORT)
        if must_check_name:
            if not first_bytes:
                first_bytes = await self._client.reader.read(CHUNK_BYTES)
            if not first_bytes:
                return
            if not first_bytes.startswith(_TLS_HANDSHAKE):
                await self._fetch_in_tunnel(target, Incoming(self._client, first_bytes), server)
                return
            first_bytes, name = await _read_tls_greeting(self._client.reader, first_bytes)
            if name is None:
                raise Blocked(target, "its TLS greeting names no host")
            _require_name_of(target, name.encode(), "TLS name")
        await server.send(first_bytes)
        await relay(self._client, server)

    async def _fetch_in_tunnel(self, target: Host, incoming: Incoming, server: Stream) -> None:
        """Checks and forwards a plain HTTP request that came through a tunnel, as Node.js sends for an http:// URL."""
        try:
            request = await incoming.head()
        except h11.ProtocolError:
            raise Blocked(target, "it was spoken to in neither TLS nor HTTP/1") from None
        if not request.target.startswith(b"/") or request.method == b"CONNECT":
            raise Blocked(target, "it was asked to act as a proxy")
        head = h11.Request(method=request.method, target=request.target, headers=_checked_headers(target, request))
        await forward(incoming, head, server, [])

    async def _open(self, scheme: str, target: Host) -> tuple[Stream, Upstream | None]:
        """Connects to the target, or to the user's own proxy, which is then returned too.

        A direct connection goes to the very addresses that were checked, as a second look-up could give others.
        """
        try:
            addresses = self._allowed.usable(target, await _resolve(target))
            upstream = None
            if not any(map(local_kind, addresses)):
                upstream = upstream_for(scheme, target)
            if upstream is None:
                return await self._connect(target, addresses), None
            server = await upstream.connect()
            self._cleanup.callback(server.close)
            if scheme == "https":
                await upstream.open_tunnel(server, target)
            return server, upstream
        except OSError as error:
            await self._refuse("502 Bad Gateway", f"sandrun's proxy cannot reach {target}: {error}")
            raise

    async def _connect(self, target: Host, addresses: list[str]) -> Stream:
        """Tries the addresses in turn. Only the last may take as long as it likes."""
        failure = OSError("the name does not resolve")
        for address in addresses:
            seconds = None if address == addresses[-1] else _SECONDS_FOR_AN_ADDRESS
            try:
                async with asyncio.timeout(seconds):
                    server = Stream(*await asyncio.open_connection(address, target.port))
                    self._cleanup.callback(server.close)
                    return server
            except OSError as error:
                failure = error
        raise failure

    async def _refuse(self, status: str, message: str) -> None:
        body = f"{message}\n".encode()
        headers = f"Content-Type: text/plain\r\nContent-Length: {len(body)}\r\nConnection: close\r\n"
        await self._client.send(f"HTTP/1.1 {status}\r\n{headers}\r\n".encode() + body)


def _parse(authority: bytes, default_port: int | None) -> tuple[Host, str]:
    """Returns the host, and its text for the record. The text keeps its spelling, so that a secret in it is masked."""
    try:
        text = authority.decode("ascii")
        host = parse_host(text, default_port)
    except ValueError:
        raise Blocked("(a malformed name)", "it is not a host") from None
    if not text.endswith(f":{host.port}"):
        text += f":{host.port}"
    return host, text


def _require_name_of(target: Host, authority: bytes, what: str) -> None:
    named, as_spelled = _parse(authority, target.port)
    if named.name != target.name:
        raise Blocked(as_spelled, f"it was the {what} on a connection to another host")


def _checked_headers(target: Host, request: h11.Request) -> Headers:
    """Returns the request's headers, with a Host header that is sure to name `target`."""
    headers = request.headers.raw_items()
    named = dict(request.headers).get(b"host")
    if named is None:
        return [(b"Host", str(target).encode()), *headers]
    _require_name_of(target, named, "Host header")
    return headers


async def _read_tls_greeting(reader: asyncio.StreamReader, first_bytes: bytes) -> tuple[bytes, str | None]:
    """Returns all that was read, and the server's name in it, if any. Raises ValueError if it is no TLS greeting."""
    names: list[str | None] = []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _socket, name, _context: names.append(name)
    incoming = ssl.MemoryBIO()
    # OpenSSL does the parsing. With no certificate, its handshake fails just after the callback.
    parser = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    data = chunk = first_bytes
    while chunk and len(data) <= _LONGEST_GREETING_BYTES:
        incoming.write(chunk)
        try:
            parser.do_handshake()
            break
        except ssl.SSLWantReadError:
            chunk = await reader.read(_LONGEST_GREETING_BYTES)
            data += chunk
        except ssl.SSLError:
            break
    if not names:
        raise ValueError("not a TLS greeting")
    return data, names[0]


async def _resolve(target: Host) -> list[str]:
    """Returns the target's addresses, or none if it is not known here. The user's own proxy may still know it."""
    if target.name == "localhost":  # /etc/hosts may give it only one of them.
        return list(LOCALHOST)
    with suppress(socket.gaierror):
        found = await asyncio.get_running_loop().getaddrinfo(target.name, target.port, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(str(address[0]) for *_, address in found))
    return []
