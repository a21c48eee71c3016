"""`events.jsonl`: one event a line, only ever appended to, but for the number of its format."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sandrun.disk import write_all
from sandrun.errors import RecordAccessError
from sandrun.events import FORMAT, Event
from sandrun.records.format_1 import without_passing_changes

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
        """What follows the first `whole_bytes` is a torn line, which would spoil the next."""
        self._descriptor, self._size = descriptor, whole_bytes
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
    """Each pass gives the events that are new since the last."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = 0
        self.whole_bytes = 0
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
                    if event := self._decode(line):
                        yield event
        except OSError as error:
            raise RecordAccessError(f"{self._path} cannot be read: {error.strerror}") from None

    def _decode(self, line: bytes) -> Event | None:
        """None for a type that a later release added, or that only format 1 has."""
        try:
            fields: dict[str, Any] = json.loads(line)
            if self._lines == 1 and fields["format"] > FORMAT:
                message = f"has record format {fields['format']}; upgrade sandrun to open it"
                raise RecordAccessError(f"{self._path} {message}")
            if self._lines > 1 and isinstance(fields["type"], str) and fields["type"] not in _KINDS:
                return None
            return without_passing_changes(_adapter(fields["type"]).validate_python(fields))
        except (ValueError, KeyError, TypeError):
            raise RecordAccessError(f"{self._path}:{self._lines}: this line of the record is damaged") from None
