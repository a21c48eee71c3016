"""Guesses the credentials in a diff or in printed text that is meant to be passed on to others.

No variable names these secrets. So each rule has a pattern that finds likely values, and a function that judges a match
by the text around it. Private keys have a search of their own, at the end of this file.

Every pattern is bounded or never backtracks, so the time is linear in the text. Each is compiled when it is first
needed, as a short text needs few of them.
"""

import re
import string
from base64 import b64decode
from collections.abc import Callable, Iterator
from itertools import pairwise

from sandrun.masking.credentials import Found, credentials_in, looks_random
from sandrun.masking.masker import MASK_OPENING

Span = tuple[int, int]

GUESSED = "guessed"
"""The label in the masks of these credentials."""

_SHORTEST_TO_LEARN = 8
_LONGEST_LEAD = 120
_WORD_BYTES = (string.ascii_letters + string.digits + "_-").encode()
_AS_WORDS = bytes(ord("x") if byte in _WORD_BYTES else 0 for byte in range(256))

_ESCAPE = r"""\\{1,8}+([nrt"'/])"""
_UNESCAPED = {"n": "\n", "r": " ", "t": " "}

# A value needs a digit, which rules out most prose and code at once.
_HAS_DIGIT = r"""(?=[^\s\d"'`]{0,255}+\d)"""
_BARE = rf"""{_HAS_DIGIT}(?P<value>[^\s"'`,;()<>{{}}]{{8,4096}}+)(?!\()"""
_NO_VALUE = "|".join(
    [
        r"\*\*\*\[",  # A mask.
        r"\d{1,7}+:",  # A line's number.
        r"""[\w.-]{1,80}+:[ "']|[A-Za-z_.-]{1,80}+=[ "']""",  # A name that has a value of its own.
        r"""(?:[^\s:="']{1,200}+:){1,2}+\w{1,80}+=\w""",  # A line as grep prints it, `file:12:KEY=value`.
    ]
)
_ASSIGNED = rf"""[:=][ \t]{{0,80}}+["'`]?(?!{_NO_VALUE}){_BARE}"""
_QUOTED = rf"""["'`]{_HAS_DIGIT}(?P<value>[^\s"'`]{{8,4096}}+)(?= {{0,8}}+["'`])"""
_AFTER_ITS_NAME = rf"""(?:--|ENV |<)(?P<name>\w[\w-]{{0,80}}+)[ >]["']?{_BARE}"""
_LOGIN_OPTION = rf""" (?:-u|--user)[ =]["']?[^\s:]{{0,80}}+:{_BARE}"""
_URL = r"""(?<!\w)\w++://[^\s"'`<>]{1,8192}+"""
_BEARER = r"(?:[Bb]earer|[Tt]oken) [\w.~+/=-]++"
_BASIC = r"[Bb]asic ([A-Za-z\d+/]{8,}+=?=?)"
_LONG_WORD = r"(?<!\w)(?<!\w-)\w[\w-]{22,}+"

# What may lead from a name to its value. The word `secret` in a mask is no name.
_NAME = r"(?<![\w.])(?<!\*\[)([\w.]++)"
_OPERATOR = r"\s*+(?:[:?|]{0,2}=++>?|:|<-|\|\||\?\?|or )\s*+"
_OPENING = r"""(?:[\w.:]*+\(\s*+)?[bfru@]?(?: *+["'`]){0,3}$"""
_LEADS = [
    rf"{_NAME}{lead}{_OPENING}"
    for lead in (
        rf"""[ "'`)\[\]]*+{_OPERATOR}""",  # `key = `, `env["KEY"] := `, `getenv("KEY") or `
        r"""\??(?::[\w .&'|?<>\[\]]{1,40}+| string *+)=\s*+""",  # `key: str = `
        r"""(?<=[A-Z]) *+["'], *+(?=["'])""",  # `setdefault("KEY", `
        r"""(?<=[A-Z_]{3})[ \t]++(?=")""",  # `#define KEY `
        r"""[ "',]++value[ "']*+[:=]\s*+""",  # `name="KEY" value=`
        r"""[ \r"',]*+\n[^\n]{0,80}?\bvalue[ "']*+[:=]\s*+""",  # `name: KEY`, with `value: ` on the next line
    )
]

Rule = Callable[[re.Match[str]], Found]


def _if_random_under(name: str, value: str) -> Found:
    """Yields the credentials in a named value that also look random, as code is full of `token = otherName`."""
    for label, secret in credentials_in(GUESSED, name, value):
        if looks_random(secret):
            yield label, secret


def _by_what_leads_to_it(match: re.Match[str]) -> Found:
    """Judges a value by the name that comes before it, as in `key = value`."""
    if not looks_random(match["value"]):
        return
    start = match.start("value")
    for pattern in _LEADS:
        lead = re.compile(pattern).search(match.string, max(0, start - _LONGEST_LEAD), start)
        if lead:
            yield from _if_random_under(lead[1], match["value"])


def _by_its_name(match: re.Match[str]) -> Found:
    return _if_random_under(match["name"], match["value"])


def _as_a_password(match: re.Match[str]) -> Found:
    return _if_random_under("password", match["value"])


def _by_its_format(match: re.Match[str]) -> Found:
    return credentials_in(GUESSED, "", match[0])


