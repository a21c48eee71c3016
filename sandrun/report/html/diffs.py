"""What a node changed, file by file."""

import re
from collections.abc import Iterator
from contextlib import suppress
from html import escape
from pathlib import Path

from sandrun.events import NodeFinished
from sandrun.report.html.markup import Texts, folding, tag
from sandrun.text import plural

_MOST_NAMES = 100
_MOST_OPEN_LINES = 60
_LINE_COST = 16
"""The characters of markup around a line."""


def read_diff(file: Path, most: int) -> tuple[str, bool]:
    """Its first whole lines, well over the `most` characters that are shown, and whether there are more."""
    with suppress(FileNotFoundError), file.open("rb") as opened:
        data = opened.read(4 * most)
        return data[: data.rfind(b"\n") + 1].decode(errors="replace"), bool(opened.read(1))
    return "", False


def changes_html(texts: Texts, file: Path, ended: NodeFinished | None, most: int) -> str:
    """The diff in `file`, and then by name the changed files that it lacks, as all do in an old record."""
    parts, shown, left = [], set(), most
    diff, has_more = read_diff(file, most)
    sections = re.split(r"(?m)^diff --git ", texts.masked(diff))[1:] if diff else []
    for number, section in enumerate(sections):
        if left <= 0:
            has_more = True
            break
        heading, *lines = section.rstrip("\n").split("\n")
        path = heading[: len(heading) // 2].strip('"').removeprefix("a/")
        share = left // min(len(sections) - number, 3)  # A lock file must leave room for the files after it.
        parts.append(_file_html(texts, path, lines, share, file))
        shown.add(path)
        left -= len(parts[-1])
    if has_more:
        parts.append(texts.gap("The rest of the diff is", file))
    others = [each for each in (ended.changes if ended else ()) if each.path not in shown]
    named = others[: min(_MOST_NAMES, most // 200)]
    for change in named:
        how = "added" if change.before is None else "deleted" if change.after is None else "changed"
        parts.append(tag("div", "", tag("code", "", texts.line(change.path)), " ", tag("span", "dim", how)))
    if more := len(others) - len(named):
        parts.append(tag("div", "dim", f"and {plural(more, 'more file')}"))
    return "".join(parts)


def _file_html(texts: Texts, path: str, lines: list[str], most: int, whole: Path) -> str:
    """`lines` are masked."""
    first = next((at for at, line in enumerate(lines) if line.startswith("@@")), len(lines))
    heading, body = lines[:first], lines[first:]
    notes = ["added"] * ("--- /dev/null" in heading) + ["deleted"] * ("+++ /dev/null" in heading)
    notes += [line[2:] for line in heading if line.startswith("# ")]
    added, removed = (sum(line.startswith(mark) for line in body) for mark in "+-")
    summary = tag("code", "", texts.line(path)) + f'<span class="brief">{texts.line(" · ".join(notes))}</span>'
    summary += tag("span", "plus", f"+{added:,}" * bool(added)) + tag("span", "minus", f"-{removed:,}" * bool(removed))
    shown = tag("pre", "", *_lines_html(texts, body, most, whole))
    return folding("file", summary, shown, is_open=0 < len(body) <= _MOST_OPEN_LINES)


def _lines_html(texts: Texts, lines: list[str], most: int, whole: Path) -> Iterator[str]:
    for line in lines:
        if (most := most - len(line) - _LINE_COST) < 0:
            yield texts.gap("The rest of this file is", whole)
            return
        name = {"+": "ins", "-": "del"}.get(line[:1], "span")
        yield tag(name, "hunk" if line.startswith("@@") else "", escape(line) or " ")
