"""What is said on stderr once a run has ended. Nothing in it is wrapped or boxed, so paths can be copied."""

from sandrun.durations import format_duration
from sandrun.records.attempts import ROWS_IN_A_SUMMARY, Attempt
from sandrun.records.items import ITEMS_IN_A_SUMMARY
from sandrun.records.state import RunState
from sandrun.report.progress import STATUS_COLOURS, Verbosity
from sandrun.report.terminal import one_line, say
from sandrun.report.words import (
    Rows,
    blocked_rows,
    change_rows,
    describe_cause,
    describe_tally,
    describe_usage,
    first_few,
    format_error,
    kept_file_rows,
    labelled,
    way_on,
    worktree_rows,
)
from sandrun.text import plural


def say_summary(state: RunState, verbosity: Verbosity) -> None:
    """Says how the run went, unless it is to be quiet, and then its error or the questions that it waits at."""
    attempt = state.attempts[-1]
    assert attempt.finished
    gap = ""
    if verbosity != "quiet":
        _say_overview(state, attempt)
        gap = "\n"
    error = attempt.finished.error
    if error:
        say(gap + format_error(error, way_on(state), attempt.name_of(error.node or "")))
    elif attempt.open_questions:
        from sandrun.report.questions import format_waiting

        say(gap + format_waiting(state, attempt))


def _say_overview(state: RunState, attempt: Attempt) -> None:
    tally = describe_tally(state, attempt)
    took = format_duration(attempt.seconds)
    say(f"Run {state.created.run_id} {state.status} after {took}: {tally}", STATUS_COLOURS.get(state.status))
    if attempt.items.by_key or any(attempt.items.passed_over.values()):
        from sandrun.report.tables import format_items

        say(format_items(state, attempt, ITEMS_IN_A_SUMMARY))
    show = f"sandrun show {state.created.run_id}"
    rows = [
        *first_few(_handled_failure_rows(attempt), ROWS_IN_A_SUMMARY, show, total=attempt.handled_failures),
        *first_few(blocked_rows(attempt), ROWS_IN_A_SUMMARY, show),
        *change_rows(state),
        *first_few(_worktree_rows(state), ROWS_IN_A_SUMMARY, show),
        *_usage_rows(state),
    ]
    if rows:
        say(labelled(rows))


def _handled_failure_rows(attempt: Attempt) -> Rows:
    rows: Rows = []
    for execution in attempt.executions.values():
        ended = execution.finished
        if ended and ended.error and ended.is_handled_failure:
            rows.append(("handled", f"{ended.name}, by {ended.handled}: {one_line(describe_cause(ended.error), 120)}"))
    return rows


def _worktree_rows(state: RunState) -> Rows:
    """All that was merged shares one row. Any other worktree has its own, as someone may want to go there."""
    records = state.worktrees.by_folder.values()
    rows: Rows = []
    merged = [each for each in records if each.is_merged]
    commits = sum(len(each.finished.commits) for each in merged if each.finished)
    if commits:
        targets = ", ".join(dict.fromkeys(str(each.worktree.target) for each in merged))
        rows.append(("merged", f"{plural(commits, 'commit')} into {targets}"))
    rows += kept_file_rows(records)
    rows += worktree_rows(each for each in records if each.is_kept or (each.finished and not each.is_merged))
    return rows


def _usage_rows(state: RunState) -> Rows:
    """Each node that used tokens has a row, unless they are many. The total has one if it says more."""
    used = {node: usage for node, usage in state.usage_by_node().items() if usage.tokens}
    total = state.usage
    rows: Rows = []
    if len(used) <= ROWS_IN_A_SUMMARY:
        rows += [("usage", f"{node}: {describe_usage(usage)}") for node, usage in used.items()]
    if len(used) > 1 or any(total.unreported_calls > usage.unreported_calls for usage in used.values()):
        rows.append(("usage", f"in all: {describe_usage(total)}"))
    return rows
