"""Lists the ways in which a program is likely to print a secret, and finds those spellings in its output.

A secret may be printed as it is, escaped for JSON or a URL, line by line, or in base64. Each of these has a form, such
as `/json`, which its mask names. `Needles` searches for all spellings of all secrets at once.
"""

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
"""Pairs of a form, which is the suffix in a mask, and the secret as it is spelled in that form."""

FRAGMENT = "/base64-"
"""This begins the forms whose spellings fit only between the characters that were printed around them."""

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
    """Spells a secret alone, after other bytes as in Basic authentication, and in the lines that `base64` prints."""
    data = to_bytes(secret.strip())
    if len(data) < _SHORTEST_PIECE:
        return
    for shift in range(3):
        # The characters at both ends also hold bits of the neighbours.
        start = (8 * shift + 5) // 6
        end = 8 * (shift + len(data)) // 6
        yield f"{FRAGMENT}{shift}", b64encode(bytes(shift) + data)[start:end].decode()
    for number, at in enumerate(range(0, len(data), _BASE64_LINE_BYTES), 1):
        line = data[at : at + _BASE64_LINE_BYTES]
        if len(line) >= 6:
            yield f"{FRAGMENT}line{number}", b64encode(line)[: 8 * len(line) // 6].decode()


def as_number_mask(mask: str) -> str:
    """Changes a mask's form to `/number`, which is restored as a number and not as text."""
    without_form = mask.removesuffix("]").partition("/")[0]
    return f"{without_form}/number]"


_ANCHOR_BYTES = 6
_FEW_NEEDLES = 100
_MANY_NEEDLES = 800
_RUN = b"x" * 16
_BASE64 = (string.ascii_letters + string.digits + "+/").encode()
_AS_RUNS = bytes(_RUN[0] if byte in _BASE64 else 0 for byte in range(256))


class Needles:
    """A growing set of byte strings to search for, at a cost that stays flat when there are thousands.

    A few needles are simply searched for one by one. Among many, two filters choose the candidates first: most text has
    no long run of base64 characters, and each needle is indexed by a short piece of it, its anchor.
    """

    def __init__(self) -> None:
        self._sorted: list[bytes] = []
        self._short: list[bytes] = []
        self._by_anchor: dict[bytes, list[bytes]] = {}
        self.shortest = math.inf
        self._longest = 0
        self._without_run: list[bytes] = []
        """The needles that have no long run of base64 characters."""

    def add(self, needle: bytes) -> None:
        insort(self._sorted, needle)
        self.shortest = min(self.shortest, len(needle))
        self._longest = max(self._longest, len(needle))
        if not _has_base64_run(needle):
            self._without_run.append(needle)
        if len(needle) < _ANCHOR_BYTES:
            self._short.append(needle)
            return
        # Tokens of one issuer share their start, and others share their end, so the least used piece is the anchor.
        starts = range(min(len(needle) - _ANCHOR_BYTES, 64), -1, -1)
        pieces = (needle[at : at + _ANCHOR_BYTES] for at in starts)
        anchor = min(pieces, key=lambda piece: len(self._by_anchor.get(piece, ())))
        self._by_anchor.setdefault(anchor, []).append(needle)

    def any_in(self, data: bytes) -> bool:
        return any(map(data.__contains__, self._candidates(data)))

    def find(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        """Yields the offset and the needle of each match, from the left and without overlaps. The longest one wins."""
        heap = [(data.find(needle), -len(needle), needle) for needle in self._candidates(data) if needle in data]
        heapq.heapify(heap)
        done = 0
        while heap:
            at, rank, needle = heapq.heappop(heap)
            if at >= done:
                yield at, needle
                done = at + len(needle)
            at = data.find(needle, done)
            if at != -1:
                heapq.heappush(heap, (at, rank, needle))

    def _candidates(self, data: bytes) -> Iterable[bytes]:
        """Returns the needles that may be in `data`."""
        needles = self._sorted
        if len(needles) - len(self._without_run) > 6 and not _has_base64_run(data):
            needles = self._without_run
        # To look up the anchor at each offset of `data` costs as much as to search for some hundreds of needles.
        if len(needles) <= min(_MANY_NEEDLES, _FEW_NEEDLES + len(data)):
            return needles
        pieces = (data[at : at + _ANCHOR_BYTES] for at in range(len(data)))
        candidates = list(self._short)
        for anchor in self._by_anchor.keys() & pieces:
            candidates += self._by_anchor[anchor]
        return candidates

    def unfinished_from(self, data: bytes) -> int:
        """Returns the offset of a needle that the end of `data` may have cut off, or else the length of `data`."""
        first = max(0, len(data) - self._longest + 1)
        if len(self._sorted) <= len(data) - first:
            return min(_unfinished_from(data, needle) for needle in self._sorted)
        for at in range(first, len(data)):
            end = data[at:]
            following = bisect_right(self._sorted, end)
            if following < len(self._sorted) and self._sorted[following].startswith(end):
                return at
        return len(data)


def _has_base64_run(data: bytes) -> bool:
    return _RUN in data.translate(_AS_RUNS)


def _unfinished_from(data: bytes, needle: bytes) -> int:
    at = data.find(needle[0], max(0, len(data) - len(needle) + 1))
    while at != -1 and not needle.startswith(memoryview(data)[at:]):
        at = data.find(needle[0], at + 1)
    return len(data) if at == -1 else at
