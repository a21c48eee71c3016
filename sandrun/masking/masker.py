"""Replaces known secrets by masks, and masks by the secrets."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

from sandrun.errors import TemplateError
from sandrun.masking import format_1
from sandrun.masking.credentials import credentials_in, is_plain_key
from sandrun.text import to_bytes

_SHORTEST_LINE = 8

# Text that only looks like a mask gets a second colon, so that it can never be traded for the secret.
_OPENING = b"***[secret:"
_MASK = re.compile(re.escape(_OPENING) + rb"(?::|([\w./-]+)\])")
_NUMBER_MASK = re.compile(re.escape(_OPENING.decode()) + r"[\w.-]+/number\]")


class MissingSecret(TemplateError):
    """A stored value held a secret that this attempt was not given."""


class Masker:
    def __init__(self) -> None:
        self._masks = {_OPENING: _OPENING + b":"}
        self._secrets: dict[bytes, bytes] = {}
        self._pattern: re.Pattern[bytes] | None = None
        self._format_1: list[tuple[str, str, bool]] = []
        """The first release's secrets: label, value, and whether it is only a plain key."""
        self._format_1_maskers: dict[bool, tuple[Masker, int]] = {}

    def add(self, name: str, secret: str) -> None:
        """Add a declared secret."""
        self._format_1.append((name, secret, False))
        self._add(name, secret)

    def _add(self, name: str, secret: str) -> None:
        label = re.sub(r"[^\w.-]", "-", name, flags=re.ASCII)
        for form, spelling in _spellings(secret):
            if spelling.strip():
                mask = _OPENING + f"{label}{form}]".encode()
                self._masks.setdefault(to_bytes(spelling), mask)
                self._secrets[mask] = to_bytes(spelling)
        self._pattern = None

    def add_variables(self, variables: Mapping[str, str], listed: list[str], owner: str = "") -> None:
        """Add the variables that are listed as secrets or named like one."""
        for name, value in variables.items():
            if name in listed:
                self.add(owner + name, value)
            elif guess := format_1.guess(name, value):
                self._format_1.append((owner + name + guess[0], guess[1], not guess[0] and is_plain_key(name, value)))
            for label, secret in credentials_in(owner + name, name, value):
                self._add(label, secret)

    def mask_as_format_1(self, value: Any) -> Any:
        """As the first release masked it, but for plain keys. Only for matching the fingerprints in its records."""
        return self._as_format_1(with_plain_keys=False).mask(value)

    def _as_format_1(self, with_plain_keys: bool) -> "Masker":
        masker, done = self._format_1_maskers.get(with_plain_keys) or (Masker(), 0)
        for label, secret, is_plain in self._format_1[done:]:
            if with_plain_keys or not is_plain:
                masker._add(label, secret)
        self._format_1_maskers[with_plain_keys] = masker, len(self._format_1)
        return masker

    def mask_bytes(self, data: bytes) -> bytes:
        masked, _ = self._mask_until(data, len(data))
        return masked

    def mask_chunk(self, data: bytes) -> tuple[bytes, bytes]:
        """The masked start of `data`, and its end, which the next chunk may turn into a secret."""
        return self._mask_until(data, min(_unfinished_from(data, secret) for secret in self._masks))

    def _mask_until(self, data: bytes, cut: int) -> tuple[bytes, bytes]:
        if not any(secret in data for secret in self._masks):
            return data[:cut], data[cut:]
        if self._pattern is None:
            self._pattern = re.compile(b"|".join(map(re.escape, sorted(self._masks, key=len, reverse=True))))
        parts, done = [], 0
        for match in self._pattern.finditer(data):
            if match.start() >= cut:
                break
            parts += [data[done : match.start()], self._masks[match[0]]]
            done = match.end()
        return b"".join([*parts, data[done:cut]]), data[max(done, cut) :]

    def mask_text(self, text: str) -> str:
        """`text` itself, if there is nothing to change."""
        masked = self.mask_bytes(to_bytes(text)).decode(errors="replace")
        return text if masked == text else masked

    def mask(self, value: Any) -> Any:
        """A JSON value with its secrets masked."""
        return _map_scalars(value, self._mask_scalar)

    def _mask_scalar(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.mask_text(value)
        if type(value) in (int, float) and (mask := self._masks.get(str(value).encode())):
            return f"{mask.decode()[:-1].partition('/')[0]}/number]"
        return value

    def unmask_bytes(self, data: bytes) -> bytes:
        return self.rewrite_masks(data, lambda _, spelling: spelling)

    def rewrite_masks(self, masked: bytes, stand_in: Callable[[str, bytes], bytes]) -> bytes:
        """Replace each mask by `stand_in(label, the secret as it was spelled there)`."""

        def rewrite(match: re.Match[bytes]) -> bytes:
            if match[1] is None:
                return _OPENING
            label = match[1].decode().partition("/")[0]
            spelling = self._secrets.get(match[0]) or self._as_format_1(with_plain_keys=True)._secrets.get(match[0])
            if spelling is None:
                raise MissingSecret(f"a stored value holds the secret {label}, which this attempt was not given")
            return stand_in(label, spelling)

        return _MASK.sub(rewrite, masked)

    def unmask(self, value: Any) -> Any:
        return _map_scalars(value, self._unmask_scalar)

    def _unmask_scalar(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        text = self.unmask_bytes(to_bytes(value)).decode(errors="replace")
        return json.loads(text) if _NUMBER_MASK.fullmatch(value) else text

    def clip(self, text: str, length: int) -> str:
        """The start of `text`, never cut inside a secret: half a secret would pass unmasked."""
        if len(text) <= length:
            return text
        return f"{self.unmask(self.mask_text(text)[:length])}..."


class MaskedStream:
    """Masks chunk after chunk, and holds back an end that the next may turn into a secret."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        data, self._held = self._masker.mask_chunk(self._held + chunk)
        return data

    def end(self) -> bytes:
        rest, self._held = self._held, b""
        return self._masker.mask_bytes(rest)


def _spellings(secret: str) -> Iterator[tuple[str, str]]:
    """Each way in which a program is likely to print `secret`, with a suffix that names the way."""
    escaped = json.dumps(secret, ensure_ascii=False)[1:-1]
    yield "", secret
    yield "/trimmed", secret.strip()
    yield "/json", escaped
    yield "/json-ascii", json.dumps(secret)[1:-1]
    yield "/json-slash", escaped.replace("/", "\\/")
    yield "/json-twice", json.dumps(escaped, ensure_ascii=False)[1:-1]
    yield "/repr", repr(secret)[1:-1]
    yield "/url", quote(to_bytes(secret), safe="")
    yield "/form", quote_plus(to_bytes(secret))
    if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", secret):
        yield "/number", secret
    for number, line in enumerate(secret.splitlines(), 1):
        if len(line.strip()) >= _SHORTEST_LINE:
            yield f"/line{number}", line.strip()


def _unfinished_from(data: bytes, secret: bytes) -> int:
    """Where `data` ends in a proper start of `secret`, or else its length."""
    at = data.find(secret[0], max(0, len(data) - len(secret) + 1))
    while at != -1 and not secret.startswith(data[at:]):
        at = data.find(secret[0], at + 1)
    return len(data) if at == -1 else at


def _map_scalars(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_scalars(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_map_scalars(item, change) for item in value]
    return change(value)
