"""The ways in which a program is likely to print a secret."""

import heapq
import json
import math
import re
import string
from base64 import b64encode
from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator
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


_ANCHOR_BYTES = 6
_FEW, _MANY = 100, 800
_RUN = b"x" * 16
_BASE64 = (string.ascii_letters + string.digits + "+/").encode()
_AS_RUNS = bytes(_RUN[0] if byte in _BASE64 else 0 for byte in range(256))


class Needles:
    def __init__(self) -> None:
        self._sorted: list[bytes] = []
        self._short: list[bytes] = []
        self._by_anchor: dict[bytes, list[bytes]] = {}
        self.shortest, self._longest = math.inf, 0
        self._without_run: list[bytes] = []
        """Those with no long run of base64's characters, which most text lacks too."""

    def add(self, needle: bytes) -> None:
        insort(self._sorted, needle)
        self.shortest, self._longest = min(self.shortest, len(needle)), max(self._longest, len(needle))
        if _RUN not in needle.translate(_AS_RUNS):
            self._without_run.append(needle)
        if len(needle) < _ANCHOR_BYTES:
            self._short.append(needle)
            return
        # Tokens of one issuer share their start, and others their end, so the least used piece stands for each.
        starts = range(min(len(needle) - _ANCHOR_BYTES, 64), -1, -1)
        pieces = (needle[at : at + _ANCHOR_BYTES] for at in starts)
        anchor = min(pieces, key=lambda piece: len(self._by_anchor.get(piece, ())))
        self._by_anchor.setdefault(anchor, []).append(needle)

    def any_in(self, data: bytes) -> bool:
        return any(map(data.__contains__, self._candidates(data)))

    def find(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Each needle in `data` with its place, from the left and without overlaps. The longest at a place wins."""
        heap = [(data.find(needle), -len(needle), needle) for needle in self._candidates(data) if needle in data]
        heapq.heapify(heap)
        done = 0
        while heap:
            at, rank, needle = heapq.heappop(heap)
            if at >= done:
                yield at, needle
                done = at + len(needle)
            if (at := data.find(needle, done)) != -1:
                heapq.heappush(heap, (at, rank, needle))

    def _candidates(self, data: bytes) -> Iterable[bytes]:
        needles = self._sorted
        if len(needles) - len(self._without_run) > 6 and _RUN not in data.translate(_AS_RUNS):
            needles = self._without_run
        # A look at each place of `data` costs as much as a search for some hundreds of needles.
        if len(needles) <= min(_MANY, _FEW + len(data)):
            return needles
        anchors = self._by_anchor.keys() & (data[at : at + _ANCHOR_BYTES] for at in range(len(data)))
        return [*self._short, *(needle for anchor in anchors for needle in self._by_anchor[anchor])]

    def unfinished_from(self, data: bytes) -> int:
        """Where `data` ends in a proper start of a needle, or else its length."""
        first = max(0, len(data) - self._longest + 1)
        if len(self._sorted) <= len(data) - first:
            return min(_unfinished_from(data, needle) for needle in self._sorted)
        for at in range(first, len(data)):
            following = bisect_right(self._sorted, end := data[at:])
            if following < len(self._sorted) and self._sorted[following].startswith(end):
                return at
        return len(data)


def _unfinished_from(data: bytes, needle: bytes) -> int:
    at = data.find(needle[0], max(0, len(data) - len(needle) + 1))
    while at != -1 and not needle.startswith(memoryview(data)[at:]):
        at = data.find(needle[0], at + 1)
    return len(data) if at == -1 else at
