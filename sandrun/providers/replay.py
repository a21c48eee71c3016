"""Reads a logged stream again, for what the agent said and did and not for a verdict."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sandrun.limits import MIB
from sandrun.providers import stream
from sandrun.providers.parsing import field_of, parse_line
from sandrun.providers.registry import CLIS, ECHO
from sandrun.text import as_text, plural

STREAMED = "sandrun.streamed"
"""The type of the line that stands in a log for a run of streamed fragments."""

_END_LINES = 6
_END_CHARACTERS = 800
_MAIN_ARGUMENTS = ("command", "cmd", "pattern", "query", "url", "file_path", "filePath", "path")
_FIRST_EVENTS = {
    "system": "claude",
    "assistant": "claude",
    "thread.started": "codex",
    "session": "pi",
    "step_start": "opencode",
    "init": "gemini",
}
"""How each stream begins, for records that are too old to name their format. A new CLI needs no entry."""


class LogReplay:
    """Gives each message of a log once and whole, however it was streamed. It keeps no more than one message."""

    def __init__(self, format_name: str) -> None:
        stream_format = CLIS[format_name].format
        assert stream_format
        self._reader = stream_format.reader()
        self._unfinished = ""
        """Streamed text that has not come again as a message or a tool call."""
        self._has_spoken = False

    def line(self, line: bytes) -> Iterator[stream.StreamEvent]:
        for event in self._events_in(line):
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
        """Gives the streamed text that never became a message."""
        text = self._unfinished
        self._unfinished = ""
        if text.strip():
            yield stream.Fragment(text)

    def _events_in(self, line: bytes) -> Iterable[stream.StreamEvent]:
        if not line.strip():
            return ()
        parsed = parse_line(line)
        if not isinstance(parsed, dict):
            return [stream.Caution(line.decode(errors="replace").rstrip())]
        if parsed.get("type") == STREAMED:
            return self._reader.replay_fragments(str(parsed.get("text", "")))
        return self._reader.replay(parsed)


def stream_format_of(log: Path, name: str | None) -> str:
    """The format of a log: a CLI's name or `text`. `name` is the format or the agent that the record gives.

    Older records do not give a declared provider's format, so the log's first line tells.
    """
    if name in ("text", ECHO):
        return "text"
    if name and name in CLIS:
        return name
    with log.open("rb") as file:
        first = parse_line(file.readline(MIB))
    match first:
        case {"type": str(kind), "data": dict()} if "." in kind:
            return "copilot"
        case {"type": str(kind)}:
            return _FIRST_EVENTS.get(kind, "text")
    return "text"


def main_argument(arguments: Any) -> str:
    """The command or file that a tool call is about. The log has the rest."""
    for name in _MAIN_ARGUMENTS:
        if field_of(arguments, name):
            return as_text(arguments[name])
    return as_text(arguments or "")


def shortened(text: str, whole: str) -> str:
    """The two ends of a long text. `whole` says where all of it is."""
    head = "\n".join(text[:_END_CHARACTERS].split("\n")[:_END_LINES])
    tail = "\n".join(text[-_END_CHARACTERS:].split("\n")[-_END_LINES:])
    start = len(head)
    end = len(text) - len(tail)
    lines = text.count("\n", start, end) - 1
    if lines < _END_LINES and end - start < _END_CHARACTERS:
        return text
    gap = plural(lines, "line")
    if lines < _END_LINES:
        gap = plural(end - start, "character")
    return f"{head}\n[... {gap} left out; all of it is {whole} ...]\n{tail}"
