"""Reads a logged stream again, for what the agent said and did and not for a verdict."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from sandrun.limits import MIB
from sandrun.providers import stream
from sandrun.providers.registry import CLIS
from sandrun.text import as_text, plural

STREAMED = "sandrun.streamed"
"""The type of the line that stands in a log for a run of streamed fragments."""

_END_LINES, _END_CHARACTERS = 6, 800
_TELLING_ARGUMENTS = ("command", "cmd", "pattern", "query", "url", "file_path", "filePath", "path")
_FIRST_EVENTS = {
    "system": "claude",
    "assistant": "claude",
    "thread.started": "codex",
    "session": "pi",
    "step_start": "opencode",
    "init": "gemini",
}


class Retelling:
    """Gives each message once and whole, however it was streamed. It keeps no more than one message."""

    def __init__(self, format_name: str) -> None:
        stream_format = CLIS[format_name].format
        assert stream_format
        self._reader = stream_format.reader()
        self._unfinished = ""
        """Streamed text that has not come again as a message or a tool call."""
        self._has_spoken = False

    def line(self, line: bytes) -> Iterator[stream.StreamEvent]:
        if type(parsed := parse_line(line)) is not dict:
            if line.strip():
                yield stream.Caution(line.decode(errors="replace").rstrip())
            return
        is_streamed = parsed.get("type") == STREAMED
        for event in self._reader.streamed(str(parsed.get("text", ""))) if is_streamed else self._reader.retell(parsed):
            match event:
                case stream.Fragment():
                    self._unfinished = event.text or self._unfinished
                case stream.Message():
                    self._unfinished = ""
                    if event.text.strip():
                        self._has_spoken = True
                        yield event
                case stream.ToolCall():
                    self._unfinished = ""
                    yield event
                case stream.Retrying() | stream.Failed():
                    yield from self.end()
                    yield event
                case stream.Finished(answer=str(answer)) if answer.strip() and not self._has_spoken:
                    yield stream.Message(answer)
                case stream.ToolResult() | stream.Denial() | stream.Caution():
                    yield event

    def end(self) -> Iterator[stream.Fragment]:
        text, self._unfinished = self._unfinished, ""
        if text.strip():
            yield stream.Fragment(text)


def stream_format_of(log: Path, name: str | None) -> str:
    """A CLI's name or `text`. Older records do not `name` a declared provider's format, so its first line tells."""
    if name in (*CLIS, "text", "echo"):
        return "text" if name == "echo" else str(name)
    with log.open("rb") as file:
        first = parse_line(file.readline(MIB))
    match first:
        case {"type": str(kind), "data": dict()} if "." in kind:
            return "copilot"
        case {"type": str(kind)}:
            return _FIRST_EVENTS.get(kind, "text")
    return "text"


def parse_line(line: bytes) -> Any:
    try:
        return from_json(line, cache_strings="keys")
    except ValueError:
        return parse_leniently(line)


def parse_leniently(line: bytes) -> Any:
    """Slower, but it takes the lone surrogates that JavaScript programs emit, and bytes that are not UTF-8."""
    try:
        return json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def gist(arguments: Any) -> str:
    """The command or file that a tool call is about. The log has the rest."""
    telling = map(arguments.get, _TELLING_ARGUMENTS) if isinstance(arguments, dict) else ()
    return as_text(next(filter(None, telling), arguments or ""))


def shortened(text: str, whole: str) -> str:
    """The two ends of a long text. `whole` says where all of it is."""
    head = "\n".join(text[:_END_CHARACTERS].split("\n")[:_END_LINES])
    tail = "\n".join(text[-_END_CHARACTERS:].split("\n")[-_END_LINES:])
    start, end = len(head), len(text) - len(tail)
    lines = text.count("\n", start, end) - 1
    if lines < _END_LINES and end - start < _END_CHARACTERS:
        return text
    gap = plural(lines, "line") if lines >= _END_LINES else plural(end - start, "character")
    return f"{head}\n[... {gap} left out; all of it is {whole} ...]\n{tail}"
