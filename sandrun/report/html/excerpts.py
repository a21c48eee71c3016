"""Fits the two long things that a node leaves, its transcript and its diff, into its share of the page.

What does not fit is replaced by a gap that names the file which has all of it.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path
from typing import NamedTuple

from sandrun.events import NodeFinished
from sandrun.records.transcripts import Entry, Message, Note, ToolCall, ToolResult
from sandrun.report.html.markup import MARGIN, Texts, folding, sign, tag
from sandrun.report.show_node import FileDiff, read_file_diffs
from sandrun.text import plural

_MOST_WAITING = _MOST_KEPT_FAILURES = 100
_LONGEST_MESSAGE, _LONGEST_RESULT = 20_000, 6000
_LEAST_FOR_A_FAILURE = 1000


class _LongPlainText(Exception):
    pass


class _Step(NamedTuple):
    html: str
    has_failed: bool = False


class TranscriptHtml:
    """Of a transcript longer than `most` characters, it keeps the start, the end and the failures between them."""

    def __init__(self, texts: Texts, log: Path, most: int) -> None:
        self._texts = texts
        self._log = log
        self._most = most
        self.tool_calls = self.failed_tool_calls = 0

    def of(self, entries: Iterable[Entry]) -> str:
        try:
            return self._two_ends(self._steps(entries))
        except _LongPlainText:
            return tag("pre", "", self._texts.file(self._log, self._most))

    def _two_ends(self, steps: Iterable[_Step]) -> str:
        kept: list[str] = []
        end: deque[_Step] = deque()
        start_size = end_size = kept_failures = 0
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
                    kept_failures, left_out = kept_failures + 1, []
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
        """A call keeps its place until its result comes, unless very much comes in between."""
        calls: dict[int, ToolCall] = {}
        queue: dict[int, _Step | None] = {}
        """By a call's number, or else by a negative one."""
        longest = min(self._most // 3, _LONGEST_MESSAGE)
        for count, entry in enumerate(entries):
            match entry:
                case ToolCall():
                    calls[entry.number], queue[entry.number] = entry, None
                case ToolResult():
                    queue[entry.number] = _Step(self._tool(calls.pop(entry.number), entry), entry.is_error)
                case Message(continues=True):
                    # A CLI's plain text comes in pieces, which may part inside a secret.
                    raise _LongPlainText
                case Message():
                    queue[-count] = _Step(tag("div", "said", self._texts.excerpt(entry.text, longest, self._log)))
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
        self.tool_calls += 1
        self.failed_tool_calls += result.is_error
        texts, longest = self._texts, min(self._most // 6, _LONGEST_RESULT)
        if result.is_error:
            longest = max(longest, _LEAST_FOR_A_FAILURE)
        if result.is_error:
            status = "failed"
        elif result.outcome == "ok":
            status = "succeeded"
        else:
            status = "pending"
        summary = f'{sign(status)}<b>{texts.line(call.name)}</b><code class="brief">{texts.line(call.text)}</code>'
        summary += tag("span", "number wide", "" if status == "succeeded" else texts.line(result.outcome))
        is_whole_in_summary = len(call.text) <= 30 and "\n" not in call.text
        asked = "" if is_whole_in_summary else tag("pre", "dim", texts.excerpt(call.text, longest, self._log))
        answered = tag("pre", "", texts.excerpt(result.text, longest, self._log) or tag("i", "dim", "no output"))
        return folding(f"tool {status}", summary, asked, answered, is_open=result.is_error)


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
        how = "changed"
        if change.before is None:
            how = "added"
        elif change.after is None:
            how = "deleted"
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
