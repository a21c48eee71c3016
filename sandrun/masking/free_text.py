"""Guesses the credentials in a diff or in printed text, for what is meant to be passed on to others."""

import re
import string
from collections.abc import Callable, Iterator
from functools import partial

from sandrun.masking.credentials import Found, credentials_in, looks_random

GUESSED = "guessed"
"""Their label."""

_LONGEST_NAME = 80
_WORD_BYTES = (string.ascii_letters + string.digits + "_-").encode()
_AS_WORDS = bytes(ord("x") if byte in _WORD_BYTES else 0 for byte in range(256))

_PRIVATE_KEY = re.compile(r"PRIVATE KEY-----((?:(?:\n[-+ ]?|\\n) *+[\w+/=]++)++)")
_KEY_LINE = re.compile(r"(?<![\w\\])[\w/][\w+/=]{7,}|(?<=\\n)[\w+/=]{8,}")
_VALUE = re.compile(
    r"""[:=] *+["']?(?=[^\s\d]{0,255}+\d)"""  # It needs a digit, which spares most prose and code a closer look.
    r"""(?!\*\*\*\[|[A-Za-z_.-]++[:=][ "'])([^\s"'`,;()<>{}]{8,4096}+)(?!\()"""
)
_NAME_BACKWARDS = re.compile(r""" *+["']?([\w.]++)(?!\[\*)""")
_URL = re.compile(r"""(?<!\w)\w++://[^\s"'`<>]++""")
_BEARER = re.compile(r"Bearer [\w.~+/=-]++")
_LONG_WORD = re.compile(r"(?<!\w)(?<!\w-)\w[\w-]{22,}+")

Rule = Callable[[re.Match[str]], Found]


def _assigned(match: re.Match[str]) -> Found:
    """Code is full of `token = otherName`, so the name alone is not enough."""
    value, before = match[1], match.string[max(0, match.start() - _LONGEST_NAME) : match.start()]
    if name := _NAME_BACKWARDS.match(before[::-1]):
        found = credentials_in(GUESSED, name[1][::-1], value) if any(map(str.isdigit, value)) else ()
        yield from (each for each in found if looks_random(each[1]))


def _by_sight(match: re.Match[str]) -> Found:
    return credentials_in(GUESSED, "", match[0])


def _key_lines(match: re.Match[str]) -> Found:
    return ((GUESSED, line) for line in _KEY_LINE.findall(match[1]))


def _rules_for(text: str) -> Iterator[tuple[re.Pattern[str], Rule]]:
    """Most text can be seen to have no match far quicker than a pattern can tell."""
    if "PRIVATE KEY" in text:
        yield _PRIVATE_KEY, _key_lines
    if "://" in text:
        yield _URL, _by_sight
    if ":" in text or "=" in text:
        yield _VALUE, _assigned
    if "Bearer " in text:
        yield _BEARER, _by_sight
    if b"x" * 23 in text.encode(errors="replace").translate(_AS_WORDS):
        yield _LONG_WORD, _by_sight


def credentials_in_text(text: str) -> Found:
    for pattern, rule in _rules_for(text):
        for match in pattern.finditer(text):
            yield from rule(match)


def without_credentials(text: str) -> str:
    """Each is masked where it is recognised. Nothing is remembered, so any number of them costs the same."""
    for pattern, rule in _rules_for(text):
        text = pattern.sub(partial(_masked, rule), text)
    return text


def _masked(rule: Rule, match: re.Match[str]) -> str:
    text = match[0]
    for _, secret in rule(match):
        text = text if "***[" in secret else text.replace(secret, f"***[secret:{GUESSED}]")
    return text
