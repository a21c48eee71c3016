"""The two output streams, and how text from outside is kept from acting on them.

Data goes to stdout with `put` and `put_text`, and lines for people go to stderr with `say`. What an agent or a command
wrote may hold control sequences for a terminal, or commands for a CI runner. Text is "inert" once both are disarmed.
"""

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Literal

from sandrun.outlets import OUTLETS
from sandrun.text import to_bytes

Colour = Literal["red", "green", "yellow", "dim"]
Verbosity = Literal["quiet", "normal", "verbose"]

STATUS_COLOURS: dict[str, Colour] = {"succeeded": "green", "failed": "red", "waiting": "yellow"}

_STDOUT = 1
_STDERR = 2
_MOST_HELD_WRITES = 10_000
_COLOURS = {"red": 31, "green": 32, "yellow": 33, "dim": 2}


class OutputLost(Exception):
    """Stdout could not take the result."""


def uses_colour(descriptor: int) -> bool:
    return os.isatty(descriptor) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def coloured(text: str, colour: Colour | None, descriptor: int) -> str:
    if colour and uses_colour(descriptor):
        return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m"
    return text


def on_github_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def _ci_acts_on_output() -> bool:
    """GitHub Actions, Azure Pipelines and TeamCity act on commands that they find in what a step prints."""
    return on_github_actions() or bool(os.environ.get("TF_BUILD") or os.environ.get("TEAMCITY_VERSION"))


def can_draw() -> bool:
    """Tells whether stderr is a terminal that a person is watching and that is ours to redraw."""
    return os.environ.get("TERM") != "dumb" and is_watched(_STDERR)


def is_watched(descriptor: int) -> bool:
    """Tells whether this is a terminal in whose foreground we are, and not that of a CI job."""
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
        """Removes the footer and holds back each `write` until the block ends, so that a person can type."""
        self.write("", footer=())
        self._held = []
        try:
            yield
        finally:
            held = "".join(self._held)
            self._held = None
            self.write(held)

    def write(self, above: str, footer: Sequence[str] | None = None) -> None:
        """Prints `above` and redraws the footer below it. A `footer` of None keeps the present one."""
        if self._held is None:
            self.write_now(above, footer)
        elif len(self._held) < _MOST_HELD_WRITES:
            self._held.append(above)
        else:
            self.lost_lines += above.count("\n")

    def write_now(self, above: str, footer: Sequence[str] | None = None) -> None:
        erase = ""
        drawn = ""
        if self.footer:
            erase = f"\r\x1b[{len(self.footer)}A\x1b[J"
        if footer is not None:
            self.footer = footer
        if self.footer:
            # With wrapping off, a character that is wider than was thought cannot add a line.
            drawn = "\x1b[?7l" + "".join(f"{line}\n" for line in self.footer) + "\x1b[?7h"
        try:
            OUTLETS.write(_STDERR, to_bytes(erase + above + drawn))
        except OSError:  # If nobody is reading, the run goes on all the same.
            self.lost_lines += above.count("\n")


STDERR = _Stderr()


def say(text: str, colour: Colour | None = None) -> None:
    """Prints lines for people on stderr."""
    STDERR.write(coloured(inert(text), colour, _STDERR) + "\n")


def warn(message: str) -> None:
    say(f"warning: {message}", "yellow")


@contextmanager
def never_waiting() -> Iterator[None]:
    """Keeps a stalled reader of stderr from holding up the block. What it has not taken is written at the end."""
    try:
        with OUTLETS.deferring():
            yield
    finally:
        if STDERR.lost_lines:
            say(f"warning: {STDERR.lost_lines:,} lines are left out, as stderr was not read; see `sandrun logs`")


def put(chunks: Iterable[str]) -> None:
    """Prints data on stdout. It is changed only where a terminal or a CI runner may be reading and would act on it."""
    if os.isatty(_STDOUT):
        chunks = map(without_controls, chunks)
    if _ci_acts_on_output() and not stat.S_ISREG(os.fstat(_STDOUT).st_mode):
        chunks = defusing(chunks, _say_output_is_changed)
    put_styled(chunks)


@cache
def _say_output_is_changed() -> None:
    say("warning: a CI command in the output was broken with a space; for the exact text, use --json or a file")


def put_text(text: str) -> None:
    """Prints lines for people on stdout."""
    put_styled([inert(text), "\n"])


def put_styled(chunks: Iterable[str]) -> None:
    """Prints on stdout as it is, colours included. The caller has made the text inert."""
    try:
        for chunk in chunks:
            OUTLETS.write(_STDOUT, to_bytes(chunk))
    except BrokenPipeError:
        pass  # The reader has all that it wanted, as with `| head -1`.
    except OSError as error:
        raise OutputLost(f"stdout cannot be written: {error.strerror}") from None


_CONTROL = (
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b[\]P_^X][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
)
# GitHub Actions, Azure Pipelines and TeamCity act on these. A .NET runner may look through invisible characters.
_UNSEEN = r"[\x00-\x08\x0e-\x1f\x7f-\x9f\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]"
# Each match ends before a command's last character, so that a space there breaks it even in a stream.
_COLON_COMMAND = rf"(?<![^\r\n])(?:[^\S\r\n]|{_UNSEEN})*+:{_UNSEEN}*+(?=:)"
_HASH_COMMAND = rf"#{_UNSEEN}*+#{_UNSEEN}*+(?:vso|teamcity)?{_UNSEEN}*+(?=\[)"
_CI_COMMAND = f"{_COLON_COMMAND}|{_HASH_COMMAND}"


def without_controls(text: str) -> str:
    if text.replace("\n", "").isprintable():
        return text
    # A byte that is not UTF-8 would reach the terminal as it is, and may be a control there.
    text = to_bytes(text).decode(errors="replace")
    text = re.sub(r"\r+\n?", "\n", text)
    return re.sub(_CONTROL, "", text)


def with_guesses_masked(text: str) -> str:
    """Masks what looks like a credential. What an error or a transcript quotes may hold a key that a tool read."""
    from sandrun.masking.free_text import without_credentials  # A run that succeeds seldom needs it.

    return without_credentials(without_controls(text))


def _defused(text: str) -> str:
    """Breaks each CI command with a space. Every such command opens with two colons or two hashes."""
    if text.count(":") < 2 and text.count("#") < 2:
        return text
    has_nothing_unseen = text.replace("\n", "").isprintable()
    if has_nothing_unseen and "::" not in text and "##" not in text:
        return text
    return re.sub(_CI_COMMAND, r"\g<0> ", text)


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
        line = re.sub(_UNSEEN, "", after_last_break(text)).lstrip()
        if len(line) > 16:  # No command's opening is longer. The `x` says that this is not the start of the line.
            line = f"x{line[-16:]}"


def after_last_break(text: str) -> str:
    last_break = max(text.rfind("\n"), text.rfind("\r"))
    return text[last_break + 1 :]


def one_line(text: str, length: int = 160) -> str:
    """Makes text one line of at most `length`. It must be masked already, as the cut may go through a secret."""
    line = " ".join(without_controls(text[: 4 * length]).split())
    if len(line) > length:
        return f"{line[: length - 3]}..."
    return line
