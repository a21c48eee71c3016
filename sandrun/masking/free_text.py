"""Guesses the credentials in a diff or in printed text, for what is meant to be passed on to others."""

import re
from collections.abc import Callable
from functools import partial

from sandrun.masking.credentials import Found, credentials_in, looks_random

GUESSED = "guessed"
"""Their label."""


def _assigned(match: re.Match[str]) -> Found:
    """Code is full of `token = otherName`, so the name alone is not enough."""
    name, value = match.groups()
    if any(map(str.isdigit, value)) and looks_random(value):
        yield from credentials_in(GUESSED, name, value)


def _by_sight(match: re.Match[str]) -> Found:
    return credentials_in(GUESSED, "", match[0])


def _key_lines(match: re.Match[str]) -> Found:
    return ((GUESSED, line) for line in re.findall(r"(?<![\w\\])[\w/][\w+/=]{7,}|(?<=\\n)[\w+/=]{8,}", match[1]))


# Each begins only where a word does, so that a long word is not tried from each of its letters.
_RULES: dict[re.Pattern[str], Callable[[re.Match[str]], Found]] = {
    re.compile(r"PRIVATE KEY-----((?:(?:\n[-+ ]?|\\n) *+[\w+/=]++)++)"): _key_lines,
    re.compile(
        r"""(?<![\w.\[])([A-Za-z_][\w.]*+)["']? *+[:=] *+["']?(?!\*\*\*\[)([^\s"'`,;()<>{}]{8,4096}+)(?!\()"""
    ): _assigned,
    re.compile(r"""(?<!\w)(?:\w++://[^\s"'`<>]++|(?<!\w-)\w[\w-]{22,}+|Bearer [\w.~+/=-]++)"""): _by_sight,
}


def credentials_in_text(text: str) -> Found:
    for pattern, rule in _RULES.items():
        for match in pattern.finditer(text):
            yield from rule(match)


def without_credentials(text: str) -> str:
    """Each is masked where it is recognised. Nothing is remembered, so any number of them costs the same."""
    for pattern, rule in _RULES.items():
        text = pattern.sub(partial(_masked, rule), text)
    return text


def _masked(rule: Callable[[re.Match[str]], Found], match: re.Match[str]) -> str:
    text = match[0]
    for _, secret in rule(match):
        text = text if "***[" in secret else text.replace(secret, f"***[secret:{GUESSED}]")
    return text
