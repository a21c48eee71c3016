"""A run's events as JSON lines: the journal, `events.jsonl`, and the copy that `--events` asks for.

The journal is only ever appended to, but for the number of its format in the first line. A kill may tear its last
line; readers pass over such a line, and the next writer cuts it off.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sandrun.disk import PRIVATE_FILE, write_all
from sandrun.errors import RecordAccessError
from sandrun.events import FORMAT, Event, NodeFinished
from sandrun.outlets import OUTLETS
from sandrun.text import json_for_ci

EVENT_NAMES = Event.names_on_disk
_KINDS = {name: kind for kind, name in EVENT_NAMES.items()}
_ENCODER = json.JSONEncoder(default=vars, separators=(",", ":"))


def encode(event: Event) -> bytes:
    return _ENCODER.encode({"type": EVENT_NAMES[type(event)], **vars(event)}).encode() + b"\n"


@cache
def _adapter(name: str) -> TypeAdapter[Event]:
    return TypeAdapter(_KINDS[name])


class JournalWriter:
    def __init__(self, descriptor: int, whole_bytes: int) -> None:
        """Cuts the file to its first `whole_bytes`. What follows them is a torn line, which would spoil the next."""
        self._descriptor = descriptor
        self._size = whole_bytes
        os.ftruncate(descriptor, whole_bytes)

    def append(self, event: Event) -> None:
        line = encode(event)
        try:
            write_all(self._descriptor, line)
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._descriptor, self._size)
            raise
        self._size += len(line)

    def sync(self) -> None:
        os.fsync(self._descriptor)


class JournalReader:
    """Reads a journal that may still be growing. Each iteration yields the events that are new since the last."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = 0
        self.whole_bytes = 0
        """The size of the complete lines that have been read."""
        self.is_torn = False

    def __iter__(self) -> Iterator[Event]:
        try:
            with self._path.open("rb") as file:
                file.seek(self.whole_bytes)
                for line in file:
                    self.is_torn = not line.endswith(b"\n")
                    if self.is_torn:
                        return
                    self._lines += 1
                    self.whole_bytes += len(line)
                    event = self._decode(line)
                    if event:
                        yield event
        except OSError as error:
            raise RecordAccessError(f"{self._path} cannot be read: {error.strerror}") from None

    def _decode(self, line: bytes) -> Event | None:
        """Returns the line's event, or None for a type that a later release added or that only format 1 has."""
        try:
            fields: dict[str, Any] = json.loads(line)
            if self._lines == 1 and fields["format"] > FORMAT:
                message = f"has record format {fields['format']}; upgrade sandrun to open it"
                raise RecordAccessError(f"{self._path} {message}")
            if self._lines > 1 and isinstance(fields["type"], str) and fields["type"] not in _KINDS:
                return None
            return _without_reverted_changes(_adapter(fields["type"]).validate_python(fields))
        except (ValueError, KeyError, TypeError):
            raise RecordAccessError(f"{self._path}:{self._lines}: this line of the record is damaged") from None


def _without_reverted_changes(event: Event) -> Event:
    """Drops the files that changed and changed back while a node ran, which format 1 listed among its changes."""
    if isinstance(event, NodeFinished) and any(each.before == each.after for each in event.changes):
        return replace(event, changes=tuple(each for each in event.changes if each.before != each.after))
    return event


def mark_as_newer(journal: Path) -> None:
    """Raises the format that a journal of format 1 states, before an attempt adds to it.

    Earlier releases look only at the first line, and would call the rest damaged. Only one byte is changed, in place,
    so a kill cannot tear the line, and every reader keeps its position.
    """
    with journal.open("r+b") as file:
        stated = re.search(rb'"format": ?1(?=[,}])', file.readline())
        if stated:
            file.seek(stated.end() - 1)
            file.write(b"%d" % FORMAT)


class EventsFile:
    """A copy of the events for another program, written as they happen."""

    def __init__(self, path: Path, *, append: bool) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        if not append and not path.is_relative_to("/dev"):
            flags |= os.O_TRUNC
        try:
            self.descriptor = os.open(path, flags, PRIVATE_FILE)
        except OSError as error:
            raise RecordAccessError(f"--events: {path} cannot be written: {error.strerror}") from None

    def append(self, event: Event) -> None:
        OUTLETS.write(self.descriptor, json_for_ci(encode(event).decode()).encode())
