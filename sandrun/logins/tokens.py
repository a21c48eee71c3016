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
_SECRET_KEYS = (*_TOKEN_KEYS, "key", "OPENAI_API_KEY")
_SHORTEST_SECRET = 8
_OPENAI_CLAIMS = "https://api.openai.com/auth"
_RENEWED_EARLY_SECONDS = 5 * 60


def parse(content: bytes) -> Document | None:
    """Returns the JSON object in a login file, or None if the file is half written or holds something else."""
    with suppress(ValueError, RecursionError):
        document = json.loads(content)
        if isinstance(document, dict):
            return document
    return None


def read_login(file: Path) -> Document:
    with suppress(OSError):
        if file.is_file():
            return parse(file.read_bytes()) or {}
    return {}


def tokens_in(login: Document) -> list[str]:
    tokens = []
    for _, grant in _grants(login):
        tokens += [token for token in _tokens(grant).values() if isinstance(token, str)]
    return tokens


def secrets_in(login: Document) -> list[str]:
    """Returns the tokens and API keys to mask, also those that cannot be renewed."""
    secrets = []
    for key, value in login.items():
        if isinstance(value, dict):
            secrets += secrets_in(value)
        elif key in _SECRET_KEYS and isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
            secrets.append(value)
    return secrets


def due_tokens(login: Document, entries: Collection[str]) -> dict[str, float]:
    """Returns the refresh tokens that a CLI may renew at its next request, each with its expiry.

    Only the grants under the top-level keys `entries` count.
    """
    grants = [grant for path, grant in _grants(login) if len(path) == 1 and path[0] in entries]
    soon = time.time() + _RENEWED_EARLY_SECONDS
    return {_refresh_token(each): _expiry(each) for each in grants if _refresh_token(each) and _expiry(each) < soon}


def take_renewals(own: Document, before: Document, after: Document) -> bool:
    """Puts into the user's `own` login the tokens that a sandbox renewed. Returns whether there were any.

    A sandbox wrote `after`, and a login file can also name commands, servers and remote settings. So nothing is taken
    but tokens and their times, for a grant that the user still has, and none that name another account.
    """
    has_changed = False
    for path, old in _grants(before):
        new = _at(after, path)
        current = _at(own, path)
        if _tokens(new) == _tokens(old) or not _is_whole(new, like=old) or _names_another_account(new, than=old):
            continue
        # claude empties the tokens when it is refused, as it is if the sandbox has just spent them.
        was_emptied = any(current.get(key) == "" for key in _REFRESH_KEYS)
        if _tokens(current) == _tokens(old) or was_emptied:
            current.update(_tokens(new))
            current.update(_expiry_times(new))
            has_changed = True
    if has_changed and "last_refresh" in own and _is_token(after.get("last_refresh")):
        own["last_refresh"] = after["last_refresh"]
    return has_changed


def _grants(document: Document, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Document]]:
    """Yields each grant with its path. gemini's is the whole file; those of claude's MCP servers lie two deep."""
    if any(key in document for key in _REFRESH_KEYS):
        yield path, document
    elif len(path) < 2:
        for key, value in document.items():
            if isinstance(value, dict):
                yield from _grants(value, (*path, key))


def _at(document: Document, path: tuple[str, ...]) -> Document:
    for key in path:
        inner = document.get(key)
        if not isinstance(inner, dict):
            return {}
        document = inner
    return document


def _tokens(grant: Document) -> Document:
    return {key: grant[key] for key in _TOKEN_KEYS if grant.get(key) is not None}


def _expiry_times(grant: Document) -> Document:
    return {key: value for key, value in grant.items() if "expir" in key.lower() and type(value) in (int, float)}


def _is_whole(grant: Document, like: Document) -> bool:
    """Returns whether a grant has every kind of token that `like` has, and all its tokens are well formed."""
    tokens = _tokens(grant)
    return tokens.keys() >= _tokens(like).keys() and all(map(_is_token, tokens.values()))


def _names_another_account(grant: Document, than: Document) -> bool:
    """Returns whether a grant's tokens name another user or workspace than those of `than`.

    A token that names nobody passes: if a service changed its format, to drop a renewal would log the user out.
    """
    for key, token in _tokens(than).items():
        old = _owner(token)
        new = _owner(grant[key])
        if any(old[part] != new[part] for part in old.keys() & new.keys()):
            return True
    return False


def _owner(token: Any) -> Document:
    claims = _claims(token)
    owner = {"user": claims.get("sub"), "workspace": _at(claims, (_OPENAI_CLAIMS,)).get("chatgpt_account_id")}
    return {part: name for part, name in owner.items() if name}


def _claims(token: Any) -> Document:
    """Returns what a JSON web token says, or nothing for any other token."""
    with suppress(ValueError, LookupError, AttributeError):
        return parse(base64.urlsafe_b64decode(token.split(".")[1] + "==")) or {}
    return {}


def _is_token(value: Any) -> bool:
    return isinstance(value, str) and bool(_TOKEN.fullmatch(value))


def _refresh_token(grant: Document) -> str:
    for key in _REFRESH_KEYS:
        if grant.get(key):
            return str(grant[key])
    return ""


def _expiry(grant: Document) -> float:
    """Returns seconds since the epoch. codex saves no expiry, but its access token is a JSON web token that has one."""
    for key in ("expires", "expiresAt"):
        if isinstance(grant.get(key), int | float):
            return float(grant[key]) / 1000
    with suppress(ValueError, LookupError, TypeError):
        return float(_claims(grant["access_token"])["exp"])
    return float("inf")
