"""Guesses which values are credentials.

A value is judged by its name (`secrecy_of`), by how it looks (`looks_random`), and by its place inside a URL, a JSON
text or a list such as `a=b;c=d`. A `Flow` applies the same rules to a value that is on its way to a secret variable.
"""

import os
import re
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import unquote

from sandrun.text import as_text, parse_json

Found = Iterator[tuple[str, str]]
"""Pairs of a label, which says where a credential was found, and the credential."""

_ORIGIN = r"([A-Za-z][\w+.-]*://)(?:[^/?#]*@)?([^/?#\s]*)"
_SHORTEST = 6
_OLD_SHORTEST = 8
_LONGEST_WORD = 10
_DEEPEST = 40
_LONGEST_PAIRS = 32 * 1024
_LONGEST_SEARCHED = 64 * 1024

_PASSWORD_ENDINGS = ("PASSWORD", "PASSWD", "PASSPHRASE")
_ROTATABLE_ENDINGS = (*_PASSWORD_ENDINGS, "TOKEN", "APIKEY")
_ABBREVIATIONS = {"PASS", "PWD", "PW", "PAT"}
_SECRET_ENDINGS = (*_ROTATABLE_ENDINGS, "SECRET", "SECRETS", "CREDENTIAL", "CREDENTIALS", "APIKEYS", "PASSWORDS")
_SECRET_WORDS = {*_ABBREVIATIONS, "AUTHORIZATION", "CREDS", "PGPASS", "SSHPASS", "DBPASS", "STOREPASS", "KEYPASS"}
_VAGUE_WORDS = {"KEY", "KEYS", "AUTH", "BEARER", "JWT", "COOKIE", "TOKENS"}


def _set_of(words: str) -> frozenset[str]:
    return frozenset(words.split())


_BEFORE_A_SECRET_KEY = _set_of("API PRIVATE ACCESS ACCOUNT SIGNING ENCRYPTION MASTER LICENSE AUTH")
_BEFORE_A_PLAIN_KEY = _set_of("CACHE ISSUE TICKET OBJECT PARTITION SORT FOREIGN IDEMPOTENCY PUBLIC CONFIG")
_BEFORE_A_PLAIN_TOKEN = _set_of("MAX MIN NUM PER PAGE NEXT CONTINUATION STOP EOS BOS PAD FIRST SECOND LAST")
_PLACES = _set_of("FILE PATH DIR URL URI SOCK")
_PROPERTIES = _set_of(
    "ID NAME TYPE KIND COUNT LIMIT BUDGET LENGTH SIZE TTL EXPIRY EXPIRES EXPIRATION AT TIMEOUT ENDPOINT HOST USER"
    " USERNAME EMAIL COMMAND CMD HELPER ARN REGION MODE METHOD PROVIDER POLICY PREFIX VERSION ENABLED REQUIRED"
    " RATE THRESHOLD STORE BACKEND SCOPE SCOPES ISSUER AUDIENCE ALGORITHM FORMAT ENV VAR"
)
_STAGES = _set_of("PROD PRODUCTION STAGING DEV TEST CI OLD NEW RO RW")
_TOKEN_PREFIXES = tuple(
    _set_of("ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- xoxa- xoxb- xoxp- xoxs- sk- sk_live_ rk_live_ npm_ hf_ AIza")
)

# These patterns are compiled when they are first used, as most runs need few of them.
_URL = r"(?<![\w+.-])([\w+.-]+)://(?:([^/\s:@]*)(?::([^/\s]*))?@)?([^/?#\s\"'<>]*)([^?#\s\"'<>]*)([^\s\"'<>]*)"
_WEBHOOK = r"(?i)^hooks?\.|webhook|/hooks/|^api\.telegram\.org/bot"
_SCHEME = r"(?i)(?:^|authorization: *)(bearer|basic|token) +([\w.~+/=-]+)(?:$|[\"'\r\n])"
_PAIR = r"""(?:^|[;&,\s])-*([A-Za-z_][\w.-]*) ?= ?("[^"]*"|'[^']*'|\{[^}]*\}|%s)"""
_UP_TO_SEMICOLON = r"[^;]*"
_UP_TO_NEXT_PAIR = r"(?:(?![&,][\w.-]+=)\S)*"

_OLD_SECRET_NAME = r"(^|_)(KEYS?|PASS|PAT|CREDENTIALS?)(_|$)|(APIKEY|TOKEN|SECRETS?|PASSWORD|PASSWD)(_|\d*$)"
_OLD_PLACE_NAME = r"_(FILE|PATH|DIR|URL)$|^GIT_CONFIG_KEY_"
_OLD_URL_PASSWORD = r"\w+://[^/\s:@]*:([^/\s@]+)@"


