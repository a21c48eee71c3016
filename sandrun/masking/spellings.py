"""The ways in which a program is likely to print a secret."""

import json
import re
from base64 import b64encode
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

from sandrun.text import to_bytes

Spellings = Iterator[tuple[str, str]]
"""Each after its form: the suffix that names it in a mask."""

FRAGMENT = "/base64-"
"""Starts the forms that fit only between the characters that stood around them."""

_SHORTEST_PIECE = 8
_BASE64_LINE_BYTES = 57


def as_text_spellings(secret: str) -> Spellings:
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
        if len(line.strip()) >= _SHORTEST_PIECE:
            yield f"/line{number}", line.strip()


def as_base64_spellings(secret: str) -> Spellings:
    """Alone, after any other bytes as in Basic authentication, and in the lines that the `base64` program prints."""
    data = to_bytes(secret.strip())
    if len(data) < _SHORTEST_PIECE:
        return
    for shift in range(3):
        # The characters at both ends also hold bits of the neighbours.
        start, end = (8 * shift + 5) // 6, 8 * (shift + len(data)) // 6
        yield f"{FRAGMENT}{shift}", b64encode(bytes(shift) + data)[start:end].decode()
    for number, at in enumerate(range(0, len(data), _BASE64_LINE_BYTES), 1):
        if len(line := data[at : at + _BASE64_LINE_BYTES]) >= 6:
            yield f"{FRAGMENT}line{number}", b64encode(line)[: 8 * len(line) // 6].decode()
