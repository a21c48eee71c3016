"""MCP servers that a CLI lists with their status, as claude and copilot do."""

from collections.abc import Iterator
from typing import Any

from sandrun.providers.stream import Caution


def failed_servers(cli: str, servers: list[Any], told: set[str]) -> Iterator[Caution]:
    """A caution for each that is down and not yet among the names in `told`."""
    for server in servers:
        match server:
            case {"name": str(name), "status": "failed" | "needs-auth" as status} if name not in told:
                told.add(name)
                yield Caution(f"{cli} runs without the MCP server {name} ({server.get('error') or status})")
