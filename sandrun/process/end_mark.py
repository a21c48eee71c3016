"""Tells a later attempt when a command ended, although the runner was killed before it could record that."""

import os
from contextlib import suppress

from sandrun.process.protocol import Companion

ENDED = ".ended"


class EndMark(Companion):
    """Once the command's tree is gone, this touches a file, if it exists, and adds the suffix `ENDED` to its name."""

    def __init__(self, file: str) -> None:
        self._file = file

    def stop(self) -> None:
        with suppress(OSError):
            os.utime(self._file)
            os.rename(self._file, self._file + ENDED)
