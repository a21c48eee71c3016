"""The two ways in which a person answers an `ask`: later with `sandrun answer`, or at once on the terminal."""

import asyncio
import os
import select
import termios
from contextlib import suppress
from typing import Annotated

from typer import Argument, Option

from sandrun.cli.exits import SECRETS
from sandrun.cli.flags import RunArgument
from sandrun.cli.recorded_workflow import learn_secrets
from sandrun.engine.survivors import is_inside_run
from sandrun.errors import AnswerError, UsageError
from sandrun.events import QuestionAsked
from sandrun.execution_id import without_labels
from sandrun.records.side_files import Answer, AnswerFiles
from sandrun.records.state import RunState
from sandrun.records.store import RunFolder, Store
from sandrun.report.questions import diff_rows, quoted
from sandrun.report.terminal import STDERR, coloured, inert, is_watched, say
from sandrun.report.words import labelled, way_on
from sandrun.text import from_bytes, some, suggest


def answer(
    run: RunArgument,
    choice: Annotated[str, Argument(metavar="CHOICE", help="One of the question's choices.")],
    message: Annotated[str, Option("--message", "-m", metavar="TEXT", help="Goes with the choice.")] = "",
    node: Annotated[
        str | None, Option("--node", metavar="NODE", help="Which question, if several wait: `gate`, `gate[0]`.")
    ] = None,
) -> None:
    """Answer the question that a run waits at. A resume then goes on.

    \b
    Examples:
      sandrun answer last approve
      sandrun answer 0f3a9c revise -m 'Leave the API as it is' --node 'gate#2'
    """
    folder = Store().find(run, only_nearby=True)
    state = folder.read()
    _require_a_person(folder, state)
    question = _choose_question(state, node and without_labels(node))
    if choice not in question.choices:
        raise UsageError(f"`{choice}` does not answer {question.name}; its choices are {', '.join(question.choices)}")
    learn_secrets(state)
    given = Answer(choice, SECRETS.mask_text(message))
    taken = state.attempts[-1].answers.get(question.id)
    if taken:
        earlier: Answer | None = Answer(taken.choice, taken.message)
    else:
        earlier = AnswerFiles(folder.path).add(question.id, given)
    if earlier is None:
        say(f"{question.name} is answered with `{choice}`.")
    elif earlier == given:
        say(f"{question.name} was already answered with `{choice}`.")
    elif earlier.choice == choice:
        raise AnswerError(f"{question.name} was already answered with `{choice}` and another message, which stands")
    else:
        raise AnswerError(f"{question.name} was already answered with `{earlier.choice}`, which stands")
    others = [each.path for each in _unanswered(state) if each is not question]
    if others:
        say(f"Still without an answer: {some(others)}")
    if not taken:
        say(f"To go on: {way_on(state)}")


def _require_a_person(folder: RunFolder, state: RunState) -> None:
    """Refuses an answer that could come from one of the run's own processes.

    Some may be alive while the run is running or after a crash, but none outlasts an attempt that ends in order.
    """

    if is_inside_run(folder):
        raise AnswerError(f"a node of run {folder.id} cannot answer its questions; they are for a person")
    if state.status == "running":
        raise AnswerError(f"run {folder.id} is still running; answer on its terminal, or once it has stopped to wait")
    if state.status == "crashed":
        raise AnswerError(f"run {folder.id} crashed, so its files may have changed; resume it, and it asks again")


def _unanswered(state: RunState) -> list[QuestionAsked]:
    return [each for each in state.attempts[-1].open_questions if each.id not in state.choices_given]


def _choose_question(state: RunState, name: str | None) -> QuestionAsked:
    """Returns the question at the node `name`, or the only one if no node is named.

    With no name it prefers an unanswered question, but takes an answered one so that a repeated command is harmless.
    """
    run_id = state.created.run_id
    attempt = state.attempts[-1]
    asked = list(attempt.questions.values())
    if not asked:
        raise AnswerError(f"run {run_id} waits for no answer; its status is {state.status}")
    if name is not None:
        # An id that several items share stays ambiguous, or a repeated command would answer the next of them.
        named = [each for each in asked if each.path == name]
        named = named or [each for each in attempt.open_questions if each.node == name]
        named = named or [each for each in asked if each.node == name]
        if not named:
            raise AnswerError(f"run {run_id} has no question at `{name}`; {suggest(name, [q.path for q in asked])}")
    else:
        named = _unanswered(state) or attempt.open_questions or asked
    if len(named) > 1:
        paths = some([each.path for each in named])
        raise UsageError(f"run {run_id} has several questions: {paths}; say which with --node")
    return named[0]


_STDIN = 0
_STDERR = 2


class PersonAtTerminal:
    """Asks a run's questions on the terminal, as a `Person`.

    The terminal's own line editing is left as it is, so there is no mode to restore however the run ends.
    """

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
        answer = None
        while answer is None:
            answer = parse_answer(await _read_line(prompt), choices)
        # The first choice lets the work go on. A bare `revise` would pay for a round that learns nothing.
        if answer.message or answer.choice in (choices[0], "reject"):
            return answer
        return Answer(answer.choice, (await _read_line("message, or Enter for none> ")).strip())


def parse_answer(line: str, choices: tuple[str, ...]) -> Answer | None:
    """Reads a whole choice in any case, and then the message. No choice is the default, and none is guessed."""
    line = line.strip()
    for choice in sorted(choices, key=len, reverse=True):
        start = line[: len(choice)]
        rest = line[len(choice) :]
        if start.casefold() == choice.casefold() and rest[:1] in ("", " ", "\t", ":", ","):
            return Answer(choice, rest[1:].strip())
    return None


async def _read_line(prompt: str) -> str:
    """Shows the prompt and reads a line without blocking the loop. It raises EOFError at Ctrl-D or a lost terminal."""
    STDERR.write_now(prompt)
    loop = asyncio.get_running_loop()
    line = b""
    while not line.endswith(b"\n"):
        readable = asyncio.Event()
        loop.add_reader(_STDIN, readable.set)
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
