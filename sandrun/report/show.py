"""`show RUN`: what happened in a run.

The screen has the run's items, a few facts, a table with a row for each node, item and round, and then the details of
what went wrong. In the table, a long stretch of items or rounds is folded into one row.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from sandrun.durations import format_duration
from sandrun.event_values import Usage
from sandrun.execution_id import ExecutionId, ends_in_item, steps_of
from sandrun.records.attempts import ROWS_IN_A_SUMMARY, Attempt, outcome
from sandrun.records.state import RunState
from sandrun.records.tree import ExecutionTree, execution_tree
from sandrun.report.questions import format_waiting
from sandrun.report.result import result_json, run_json
from sandrun.report.show_node import output_text, put_execution
from sandrun.report.tables import format_items, put_table
from sandrun.report.terminal import one_line, put_text, with_guesses_masked
from sandrun.report.words import (
    Rows,
    blocked_rows,
    change_rows,
    describe_cost,
    describe_counts,
    describe_ending,
    describe_notice,
    describe_seconds,
    describe_tally,
    describe_usage,
    first_few,
    kept_file_rows,
    labelled,
    local_time,
    readable_message,
    worktree_rows,
)
from sandrun.text import as_text, plural, some

MOST_LISTED = 20
_LISTED_AT_EACH_END = 2
_SHORTEST_WAIT_SECONDS = 5
"""A shorter pause is only the time that it takes to start an attempt."""


def put_run(state: RunState, attempt: Attempt | None, folder: Path, artifacts: Path, in_full: bool) -> None:
    """Prints the whole screen. `attempt` is None for a run that died before its first."""
    most = None if in_full else MOST_LISTED
    status = state.status
    items = ""
    if attempt:
        status = state.status_of(attempt)
        items = format_items(state, attempt, most)
    put_text(f"Run {state.created.run_id} of {state.created.workflow}: {status}")
    if items:
        put_text(items)
    put_text(labelled(_overview_rows(state, attempt, folder, artifacts, most)) + "\n")
    if attempt is None:
        return
    has_folded_rows = put_tree(execution_tree(state, attempt), in_full)
    has_left_out_warnings = _put_notices(attempt, in_full)
    if has_folded_rows or has_left_out_warnings:
        put_text("--all lists every item, round and warning.")
    if attempt is state.attempts[-1] and attempt.open_questions:
        put_text("\n" + format_waiting(state, attempt, most=None))
    _put_failure(state, attempt, folder)


def _overview_rows(state: RunState, attempt: Attempt | None, folder: Path, artifacts: Path, most: int | None) -> Rows:
    created = state.created
    show_all = f"sandrun show {created.run_id} --all"
    rows: Rows = [("file", created.file), ("directory", created.directory)]
    if attempt:
        rows += _attempt_rows(state, attempt)
    else:
        rows.append(("started", local_time(created.time)))
    if state.usage.tokens:
        rows.append(("usage", describe_usage(state.usage)))
    rows.append(("record", folder))
    if any(artifacts.glob("*")):
        rows.append(("artifacts", artifacts))
    worktrees = sorted(state.worktrees.by_folder.values(), key=lambda each: not each.is_kept)
    rows += first_few(change_rows(state) + kept_file_rows(worktrees) + worktree_rows(worktrees), most, show_all)
    rows += first_few(blocked_rows(attempt), most, show_all)
    if attempt and attempt.finished:
        output = output_text(folder, attempt.finished.output_file or attempt.finished.output)
        if output and most:
            output = _two_ends(output, show_all)
        rows.append(("output", output))
    return rows


def _attempt_rows(state: RunState, attempt: Attempt) -> Rows:
    rows: Rows = [
        ("started", local_time(attempt.started.time)),
        ("took", _took(state, attempt)),
        *wait_rows(state),
        ("nodes", describe_tally(state, attempt)),
    ]
    if len(state.attempts) > 1:
        history = ", ".join(f"{each.number} {state.status_of(each)}" for each in state.attempts)
        rows.append(("attempts", f"{history}; this is {attempt.number}"))
    inputs = [
        f"{name}={one_line(with_guesses_masked(as_text(value)))}" for name, value in attempt.started.inputs.items()
    ]
    rows.append(("inputs", "\n".join(inputs)))
    return rows


def _put_notices(attempt: Attempt, in_full: bool) -> bool:
    """Prints all errors and the first warnings. Returns whether it left any out."""
    has_left_out = False
    notices = [notice for notice in attempt.notices if notice.level != "info"]
    for number, notice in enumerate(notices):
        if not in_full and number >= MOST_LISTED and notice.level != "error":
            has_left_out = True
        else:
            put_text(f"{notice.level}: {describe_notice(notice)}")
    return has_left_out


def _put_failure(state: RunState, attempt: Attempt, folder: Path) -> None:
    """Prints the details of the node that failed, or of those that a crash cut off."""
    error = attempt.error
    if error and error.node not in attempt.executions:
        put_text(f"\n{error.type}: {readable_message(error)}")
    has_crashed = state.status_of(attempt) == "crashed"
    for execution in attempt.executions.values():
        was_cut_off = has_crashed and execution.finished is None and execution.folder
        if was_cut_off or (error and error.node == execution.path):
            put_text("")
            put_execution(state, attempt, execution, folder)


def _two_ends(output: str, command: str) -> str:
    """Cuts the middle out of a long output, such as a fan-out's, which would bury the rest of the screen."""
    lines = output.split("\n")
    if len(lines) > 3 * MOST_LISTED:
        kept = MOST_LISTED // 2
        lines[kept:-kept] = [f"... {len(lines) - 2 * kept:,} more lines; see `{command}`"]
    return "\n".join(lines)


