"""Where a run's time went when nothing was at work: the pauses between its attempts, and their causes."""

from itertools import pairwise
from typing import NamedTuple

from sandrun.durations import format_duration
from sandrun.records.state import ROWS_IN_A_SUMMARY, Attempt, RunState
from sandrun.report.tables import local_time
from sandrun.report.words import first_few
from sandrun.text import some

_LEAST_SECONDS = 5
"""A shorter pause is only the time that it takes to start an attempt."""


class Wait(NamedTuple):
    after: Attempt
    seconds: float
    cause: str

    def __str__(self) -> str:
        return f"{format_duration(self.seconds)} from {local_time(self.after.last_heard)}, {self.cause}"


def waits_of(state: RunState) -> list[Wait]:
    pauses = ((attempt, later.started.time - attempt.last_heard) for attempt, later in pairwise(state.attempts))
    return [Wait(attempt, seconds, _cause(attempt)) for attempt, seconds in pauses if seconds >= _LEAST_SECONDS]


def wait_rows(state: RunState) -> list[tuple[str, object]]:
    """The longest come first."""
    waits = sorted(waits_of(state), key=lambda wait: wait.seconds, reverse=True)
    rows: list[tuple[str, object]] = [("waited", str(wait)) for wait in waits]
    return first_few(rows, ROWS_IN_A_SUMMARY, len(rows), f"sandrun report {state.created.run_id}")


def _cause(attempt: Attempt) -> str:
    ended = attempt.finished
    if ended is None:
        return "after the runner died"
    if ended.status == "waiting":
        return f"for an answer to {some([question.name for question in attempt.open_questions])}"
    if ended.error is None or ended.status != "failed":
        return f"after attempt {attempt.started.attempt} ended as {ended.status}"
    cause = f"after {ended.error.type}"
    if ended.error.kind:
        cause += f" ({ended.error.kind})"
    if ended.error.node:
        cause += f" at {attempt.name_of(ended.error.node)}"
    return cause
