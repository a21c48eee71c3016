"""What is said on stderr once a run has ended. Nothing in it is wrapped or boxed, so paths can be copied."""

from sandrun.durations import format_duration
from sandrun.records.items import ITEMS_IN_A_SUMMARY
from sandrun.records.state import ROWS_IN_A_SUMMARY, RunState
from sandrun.report.inert import one_line
from sandrun.report.items import item_lines
from sandrun.report.live.progress import STATUS_COLOURS, Verbosity
from sandrun.report.questions import format_waiting, way_on
from sandrun.report.terminal import say
from sandrun.report.words import (
    blocked_rows,
    change_rows,
    describe_cause,
    describe_tally,
    describe_usage,
    first_few,
    format_error,
    kept_file_rows,
    labelled,
    worktree_rows,
)
from sandrun.text import plural


def say_summary(state: RunState, verbosity: Verbosity) -> None:
    attempt = state.attempts[-1]
    assert attempt.finished
    if verbosity != "quiet":
        tally = describe_tally(state, attempt)
        took = format_duration(attempt.finished.seconds)
        say(f"Run {state.created.run_id} {state.status} after {took}: {tally}", STATUS_COLOURS.get(state.status))
        if items := item_lines(state, attempt, ITEMS_IN_A_SUMMARY):
            say("".join(f"\n  {line}" for line in items) + "\n")
        changes = change_rows(state)
        if details := _handled_failures(state) + _blocked(state) + changes + _worktrees(state) + _usage(state):
            say(labelled(details))
    gap = "" if verbosity == "quiet" else "\n"
    if error := attempt.finished.error:
        say(gap + format_error(error, way_on(state), attempt.name_of(error.node or "")))
    elif questions := format_waiting(state, attempt):
        say(gap + questions)


def _handled_failures(state: RunState) -> list[tuple[str, object]]:
    ended = (execution.finished for execution in state.attempts[-1].executions.values())
    rows: list[tuple[str, object]] = [
        ("handled", f"{each.name}, by {each.handled}: {one_line(describe_cause(each.error), 120)}")
        for each in ended
        if each and each.error and each.is_handled_failure
    ]
    return _first_few(rows, state.attempts[-1].handled_failures, state)


def _blocked(state: RunState) -> list[tuple[str, object]]:
    rows = blocked_rows(state.attempts[-1])
    return _first_few(rows, len(rows), state)


def _worktrees(state: RunState) -> list[tuple[str, object]]:
    records = state.worktrees.by_folder.values()
    rows = worktree_rows(each for each in records if each.is_kept or (each.finished and not each.is_merged))
    rows = kept_file_rows(records) + rows
    merged = [each for each in records if each.is_merged]
    if commits := sum(len(each.finished.commits) for each in merged if each.finished):
        targets = ", ".join(dict.fromkeys(str(each.worktree.target) for each in merged))
        rows.insert(0, ("merged", f"{plural(commits, 'commit')} into {targets}"))
    return _first_few(rows, len(rows), state)


def _first_few(rows: list[tuple[str, object]], total: int, state: RunState) -> list[tuple[str, object]]:
    return first_few(rows, ROWS_IN_A_SUMMARY, total, f"sandrun show {state.created.run_id}")


def _usage(state: RunState) -> list[tuple[str, object]]:
    used = [(node, usage) for node, usage in state.usage_by_node().items() if usage.tokens]
    has_more = len(used) > 1 or (used and state.usage.unreported_calls > used[0][1].unreported_calls)
    total = [("in all", state.usage)] if has_more else []
    listed = total if len(used) > ROWS_IN_A_SUMMARY else used + total
    return [("usage", f"{name}: {describe_usage(usage)}") for name, usage in listed]
