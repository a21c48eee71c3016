"""`--events`."""

import os
from pathlib import Path

from sandrun.disk import PRIVATE_FILE
from sandrun.errors import RecordAccessError
from sandrun.events import Event
from sandrun.outlets import OUTLETS
from sandrun.records.journal import encode
from sandrun.text import json_for_ci


class EventsFile:
    """A copy of the events for another program, written as they happen."""

    def __init__(self, path: Path, *, append: bool) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append or path.is_relative_to("/dev") else os.O_TRUNC)
        try:
            self.descriptor = os.open(path, flags, PRIVATE_FILE)
        except OSError as error:
            raise RecordAccessError(f"--events: {path} cannot be written: {error.strerror}") from None

    def append(self, event: Event) -> None:
        OUTLETS.write(self.descriptor, json_for_ci(encode(event).decode()).encode())
