"""What an agent said and did, with each tool call beside its result."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from sandrun.records.transcripts import Entry, Message, Note, ToolCall, ToolResult
from sandrun.report.html.markup import Texts, folding, sign, tag
from sandrun.text import plural

_MOST_WAITING = 100
_LONGEST_MESSAGE, _LONGEST_RESULT = 20_000, 6000


class _LongPlainText(Exception):
    pass


class TranscriptHtml:
    """Of a transcript longer than `most` characters, it keeps the start and the end."""

    def __init__(self, texts: Texts, log: Path, most: int) -> None:
        self._texts, self._log, self._most = texts, log, most
        self.tool_calls = self.failed_tool_calls = 0

    def of(self, entries: Iterable[Entry]) -> str:
        try:
            return self._two_ends(self._steps(entries))
        except _LongPlainText:
            return tag("pre", "", self._texts.file(self._log, self._most))

    def _two_ends(self, steps: Iterable[str]) -> str:
        start: list[str] = []
        end: deque[str] = deque()
        start_size = end_size = left_out = 0
        for step in steps:
            if start_size < self._most // 3:
                start.append(step)
                start_size += len(step)
                continue
            end.append(step)
            end_size += len(step)
            while start_size + end_size > self._most and len(end) > 1:
                end_size -= len(end.popleft())
                left_out += 1
        gap = self._texts.gap(plural(left_out, "step"), self._log) if left_out else ""
        return tag("div", "stack transcript", *start, gap, *end)

    def _steps(self, entries: Iterable[Entry]) -> Iterator[str]:
        """A call keeps its place until its result comes, unless very much comes in between."""
        calls: dict[int, ToolCall] = {}
        queue: dict[int, str | None] = {}
        """By a call's number, or else by a negative one."""
        longest = min(self._most // 3, _LONGEST_MESSAGE)
        for count, entry in enumerate(entries):
            match entry:
                case ToolCall():
                    calls[entry.number], queue[entry.number] = entry, None
                case ToolResult():
                    queue[entry.number] = self._tool(calls.pop(entry.number), entry)
                case Message(continues=True):
                    # A CLI's plain text comes in pieces, which may part inside a secret.
                    raise _LongPlainText
                case Message():
                    queue[-count] = tag("div", "said", self._texts.excerpt(entry.text, longest, self._log))
                case Note():
                    classes = "aside failed" if entry.is_error else "aside warning"
                    queue[-count] = tag("div", classes, self._texts.excerpt(entry.text, longest, self._log))
            while queue and (queue[first := next(iter(queue))] is not None or len(queue) > _MOST_WAITING):
                if step := queue.pop(first):
                    yield step

    def _tool(self, call: ToolCall, result: ToolResult) -> str:
        self.tool_calls += 1
        self.failed_tool_calls += result.is_error
        texts, longest = self._texts, min(self._most // 6, _LONGEST_RESULT)
        status = "failed" if result.is_error else "succeeded" if result.outcome == "ok" else "pending"
        summary = f'{sign(status)}<b>{texts.line(call.name)}</b><code class="brief">{texts.line(call.text)}</code>'
        summary += tag("span", "number wide", "" if status == "succeeded" else texts.line(result.outcome))
        is_whole_in_summary = len(call.text) <= 30 and "\n" not in call.text
        asked = "" if is_whole_in_summary else tag("pre", "dim", texts.excerpt(call.text, longest, self._log))
        answered = tag("pre", "", texts.excerpt(result.text, longest, self._log) or tag("i", "dim", "no output"))
        return folding(f"tool {status}", summary, asked, answered, is_open=result.is_error)
