from typing import Annotated

from typer import Argument, Option

from sandrun.cli.declared_secrets import learn_secrets
from sandrun.cli.exits import SECRETS
from sandrun.cli.flags import RunArgument
from sandrun.errors import AnswerError, UsageError
from sandrun.events import QuestionAsked
from sandrun.execution_id import without_labels
from sandrun.records.answers import Answer, AnswerFiles
from sandrun.records.state import RunState
from sandrun.records.store import RunFolder, Store
from sandrun.report.questions import way_on
from sandrun.report.terminal import say
from sandrun.text import some, suggest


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
    earlier = Answer(taken.choice, taken.message) if taken else AnswerFiles(folder.path).add(question.id, given)
    if earlier and earlier != given:
        how = " and another message" if earlier.choice == choice else ""
        raise AnswerError(f"{question.name} was already answered with `{earlier.choice}`{how}, which stands")
    say(f"{question.name} {'was already' if earlier else 'is'} answered with `{choice}`.")
    if others := [each.path for each in _unanswered(state) if each is not question]:
        say(f"Still without an answer: {some(others)}")
    if not taken:
        say(f"To go on: {way_on(state)}")


def _require_a_person(folder: RunFolder, state: RunState) -> None:
    """No process of a run outlasts an attempt that ends in order, so an answer given after that is none of theirs."""
    from sandrun.engine.survivors import is_inside_run

    if is_inside_run(folder):
        raise AnswerError(f"a node of run {folder.id} cannot answer its questions; they are for a person")
    if state.status == "running":
        raise AnswerError(f"run {folder.id} is still running; answer on its terminal, or once it has stopped to wait")
    if state.status == "crashed":
        raise AnswerError(f"run {folder.id} crashed, so its files may have changed; resume it, and it asks again")


def _unanswered(state: RunState) -> list[QuestionAsked]:
    return [each for each in state.attempts[-1].open_questions if each.id not in state.choices_given]


def _choose_question(state: RunState, name: str | None) -> QuestionAsked:
    """One that has no answer, if there is any; else one that has, so that a repeated command is harmless."""
    run_id, attempt = state.created.run_id, state.attempts[-1]
    if not (asked := list(attempt.questions.values())):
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
