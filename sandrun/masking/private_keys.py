"""Finds the lines of private keys in PEM, OpenSSH and PGP form.

Tools put numbers, file names or a diff's signs before each line, and source code puts quotes around it. So only two
things are relied on: a key's lines are runs of base64, and they follow its BEGIN line or come before its END line.
One of the two is enough, as `head` and `tail` print no more.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

from sandrun.masking.credentials import looks_random

Span = tuple[int, int]

_LONGEST_KEY = 64 * 1024
_LONGEST_PREFIX = 400
_FULL_LINE = 32
"""All of a key's lines but the last are longer than this."""

_BOUNDARY = re.compile(r"-----? ?(BEGIN|END) ([A-Z\d ]{1,40}+)-*+")
# A leading plus sign is left out, as it may be a diff's.
_BASE64 = re.compile(r"[A-Za-z\d/][A-Za-z\d+/=]{3,}+")
_LINE_END = re.compile(r"""[ \t\r"'`,;+\\]{0,40}+(?:\n|$)""")


def key_lines(text: str) -> Iterator[Span]:
    boundaries = [None, *_BOUNDARY.finditer(text), None]
    for before, after in pairwise(boundaries):
        start = before.end() if before else 0
        end = after.start() if after else len(text)
        if _is_of_a_private_key(before, "BEGIN"):
            yield from _base64_lines(text, start, min(end, start + _LONGEST_KEY))
        elif _is_of_a_private_key(after, "END"):
            yield from _base64_lines(text, max(start, end - _LONGEST_KEY), end)


def _is_of_a_private_key(boundary: re.Match[str] | None, word: str) -> bool:
    return boundary is not None and boundary[1] == word and "PRIVATE KEY" in boundary[2]


def _base64_lines(text: str, start: int, end: int) -> Iterator[Span]:
    """Code that only mentions a key's boundary stays readable: a short word counts only next to a key's line."""
    key_so_far = start
    follows_a_full_line = False
    for match in _BASE64.finditer(text, start, end):
        word = match[0]
        if len(word) >= _FULL_LINE and _is_jumble(word):
            follows_a_full_line = True
        elif match.start() - key_so_far > _LONGEST_PREFIX or not _LINE_END.match(text, match.end(), end):
            continue
        elif follows_a_full_line or (_is_jumble(word) and re.search(r"\d", word)):
            follows_a_full_line = len(word) >= _FULL_LINE
        else:
            continue
        key_so_far = match.end()
        yield match.span()


def _is_jumble(word: str) -> bool:
    """A hash in hex has only one case."""
    return not (word.islower() or word.isupper()) and looks_random(word)