def _took(state: RunState, attempt: Attempt) -> str | None:
    if len(state.attempts) > 1:
        return f"{format_duration(state.seconds)} in all, {format_duration(attempt.seconds)} in this attempt"
    if attempt.finished:
        return format_duration(attempt.seconds)
    return None


def show_json(state: RunState, attempt: Attempt | None, folder: Path) -> dict[str, Any]:
    """Returns the fields of `runs`, and the JSON result in full."""
    result = run_json(state) | result_json(state, attempt, folder, in_full=True)
    result.update(inputs={}, record=str(folder))
    if attempt:
        result["inputs"] = attempt.started.inputs
    return result


def put_tree(root: ExecutionTree, in_full: bool) -> bool:
    """Prints the table of executions, and returns whether it has folded any rows."""
    rows = list(_rows_inside(root, None, in_full))
    leads = [lead for lead, _ in rows]
    cells = [row for _, row in rows]
    put_table(["NODE", "STATUS", "TOOK", "TOKENS", "COST", "ERROR"], cells, leads)
    if in_full:
        return False
    all_rows = list(_rows_inside(root, None, in_full=True))
    return len(rows) < len(all_rows)


def _rows_inside(tree: ExecutionTree, lead: str | None, in_full: bool) -> Iterator[tuple[str, list[str]]]:
    """Yields each row with the tree's lines that lead to it. The rows at the top, whose `lead` is None, have none."""
    # An entry is an execution, a stretch of them that is folded, or the number of items that did not run.
    entries: list[ExecutionTree | list[ExecutionTree] | int] = list(tree.children if in_full else _folded(tree))
    if tree.items_not_run:
        entries.append(tree.items_not_run)
    for entry in entries:
        if lead is None:
            own, below = "", ""
        elif entry is entries[-1]:
            own, below = f"{lead}└ ", f"{lead}  "
        else:
            own, below = f"{lead}├ ", f"{lead}│ "
        if isinstance(entry, int):
            yield own, [plural(entry, "item"), "not run", "", "", "", ""]
        elif isinstance(entry, list):
            yield own, _sum_row(entry)
        else:
            yield own, _row(entry, tree)
            if in_full or not _is_backlog_item(entry, tree):
                yield from _rows_inside(entry, below, in_full)


def _is_backlog_item(tree: ExecutionTree, parent: ExecutionTree) -> bool:
    """Tells whether the row is a backlog's item. The table of items covers it, so the rows inside it are hidden."""
    if tree.node != parent.node or tree.record is None or not ends_in_item(tree.path):
        return False
    return ExecutionId.parse(tree.record.key).items[-1].key is not None


