"""Cuts an agent's stdout into lines, logs them, and has the provider's reader turn them into stream events."""

import json
import os
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from sandrun import limits
from sandrun.process.pipes import LineBuffer
from sandrun.providers.base import Reader
from sandrun.providers.json_values import parse_line
from sandrun.providers.stream import Fragment, StreamEvent
from sandrun.records.recorder import Log


class StreamLog:
    """A run of streamed fragments is logged as one line, so that a secret split over them is still masked."""

    def __init__(self, reader: Reader, log: Log) -> None:
        self._read, self._log = reader.read, log
        self._lines = LineBuffer()
        self._is_in_fragments = False

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        """A line here costs about as much as parsing it, as all else is done once for a run of lines."""
        events: list[StreamEvent] = []
        fragments: list[Fragment] = []
        logged: list[bytes] = []
        for line in self._lines.feed(chunk):
            parsed = parse_line(line)
            found = [*self._read(parsed)] if type(parsed) is dict else []
            if found and type(first := found[0]) is Fragment:
                fragments.append(first)
                del found[0]
                if not found:
                    continue
                events += self._join(fragments, logged)
            else:
                if fragments:
                    events += self._join(fragments, logged)
                if self._is_in_fragments:
                    logged.append(self._end_fragments())
                logged.append(line + b"\n")
            events += found
        events += self._join(fragments, logged)
        self._log.write(b"".join(logged))
        return events

    def _join(self, fragments: list[Fragment], logged: list[bytes]) -> list[Fragment]:
        joined = [
            Fragment("".join([each.text for each in run]), *sort)
            for sort, run in groupby(fragments, attrgetter("is_speech", "is_message"))
        ]
        fragments.clear()
        if text := "".join(each.text for each in joined):
            logged.append(b"" if self._is_in_fragments else b'{"type":"sandrun.streamed","text":"')
            logged.append(json.dumps(text).encode()[1:-1])
            self._is_in_fragments = True
        return joined

    def _end_fragments(self) -> bytes:
        was_open, self._is_in_fragments = self._is_in_fragments, False
        return b'"}\n' if was_open else b""

    def finish(self) -> list[StreamEvent]:
        """A last line need not end in a newline."""
        events = self.feed(b"\n") if self._lines.waiting else []
        self._log.write(self._end_fragments())
        return events

    def passes_limit(self, chunk: bytes) -> bool:
        room = limits.LINE_BYTES - self._lines.waiting
        return len(chunk) > room and b"\n" not in chunk[: room + 1]

    def give_up(self, chunk: bytes) -> None:
        """Log the rest as it is."""
        for data in (self._end_fragments(), self._lines.take(), chunk):
            self._log.write(data)

    def read_file(self, content: bytes) -> list[StreamEvent]:
        """The events of a JSON file that is not part of the stream."""
        parsed = parse_line(content)
        return [*self._read(parsed)] if isinstance(parsed, dict) else []


class SessionLog:
    """Follows a file of JSON lines that a CLI adds to, from where it ended before the call."""

    def __init__(self, reader: Reader, file: Path) -> None:
        self._read, self._file = reader.session_log, file
        self._position = 0
        with suppress(OSError):
            self._position = file.lstat().st_size

    def news(self) -> list[StreamEvent]:
        events: list[StreamEvent] = []
        # A sandboxed agent could have put a link or a pipe in its place.
        with suppress(OSError), open(self._file, "rb", opener=_plain_file) as log:
            log.seek(self._position)
            while (line := log.readline(limits.LINE_BYTES)).endswith(b"\n"):
                self._position += len(line)
                if type(parsed := parse_line(line)) is dict:
                    events += self._read(parsed)
        return events


def _plain_file(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
