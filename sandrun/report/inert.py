"""Makes text from outside stay text, on a terminal and in a CI log."""

import re
from collections.abc import Callable, Iterable, Iterator

from sandrun.text import to_bytes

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


def without_controls(text: str) -> str:
    # A byte that is not UTF-8 would reach the terminal as it is, and may be a control there.
    return _CONTROL.sub("", re.sub(r"\r+\n?", "\n", to_bytes(text).decode(errors="replace")))


def with_guesses_masked(text: str) -> str:
    """For what an error or a transcript quotes. Nobody chose to print it, so it may hold a key that a tool has read."""
    from sandrun.masking.free_text import without_credentials  # A run that succeeds seldom needs it.

    return without_credentials(without_controls(text))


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
        line = re.sub(_UNSEEN, "", after_last_break(text)).lstrip()
        line = line if len(line) <= 16 else f"x{line[-16:]}"


def after_last_break(text: str) -> str:
    return text[max(text.rfind("\n"), text.rfind("\r")) + 1 :]


def one_line(text: str, length: int = 160) -> str:
    """For text that is masked already."""
    line = " ".join(without_controls(text[: 4 * length]).split())
    return line if len(line) <= length else f"{line[: length - 3]}..."