class Secrecy(IntEnum):
    """What a name says of its value."""

    NOTHING = 0
    SECRET_IF_RANDOM = 1
    SECRET = 2
    """The value is a secret, unless it is a short word or a path."""
    DECLARED = 3
    """The workflow says that the value is a secret."""


def is_rotatable(name: str) -> bool:
    """Returns whether a name says password, token or API key outright, so that a new value means the same work."""
    words = _words(name)
    while words and words[-1] in _STAGES:
        words.pop()
    if not words or secrecy_of(name) is not Secrecy.SECRET or words in (["PASS"], ["PAT"]):
        return False
    return words[-1].endswith(_ROTATABLE_ENDINGS) or words[-1] in _ABBREVIATIONS or words[-2:] == ["API", "KEY"]


def is_plain_key(name: str, value: str) -> bool:
    """Returns whether a name says no more than KEY, as `ISSUE_KEY` does, and its value is no secret."""
    is_key = bool({"KEY", "KEYS"} & set(_words(name)))
    return is_key and secrecy_of(name) is not Secrecy.SECRET and not is_secret_under(secrecy_of(name), value)


def format_1_guess(name: str, value: str) -> tuple[str, str] | None:
    """Returns the label and the secret that sandrun 0.2 and the release before it found in a variable, if any."""
    if len(value) < _OLD_SHORTEST:
        return None
    if re.search(_OLD_SECRET_NAME, name.upper()) and not re.search(_OLD_PLACE_NAME, name.upper()):
        return name, value
    if "@" not in value:
        return None
    url = re.match(_OLD_URL_PASSWORD, value)
    if url and len(url[1]) >= _OLD_SHORTEST:
        return f"{name}.password", url[1]
    return None


def credentials_in(label: str, name: str, value: Any, depth: int = 0) -> Found:
    """Yields `value` if it is a credential under `name`, and any credentials inside it. Labels begin with `label`."""
    if depth > _DEEPEST:
        return
    if isinstance(value, dict):
        for key, item in value.items():
            # In {"password": {"value": ...}} and {"name": "API_KEY", "value": ...}, the key is not the value's name.
            inner = str(value.get("name", name)) if key == "value" else key
            yield from credentials_in(f"{label}.{key}", _as_field(inner), item, depth + 1)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from credentials_in(f"{label}.{index}", name, item, depth + 1)
    elif isinstance(value, str) and len(value) >= _SHORTEST:
        if is_secret_under(secrecy_of(name), value) or _has_known_format(value):
            yield label, value
        yield from _inside_text(label, name, value.strip(), depth + 1)
    elif type(value) is int and is_secret_under(secrecy_of(name), str(value)):
        yield label, str(value)


def _inside_text(label: str, name: str, text: str, depth: int) -> Found:
    """Yields the credentials within a text: in JSON, URLs, authorization headers and `name=value` pairs."""
    if text.startswith(("{", "[")):
        with suppress(ValueError):
            yield from credentials_in(label, name, parse_json(text), depth)
            return
    if "://" in text:
        yield from _in_urls(label, name, text)
    if " " in text:
        for scheme, token in re.findall(_SCHEME, text):
            secrecy = Secrecy.SECRET_IF_RANDOM
            if scheme == "Bearer" and not token.isalpha():
                secrecy = Secrecy.SECRET
            if is_secret_under(max(secrecy, secrecy_of(name)), token):
                yield f"{label}.token", token
                yield from _in_basic_login(label, token)
    elif name.lower() in ("auth", "_auth"):
        yield from _in_basic_login(label, text)
    if "=" in text and "\n" not in text and len(text) <= _LONGEST_PAIRS:
        yield from _in_pairs(label, text, depth)


def _in_basic_login(label: str, encoded: str) -> Found:
    with suppress(ValueError):
        password = b64decode(encoded, validate=True).decode().partition(":")[2]
        if is_secret_under(Secrecy.SECRET, password):
            yield f"{label}.password", password


