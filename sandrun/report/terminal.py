"""The two output streams."""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Literal

from sandrun.outlets import OUTLETS
from sandrun.report.inert import defusing, inert, without_controls
from sandrun.text import to_bytes

Colour = Literal["red", "green", "yellow", "dim"]

_STDOUT, _STDERR = 1, 2
_MOST_HELD_WRITES = 10_000
_COLOURS = {"red": 31, "green": 32, "yellow": 33, "dim": 2}


class OutputLost(Exception):
    """Stdout could not take the result."""


def uses_colour(descriptor: int) -> bool:
    return os.isatty(descriptor) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def coloured(text: str, colour: Colour | None, descriptor: int) -> str:
    return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if colour and uses_colour(descriptor) else text


def on_github_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def _ci_obeys_output() -> bool:
    """GitHub Actions, Azure Pipelines and TeamCity act on commands that they find in what a step prints."""
    return on_github_actions() or bool(os.environ.get("TF_BUILD") or os.environ.get("TEAMCITY_VERSION"))


def can_draw() -> bool:
    """Whether stderr is a terminal that a person is watching and that is ours to redraw."""
    return os.environ.get("TERM") != "dumb" and is_watched(_STDERR)


def is_watched(descriptor: int) -> bool:
    """Whether it is a terminal, in whose foreground we are, and not that of a CI job."""
    if not os.isatty(descriptor) or os.environ.get("CI", "") not in ("", "0", "false"):
        return False
    try:
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    except OSError:  # It is not our controlling terminal, as under the harness.
        return True


class _Stderr:
    """Lines that scroll, above a footer that is redrawn. No mode of the terminal outlasts one write."""

    def __init__(self) -> None:
        self.footer: Sequence[str] = ()
        self.lost_lines = 0
        self._held: list[str] | None = None

    @property
    def is_stalled(self) -> bool:
        return self.is_holding_back or OUTLETS.is_stalled(_STDERR)

    @property
    def is_holding_back(self) -> bool:
        return self._held is not None

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """While a person types: there is no footer, and all but `write_now` is kept until they have finished."""
        self.write("", footer=())
        self._held = []
        try:
            yield
        finally:
            held, self._held = "".join(self._held), None
            self.write(held)

    def write(self, above: str, footer: Sequence[str] | None = None) -> None:
        if self._held is None:
            self.write_now(above, footer)
        elif len(self._held) < _MOST_HELD_WRITES:
            self._held.append(above)
        else:
            self.lost_lines += above.count("\n")

    def write_now(self, above: str, footer: Sequence[str] | None = None) -> None:
        erase = f"\r\x1b[{len(self.footer)}A\x1b[J" if self.footer else ""
        self.footer = self.footer if footer is None else footer
        # With wrapping off, a character that is wider than was thought cannot add a line.
        drawn = "\x1b[?7l" + "".join(f"{line}\n" for line in self.footer) + "\x1b[?7h" if self.footer else ""
        try:
            OUTLETS.write(_STDERR, to_bytes(erase + above + drawn))
        except OSError:  # If nobody is reading, the run goes on all the same.
            self.lost_lines += above.count("\n")


STDERR = _Stderr()


def say(text: str, colour: Colour | None = None) -> None:
    """Lines for people on stderr."""
    STDERR.write(coloured(inert(text), colour, _STDERR) + "\n")


@contextmanager
def never_waiting() -> Iterator[None]:
    """Inside it, a reader of stderr that stalls holds nothing up. What it has not taken is written at the end."""
    try:
        with OUTLETS.deferring():
            yield
    finally:
        if STDERR.lost_lines:
            say(f"warning: {STDERR.lost_lines:,} lines are left out, as stderr was not read; see `sandrun logs`")


def put(chunks: Iterable[str]) -> None:
    """Data on stdout. It is exact, but where a terminal or a CI runner may be reading and would act on it."""
    if os.isatty(_STDOUT):
        chunks = map(without_controls, chunks)
    if _ci_obeys_output() and not stat.S_ISREG(os.fstat(_STDOUT).st_mode):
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
            OUTLETS.write(_STDOUT, to_bytes(chunk))
    except BrokenPipeError:
        pass  # The reader has all that it wanted, as with `| head -1`.
    except OSError as error:
        raise OutputLost(f"stdout cannot be written: {error.strerror}") from None
