"""The one way by which text from a record gets into the page: masked, cut to size, then escaped.

Each node has a share of the page for its transcript and its diff. What does not fit is replaced by a gap that names
the file which has all of it.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from html import escape
from pathlib import Path
from typing import NamedTuple

from sandrun.event_values import FileChange
from sandrun.events import NodeFinished
from sandrun.masking import MASK_OPENING, Masker
from sandrun.masking.free_text import without_credentials
from sandrun.records.transcripts import Entry, Message, Note, ToolCall, ToolResult
from sandrun.report.show_node import FileDiff, read_file_diffs
from sandrun.report.terminal import one_line, without_controls
from sandrun.text import plural

_ESCAPED_OPENING = re.compile(f"({re.escape(MASK_OPENING)}):+")
_SHORT = 300
MARGIN = 8192
"""How much text beyond each cut is masked and then dropped, as a part of a secret would not be recognised."""


def tag(name: str, classes: str, *inside: str) -> str:
    """Returns an element around `inside`, which is HTML already. With nothing inside, there is no element."""
    body = "".join(inside)
    if not body:
        return ""
    if not classes:
        return f"<{name}>{body}</{name}>"
    return f'<{name} class="{classes}">{body}</{name}>'


def folding(classes: str, summary: str, *inside: str, is_open: bool = False, anchor: str = "") -> str:
    attributes = f'class="{classes}"'
    if anchor:
        attributes += f' id="{anchor}"'
    if is_open:
        attributes += " open"
    return f"<details {attributes}><summary>{summary}</summary>{''.join(inside)}</details>"


def titled(title: str, *inside: str) -> str:
    if not any(inside):
        return ""
    return f"<div><h4>{title}</h4>{''.join(inside)}</div>"


def section(title: str, *inside: str, classes: str = "card") -> str:
    if not any(inside):
        return ""
    return f"<section><h2>{title}</h2>{tag('div', classes, *inside)}</section>"


def sign(status: str) -> str:
    return f'<span class="sign {status}" role="img" aria-label="{status}"></span>'


class Texts:
    """Turns a record's text into masked and escaped HTML. Only `masked` returns plain text.

    The masker must know all its secrets by the first call.
    """

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        # Labels, paths and settings come again with each item.
        self.line = lru_cache(1024)(self._line)
        self._short_html = lru_cache(1024)(self._html)

    def masked(self, text: str) -> str:
        text = self._mask(text)
        plain = without_controls(text)
        if plain != text:  # A colour code inside a secret has hidden it from the first pass.
            plain = self._mask(plain)
        return without_credentials(plain)

    def _mask(self, text: str) -> str:
        """Masks secrets, and leaves the masks that the record has already as they were.

        The masker gives those a second colon so that they are never restored, which a page does not need.
        """
        text = self._masker.mask_text(text)
        if "::" not in text:
            return text
        return _ESCAPED_OPENING.sub(r"\1", text)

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
        if len(text) <= most:
            return escape(text)
        half = most // 2
        return self._joined(text[:half], text[-half:], whole)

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
        """Shows labels and their values. Rows without a value are left out."""
        cells = []
        for label, value in rows:
            if value not in (None, ""):
                cells.append(f"<dt>{self.line(label)}</dt><dd>{self.excerpt(str(value), most, whole)}</dd>")
        return tag("dl", "facts", *cells)


_MOST_WAITING = 100
_MOST_KEPT_FAILURES = 100
_LONGEST_MESSAGE = 20_000
_LONGEST_RESULT = 6000
_LEAST_FOR_A_FAILURE = 1000


class _LongPlainText(Exception):
    pass


class _Step(NamedTuple):
    html: str
    has_failed: bool = False


class TranscriptHtml:
    """Draws a transcript. Of one over `most` characters, it keeps the start, the end and the failures between them."""

    def __init__(self, texts: Texts, log: Path, most: int) -> None:
        self._texts = texts
        self._log = log
        self._most = most
        self.tool_calls = 0
        self.failed_tool_calls = 0

    def of(self, entries: Iterable[Entry]) -> str:
        try:
            return self._two_ends(self._steps(entries))
        except _LongPlainText:
            return tag("pre", "", self._texts.file(self._log, self._most))

    def _two_ends(self, steps: Iterable[_Step]) -> str:
        kept: list[str] = []
        end: deque[_Step] = deque()
        start_size = 0
        end_size = 0
        kept_failures = 0
        left_out: list[bool] = []
        for step in steps:
            if start_size < self._most // 3:
                kept.append(step.html)
                start_size += len(step.html)
                continue
            end.append(step)
            end_size += len(step.html)
            while start_size + end_size > self._most and len(end) > 1:
                oldest = end.popleft()
                end_size -= len(oldest.html)
                if oldest.has_failed and kept_failures < _MOST_KEPT_FAILURES:
                    kept += [self._gap(left_out), oldest.html]
                    kept_failures += 1
                    left_out = []
                else:
                    left_out.append(oldest.has_failed)
        return tag("div", "stack transcript", *kept, self._gap(left_out), *(step.html for step in end))

    def _gap(self, have_failed: list[bool]) -> str:
        if not have_failed:
            return ""
        steps = plural(len(have_failed), "step")
        if any(have_failed):
            steps += f" ({sum(have_failed):,} failed)"
        return self._texts.gap(steps, self._log)

    def _steps(self, entries: Iterable[Entry]) -> Iterator[_Step]:
        """Yields the HTML of each message, note and tool call with its result.

        A call keeps its place in the order until its result comes, unless very much comes in between.
        """
        calls: dict[int, ToolCall] = {}
        queue: dict[int, _Step | None] = {}
        # In the queue a tool call goes by its number, and any other step by a negative one.
        longest = min(self._most // 3, _LONGEST_MESSAGE)
        for count, entry in enumerate(entries):
            match entry:
                case ToolCall():
                    calls[entry.number] = entry
                    queue[entry.number] = None
                case ToolResult():
                    queue[entry.number] = _Step(self._tool(calls.pop(entry.number), entry), entry.is_error)
                case Message(continues=True):
                    # A CLI's plain text comes in pieces, which may part inside a secret.
                    raise _LongPlainText
                case Message():
                    text = self._texts.excerpt(entry.text, longest, self._log)
                    queue[-count] = _Step(tag("div", "said", text))
                case Note():
                    classes = "aside failed" if entry.is_error else "aside warning"
                    note = tag("div", classes, self._texts.excerpt(entry.text, longest, self._log))
                    queue[-count] = _Step(note, entry.is_error)
            while queue:
                first = next(iter(queue))
                if queue[first] is None and len(queue) <= _MOST_WAITING:
                    break
                step = queue.pop(first)
                if step:
                    yield step

    def _tool(self, call: ToolCall, result: ToolResult) -> str:
        texts = self._texts
        longest = min(self._most // 6, _LONGEST_RESULT)
        self.tool_calls += 1
        if result.is_error:
            self.failed_tool_calls += 1
            longest = max(longest, _LEAST_FOR_A_FAILURE)
            status = "failed"
        elif result.outcome == "ok":
            status = "succeeded"
        else:
            status = "pending"
        summary = f'{sign(status)}<b>{texts.line(call.name)}</b><code class="brief">{texts.line(call.text)}</code>'
        if status != "succeeded":
            summary += tag("span", "number wide", texts.line(result.outcome))
        asked = ""
        if len(call.text) > 30 or "\n" in call.text:  # The summary may not show all of it.
            asked = tag("pre", "dim", texts.excerpt(call.text, longest, self._log))
        answer = texts.excerpt(result.text, longest, self._log) or tag("i", "dim", "no output")
        return folding(f"tool {status}", summary, asked, tag("pre", "", answer), is_open=result.is_error)


_LEAST_FILES = 20
_MOST_OPEN_LINES = 60
# These count the characters of markup around a line, and around a file.
_LINE_COST = 16
_FILE_COST = 200


def shown_texts(file: Path, most: int) -> Iterator[str]:
    """Yields all of the diff that `changes_html` may show. Nothing in it is masked yet."""
    diffs = read_file_diffs(file)[: _most_files(most)]
    return map(_start_of, diffs, _shares(diffs, most))


def changes_html(texts: Texts, file: Path, ended: NodeFinished | None, most: int) -> str:
    """Shows the diff in `file`, and then names the changed files that it lacks, as all do in an old record."""
    diffs = read_file_diffs(file)
    shown = diffs[: _most_files(most)]
    parts = []
    for diff, share in zip(shown, _shares(shown, most), strict=True):
        parts.append(_file_html(texts, diff, share, file))
    if len(diffs) > len(shown):
        parts.append(texts.gap(plural(len(diffs) - len(shown), "more file"), file))
    if ended:
        in_diff = {diff.path for diff in diffs}
        parts += _names_html(texts, [each for each in ended.changes if each.path not in in_diff])
    return tag("div", "stack files", *parts)


def _names_html(texts: Texts, changes: list[FileChange]) -> Iterator[str]:
    for change in changes[:_LEAST_FILES]:
        how = "changed"
        if change.before is None:
            how = "added"
        elif change.after is None:
            how = "deleted"
        path = tag("code", "", texts.line(change.path))
        yield tag("div", "", path, " ", tag("span", "dim", how))
    more = len(changes) - _LEAST_FILES
    if more > 0:
        yield tag("div", "dim", f"and {plural(more, 'more file')}")


def _most_files(most: int) -> int:
    return max(_LEAST_FILES, most // _FILE_COST)


def _shares(diffs: list[FileDiff], room: int) -> list[int]:
    """Shares `room` characters among the diffs. Small ones come first, so that a lock file cannot crowd out source."""
    needs = [len(diff.hunks) + _LINE_COST * (diff.hunks.count(b"\n") + 1) for diff in diffs]
    shares = [0] * len(diffs)
    for served, index in enumerate(sorted(range(len(diffs)), key=needs.__getitem__)):
        shares[index] = min(needs[index], room // (len(diffs) - served))
        room -= shares[index]
    return shares


def _start_of(diff: FileDiff, most: int) -> str:
    """Returns the start of a diff, to well beyond what is shown, as a part of a secret would not be recognised."""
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
        yield _diff_line_html(line)
    if not is_whole:
        yield texts.gap("The rest of this file is", whole)


def _diff_line_html(line: str) -> str:
    html = escape(line) or " "
    if line.startswith("+"):
        return tag("ins", "", html)
    if line.startswith("-"):
        return tag("del", "", html)
    if line.startswith("@@"):
        return tag("span", "hunk", html)
    return tag("span", "", html)
