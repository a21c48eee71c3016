"""The two output streams. Text from outside stays text on a terminal and in a CI log."""

import os
import re
import select
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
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
_UNSEEN = r"[\x00-\x08\x0e-\x1f\x7f-\x9f\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]"
# Each match ends before a command's last character, so that a space there breaks it even in a stream.
_CI_COMMAND = re.compile(
    rf"(?<![^\r\n])(?:[^\S\r\n]|{_UNSEEN})*+:{_UNSEEN}*+(?=:)|#{_UNSEEN}*+#{_UNSEEN}*+(?:vso|teamcity)?{_UNSEEN}*+(?=\[)"
)


class OutputLost(Exception):
    """Stdout could not take the result."""


def without_controls(text: str) -> str:
    return _CONTROL.sub("", re.sub(r"\r+\n?", "\n", text))


def _defused(text: str) -> str:
    return _CI_COMMAND.sub(r"\g<0> ", text) if ":" in text or "#" in text else text


def inert(text: str) -> str:
    return _defused(without_controls(text))


def defusing(chunks: Iterable[str], on_change: Callable[[], object] = lambda: None) -> Iterator[str]:
    """Breaks the CI commands in a stream, also those that are split between two chunks."""
    line = ""
    for chunk in chunks:
        text = _defused(line + chunk)
        yield text[len(line) :]
        if len(text) > len(line) + len(chunk):
            on_change()
        last = text[max(text.rfind("\n"), text.rfind("\r")) + 1 :]
        line = re.sub(_UNSEEN, "", last).lstrip()
        line = line if len(line) <= 16 else f"x{line[-16:]}"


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


def coloured(text: str, colour: Colour | None, descriptor: int) -> str:
    return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if colour and uses_colour(descriptor) else text


def on_github_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def can_draw() -> bool:
    """Whether stderr is a terminal that a person is watching and that is ours to redraw."""
    if not os.isatty(_STDERR) or os.environ.get("TERM") == "dumb" or os.environ.get("CI", "") not in ("", "0", "false"):
        return False
    try:
        return os.tcgetpgrp(_STDERR) == os.getpgrp()
    except OSError:  # It is not our controlling terminal, as under the harness.
        return True


class _Stderr:
    """Lines that scroll, above a footer that is redrawn. No mode of the terminal outlasts one write."""

    def __init__(self) -> None:
        self.footer: Sequence[str] = ()

    def write(self, above: str, footer: Sequence[str] | None = None) -> None:
        erase = f"\r\x1b[{len(self.footer)}A\x1b[J" if self.footer else ""
        self.footer = self.footer if footer is None else footer
        # With wrapping off, a character that is wider than was thought cannot add a line.
        drawn = "\x1b[?7l" + "".join(f"{line}\n" for line in self.footer) + "\x1b[?7h" if self.footer else ""
        with suppress(OSError):  # If nobody is reading, the run goes on all the same.
            _write(_STDERR, erase + above + drawn)


STDERR = _Stderr()


def say(text: str, colour: Colour | None = None) -> None:
    """Lines for people on stderr."""
    STDERR.write(coloured(inert(text), colour, _STDERR) + "\n")


def put(chunks: Iterable[str]) -> None:
    """Data on stdout. It is exact, but where a terminal or a CI runner may be reading and would act on it."""
    if os.isatty(_STDOUT):
        chunks = map(without_controls, chunks)
    if on_github_actions() and not stat.S_ISREG(os.fstat(_STDOUT).st_mode):
        chunks = defusing(chunks, _say_output_is_changed)
    put_styled(chunks)


@cache
def _say_output_is_changed() -> None:
    say("warning: a CI command in the output was broken with a space; for the exact text, use --json or a file")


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
