"""Keeps all that a command prints, for short commands such as git's and `--version`."""

import os

from sandrun.process.clocks import Clocks
from sandrun.process.spawn import Command, Ending, Spawner, Watcher

_REASON_CHARACTERS = 4000


class CapturedOutput(Watcher):
    def __init__(self) -> None:
        self._out, self._errors = bytearray(), bytearray()
        self.code: Ending = 0
        """The exit code, or the clock that ran out first."""

    def stdout(self, chunk: bytes) -> None:
        self._out += chunk

    def stderr(self, chunk: bytes) -> None:
        self._errors += chunk

    @property
    def data(self) -> bytes:
        return bytes(self._out)

    @property
    def text(self) -> str:
        return os.fsdecode(self.data).rstrip("\n")

    @property
    def errors(self) -> str:
        return "\n".join(self._errors.decode(errors="replace").strip().splitlines()[-20:])

    @property
    def fields(self) -> list[str]:
        """Split at NUL, as git prints with `-z`."""
        return os.fsdecode(self.data).split("\0")[:-1]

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


async def capture(spawner: Spawner, command: Command, seconds: float) -> CapturedOutput:
    """Raises ProcessError if the command cannot be started."""
    output = CapturedOutput()
    output.code = await spawner.run(command, output, Clocks(seconds))
    return output
