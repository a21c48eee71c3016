"""Puts values into a URL as data, and shows a URL without what may be secret in it."""

import re
from urllib.parse import quote

from sandrun.text import to_bytes

_ORIGIN = re.compile(r"([A-Za-z][\w+.-]*://)(?:[^/?#]*@)?([^/?#\s]*)")
_ENDS_IN_AUTHORITY = re.compile(r"[^/?#]*//[^/?#]*")


def escape_in_url(value: str, rendered: list[str]) -> str:
    """Escapes a value that follows the `rendered` parts of a URL. Only one that starts the URL is taken as it is."""
    before = "".join(rendered).lstrip()
    if not before:
        return value
    if value in (".", "..") and "?" not in before:
        raise ValueError(f"the value {value!r} would change the URL's path")
    is_host = _ENDS_IN_AUTHORITY.fullmatch(before) and "@" not in before
    if is_host:
        return quote(to_bytes(value), safe=":[]")  # It may have a port, or be an IPv6 address.
    return quote(to_bytes(value), safe="")


def origin_of(url: str) -> str | None:
    """A URL's scheme and host. The rest may be a credential, as in a webhook's address."""
    found = _ORIGIN.match(url.strip())
    return found[1] + found[2] if found else None


def origin_if_url(value: str) -> str:
    """`value`, or only its origin if it is a URL."""
    origin = origin_of(value)
    if origin in (None, value) or "\n" in value.strip():
        return value
    return f"{origin}/..."