def _in_urls(label: str, name: str, text: str) -> Found:
    for url in re.finditer(_URL, text):
        scheme, user, password, host, path, query = url.groups("")
        # Beside a password, the user is mostly a name. Alone in a web address, it is mostly a token.
        user_secrecy = Secrecy.SECRET_IF_RANDOM
        if "http" in scheme and not password:
            user_secrecy = Secrecy.SECRET
        parts = [("user", user_secrecy, user), ("password", Secrecy.SECRET, password)]
        for field, value in re.findall(r"[?&#;]([\w.-]+)=([^&#;]+)", query):
            parts.append((field, _secrecy_in_a_query(field), value))

        # Whoever knows a webhook's address can use it, so the whole address is a credential.
        last_step = path.rstrip("/").rpartition("/")[2]
        looks_like_webhook = re.search(_WEBHOOK, host + path) and looks_random(path)
        if (_names_a_webhook(name) and last_step) or looks_like_webhook:
            webhook_label = label if url[0] == text else f"{label}.webhook"
            yield webhook_label, url[0]
            parts.append(("path", Secrecy.SECRET_IF_RANDOM, last_step))

        for part, secrecy, value in parts:
            if is_secret_under(secrecy, value):
                yield f"{label}.{part}", value
                decoded = unquote(value)
                if decoded != value and is_secret_under(secrecy, decoded):
                    yield f"{label}.decoded.{part}", decoded


def _secrecy_in_a_query(field: str) -> Secrecy:
    if field.lower().endswith(("sig", "signature")) or field == "code":
        return Secrecy.SECRET_IF_RANDOM
    return secrecy_of(_as_field(field))


def _names_a_webhook(name: str) -> bool:
    return any(word.endswith(("WEBHOOK", "WEBHOOKS")) or word == "HOOK" for word in _words(name))


def _in_pairs(label: str, text: str, depth: int) -> Found:
    """Searches connection strings, option lists such as `-Ddb.password=x`, and lists of headers."""
    bare_value = _UP_TO_SEMICOLON if ";" in text else _UP_TO_NEXT_PAIR
    for field, value in re.findall(_PAIR % bare_value, text):
        name = _as_field(field)
        yield from credentials_in(f"{label}.{name}", name, _unquoted(value), depth + 10)


def _unquoted(value: str) -> str:
    if value[:1] + value[-1:] in ('""', "''", "{}"):
        return value[1:-1]
    return value.strip()


def _as_field(name: str) -> str:
    """Returns the name by which to judge a field. PWD is a folder as a variable, but a password as a field."""
    return "password" if name == "PWD" else name


