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
    lines = [word for word in _BASE64.finditer(text, start, end) if _is_full_line(word) or _ends_a_line(word, end)]
    for before, line, after in zip([None, *lines], lines, [*lines[1:], None], strict=False):
        word = line[0]
        is_near = line.start() - (before.end() if before else start) <= _LONGEST_PREFIX
        is_last_line = is_near and _is_full_line(before)
        # An excerpt may begin in the middle of a line.
        is_cut_line = _is_full_line(after) and _has_both_cases(word) and not word.istitle()
        is_at_a_boundary = is_near and (before is None or after is None)
        is_jumble = _has_both_cases(word) and looks_random(word) and not word.isalpha()
        if _is_full_line(line) or is_last_line or is_cut_line or (is_at_a_boundary and is_jumble):
            yield line.span()


def _ends_a_line(word: re.Match[str], end: int) -> bool:
    return _LINE_END.match(word.string, word.end(), end) is not None


def _is_full_line(word: re.Match[str] | None) -> bool:
    return word is not None and len(word[0]) >= _FULL_LINE and _has_both_cases(word[0]) and looks_random(word[0])


def _has_both_cases(word: str) -> bool:
    """A hash in hex has only one."""
    return word not in (word.lower(), word.upper())
