"""`show`: what happened in a run, and what one of its nodes was given and gave back."""

import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandrun.durations import format_duration
from sandrun.events import Stored
from sandrun.records import files
from sandrun.records.state import Attempt, ExecutionRecord, RunState
from sandrun.report.inert import one_line
from sandrun.report.questions import format_waiting
from sandrun.report.result import result_json
from sandrun.report.tables import local_time, put_table, run_json
from sandrun.report.terminal import put_text
from sandrun.report.words import (
    describe_cause,
    describe_ending,
    describe_kind,
    describe_usage,
    kept_file_rows,
    labelled,
    worktree_rows,
)
from sandrun.text import as_text

_TAIL_LINES, _TAIL_BYTES = 20, 4096


def given_rows(given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in given.items():
        if name == "argv":
            yield "command", shlex.join(value)
        elif name in ("env", "headers"):
            yield name, "\n".join(f"{key}{'=' if name == 'env' else ': '}{item}" for key, item in value.items())
        else:
            yield name, as_text(value)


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
        ("output", finished and _output_text(folder, finished.output_file or finished.output)),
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


def put_execution(state: RunState, attempt: Attempt, execution: ExecutionRecord, folder: Path) -> None:
    ended = execution.finished
    error = ended and ended.error
    ending = f"{describe_ending(ended)} after {format_duration(ended.seconds)}" if ended else None
    put_text(f"Node {execution.path}: {ending or state.node_status(execution, attempt)}")
    usage = state.usage_of(execution.path)
    own_error = error if error and error.node == execution.path else None
    is_agent = execution.started and execution.started.agent
    rows = [
        ("error", error and (f"{error.type}: {error.message}" if own_error else one_line(describe_cause(error)))),
        ("kind", own_error and describe_kind(own_error)),
        ("reported", own_error and own_error.reported),
        ("hint", own_error and own_error.hint),
        ("failed at", error and f"{error.node} ({error.source})"),
        ("worktree", error and error.worktree),
        ("branch", ended and ended.branch),
        ("commits", ended and "\n".join(ended.commits or ())),
        ("condition", ended and ended.condition),
        ("item", as_text(ended.item) if ended and ended.index is not None else None),
        *given_rows(files.read_given(folder, execution.folder)),
        ("agent", ended and ended.agent),
        ("exit code", ended and ended.exit_code),
        ("output", ended and _output_text(folder, ended.output_file or ended.output)),
        ("last seen", None if ended and ended.status == "succeeded" else execution.last_seen),
        *_log_tails(folder, execution),
        ("usage", describe_usage(usage) if usage.tokens else is_agent and "no tokens reported"),
        ("session", execution.session_id),
        ("log", execution.folder and folder / execution.folder),
    ]
    put_text(labelled(rows))


def _log_tails(folder: Path, execution: ExecutionRecord) -> Iterator[tuple[str, str]]:
    ended = execution.finished
    in_error = (ended and ended.error and ended.error.detail) or ""
    for stream in files.LOG_STREAMS if execution.folder else ():
        if stream == "stdout" and ended and ended.status == "succeeded":
            continue
        with suppress(FileNotFoundError):
            file = f"{execution.folder}/{stream}.log"
            tail = files.last_lines(folder, Stored(file, (folder / file).stat().st_size), _TAIL_LINES, _TAIL_BYTES)
            if tail not in in_error:
                yield stream, "\n".join(one_line(line, 240) if len(line) > 240 else line for line in tail.split("\n"))


def _output_text(folder: Path, output: Any) -> str | None:
    if isinstance(output, Stored):
        return files.two_ends(folder, output)
    return output if output is None or isinstance(output, str) else json.dumps(output, indent=2, ensure_ascii=False)


def show_json(state: RunState, attempt: Attempt | None, folder: Path) -> dict[str, Any]:
    """The fields of `runs`, and the JSON result in full."""
    result = result_json(state, attempt, folder, in_full=True)
    return {**run_json(state), **result, "inputs": attempt.started.inputs if attempt else {}, "record": str(folder)}
