"""Sends each request through the proxy that the environment names for its URL."""

import re
from contextlib import suppress
from ipaddress import ip_address, ip_network
from ssl import SSLContext
from urllib.request import getproxies

import httpx

_ENTRY = re.compile(r"(?:(?P<scheme>\w+)://)?(?:\[(?P<address>.+)\]|(?P<name>[^:]+))(?::(?P<port>\d+))?/?")


def is_exempt(url: httpx.URL, no_proxy: str) -> bool:
    """httpx's own reading of NO_PROXY fails on an IPv6 range, and passes over IPv4 ranges and `*.domain`."""
    return any(_covers(entry, url) for entry in re.findall(r"[^,\s]+", no_proxy.lower()))


def _covers(entry: str, url: httpx.URL) -> bool:
    if parts := _ENTRY.fullmatch(entry):
        port = url.port or (443 if url.scheme == "https" else 80)
        if parts["scheme"] not in (None, "all", url.scheme) or parts["port"] not in (None, str(port)):
            return False
        entry = parts["address"] or parts["name"].rstrip("/")
    with suppress(ValueError):
        address = ip_address(url.host)
        with suppress(ValueError):
            return address in ip_network(entry, strict=False)
        return entry == "*"
    domain = entry.lstrip("*").strip(".")
    return entry == "*" or any(
        f".{host.rstrip('.')}".endswith(f".{domain}") for host in (url.host, url.raw_host.decode())
    )


class ProxyTransport(httpx.AsyncBaseTransport):
    def __init__(self, certificates: SSLContext) -> None:
        self._certificates, self._proxies = certificates, getproxies()
        self._transports: dict[str | None, httpx.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        proxy = self._proxies.get(request.url.scheme) or self._proxies.get("all")
        if proxy and is_exempt(request.url, self._proxies.get("no", "")):
            proxy = None
        if proxy not in self._transports:
            self._transports[proxy] = self._connect_through(proxy)
        return await self._transports[proxy].handle_async_request(request)

    def _connect_through(self, proxy: str | None) -> httpx.AsyncHTTPTransport:
        address = f"http://{proxy}" if proxy and "://" not in proxy else proxy
        try:
            return httpx.AsyncHTTPTransport(verify=self._certificates, proxy=address)
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            kind = type(error).__name__
        # Not chained to the error, whose words may hold the proxy's password.
        raise httpx.UnsupportedProtocol(f"the proxy variables are not usable ({kind})")

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()
