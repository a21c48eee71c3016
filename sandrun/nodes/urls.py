"""Putting values into a URL as data, and showing a URL without what may be secret in it."""

import re
from urllib.parse import quote

from sandrun.text import to_bytes

_ORIGIN = re.compile(r"([A-Za-z][\w+.-]*://)(?:[^/?#]*@)?([^/?#\s]*)")
_ENDS_IN_AUTHORITY = re.compile(r"[^/?#]*//[^/?#]*")


def escape_in_url(value: str, rendered: list[str]) -> str:
    """A value that starts the URL is its base. Any other is one piece of data, wherever it stands."""
    before = "".join(rendered).lstrip()
    if not before:
        return value
    if value in (".", "..") and "?" not in before:
        raise ValueError(f"the value {value!r} would change the URL's path")
    return quote(to_bytes(value), safe=":[]" if _ENDS_IN_AUTHORITY.fullmatch(before) and "@" not in before else "")


def origin_of(url: str) -> str | None:
    """Scheme and host. The rest may be a credential, as in a webhook's address."""
    found = _ORIGIN.match(url.strip())
    return found[1] + found[2] if found else None


def origin_if_url(value: str) -> str:
    """`value`, or only its origin if it is a URL."""
    origin = origin_of(value)
    return value if origin in (None, value) or "\n" in value.strip() else f"{origin}/..."