def _if_it_is_a_login(match: re.Match[str]) -> Found:
    """Yields the word after `Basic` if it decodes to `user:password`. Mostly it is plain English, which does not."""
    try:
        login = b64decode(match[1] + "==").decode()
    except ValueError:
        return
    if ":" in login and login.rstrip().isprintable():
        yield GUESSED, match[1]


def _rules_for(text: str) -> Iterator[tuple[str, Rule]]:
    """Yields the rules that may apply. A search for a plain substring rules most of them out faster than a pattern."""

    def has(*parts: str) -> bool:
        return any(part in text for part in parts)

    if has("://"):
        yield _URL, _by_its_format
    if has(":", "="):
        yield _ASSIGNED, _by_what_leads_to_it
    if has('"', "'", "`"):
        yield _QUOTED, _by_what_leads_to_it
    if has("--", "ENV ", "</"):
        yield _AFTER_ITS_NAME, _by_its_name
    if has(" -u", " --user"):
        yield _LOGIN_OPTION, _as_a_password
    if has("earer ", "oken "):
        yield _BEARER, _by_its_format
    if has("asic "):
        yield _BASIC, _if_it_is_a_login
    if b"x" * 23 in text.encode(errors="replace").translate(_AS_WORDS):
        yield _LONG_WORD, _by_its_format


def _unescaped(text: str) -> str:
    """Undoes the escapes of JSON and of source code, also nested ones. Padding keeps each character in its place."""

    def padded(escape: re.Match[str]) -> str:
        character = _UNESCAPED.get(escape[1], escape[1])
        padding = "/" if character == "/" else " "
        return character.rjust(len(escape[0]), padding)

    if "\\" not in text:
        return text
    return re.sub(_ESCAPE, padded, text)


def _spans(text: str) -> Iterator[Span]:
    """Yields the start and the end of each credential, in no order. They may overlap."""
    text = _unescaped(text)
    if "PRIVATE KEY" in text:
        yield from _private_key_lines(text)
    for pattern, rule in _rules_for(text):
        for match in re.finditer(pattern, text):
            for secret in {secret for _, secret in rule(match) if "***[" not in secret}:
                start = text.find(secret, match.start(), match.end())
                while start >= 0:
                    yield start, start + len(secret)
                    start = text.find(secret, start + len(secret), match.end())


def credentials_in_text(text: str) -> Found:
    """Yields the credentials that are long enough to be masked wherever else they appear too."""
    for start, end in dict.fromkeys(_spans(text)):
        if end - start >= _SHORTEST_TO_LEARN:
            yield GUESSED, text[start:end]


def without_credentials(text: str) -> str:
    """Masks each credential where it is recognised. Nothing is remembered, so any number of them costs the same."""
    parts = []
    done = 0
    for start, end in sorted(_spans(text)):
        if start >= done:
            parts += [text[done:start], f"{MASK_OPENING}{GUESSED}]"]
        done = max(done, end)
    return "".join(parts) + text[done:]


_LONGEST_KEY = 64 * 1024
_LONGEST_PREFIX = 400
_FULL_LINE = 32
"""All of a key's lines but the last are longer than this."""

_BOUNDARY = r"-----? ?(BEGIN|END) ([A-Z\d ]{1,40}+)-*+"
# A leading plus sign is left out, as it may be a diff's.
_BASE64 = r"[A-Za-z\d/][A-Za-z\d+/=]{3,}+"
_LINE_END = r"""[ \t\r"'`,;+\\]{0,40}+(?:\n|$)"""


def _private_key_lines(text: str) -> Iterator[Span]:
    """Finds the lines of private keys in PEM, OpenSSH and PGP form.

    Tools put numbers, file names or a diff's signs before each line, and source code puts quotes around it. So only two
    things are relied on: a key's lines are runs of base64, and they follow its BEGIN line or come before its END line.
    One of the two is enough, as `head` and `tail` print no more.
    """
    boundaries = [None, *re.finditer(_BOUNDARY, text), None]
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
    """Yields a key's lines. A short word counts only next to one, so code that just mentions a key stays readable."""
    words = re.compile(_BASE64).finditer(text, start, end)
    lines = [word for word in words if _is_full_line(word) or _ends_a_line(word, end)]
    for before, line, after in zip([None, *lines], lines, [*lines[1:], None], strict=False):
        word = line[0]
        gap_start = before.end() if before else start
        is_near = line.start() - gap_start <= _LONGEST_PREFIX
        is_last_line = is_near and _is_full_line(before)
        # An excerpt may begin in the middle of a line.
        is_cut_line = _is_full_line(after) and _has_both_cases(word) and not word.istitle()
        is_at_a_boundary = is_near and (before is None or after is None)
        is_jumble = _has_both_cases(word) and looks_random(word) and not word.isalpha()
        if _is_full_line(line) or is_last_line or is_cut_line or (is_at_a_boundary and is_jumble):
            yield line.span()


def _ends_a_line(word: re.Match[str], end: int) -> bool:
    return re.compile(_LINE_END).match(word.string, word.end(), end) is not None


def _is_full_line(word: re.Match[str] | None) -> bool:
    return word is not None and len(word[0]) >= _FULL_LINE and _has_both_cases(word[0]) and looks_random(word[0])


def _has_both_cases(word: str) -> bool:
    """Tells base64 from a hash in hex, which has only one case."""
    return word not in (word.lower(), word.upper())
