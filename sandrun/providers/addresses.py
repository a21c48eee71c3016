"""Names the address that a CLI could not connect to, from its settings."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from sandrun.providers.api_hosts import UserSettings, api_urls
from sandrun.providers.base import Call
from sandrun.providers.cli_home import CliHome
from sandrun.providers.untrusted_files import read_settings
from sandrun.text import from_bytes


def connection_hint(program: str, home: CliHome, call: Call) -> str | None:
    urls = api_urls(program, UserSettings(call.env, home, call.model, _read))
    addresses = " or ".join(dict.fromkeys(filter(None, map(_address, urls))))
    if not addresses:
        return None
    proxy = _address(call.env.get("https_proxy") or call.env.get("HTTPS_PROXY") or "")
    way = f"the proxy {proxy}" if proxy else "the network"
    return f"there is no connection to {addresses}; check the server, {way} and {program}'s settings, then resume"


def _read(file: Path) -> str:
    return from_bytes(read_settings(file))


def _address(url: str) -> str | None:
    """Without its password, path and query, which may hold a key."""
    with suppress(ValueError):
        return urlsplit(url).netloc.rpartition("@")[2]
    return None