def _words(name: str) -> list[str]:
    """Splits a name such as `apiKey` or `API_KEY` into its words, in capitals."""
    return [word.upper() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


@lru_cache(maxsize=1024)
def secrecy_of(name: str) -> Secrecy:
    words = _words(name)
    if not words or name == "PWD" or words[-1] in _PLACES:
        return Secrecy.NOTHING
    secrecy = Secrecy.NOTHING
    for before, word in pairwise(["", *words]):
        if word in ("TOKEN", "TOKENS", "PASS") and before in _BEFORE_A_PLAIN_TOKEN:
            continue
        is_key = word in ("KEY", "KEYS")
        if word.endswith(_SECRET_ENDINGS) or word in _SECRET_WORDS or (is_key and before in _BEFORE_A_SECRET_KEY):
            if words[-1] in _PROPERTIES:  # A name such as TOKEN_TYPE is about a secret, but seldom holds one.
                return Secrecy.SECRET_IF_RANDOM
            return Secrecy.SECRET
        is_vague = word in _VAGUE_WORDS or word.endswith("KEY")
        if is_vague and not (is_key and before in _BEFORE_A_PLAIN_KEY):
            secrecy = Secrecy.SECRET_IF_RANDOM
    return secrecy


def is_secret_under(secrecy: Secrecy, value: str) -> bool:
    """Returns whether a value is a secret, given what its name says."""
    value = value.strip()
    if secrecy is Secrecy.DECLARED:
        return bool(value)
    if secrecy is Secrecy.NOTHING or len(value) < _SHORTEST or _is_path(value):
        return False
    if secrecy is Secrecy.SECRET:
        return not _is_short_word(value)
    is_file_name = re.fullmatch(r"[^\n]*\.[a-z][a-z\d]{0,6}", value)
    return looks_random(value) and not is_file_name


def _is_path(value: str) -> bool:
    if "/" not in value or not re.fullmatch(r"(~|\.{0,2})/[\w./@ -]+", value):
        return False
    return "." in value or not looks_random(value) or os.path.exists(value)


def _is_short_word(value: str) -> bool:
    """Returns whether a value is a short word or number, whose mask would garble ordinary text and so give it away."""
    if re.fullmatch(r"[\d.]{1,7}", value):
        return True
    is_one_case = value.isupper() or value[1:].islower()
    return len(value) <= _LONGEST_WORD and value.isalpha() and is_one_case and not _is_unpronounceable(value)


def _is_unpronounceable(letters: str) -> bool:
    return re.search(r"(?i)[b-df-hj-np-tv-xz]{6}", letters) is not None


def _has_known_format(value: str) -> bool:
    if value.startswith("-----BEGIN"):
        return "PRIVATE KEY" in value[:50]
    if not value.startswith(_TOKEN_PREFIXES):
        return False
    prefix = next(filter(value.startswith, _TOKEN_PREFIXES))
    return bool(re.fullmatch(r"[\w-]{20,}\s*", value.removeprefix(prefix))) and looks_random(value)


def looks_random(value: str) -> bool:
    """Guesses whether a machine made a value. What people write seldom switches between letters, digits and cases."""
    pieces = re.findall(r"[A-Za-z\d]+", value[:4096])
    switches = [len(re.findall(r"\d+|\D+", piece)) - 1 for piece in pieces]
    if len(pieces) > 1 and sum(switches) >= max(4, len(pieces) + 1):
        return True
    for piece, count in zip(pieces, switches, strict=True):
        if len(piece) < 8 or piece.isdigit() or re.fullmatch(r"\d{8}T\d+Z?", piece):
            continue
        humps = len(re.findall(r"[a-z][A-Z]", piece))
        is_hex = len(piece) >= 12 and re.fullmatch(r"(?i)[\da-f]+", piece)
        is_long_jumble = len(piece) >= 16 and (count >= 1 or _is_unpronounceable(piece))
        if count >= 3 or humps * 5 > len(piece) or is_hex or is_long_jumble:
            return True
    return False


_MAPPING_METHODS = ("get", "items", "values")


class Flow(NamedTuple):
    """Says that a template passes a value, or the part of it that `keys` lead to, on to `variable`."""

    variable: str
    secrecy: Secrecy
    """How sure it is that the part is secret. With `NOTHING`, only the credentials inside it are."""
    keys: tuple[str, ...] = ()

    def secrets_in(self, owner: str, value: Any) -> Found:
        """Yields the secrets in a value. Each label ends in the variable's name, or in the place of a credential."""
        for part in _parts(value, self.keys):
            for secret in self._secrets_in_part(part):
                yield f"{owner}.{self.variable}", secret
        # The rest of the value may hold credentials too, such as a refresh token beside the token.
        yield from credentials_in(owner, "", value)

    def _secrets_in_part(self, part: Any) -> Iterator[str]:
        if self.secrecy < Secrecy.SECRET_IF_RANDOM:
            return
        text = as_text(part)
        if self.secrecy >= Secrecy.SECRET and part is not None and not isinstance(part, bool):
            if is_secret_under(self.secrecy, text.strip()):
                yield text.strip()
            if isinstance(part, dict | list):
                yield from (leaf for leaf in _leaves(part) if is_secret_under(Secrecy.SECRET, leaf))
        # The template may take only a piece of the text, and another node may print that piece first.
        if len(text) <= _LONGEST_SEARCHED:
            words = dict.fromkeys(re.findall(r"[\w.~+/-]{8,}=*", text))
            yield from (word for word in words if is_secret_under(Secrecy.SECRET_IF_RANDOM, word))


def _parts(value: Any, keys: tuple[str, ...]) -> Iterator[Any]:
    """Yields all that `keys` may lead to. A key that is no field is a method, such as `split`, and takes the whole."""
    if keys and isinstance(value, str):
        with suppress(ValueError):
            parsed = parse_json(value)
            if isinstance(parsed, dict | list):
                value = parsed
    if not keys or not isinstance(value, dict | list):
        yield value
        return
    key = keys[0]
    if isinstance(value, dict):
        if key in value:
            yield from _parts(value[key], keys[1:])
        elif key in _MAPPING_METHODS:
            yield value
    elif key.isdecimal():
        if int(key) < len(value):
            yield from _parts(value[int(key)], keys[1:])
    else:
        inner_keys = keys[1:] if key == "*" else keys
        for item in value:
            yield from _parts(item, inner_keys)


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, str):
        yield value


def origin_of(url: str) -> str | None:
    """A URL's scheme and host. The rest may be a credential, as in a webhook's address."""
    found = re.match(_ORIGIN, url.strip())
    return found[1] + found[2] if found else None


def origin_if_url(value: str) -> str:
    """`value`, or only its origin if it is a URL."""
    origin = origin_of(value)
    if origin in (None, value) or "\n" in value.strip():
        return value
    return f"{origin}/..."
