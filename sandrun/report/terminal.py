"""The two output streams. Text from outside stays text on a terminal and in a CI log."""

import os
import re
import select
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

from sandrun.text import to_bytes

Colour = Literal["red", "green", "yellow", "dim"]

_STDOUT, _STDERR = 1, 2
_COLOURS = {"red": 31, "green": 32, "yellow": 33, "dim": 2}
_CONTROL = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b[\]P_^X][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
)
# GitHub Actions, Azure Pipelines and TeamCity act on these. A .NET runner may look through invisible characters.
_UNSEEN = r"[\u00ad\u200b-\u200f\u2060-\u2064\ufeff]"
_CI_COMMAND = re.compile(
    rf"(?m)^(?:[^\S\n]|{_UNSEEN})*+:(?={_UNSEEN}*+:)|#(?={_UNSEEN}*+#{_UNSEEN}*+(?:vso|teamcity)?\[)"
)


class OutputLost(Exception):
    """Stdout could not take the result."""


def without_controls(text: str) -> str:
    return _CONTROL.sub("", re.sub(r"\r+\n?", "\n", text))


def inert(text: str) -> str:
    return _CI_COMMAND.sub(r"\g<0> ", without_controls(text))


def one_line(text: str, length: int = 160) -> str:
    """For text that is masked already."""
    line = " ".join(without_controls(text[: 4 * length]).split())
    return line if len(line) <= length else f"{line[: length - 3]}..."


def _write(descriptor: int, text: str) -> None:
    left = memoryview(to_bytes(text))
    while left:
        try:
            left = left[os.write(descriptor, left) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def uses_colour(descriptor: int) -> bool:
    return os.isatty(descriptor) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def say(text: str, colour: Colour | None = None) -> None:
    """A line on stderr. If nobody is reading, the run goes on all the same."""
    text = inert(text)
    with suppress(OSError):
        _write(_STDERR, f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m\n" if colour and uses_colour(_STDERR) else f"{text}\n")


def put(chunks: Iterable[str]) -> None:
    """Data on stdout: exact in a pipe or file, and without control sequences on a terminal."""
    put_styled(map(without_controls, chunks) if os.isatty(_STDOUT) else chunks)


def put_text(text: str) -> None:
    """Lines for people on stdout."""
    put_styled([inert(text), "\n"])


def put_styled(chunks: Iterable[str]) -> None:
    try:
        for chunk in chunks:
            _write(_STDOUT, chunk)
    except BrokenPipeError:
        pass  # The reader has all that it wanted, as with `| head -1`.
    except OSError as error:
        raise OutputLost(f"stdout cannot be written: {error.strerror}") from None
