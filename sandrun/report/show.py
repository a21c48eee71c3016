"""`show`: what happened in a run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sandrun.durations import format_duration
from sandrun.records.state import Attempt, RunState
from sandrun.report.inert import one_line
from sandrun.report.questions import format_waiting
from sandrun.report.result import result_json
from sandrun.report.show_node import output_text, put_execution
from sandrun.report.tables import local_time, put_table, run_json
from sandrun.report.terminal import put_text
from sandrun.report.words import (
    describe_ending,
    describe_usage,
    kept_file_rows,
    labelled,
    worktree_rows,
)
from sandrun.text import as_text


def put_run(state: RunState, attempt: Attempt | None, folder: Path, artifacts: Path) -> None:
    created, finished = state.created, attempt and attempt.finished
    put_text(f"Run {created.run_id} of {created.workflow}: {state.status_of(attempt) if attempt else state.status}")
    history = ", ".join(f"{each.started.attempt} {state.status_of(each)}" for each in state.attempts)
    inputs = attempt.started.inputs if attempt else {}
    rows = [
        ("file", created.file),
        ("directory", created.directory),
        ("started", local_time(attempt.started.time if attempt else created.time)),
        ("took", finished and format_duration(finished.seconds)),
        ("attempts", f"{history}; this is {attempt.started.attempt}" if attempt and state.attempts[1:] else None),
        ("inputs", "\n".join(f"{name}={one_line(as_text(value))}" for name, value in inputs.items())),
        ("usage", describe_usage(state.usage) if state.usage.tokens else None),
        ("record", folder),
        ("artifacts", artifacts if any(artifacts.glob("*")) else None),
        *worktree_rows(state.worktrees.by_folder.values()),
        *kept_file_rows(state.worktrees.by_folder.values()),
        ("output", finished and output_text(folder, finished.output_file or finished.output)),
    ]
    put_text(labelled(rows) + "\n")
    if attempt is None:
        return
    put_table(["NODE", "STATUS", "TOOK", "TOKENS", "USD", "ERROR"], _node_rows(state, attempt))
    for notice in attempt.notices:
        if notice.level != "info":
            put_text(f"{notice.level}: {f'{notice.path}: ' if notice.path else ''}{notice.message}")
    if attempt is state.attempts[-1] and (questions := format_waiting(state, attempt, most=None)):
        put_text(f"\n{questions}")
    error = finished and finished.error
    if error and error.node not in attempt.executions:
        put_text(f"\n{error.type}: {error.message}")
    for execution in attempt.executions.values():
        was_cut_off = execution.finished is None and execution.folder and state.status_of(attempt) == "crashed"
        if was_cut_off or (error and error.node == execution.path):
            put_text("")
            put_execution(state, attempt, execution, folder)


def _node_rows(state: RunState, attempt: Attempt) -> Iterator[list[str]]:
    for node in state.nodes(attempt):
        if node.main is None:
            yield [node.id, node.status, "", "", "", ""]
        own = [node.main] if node.main and node.main.path == node.id else []
        for execution in [*own, *node.in_loops]:
            ended, usage = execution.finished, state.usage_of(execution.path)
            yield [
                execution.path,
                describe_ending(ended) if ended else state.node_status(execution, attempt),
                format_duration(ended.seconds) if ended and ended.status != "skipped" else "",
                f"{usage.tokens:,}" if usage.tokens else "",
                f"{usage.usd:.4f}" if usage.usd else "?" if usage.unpriced else "",
                ended.error.type if ended and ended.error else "",
            ]


def show_json(state: RunState, attempt: Attempt | None, folder: Path) -> dict[str, Any]:
    """The fields of `runs`, and the JSON result in full."""
    result = result_json(state, attempt, folder, in_full=True)
    return {**run_json(state), **result, "inputs": attempt.started.inputs if attempt else {}, "record": str(folder)}
