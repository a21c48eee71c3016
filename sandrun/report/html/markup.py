"""The one way by which text from a record gets into the page: masked, cut to size, then escaped."""

import re
from collections.abc import Iterable
from functools import lru_cache
from html import escape
from pathlib import Path

from sandrun.masking import Masker
from sandrun.masking.free_text import without_credentials
from sandrun.report.terminal import one_line, without_controls

_MASK_OPENING = re.compile(r"(\*\*\*\[secret:):+")
_SHORT = 300
MARGIN = 8192
"""Masked beyond each cut and then dropped, as a part of a secret would not be recognised."""


def tag(name: str, classes: str, *inside: str) -> str:
    """`inside` is HTML already. With nothing inside, there is no element."""
    body = "".join(inside)
    if not body:
        return ""
    if not classes:
        return f"<{name}>{body}</{name}>"
    return f'<{name} class="{classes}">{body}</{name}>'


def folding(classes: str, summary: str, *inside: str, is_open: bool = False, anchor: str = "") -> str:
    attributes = f'class="{classes}"' + (anchor and f' id="{anchor}"') + " open" * is_open
    return f"<details {attributes}><summary>{summary}</summary>{''.join(inside)}</details>"


def titled(title: str, *inside: str) -> str:
    return f"<div><h4>{title}</h4>{''.join(inside)}</div>" if any(inside) else ""


def section(title: str, *inside: str, classes: str = "card") -> str:
    return f"<section><h2>{title}</h2>{tag('div', classes, *inside)}</section>" if any(inside) else ""


def sign(status: str) -> str:
    return f'<span class="sign {status}" role="img" aria-label="{status}"></span>'


class Texts:
    """Each method but `masked` returns HTML. The masker must know all its secrets by the first call."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        # Labels, paths and settings come again with each item.
        self.line = lru_cache(1024)(self._line)
        self._short_html = lru_cache(1024)(self._html)

    def masked(self, text: str) -> str:
        # Twice, as a colour code inside a secret hides it from the first pass.
        once = self._mask(text)
        plain = once if once.replace("\n", "").isprintable() else without_controls(once)
        return without_credentials(plain if plain == once else self._mask(plain))

    def _mask(self, text: str) -> str:
        """Nothing is ever restored from the page, so the masks that the record has already need no second colon."""
        text = self._masker.mask_text(text)
        return _MASK_OPENING.sub(r"\1", text) if "::" in text else text

    def _html(self, text: str) -> str:
        return escape(self.masked(text).strip("\n"))

    def _line(self, text: str, length: int = 200) -> str:
        return escape(one_line(self.masked(text[: 4 * length + MARGIN]), length))

    def gap(self, what: str, whole: Path) -> str:
        return tag("span", "gap", f"{what} left out here. All of it is in {self._short_html(str(whole))}")

    def excerpt(self, text: str, most: int, whole: Path) -> str:
        """Shows `text`. If it has over `most` characters, it shows the two ends and names `whole` for the rest."""
        if len(text) <= min(most, _SHORT):
            return self._short_html(text)
        if len(text) > most + 2 * MARGIN:
            reach = most // 2 + MARGIN
            return self._two_ends(text[:reach], text[-reach:], most, whole)
        text = self.masked(text).strip("\n")
        return escape(text) if len(text) <= most else self._joined(text[: most // 2], text[-(most // 2) :], whole)

    def file(self, file: Path, most: int) -> str:
        """Shows a file as `excerpt` would, and reads no more than it shows. A file that was never written is empty."""
        reach = most // 2 + MARGIN
        try:
            with file.open("rb") as opened:
                start = opened.read(2 * reach + 1)
                if len(start) <= 2 * reach:
                    return self.excerpt(start.decode(errors="replace"), most, file)
                opened.seek(-reach, 2)
                end = opened.read(reach)
        except FileNotFoundError:
            return ""
        return self._two_ends(start[:reach].decode(errors="replace"), end.decode(errors="replace"), most, file)

    def _two_ends(self, start: str, end: str, most: int, whole: Path) -> str:
        start = self.masked(start).encode()[:-MARGIN].decode(errors="ignore")
        end = self.masked(end).encode()[MARGIN:].decode(errors="ignore")
        return self._joined(start[: most // 2], end[-(most // 2) :], whole)

    def _joined(self, start: str, end: str, whole: Path) -> str:
        # The lines that were cut in two go, unless nothing else is there.
        start = start.rpartition("\n")[0] or start
        end = end.rstrip("\n").partition("\n")[2] or end
        return escape(start) + self.gap("The middle is", whole) + escape(end)

    def facts(self, rows: Iterable[tuple[str, object]], whole: Path, most: int = 4000) -> str:
        """Labels and their values. Rows without a value are left out."""
        filled = ((label, str(value)) for label, value in rows if value not in (None, ""))
        cells = (f"<dt>{self.line(label)}</dt><dd>{self.excerpt(text, most, whole)}</dd>" for label, text in filled)
        return tag("dl", "facts", *cells)
