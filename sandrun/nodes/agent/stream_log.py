"""The log of an agent's stream: written line by line as the call runs, and read again for `nodes.ID.messages`.

The messages are read from the log only when a template asks, so a running call keeps none of them.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path, PurePath
from typing import cast

from sandrun import limits
from sandrun.errors import RecordError, TemplateError
from sandrun.event_values import Stored
from sandrun.process.pipes import LineBuffer
from sandrun.providers import stream
from sandrun.providers.base import Reader
from sandrun.providers.parsing import parse_line
from sandrun.providers.replay import STREAMED, LogReplay, stream_format_of
from sandrun.records.files import read_given
from sandrun.records.recorder import Log, Recorder
from sandrun.text import from_bytes

STUB_FILE = "messages.json"
"""A stub has no stream, and leaves its messages here."""

_FRAGMENTS_START = b'{"type":"%s","text":"' % STREAMED.encode()
_FRAGMENTS_END = b'"}\n'


class StreamLog:
    """Cuts stdout into lines, logs them, and has the provider's reader turn them into stream events.

    A run of streamed fragments is logged as one line, so that a secret split over them is still masked.
    """

    def __init__(self, reader: Reader, log: Log) -> None:
        self._reader = reader
        self._log = log
        self._lines = LineBuffer()
        self._is_in_fragments = False

    def feed(self, chunk: bytes) -> list[stream.StreamEvent]:
        events: list[stream.StreamEvent] = []
        logged: list[bytes] = []
        texts: list[str] = []  # These are the fragments that are not yet in `logged`.
        for line in self._lines.feed(chunk):
            found = self.events_in(line)
            events += found
            if found and isinstance(found[0], stream.Fragment):
                texts.append(found[0].text)
                continue
            if texts or self._is_in_fragments:
                logged += [self._add_fragments(texts), self._end_fragments()]
                texts = []
            logged.append(line + b"\n")
        logged.append(self._add_fragments(texts))
        self._log.write(b"".join(logged))
        return _with_fragments_joined(events)

    def events_in(self, line: bytes) -> list[stream.StreamEvent]:
        parsed = parse_line(line)
        if isinstance(parsed, dict):
            return self._reader.read(parsed)
        return []

    def finish(self) -> list[stream.StreamEvent]:
        """Reads the last line, which need not end in a newline."""
        events = self.feed(b"\n") if self._lines.waiting else []
        self._log.write(self._end_fragments())
        return events

    def passes_limit(self, chunk: bytes) -> bool:
        """Tells whether this chunk makes a line too long to read."""
        room = limits.LINE_BYTES - self._lines.waiting
        return len(chunk) > room and b"\n" not in chunk[: room + 1]

    def give_up(self, chunk: bytes) -> None:
        """Logs the unfinished line and the chunk as they are."""
        for data in (self._end_fragments(), self._lines.take(), chunk):
            self._log.write(data)

    def _add_fragments(self, texts: list[str]) -> bytes:
        """What to log for more fragments. Their line stays open, as the next read may bring more."""
        text = "".join(texts)
        if not text:
            return b""
        escaped = json.dumps(text).encode()[1:-1]
        if self._is_in_fragments:
            return escaped
        self._is_in_fragments = True
        return _FRAGMENTS_START + escaped

    def _end_fragments(self) -> bytes:
        """What to log to close the line of fragments, if one is open."""
        if not self._is_in_fragments:
            return b""
        self._is_in_fragments = False
        return _FRAGMENTS_END


def _with_fragments_joined(events: list[stream.StreamEvent]) -> list[stream.StreamEvent]:
    """Makes one fragment of neighbours that are alike, as a fast model streams hundreds in one read."""
    joined: list[stream.StreamEvent] = []
    for kind, group in groupby(events, type):
        if kind is not stream.Fragment:
            joined += group
            continue
        fragments = cast(Iterator[stream.Fragment], group)
        for traits, alike in groupby(fragments, attrgetter("is_speech", "is_message")):
            joined.append(stream.Fragment("".join(each.text for each in alike), *traits))
    return joined


class SessionLog:
    """Follows a file of JSON lines that a CLI adds to, from where it ended before the call."""

    def __init__(self, reader: Reader, file: Path) -> None:
        self._reader = reader
        self._file = file
        self._position = 0
        with suppress(OSError):
            self._position = file.lstat().st_size

    def read_new(self) -> list[stream.StreamEvent]:
        events: list[stream.StreamEvent] = []
        with suppress(OSError), open(self._file, "rb", opener=_open_plain_file) as log:
            log.seek(self._position)
            while (line := log.readline(limits.LINE_BYTES)).endswith(b"\n"):
                self._position += len(line)
                parsed = parse_line(line)
                if isinstance(parsed, dict):
                    events += self._reader.session_log(parsed)
        return events


def _open_plain_file(path: str, flags: int) -> int:
    """Opens a file without following a link or waiting on a pipe, which a sandboxed agent could have put there."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def read_messages(recorder: Recorder, stdout: Stored, agent: str | None) -> list[str]:
    """The messages of a recorded call, with their secrets unmasked."""
    file = recorder.folder.path / stdout.file
    unmask = recorder.masker.unmask
    try:
        if file.with_name(STUB_FILE).exists():
            return list(unmask(json.loads(file.with_name(STUB_FILE).read_bytes())))
        given = read_given(recorder.folder.path, str(PurePath(stdout.file).parent), texts=())
        name = stream_format_of(file, given.get("format", agent))
        if name == "text":
            return plain_messages(recorder.load(stdout))
        with file.open("rb") as log:
            lines = iter(partial(log.readline, limits.LINE_BYTES + 1), b"")
            # A mask stands for the secret as it was spelled in the line of JSON.
            return _messages(name, lines, lambda text: json.loads(unmask(json.dumps(text)), strict=False))
    except OSError as error:
        raise RecordError(f"{file} cannot be read: {error.strerror}") from None


def messages_in(format_name: str, stdout: bytes) -> list[str]:
    """The messages in a call's stdout, before that is masked."""
    if format_name == "text":
        return plain_messages(from_bytes(stdout))
    return _messages(format_name, stdout.split(b"\n"), str, limit=len(stdout))


def plain_messages(text: str) -> list[str]:
    """Plain text is one message, unless it is blank."""
    return [text.rstrip("\r\n")] if text.strip() else []


def _messages(
    format_name: str, lines: Iterable[bytes], restore: Callable[[str], str], limit: int = limits.VALUE_BYTES
) -> list[str]:
    """Returns the messages in a stream's lines, each passed through `restore`. `limit` caps their total length."""
    replay = LogReplay(format_name)
    size = 0
    messages: list[list[str]] = []
    for line in lines:
        for event in replay.line(line):
            if isinstance(event, stream.Message):
                size += len(event.text)
                if size > limit:
                    raise TemplateError(f"the agent's messages pass the limit of {limits.in_mib(limit)} for a value")
                if not (event.continues and messages):
                    messages.append([])
                messages[-1].append(restore(event.text))
    return list(map("".join, messages))
