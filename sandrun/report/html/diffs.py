"""What a node changed, file by file."""

from collections.abc import Iterator
from html import escape
from pathlib import Path

from sandrun.events import NodeFinished
from sandrun.report.file_diffs import FileDiff, read_file_diffs
from sandrun.report.html.markup import MARGIN, Texts, folding, tag
from sandrun.text import plural

_LEAST_FILES = 20
_MOST_OPEN_LINES = 60
_LINE_COST, _FILE_COST = 16, 200
"""The characters of markup around a line, and around a file."""


def shown_texts(file: Path, most: int) -> Iterator[str]:
    """All of the diff that `changes_html` may show. Nothing in it is masked yet."""
    diffs = read_file_diffs(file)[: _most_files(most)]
    return map(_start_of, diffs, _shares(diffs, most))


def changes_html(texts: Texts, file: Path, ended: NodeFinished | None, most: int) -> str:
    """The diff in `file`, and then by name the changed files that it lacks, as all do in an old record."""
    diffs = read_file_diffs(file)
    shown = diffs[: _most_files(most)]
    parts = [_file_html(texts, diff, share, file) for diff, share in zip(shown, _shares(shown, most), strict=True)]
    if more := len(diffs) - len(shown):
        parts.append(texts.gap(plural(more, "more file"), file))
    in_diff = {diff.path for diff in diffs}
    others = [each for each in (ended.changes if ended else ()) if each.path not in in_diff]
    named = others[:_LEAST_FILES]
    for change in named:
        how = "added" if change.before is None else "deleted" if change.after is None else "changed"
        parts.append(tag("div", "", tag("code", "", texts.line(change.path)), " ", tag("span", "dim", how)))
    if more := len(others) - len(named):
        parts.append(tag("div", "dim", f"and {plural(more, 'more file')}"))
    return tag("div", "stack files", *parts)


def _most_files(most: int) -> int:
    return max(_LEAST_FILES, most // _FILE_COST)


def _shares(diffs: list[FileDiff], room: int) -> list[int]:
    """The small changes take what they need first, so that a lock file cannot crowd out a line of source."""
    needs = [len(diff.hunks) + _LINE_COST * (diff.hunks.count(b"\n") + 1) for diff in diffs]
    shares = [0] * len(diffs)
    for served, index in enumerate(sorted(range(len(diffs)), key=needs.__getitem__)):
        shares[index] = min(needs[index], room // (len(diffs) - served))
        room -= shares[index]
    return shares


def _start_of(diff: FileDiff, most: int) -> str:
    """It reaches well beyond what is shown, as a part of a secret would not be recognised."""
    return diff.hunks[: 4 * most + MARGIN].decode(errors="replace")


def _file_html(texts: Texts, diff: FileDiff, most: int, whole: Path) -> str:
    summary = tag("code", "", texts.line(diff.path))
    summary += f'<span class="brief">{texts.line(" · ".join(diff.notes))}</span>'
    if diff.added:
        summary += tag("span", "plus", f"+{diff.added:,}")
    if diff.removed:
        summary += tag("span", "minus", f"-{diff.removed:,}")
    shown = tag("pre", "", *_lines_html(texts, diff, most, whole))
    return folding("file", summary, shown, is_open=0 < diff.hunks.count(b"\n") < _MOST_OPEN_LINES)


def _lines_html(texts: Texts, diff: FileDiff, most: int, whole: Path) -> Iterator[str]:
    if not diff.hunks:
        return
    text = texts.masked(_start_of(diff, most))
    is_whole = len(diff.hunks) <= 4 * most + MARGIN
    if not is_whole:
        text = text.encode()[:-MARGIN].decode(errors="ignore")
    # A mask may be longer than its secret, and must not push out the last lines of a change that fits.
    left = most + max(0, len(text) - len(diff.hunks))
    for line in text.split("\n"):
        left -= len(line) + _LINE_COST
        if left < 0:
            is_whole = False
            break
        name = {"+": "ins", "-": "del"}.get(line[:1], "span")
        yield tag(name, "hunk" if line.startswith("@@") else "", escape(line) or " ")
    if not is_whole:
        yield texts.gap("The rest of this file is", whole)
