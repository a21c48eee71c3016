"""`show`: what happened in a run."""

from pathlib import Path
from typing import Any

from sandrun.durations import format_duration
from sandrun.records.state import Attempt, RunState
from sandrun.records.tree import execution_tree
from sandrun.report.inert import one_line
from sandrun.report.items import item_lines
from sandrun.report.questions import format_waiting
from sandrun.report.result import result_json
from sandrun.report.show_node import output_text, put_execution
from sandrun.report.show_tree import MOST_LISTED, put_tree
from sandrun.report.tables import local_time, run_json
from sandrun.report.terminal import put_text
from sandrun.report.waits import wait_rows
from sandrun.report.words import (
    blocked_rows,
    change_rows,
    describe_tally,
    describe_usage,
    first_few,
    kept_file_rows,
    labelled,
    readable_message,
    worktree_rows,
)
from sandrun.text import as_text


def put_run(state: RunState, attempt: Attempt | None, folder: Path, artifacts: Path, in_full: bool) -> None:
    created, finished = state.created, attempt and attempt.finished
    put_text(f"Run {created.run_id} of {created.workflow}: {state.status_of(attempt) if attempt else state.status}")
    if attempt and (items := item_lines(state, attempt, None if in_full else MOST_LISTED)):
        put_text("".join(f"\n  {line}" for line in items) + "\n")
    history = ", ".join(f"{each.started.attempt} {state.status_of(each)}" for each in state.attempts)
    inputs = attempt.started.inputs if attempt else {}
    worktrees = sorted(state.worktrees.by_folder.values(), key=lambda each: not each.is_kept)
    work = change_rows(state) + kept_file_rows(worktrees) + worktree_rows(worktrees)
    blocked = blocked_rows(attempt)
    all_of_it = f"sandrun show {created.run_id} --all"
    output = output_text(folder, finished.output_file or finished.output) if finished else None
    rows = [
        ("file", created.file),
        ("directory", created.directory),
        ("started", local_time(attempt.started.time if attempt else created.time)),
        ("took", attempt and _took(state, attempt)),
        *wait_rows(state),
        ("nodes", attempt and describe_tally(state, attempt)),
        ("attempts", f"{history}; this is {attempt.started.attempt}" if attempt and state.attempts[1:] else None),
        ("inputs", "\n".join(f"{name}={one_line(as_text(value))}" for name, value in inputs.items())),
        ("usage", describe_usage(state.usage) if state.usage.tokens else None),
        ("record", folder),
        ("artifacts", artifacts if any(artifacts.glob("*")) else None),
        *first_few(work, len(work) if in_full else MOST_LISTED, len(work), all_of_it),
        *first_few(blocked, len(blocked) if in_full else MOST_LISTED, len(blocked), all_of_it),
        ("output", output if in_full or not output else _two_ends(output, all_of_it)),
    ]
    put_text(labelled(rows) + "\n")
    if attempt is None:
        return
    is_folded = put_tree(execution_tree(state, attempt), in_full)
    notices = [notice for notice in attempt.notices if notice.level != "info"]
    for number, notice in enumerate(notices):
        if in_full or number < MOST_LISTED or notice.level == "error":
            put_text(f"{notice.level}: {f'{notice.name}: ' if notice.path else ''}{notice.message}")
        else:
            is_folded = True
    if is_folded:
        put_text("--all lists every item, round and warning.")
    if attempt is state.attempts[-1] and (questions := format_waiting(state, attempt, most=None)):
        put_text(f"\n{questions}")
    error = finished and finished.error
    if error and error.node not in attempt.executions:
        put_text(f"\n{error.type}: {readable_message(error)}")
    for execution in attempt.executions.values():
        was_cut_off = execution.finished is None and execution.folder and state.status_of(attempt) == "crashed"
        if was_cut_off or (error and error.node == execution.path):
            put_text("")
            put_execution(state, attempt, execution, folder)


def _two_ends(output: str, command: str) -> str:
    """A fan-out's output has a line or more for each item, which would bury the rest."""
    lines = output.split("\n")
    if len(lines) > 3 * MOST_LISTED:
        kept = MOST_LISTED // 2
        lines[kept:-kept] = [f"... {len(lines) - 2 * kept:,} more lines; see `{command}`"]
    return "\n".join(lines)


def _took(state: RunState, attempt: Attempt) -> str | None:
    if state.attempts[1:]:
        return f"{format_duration(state.seconds)} in all, {format_duration(attempt.seconds)} in this attempt"
    return format_duration(attempt.seconds) if attempt.finished else None


def show_json(state: RunState, attempt: Attempt | None, folder: Path) -> dict[str, Any]:
    """The fields of `runs`, and the JSON result in full."""
    result = result_json(state, attempt, folder, in_full=True)
    return {**run_json(state), **result, "inputs": attempt.started.inputs if attempt else {}, "record": str(folder)}
