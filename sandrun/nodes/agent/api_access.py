"""Adds the host of an agent's own API to its sandbox's list."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from sandrun.git.layout import repository_of
from sandrun.providers.base import Call
from sandrun.providers.cli_home import CliHome, UserSettings, read_settings
from sandrun.providers.registry import CLIS
from sandrun.sandbox.spec import Sandbox, home
from sandrun.text import from_bytes
from sandrun.workflow.hosts import parse_host


def with_api_hosts(
    sandbox: Sandbox, program: str, cli_home: CliHome, env: Mapping[str, str], model: str | None
) -> Sandbox:
    urls = CLIS[program].api_urls(UserSettings(env, cli_home, model, partial(_read_if_trusted, sandbox)))
    return replace(sandbox, hosts=tuple(dict.fromkeys([*(sandbox.hosts or ()), *_hosts_in(urls)])))


def _hosts_in(urls: list[str]) -> Iterator[str]:
    for url in urls:
        with suppress(ValueError):  # The CLI will say what is wrong with it.
            parts = urlsplit(url)
            yield str(parse_host(parts.netloc.rpartition("@")[2], 80 if parts.scheme == "http" else 443))


def _read_if_trusted(sandbox: Sandbox, file: Path) -> str:
    """Not from where the sandbox can write, nor from its repository, into which its work is merged."""
    sources = [(mount.source.resolve(), mount.writable) for mount in sandbox.mounts if mount.source]
    with suppress(OSError, ValueError, RuntimeError):
        # A link on the way could be pointed elsewhere, so each step counts.
        for place in {step.resolve() for step in (file, *file.parents)}:
            if any(is_writable and place.is_relative_to(source) for source, is_writable in sources):
                return ""
            tree = Path(repository_of(place if place.is_dir() else place.parent) or "/")
            if not home().is_relative_to(tree) and any(source.is_relative_to(tree / ".git") for source, _ in sources):
                return ""
        return file.read_text() if file.is_file() else ""
    return ""


def connection_hint(program: str, home: CliHome, call: Call) -> str | None:
    urls = CLIS[program].api_urls(UserSettings(call.env, home, call.model, _read))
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
