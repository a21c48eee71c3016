"""The tokens in a CLI's login file. Each CLI keeps them in JSON objects that have a refresh token, here called grants.

A keeper loads this module, so it imports only the standard library.
"""

import base64
import json
import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

Document = dict[str, Any]

_REFRESH_KEYS = ("refresh", "refreshToken", "refresh_token")
_TOKEN_KEYS = (*_REFRESH_KEYS, "access", "accessToken", "access_token", "id_token")
# A bearer token of RFC 6750, with the colon that times and some services add. It cannot be a command or name a host.
_TOKEN = re.compile(r"[\w.~+/:-]+=*", re.ASCII)
_RENEWED_EARLY_SECONDS = 5 * 60


def parse(content: bytes) -> Document | None:
    """None for a file that is half written, or is not a JSON object."""
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(content), dict):
            return document
    return None


def read_login(file: Path) -> Document:
    with suppress(OSError):
        if file.is_file():
            return parse(file.read_bytes()) or {}
    return {}


def tokens_in(login: Document) -> list[str]:
    values = [grant.get(key) for _, grant in _grants(login) for key in _TOKEN_KEYS]
    return [value for value in values if isinstance(value, str)]


def due_tokens(login: Document, entries: Collection[str]) -> dict[str, float]:
    """The refresh tokens of those `entries` that their CLI may renew before its next request, each with its expiry."""
    grants = [grant for path, grant in _grants(login) if len(path) == 1 and path[0] in entries]
    soon = time.time() + _RENEWED_EARLY_SECONDS
    return {_refresh_token(each): _expiry(each) for each in grants if _refresh_token(each) and _expiry(each) < soon}


def take_renewals(own: Document, before: Document, after: Document) -> bool:
    """Puts into the user's `own` login the tokens that a sandbox renewed. Returns whether there were any.

    A sandbox wrote `after`, and a login file can also name commands, servers and remote settings. So nothing is taken
    but tokens and their times, for a grant that the user still has.
    """
    has_changed = False
    for path, old in _grants(before):
        new, current = _at(after, path), _at(own, path)
        if _tokens(new) == _tokens(old) or not _is_whole(new, like=old):
            continue
        # claude empties the tokens when it is refused, as it is if the sandbox has just spent them.
        was_emptied = any(current.get(key) == "" for key in _REFRESH_KEYS)
        if _tokens(current) == _tokens(old) or was_emptied:
            current.update(_tokens(new))
            current.update({key: new[key] for key in new if "expir" in key.lower() and type(new[key]) in (int, float)})
            has_changed = True
    if has_changed and "last_refresh" in own and _is_token(after.get("last_refresh")):
        own["last_refresh"] = after["last_refresh"]
    return has_changed


def _grants(document: Document, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Document]]:
    """gemini's is the whole file, and those of claude's MCP servers lie two levels down."""
    if any(key in document for key in _REFRESH_KEYS):
        yield path, document
    elif len(path) < 2:
        for key, value in document.items():
            if isinstance(value, dict):
                yield from _grants(value, (*path, key))


def _at(document: Any, path: tuple[str, ...]) -> Document:
    for key in path:
        document = document.get(key)
        if not isinstance(document, dict):
            return {}
    return document  # type: ignore[no-any-return]


def _tokens(grant: Document) -> Document:
    return {key: grant[key] for key in _TOKEN_KEYS if grant.get(key) is not None}


def _is_whole(grant: Document, like: Document) -> bool:
    tokens = _tokens(grant)
    return tokens.keys() >= _tokens(like).keys() and all(map(_is_token, tokens.values()))


def _is_token(value: Any) -> bool:
    return isinstance(value, str) and bool(_TOKEN.fullmatch(value))


def _refresh_token(grant: Document) -> str:
    return next((str(grant[key]) for key in _REFRESH_KEYS if grant.get(key)), "")


def _expiry(grant: Document) -> float:
    """In seconds since the epoch. codex notes none, but its access token is a JSON web token."""
    for key in ("expires", "expiresAt"):
        if isinstance(grant.get(key), int | float):
            return float(grant[key]) / 1000
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        claims = json.loads(base64.urlsafe_b64decode(grant["access_token"].split(".")[1] + "=="))
        return float(claims["exp"])
    return float("inf")
