"""The user's own proxy. Only sandrun's own variables name it, never a workflow's."""

import asyncio
from base64 import b64encode
from urllib.request import getproxies

from sandrun.light_dataclasses import light_dataclass
from sandrun.sandbox.network.streams import Stream, status_of
from sandrun.workflow.hosts import Host


@light_dataclass
class Upstream:
    host: Host
    is_tls: bool
    headers: list[tuple[bytes, bytes]]

    async def connect(self) -> Stream:
        return Stream(*await asyncio.open_connection(self.host.name, self.host.port, ssl=self.is_tls or None))

    async def open_tunnel(self, stream: Stream, target: Host) -> None:
        lines = [f"CONNECT {target} HTTP/1.1".encode(), f"Host: {target}".encode(), *map(b": ".join, self.headers)]
        await stream.send(b"\r\n".join([*lines, b"", b""]))
        if (status := status_of(await stream.read_head())) // 100 != 2:
            raise OSError(f"your own proxy answered {status}")


def upstream_for(scheme: str, target: Host) -> Upstream | None:
    """Raises OSError if the variables name one that cannot be used."""
    proxies = getproxies()
    if not (address := proxies.get(scheme) or proxies.get("all")):
        return None
    import httpx

    from sandrun.process.no_proxy import is_exempt

    try:
        if is_exempt(httpx.URL(f"{scheme}://{target}"), proxies.get("no", "")):
            return None
        url = httpx.URL(address if "://" in address else f"http://{address}")
    except httpx.InvalidURL:
        raise OSError("the proxy variables are not usable") from None  # Its words may hold the password.
    if url.scheme not in ("http", "https"):
        raise OSError("your own proxy must be an http:// or https:// one")
    login = b64encode(f"{url.username}:{url.password}".encode())
    headers = [(b"Proxy-Authorization", b"Basic " + login)] if url.userinfo else []
    is_tls = url.scheme == "https"
    return Upstream(Host(url.host, url.port or (443 if is_tls else 80)), is_tls, headers)
