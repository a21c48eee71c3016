"""A sandbox's `network`: on, off, or a list of the hosts that may be reached."""

import re
from ipaddress import ip_address
from typing import Annotated, Any, NamedTuple

from pydantic import PlainValidator, WithJsonSchema

from sandrun.workflow.fields import SWITCHES

WEB_PORTS = (80, 443)
_AUTHORITY = r"(?:\[(?P<address>[0-9A-Fa-f:.]+)\]|(?P<name>[^:\[\]]+))(?::(?P<port>[0-9]{1,5}))?"
_NAME = r"(?:[a-z0-9_-]{1,63}\.)*(?!0x)[a-z_][a-z0-9_-]{0,62}"
"""The last part is no number, or the resolver would read the whole as an address, as it does `127.1`."""
_LONGEST_NAME = 253
_API_VARIABLES = (
    r"\w+_BASE_URL|OPENCODE_CONFIG\w*|(CODEX_|COPILOT_|GEMINI_CLI_|XDG_CONFIG_|XDG_DATA_)?HOME"
    r"|(CLAUDE_CONFIG|PI_CODING_AGENT)_DIR"
)
CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS")
"""An agent's sandbox is shown the paths that these name."""


class Host(NamedTuple):
    """An entry of the list, or the target of a connection."""

    name: str
    """A name in lower case, an address in its shortest form, or `*.domain`."""
    port: int | None
    """With no port, it stands for both of WEB_PORTS."""

    @property
    def is_address(self) -> bool:
        return ":" in self.name or self.name.replace(".", "").isdigit()

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.port,) if self.port else WEB_PORTS

    def covers(self, other: "Host") -> bool:
        is_below = self.name.startswith("*.") and other.name.endswith(self.name[1:])
        return (is_below or other.name == self.name) and set(other.ports) <= set(self.ports)

    def __str__(self) -> str:
        text = self.name
        if ":" in text:
            text = f"[{text}]"
        if self.port:
            text += f":{self.port}"
        return text


def parse_host(text: str, default_port: int | None = None) -> Host:
    """Parses `name`, `address` or `[address]`, with or without `:port`. Raises ValueError."""
    parts = re.fullmatch(_AUTHORITY, text)
    if not parts or not text.isascii():
        raise ValueError(f"`{text}` is not a host; write it like api.example.com, example.com:8443 or '[::1]:8080'")
    port = int(parts["port"]) if parts["port"] else default_port
    if port is not None and not 0 < port < 65536:
        raise ValueError(f"`{text}` has a port outside 1 to 65535")
    name = (parts["address"] or parts["name"]).lower().removesuffix(".")
    if len(name) <= _LONGEST_NAME and re.fullmatch(_NAME, name):
        return Host(name, port)
    try:
        return Host(str(ip_address(name)), port)
    except ValueError:
        raise ValueError(f"`{text}` is neither a host's name nor an address") from None


def parse_entry(text: str) -> Host:
    """Parses one entry of the list. Raises ValueError, with what to write instead."""
    if "{{" in text or "{%" in text:
        raise ValueError(f"`{text}`: a host cannot be a template")
    if "://" in text:
        host = re.split("[/?#]", text.partition("://")[2])[0].rpartition("@")[2]
        raise ValueError(f"a URL is not a host; write only `{host}`")
    if "/" in text:
        raise ValueError(f"`{text}`: a path or a range of addresses cannot be listed, only a whole host")
    if text.partition(":")[0] == "*":
        raise ValueError("a lone `*` would allow every host; for that, write `network: true`")
    if not text.isascii():
        raise ValueError(f"`{text}`: write an international name in its ASCII form, which starts with xn--")
    rest = text.removeprefix("*.")
    if "*" in rest:
        raise ValueError(f"`{text}`: `*` stands only for the whole start of a name, as in '*.example.org'")
    host = parse_host(rest)
    if text.startswith("*."):
        if host.is_address or "." not in host.name:
            raise ValueError(f"`{text}`: `*.` needs a domain of at least two parts, as in '*.example.org'")
        return Host(f"*.{host.name}", host.port)
    if host.port is None and (host.is_address or host.name == "localhost"):
        raise ValueError(f"`{text}` needs the port of the one service to reach, as in {Host(host.name, 8080)}")
    return host


def _network(value: Any) -> bool | list[str]:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.lower() in SWITCHES:
        return SWITCHES[value.lower()]
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise ValueError("expected true, false or a list of hosts, such as [api.example.com, '*.example.org']")
    return list(dict.fromkeys(str(parse_entry(each)) for each in value))


_SCHEMA = {"anyOf": [{"type": "boolean"}, {"type": "array", "items": {"type": "string"}}]}
Network = Annotated[bool | list[str], PlainValidator(_network), WithJsonSchema(_SCHEMA)]


def opens_more(inner: bool | list[str], outer: bool | list[str]) -> bool:
    """Tells whether the `network` value `inner` allows anything that `outer` does not.

    Even an empty list opens more than `false`, as an agent can then reach its model.
    """
    if inner is False or outer is True:
        return False
    if inner is True or outer is False:
        return True
    allowed = list(map(parse_entry, outer))
    for host in map(parse_entry, inner):
        for port in host.ports:
            if not any(entry.covers(Host(host.name, port)) for entry in allowed):
                return True
    return False


def chooses_api_host(variable: str) -> bool:
    """Tells whether a variable can change an agent's API host, and so add a host to a `network` list.

    Such a variable names either the API's URL, or the place of the CLI's settings.
    """
    return bool(re.fullmatch(_API_VARIABLES, variable))
