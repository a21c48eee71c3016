"""Sends each request through the proxy that the environment names for its URL."""

from ssl import SSLContext
from urllib.request import getproxies

import httpx

from sandrun.process.no_proxy import is_exempt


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