def _folded(tree: ExecutionTree) -> Iterator[ExecutionTree | list[ExecutionTree]]:
    """Yields the children, with each stretch of items or rounds that shares one row as a list.

    Of many items or rounds, the first, the last and those that went worst keep their own rows.
    """
    passes = [child for child in tree.children if child.node == tree.node]
    hidden: set[ExecutionTree] = set()
    if len(passes) > MOST_LISTED:
        troubled = [each for each in passes if each.status not in ("succeeded", "skipped")]
        worst = sorted(troubled, key=lambda each: _outcome(each) != "failed")[:MOST_LISTED]
        hidden = set(passes[_LISTED_AT_EACH_END:-_LISTED_AT_EACH_END]) - set(worst)
    for is_hidden, group in groupby(tree.children, hidden.__contains__):
        neighbours = list(group)
        if is_hidden and len(neighbours) > 1:
            yield neighbours
        else:
            yield from neighbours


def _outcome(tree: ExecutionTree) -> str:
    return outcome(tree.status, tree.finished)


def _row(tree: ExecutionTree, parent: ExecutionTree) -> list[str]:
    ended = tree.finished
    status = tree.status
    error = ""
    if ended:
        status = describe_ending(ended)
        if ended.error:
            error = ended.error.type
    return [_title(tree, parent), status, *_spent(tree.seconds, tree.usage), error]


def _title(tree: ExecutionTree, parent: ExecutionTree) -> str:
    """Returns a row's name. One with nothing below it has its whole path, which can be copied into a command."""
    if tree.node != parent.node:
        return tree.path
    if ends_in_item(tree.path):
        return parent.path + steps_of(tree.title)
    if tree.children:
        return tree.title
    return tree.path


def _sum_row(passes: list[ExecutionTree]) -> list[str]:
    noun = "item" if ends_in_item(passes[0].path) else "round"
    outcomes = Counter(_outcome(each) for each in passes)
    seconds = sum(each.seconds or 0 for each in passes)
    usage = sum((each.usage for each in passes), Usage())
    return [f"... {plural(len(passes), noun)}", describe_counts(outcomes), *_spent(seconds, usage), ""]


def _spent(seconds: float | None, usage: Usage) -> list[str]:
    tokens = ""
    if usage.tokens:
        tokens = f"{usage.tokens:,}"
    return [describe_seconds(seconds), tokens, describe_cost(usage)]


class Wait(NamedTuple):
    """A pause between two attempts, in which nothing was at work."""

    after: Attempt
    seconds: float
    cause: str

    def __str__(self) -> str:
        return f"{format_duration(self.seconds)} from {local_time(self.after.last_heard)}, {self.cause}"


def waits_of(state: RunState) -> list[Wait]:
    waits = []
    for attempt, later in pairwise(state.attempts):
        seconds = later.started.time - attempt.last_heard
        if seconds >= _SHORTEST_WAIT_SECONDS:
            waits.append(Wait(attempt, seconds, _cause_of_wait(attempt)))
    return waits


def wait_rows(state: RunState) -> Rows:
    """Lists the longest pauses between attempts, the longest first."""
    waits = sorted(waits_of(state), key=lambda wait: wait.seconds, reverse=True)
    rows: Rows = [("waited", str(wait)) for wait in waits]
    return first_few(rows, ROWS_IN_A_SUMMARY, f"sandrun report {state.created.run_id}")


def _cause_of_wait(attempt: Attempt) -> str:
    ended = attempt.finished
    if ended is None:
        return "after the runner died"
    if ended.status == "waiting":
        return f"for an answer to {some([question.name for question in attempt.open_questions])}"
    if ended.error is None or ended.status != "failed":
        return f"after attempt {attempt.number} ended as {ended.status}"
    cause = f"after {ended.error.type}"
    if ended.error.kind:
        cause += f" ({ended.error.kind})"
    if ended.error.node:
        cause += f" at {attempt.name_of(ended.error.node)}"
    return cause
