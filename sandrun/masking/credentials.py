"""Guesses which values are credentials, from their names and from their places inside a URL, JSON or `a=b;c=d`."""

import os
import re
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from typing import Any
from urllib.parse import unquote

from sandrun.light_dataclasses import value_dataclass
from sandrun.text import as_text, parse_json

Found = Iterator[tuple[str, str]]
"""Credentials, each after a label that says where it stood."""

_SHORTEST = 6
_LONGEST_WORD = 10
_DEEPEST = 40
_LONGEST_PAIRS = 32 * 1024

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

# Compiled when first used: most starts need few of them.
_URL = r"(?<![\w+.-])([\w+.-]+)://(?:([^/\s:@]*)(?::([^/\s]*))?@)?([^/?#\s\"'<>]*)([^?#\s\"'<>]*)([^\s\"'<>]*)"
_WEBHOOK = r"(?i)^hooks?\.|webhook|/hooks/|^api\.telegram\.org/bot"
_SCHEME = r"(?i)(?:^|authorization: *)(bearer|basic|token) +([\w.~+/=-]+)(?:$|[\"'\r\n])"
_PAIR = r"""(?:^|[;&,\s])-*([A-Za-z_][\w.-]*) ?= ?("[^"]*"|'[^']*'|\{[^}]*\}|%s)"""
_UP_TO_SEMICOLON, _UP_TO_NEXT_PAIR = r"[^;]*", r"(?:(?![&,][\w.-]+=)\S)*"
_ISSUED = r"(?:gh[pousr]_|github_pat_|glpat-|xox[abps]-|sk-|[sr]k_live_|npm_|hf_|AIza)[\w-]{20,}\s*"


class Secrecy(IntEnum):
    """What a name says of its value."""

    NOTHING = 0
    SECRET_IF_RANDOM = 1
    SECRET = 2
    """Unless it is a short word."""
    DECLARED = 3


def is_rotatable(name: str) -> bool:
    """Whether `name` explicitly says password, token or API key, so that a new value means the same work."""
    words = _words(name)
    while words and words[-1] in _STAGES:
        words.pop()
    if not words or secrecy_of(name) is not Secrecy.SECRET or words in (["PASS"], ["PAT"]):
        return False
    return words[-1].endswith(_ROTATABLE_ENDINGS) or words[-1] in _ABBREVIATIONS or words[-2:] == ["API", "KEY"]


def is_plain_key(name: str, value: str) -> bool:
    """Whether `name` says no more than KEY, and `value` is no secret under it."""
    is_key = bool({"KEY", "KEYS"} & set(_words(name)))
    return is_key and secrecy_of(name) is not Secrecy.SECRET and not is_secret_under(secrecy_of(name), value)


def credentials_in(label: str, name: str, value: Any, depth: int = 0) -> Found:
    """`value` if it is a credential under `name`, and the credentials inside it."""
    if depth > _DEEPEST:
        return
    if isinstance(value, dict):
        for key, item in value.items():
            # In {"password": {"value": ...}} and {"name": "API_KEY", "value": ...}, the name stands elsewhere.
            inner = str(value.get("name", name)) if key == "value" else key
            yield from credentials_in(f"{label}.{key}", _as_field(inner), item, depth + 1)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from credentials_in(f"{label}.{index}", name, item, depth + 1)
    elif isinstance(value, str) and len(value) >= _SHORTEST:
        if is_secret_under(secrecy_of(name), value) or _is_known_by_sight(value):
            yield label, value
        yield from _inside_text(label, name, value.strip(), depth + 1)
    elif type(value) is int and is_secret_under(secrecy_of(name), str(value)):
        yield label, str(value)


def _inside_text(label: str, name: str, text: str, depth: int) -> Found:
    if text.startswith(("{", "[")):
        with suppress(ValueError):
            yield from credentials_in(label, name, parse_json(text), depth)
            return
    if "://" in text:
        yield from _in_urls(label, name, text)
    if " " in text:
        for scheme, token in re.findall(_SCHEME, text):
            secrecy = Secrecy.SECRET if scheme == "Bearer" and not token.isalpha() else Secrecy.SECRET_IF_RANDOM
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
        user_secrecy = Secrecy.SECRET if "http" in scheme and not password else Secrecy.SECRET_IF_RANDOM
        parts = [("user", user_secrecy, user), ("password", Secrecy.SECRET, password)]
        for field, value in re.findall(r"[?&#;]([\w.-]+)=([^&#;]+)", query):
            is_signature = field.lower().endswith(("sig", "signature")) or field == "code"
            parts.append((field, Secrecy.SECRET_IF_RANDOM if is_signature else secrecy_of(_as_field(field)), value))
        is_named_a_hook = any(word.endswith(("WEBHOOK", "WEBHOOKS")) or word == "HOOK" for word in _words(name))
        last_step = path.rstrip("/").rpartition("/")[2]
        if (is_named_a_hook and last_step) or (re.search(_WEBHOOK, host + path) and looks_random(path)):
            yield label if url[0] == text else f"{label}.webhook", url[0]
            parts.append(("path", Secrecy.SECRET_IF_RANDOM, last_step))
        for part, secrecy, value in parts:
            if is_secret_under(secrecy, value):
                yield f"{label}.{part}", value
                if is_secret_under(secrecy, decoded := unquote(value)) and decoded != value:
                    yield f"{label}.decoded.{part}", decoded


def _in_pairs(label: str, text: str, depth: int) -> Found:
    """Connection strings, option lists such as `-Ddb.password=x`, and lists of headers."""
    for field, value in re.findall(_PAIR % (_UP_TO_SEMICOLON if ";" in text else _UP_TO_NEXT_PAIR), text):
        bare = value[1:-1] if value[:1] + value[-1:] in ('""', "''", "{}") else value.strip()
        name = _as_field(field)
        yield from credentials_in(f"{label}.{name}", name, bare, depth + 10)


def _as_field(name: str) -> str:
    """Only as a variable is PWD a folder."""
    return "password" if name == "PWD" else name


def _words(name: str) -> list[str]:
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
            return Secrecy.SECRET_IF_RANDOM if words[-1] in _PROPERTIES else Secrecy.SECRET
        is_vague = word in _VAGUE_WORDS or word.endswith("KEY")
        if is_vague and not (is_key and before in _BEFORE_A_PLAIN_KEY):
            secrecy = Secrecy.SECRET_IF_RANDOM
    return secrecy


def is_secret_under(secrecy: Secrecy, value: str) -> bool:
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
    if not re.fullmatch(r"(~|\.{0,2})/[\w./@ -]+", value):
        return False
    return "." in value or not looks_random(value) or os.path.exists(value)


def _is_short_word(value: str) -> bool:
    """Or a short number. To mask either would garble ordinary text, and show the secret by what is missing."""
    if re.fullmatch(r"[\d.]{1,7}", value):
        return True
    is_one_case = value.isupper() or value[1:].islower()
    return len(value) <= _LONGEST_WORD and value.isalpha() and is_one_case and not _is_unpronounceable(value)


def _is_unpronounceable(letters: str) -> bool:
    return re.search(r"(?i)[b-df-hj-np-tv-xz]{6}", letters) is not None


def _is_known_by_sight(value: str) -> bool:
    if value.startswith("-----BEGIN"):
        return "PRIVATE KEY" in value[:50]
    return len(value) > 22 and re.fullmatch(_ISSUED, value) is not None and looks_random(value)


def looks_random(value: str) -> bool:
    """Whether a machine made it: words and numbers that people join seldom switch between letters, digits and cases."""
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
