"""The questions that a run waits at, and the commands that answer them."""

import shlex
from collections.abc import Sequence
from typing import Any

from sandrun.records.attempts import ROWS_IN_A_SUMMARY, Attempt
from sandrun.records.state import RunState
from sandrun.report.terminal import one_line, without_controls
from sandrun.report.words import Rows, labelled, way_on

_MOST_LINES = 200
_MOST_CHARACTERS = 20_000
_MOST_QUESTIONS = 30
_BRIEF_CHARACTERS = 200


def questions_json(state: RunState, attempt: Attempt) -> list[dict[str, Any]]:
    """Lists the open questions. One has a `choice` once it has an answer that the next attempt will take up."""

    def command(path: str, choice: str) -> str:
        return shlex.join(["sandrun", "answer", state.created.run_id, choice, "--node", path])

    return [
        {
            "node": question.path,
            "name": question.name,
            "question": question.text,
            "choices": list(question.choices),
            "changes": question.changes,
            "diff": question.diff,
            "command": command(question.path, "CHOICE"),
            "commands": {choice: command(question.path, choice) for choice in question.choices},
            "choice": state.choices_given.get(question.id),
        }
        for question in attempt.open_questions
    ]


def quoted(text: str) -> str:
    """Puts a bar before each line, so that none can pass for sandrun's own."""
    return "\n".join(f"  | {line}".rstrip() for line in without_controls(text).splitlines())


def diff_rows(changes: str, diff: str | None) -> list[tuple[str, object]]:
    return [("changed", one_line(changes, 1000)), ("diff", diff)]


def format_questions(questions: Sequence[dict[str, Any]], run_id: str, most: int | None = ROWS_IN_A_SUMMARY) -> str:
    """Formats the entries of `questions_json`.

    The first `most` are cut only if very long, and later ones to a line. With None, all are shown whole.
    """
    listed = questions
    if most:
        listed = questions[:_MOST_QUESTIONS]
    blocks = []
    for number, question in enumerate(listed):
        text = question["question"]
        if most and number < most:
            text = "\n".join(text[:_MOST_CHARACTERS].split("\n")[:_MOST_LINES])
        elif most:
            text = text[:_BRIEF_CHARACTERS].partition("\n")[0]
        blocks.append(_format_question(question, text, run_id))
    if len(questions) > len(listed):
        blocks.append(f"{len(questions) - len(listed):,} more wait; see `sandrun show {run_id}`")
    return "\n\n".join(blocks)


def _format_question(question: dict[str, Any], shown_text: str, run_id: str) -> str:
    rows: Rows = []
    if shown_text != question["question"]:
        command = shlex.join(["sandrun", "show", run_id, question["node"]])
        rows.append(("cut", f"this is only its start; `{command}` has all of it"))
    rows += diff_rows(question["changes"], question["diff"])
    if question["choice"]:
        rows.append(("answered", question["choice"]))
    else:
        rows.append(("answer", "\n".join(question["commands"].values())))
    return f"{question['name']} asks:\n{quoted(shown_text)}\n\n{labelled(rows)}"


def format_waiting(state: RunState, attempt: Attempt, most: int | None = ROWS_IN_A_SUMMARY) -> str:
    """Returns the questions of an attempt and how to go on, or nothing if it has no questions."""
    questions = questions_json(state, attempt)
    if not questions:
        return ""
    rows: Rows = []
    if not all(question["choice"] for question in questions):
        rows.append(("message", "add -m TEXT to an answer"))
    rows.append(("resume", way_on(state)))
    return f"{format_questions(questions, state.created.run_id, most)}\n{labelled(rows)}"
