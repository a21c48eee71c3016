"""Keeps Jinja from dropping or changing text that was not meant for it, such as `${#files[@]}` or a CRLF."""

import re

_OPENS_A_COMMENT = re.compile(r"(?<![${])\{#[-+\s]")
_AT_RISK = re.compile(r"(?<!\{)\{#|[\r\x1c]")
# Jinja takes these control characters for white space, as it does a carriage return, but leaves them as they are.
_HIDDEN = {"{#": "{\x1c#", "\r": "\x1c\x1d", "\x1c": "\x1c\x1c"}
_REVEALED = {hidden: text for text, hidden in _HIDDEN.items()}
_IS_HIDDEN = re.compile("|".join(map(re.escape, _REVEALED)))


def comment_starts(source: str) -> set[int]:
    """A comment is `{# ... #}` with a space, or Jinja's `-` or `+`, just inside both ends, and no `$` before it."""
    starts, end = set(), 0
    for opening in _OPENS_A_COMMENT.finditer(source):
        if end < opening.end() and (end := source.find("#}", opening.end())) < 0:
            break
        if source[end - 1].isspace() or source[end - 1] in "-+":
            starts.add(opening.start())
    return starts


def hide(source: str) -> str:
    comments = comment_starts(source)
    return _AT_RISK.sub(lambda found: found[0] if found.start() in comments else _HIDDEN[found[0]], source)


def reveal(text: str) -> str:
    return _IS_HIDDEN.sub(lambda found: _REVEALED[found[0]], text)
