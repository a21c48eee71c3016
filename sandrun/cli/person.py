"""The person at the terminal, who answers an `ask` there and then."""

import asyncio
import os
import select
import termios
from contextlib import suppress

from sandrun.events import QuestionAsked
from sandrun.records.answers import Answer
from sandrun.report.inert import inert
from sandrun.report.questions import diff_rows, quoted
from sandrun.report.terminal import STDERR, coloured, is_watched
from sandrun.report.words import labelled
from sandrun.text import from_bytes

_STDIN, _STDERR = 0, 2


class PersonAtTerminal:
    """The terminal's own line editing is left as it is, so there is no mode to restore however the run ends."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._has_left = False

    def turn(self) -> asyncio.Lock:
        return self._turn

    async def ask(self, question: QuestionAsked) -> Answer | None:
        if self._has_left or not (is_watched(_STDIN) and is_watched(_STDERR)):
            return None
        with suppress(termios.error):  # What was typed before the question was shown is no answer to it.
            termios.tcflush(_STDIN, termios.TCIFLUSH)
        with STDERR.holding_back():
            heading = coloured(f"{question.name} asks:", "yellow", _STDERR)
            how = "Type a choice, with a message after it if you like. Ctrl-D answers later."
            changed = labelled(diff_rows(question.changes, question.diff))
            asked = "\n\n".join(filter(None, [quoted(question.text), changed]))
            STDERR.write_now(f"\n{heading}\n{inert(asked)}\n\n{coloured(how, 'dim', _STDERR)}\n")
            try:
                return await self._read_answer(question.choices)
            except EOFError:
                self._has_left = True
                return None
            finally:
                STDERR.write_now("\n")

    async def _read_answer(self, choices: tuple[str, ...]) -> Answer:
        prompt = f"{' / '.join(choices)}> "
        while not (answer := parse_answer(await _read_line(prompt), choices)):
            pass
        # The first choice lets the work go on. A bare `revise` would pay for a round that learns nothing.
        if answer.message or answer.choice in (choices[0], "reject"):
            return answer
        return Answer(answer.choice, (await _read_line("message, or Enter for none> ")).strip())


def parse_answer(line: str, choices: tuple[str, ...]) -> Answer | None:
    """A whole choice in any case, then the message. No choice is the default, and none is guessed."""
    line = line.strip()
    for choice in sorted(choices, key=len, reverse=True):
        start, rest = line[: len(choice)], line[len(choice) :]
        if start.casefold() == choice.casefold() and rest[:1] in ("", " ", "\t", ":", ","):
            return Answer(choice, rest[1:].strip())
    return None


async def _read_line(prompt: str) -> str:
    """Raises EOFError at Ctrl-D, and when the terminal is gone."""
    STDERR.write_now(prompt)
    loop, line = asyncio.get_running_loop(), b""
    while not line.endswith(b"\n"):
        loop.add_reader(_STDIN, (readable := asyncio.Event()).set)
        try:
            await readable.wait()
            # Ctrl-C or Ctrl-Z may have discarded the line meanwhile, and a read would then hold up the whole run.
            if not select.select([_STDIN], [], [], 0)[0]:
                continue
            piece = os.read(_STDIN, 4096)
        except OSError:
            piece = b""
        finally:
            loop.remove_reader(_STDIN)
        if not piece:
            raise EOFError
        line += piece
    return from_bytes(line)
