"""Which URLs the variable NO_PROXY exempts from the user's proxy."""

import re
from contextlib import suppress
from ipaddress import ip_address, ip_network

import httpx

_ENTRY = re.compile(r"(?:(?P<scheme>\w+)://)?(?:\[(?P<address>.+)\]|(?P<name>[^:]+))(?::(?P<port>\d+))?/?")


def is_exempt(url: httpx.URL, no_proxy: str) -> bool:
    """Whether a URL skips the proxy. httpx's own test fails on IPv6 ranges, and ignores IPv4 ranges and `*.domain`."""
    return any(_covers(entry, url) for entry in re.findall(r"[^,\s]+", no_proxy.lower()))


def _covers(entry: str, url: httpx.URL) -> bool:
    parts = _ENTRY.fullmatch(entry)
    if parts:
        port = url.port or (443 if url.scheme == "https" else 80)
        if parts["scheme"] not in (None, "all", url.scheme) or parts["port"] not in (None, str(port)):
            return False
        entry = parts["address"] or parts["name"].rstrip("/")
    if entry == "*":
        return True
    with suppress(ValueError):
        address = ip_address(url.host)
        with suppress(ValueError):
            return address in ip_network(entry, strict=False)
        return False
    domain = entry.lstrip("*").strip(".")
    spellings = (url.host, url.raw_host.decode())
    return any(f".{host.rstrip('.')}".endswith(f".{domain}") for host in spellings)
