"""Keeps all that a command prints, for short commands such as git's and `--version`."""

import os

from sandrun.process.spawn import Watcher

_REASON_CHARACTERS = 4000


class CapturedOutput(Watcher):
    def __init__(self) -> None:
        self._out, self._errors = bytearray(), bytearray()
        self.code = 0

    def stdout(self, chunk: bytes) -> None:
        self._out += chunk

    def stderr(self, chunk: bytes) -> None:
        self._errors += chunk

    @property
    def data(self) -> bytes:
        return bytes(self._out)

    @property
    def text(self) -> str:
        return os.fsdecode(bytes(self._out)).rstrip("\n")

    @property
    def fields(self) -> list[str]:
        """Split at NUL, as git prints with `-z`."""
        return os.fsdecode(bytes(self._out)).split("\0")[:-1]

    @property
    def reason(self) -> str:
        """The end of stderr, or else of stdout."""
        lines = (self._errors or self._out).decode(errors="replace").strip().splitlines()
        # Whole lines, so that no secret is cut in two.
        length, kept = 0, []
        while lines and length < _REASON_CHARACTERS:
            kept.append(lines.pop())
            length += len(kept[-1]) + 1
        return "\n".join([*(["..."] if lines else []), *reversed(kept)])
