"""The secrets in a value that is on its way to a secret variable."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sandrun.light_dataclasses import value_dataclass
from sandrun.masking.credentials import Found, Secrecy, credentials_in, is_secret_under
from sandrun.text import as_text, parse_json

_MAPPING_METHODS = ("get", "items", "values")
_LONGEST_SEARCHED = 64 * 1024


@value_dataclass
class Flow:
    """The part of a value that `keys` lead to reaches `variable`."""

    variable: str
    secrecy: Secrecy
    """How sure it is that this part is secret. With `NOTHING`, only the credentials inside it are."""
    keys: tuple[str, ...] = ()

    def secrets_in(self, owner: str, value: Any) -> Found:
        """Their labels end in the variable's name, or in the place of a credential."""
        label = f"{owner}.{self.variable}"
        for part in _parts(value, self.keys):
            if self.secrecy >= Secrecy.SECRET and part is not None and not isinstance(part, bool):
                if is_secret_under(self.secrecy, text := as_text(part).strip()):
                    yield label, text
                leaves = _leaves(part) if isinstance(part, dict | list) else ()
                yield from ((label, leaf) for leaf in leaves if is_secret_under(Secrecy.SECRET, leaf))
            # The template may take only a piece, and another node may print that piece first.
            if self.secrecy >= Secrecy.SECRET_IF_RANDOM and len(text := as_text(part)) <= _LONGEST_SEARCHED:
                words = dict.fromkeys(re.findall(r"[\w.~+/-]{8,}=*", text))
                yield from ((label, word) for word in words if is_secret_under(Secrecy.SECRET_IF_RANDOM, word))
        # Such as the refresh token beside the token.
        yield from credentials_in(owner, "", value)


def _parts(value: Any, keys: tuple[str, ...]) -> Iterator[Any]:
    """What `keys` may lead to. A key that is no field is a method, as in `.split()`, and takes the whole."""
    if keys and isinstance(value, str):
        with suppress(ValueError):
            value = parsed if isinstance(parsed := parse_json(value), dict | list) else value
    if not keys or not isinstance(value, dict | list):
        yield value
    elif isinstance(value, dict):
        if keys[0] in value:
            yield from _parts(value[keys[0]], keys[1:])
        elif keys[0] in _MAPPING_METHODS:
            yield value
    elif keys[0].isdecimal():
        for item in value[int(keys[0]) :][:1]:
            yield from _parts(item, keys[1:])
    else:
        for item in value:
            yield from _parts(item, keys[1:] if keys[0] == "*" else keys)


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif isinstance(value, str):
        yield value
