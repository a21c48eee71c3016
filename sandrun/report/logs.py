"""`logs`: what nodes printed, and what agents said and did."""

import re
from collections.abc import Iterable, Iterator

from sandrun.records.transcripts import Entry, LogPiece, Message, Note, Prompt, Tally, ToolCall, ToolResult
from sandrun.report.terminal import coloured, defusing, put_styled, with_guesses_masked, without_controls

_STDOUT = 1
_HANG = " " * 11
"""Only labels start at the margin, so no text of an agent's can pass for a tool's result."""
_LINE_START = re.compile(r"\n(?=[^\n])")


def put_logs(pieces: Iterable[LogPiece]) -> None:
    put_styled(defusing(_with_headings(pieces)))


def _with_headings(pieces: Iterable[LogPiece]) -> Iterator[str]:
    source = None
    is_mid_line = False
    for piece in pieces:
        if (piece.name, piece.stream) != source:
            source = piece.name, piece.stream
            if is_mid_line:
                yield "\n"
            yield f"==> {piece.name} {piece.stream} <==\n"
            is_mid_line = False
        if isinstance(piece.content, str):
            text = without_controls(piece.content)
        else:
            text = _format_entry(piece.content, is_mid_line)
        if text:
            yield text
            is_mid_line = not text.endswith("\n")
    if is_mid_line:
        yield "\n"


def _format_entry(entry: Entry | Tally, is_mid_line: bool) -> str:
    is_error = False
    match entry:
        case Message(continues=True):
            text = _hanging(entry.text)
            return text if is_mid_line or text[:1] in "\n" else _HANG + text
        case Prompt():
            label, text = "prompt", entry.text
        case Message():
            label, text = "agent", entry.text
        case ToolCall():
            label, text = f"tool {entry.number}", f"{entry.name} {entry.text}".rstrip()
        case ToolResult():
            label, text, is_error = f"result {entry.number}", f"{entry.outcome}\n{entry.text}", entry.is_error
        case Note():
            label, text, is_error = "error" if entry.is_error else "note", entry.text, entry.is_error
        case Tally():
            label, text, is_error = "in all", str(entry), entry.failed > 0
    text = _hanging(text)
    if not text.endswith("\n") and (not isinstance(entry, Message) or entry.is_whole):
        text += "\n"
    first, newline, rest = text.partition("\n")
    first = f"{label:<{len(_HANG) - 1}} {first}"
    if is_error:
        first = coloured(first, "red", _STDOUT)
    if is_mid_line:
        first = f"\n{first}"
    return first + newline + rest


def _hanging(text: str) -> str:
    return _LINE_START.sub(f"\n{_HANG}", with_guesses_masked(text))
