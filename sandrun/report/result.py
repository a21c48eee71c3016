"""The JSON result of a run, which `--json` prints and from which the harness and the GitHub summary work."""

from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sandrun import limits
from sandrun.errors import ErrorInfo
from sandrun.event_values import Usage
from sandrun.events import RESULT_FORMAT
from sandrun.records import files
from sandrun.records.attempts import Attempt, ExecutionRecord
from sandrun.records.state import RunState, WorktreeRecord, count_items, nodes_inside_items
from sandrun.records.tree import Totals
from sandrun.report.questions import questions_json
from sandrun.report.tables import items_json
from sandrun.report.words import describe_tally, usage_json


def refusal_json(error: ErrorInfo, status: str = "refused") -> dict[str, Any]:
    """Returns the result where there is no run to tell of."""
    return _empty_result() | {"status": status, "error": asdict(error)}


def _empty_result() -> dict[str, Any]:
    """Returns the keys that every result has, so that a script need not test for them."""
    return {
        "format": RESULT_FORMAT,
        "run_id": None,
        "workflow": None,
        "status": None,
        "attempt": None,
        "output": None,
        "error": None,
        "usage": usage_json(Usage()),
        "tally": None,
        "items": [],
        "passed_over": {},
        "nodes": {},
        "worktrees": [],
        "changed_files": [],
        "changed_tests": [],
        "lost_work": [],
        "questions": [],
        "blocked": [],
    }


def run_json(state: RunState) -> dict[str, Any]:
    """Returns the run's entry in `sandrun runs --json`."""
    created = state.created
    last = state.last_attempt
    finished = last and last.finished
    return {
        "run_id": created.run_id,
        "workflow": created.workflow,
        "file": created.file,
        "directory": created.directory,
        "started": datetime.fromtimestamp(created.time, UTC).isoformat(timespec="seconds"),
        "status": state.status,
        "attempts": len(state.attempts),
        "seconds": finished and finished.seconds,
        "total_seconds": state.seconds,
        "failed_node": finished and finished.error and finished.error.node,
        "usage": usage_json(state.usage),
    }


def result_json(state: RunState, attempt: Attempt | None, folder: Path, in_full: bool = False) -> dict[str, Any]:
    """Returns the result of an attempt. `in_full` adds what each node was given and where its logs are, for `show`."""
    result = _empty_result()
    result.update(
        run_id=state.created.run_id,
        workflow=state.created.workflow,
        status=state.status,
        usage=usage_json(state.usage),
        worktrees=[_worktree_json(each) for each in state.worktrees.by_folder.values()],
        changed_files=state.changed_paths,
        changed_tests=[{"node": each.path, "files": each.files} for each in state.weakened_tests.values()],
        lost_work=[{"node": each.path, "files": each.files, "command": each.command} for each in state.rescues],
    )
    if attempt is None:
        return result
    result.update(
        status=state.status_of(attempt),
        attempt=attempt.number,
        tally=describe_tally(state, attempt),
        items=items_json(state, attempt),
        passed_over=attempt.items.passed_over,
        nodes=_nodes_json(state, attempt, folder, in_full),
        questions=questions_json(state, attempt),
        blocked=[{"host": each.host, "reason": each.reason, "by": each.by} for each in attempt.blocked.values()],
    )
    if attempt.finished:
        result["output"] = attempt.finished.output_file or attempt.finished.output
    if attempt.error:
        result["error"] = asdict(attempt.error)
    return result


def _nodes_json(state: RunState, attempt: Attempt, folder: Path, in_full: bool) -> dict[str, Any]:
    totals = Totals(state) if in_full else None

    def entry(status: str, execution: ExecutionRecord | None, usage: Usage) -> dict[str, Any]:
        fields = _node_json(status, execution, usage, folder)
        if totals:
            fields |= _details_json(state, execution, folder, totals)
        return fields

    def entry_in_loop(execution: ExecutionRecord) -> dict[str, Any]:
        status = state.node_status(execution, attempt)
        usage = state.usage_of(execution.path, attempt)
        return entry(status, execution, usage) | {"name": execution.name}

    nodes = {}
    usage = state.usage_by_node()
    items = count_items(state, attempt)
    inside_items = nodes_inside_items(attempt)
    for node in state.nodes(attempt):
        nodes[node.id] = entry(node.status, node.main, usage[node.id])
        if node.id in items:
            nodes[node.id]["items"] = items[node.id]
        elif node.id in inside_items and node.id in attempt.node_outcomes:
            nodes[node.id]["outcomes"] = attempt.node_outcomes[node.id]
        if node.in_loops:
            nodes[node.id]["runs"] = {each.path: entry_in_loop(each) for each in node.in_loops}
    return nodes


def _details_json(state: RunState, execution: ExecutionRecord | None, folder: Path, totals: Totals) -> dict[str, Any]:
    details: dict[str, Any] = {
        "cli_version": None,
        "credential": None,
        "total_seconds": None,
        "given": {},
        "condition": None,
        "log": None,
    }
    if execution is None:
        return details
    details["total_seconds"] = totals.seconds.get(execution.key)
    cli = state.clis.get(execution.folder)
    if cli:
        details.update(cli_version=cli.version, credential=cli.credential)
    if execution.finished:
        details["condition"] = execution.finished.condition
    if execution.folder:
        details["given"] = files.read_given(folder, execution.folder)
        details["log"] = str(folder / execution.folder)
    return details


def _worktree_json(record: WorktreeRecord) -> dict[str, Any]:
    return {
        "node": record.opened.path,
        "path": record.worktree.folder if record.is_kept else None,
        "branch": record.worktree.branch,
        "commits": record.finished and record.finished.commits,
        "merged": record.is_merged,
        "kept_files": record.kept_files and str(record.kept_files),
    }


def _node_json(status: str, execution: ExecutionRecord | None, usage: Usage, folder: Path) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "status": status,
        "handled": None,
        "reused": False,
        "output": None,
        "error": None,
        "seconds": None,
        "agent": None,
        "session_id": execution and execution.session_id,
        "usage": usage_json(usage),
    }
    if execution is None or execution.finished is None:
        return entry
    ended = execution.finished
    entry.update(handled=ended.handled, reused=bool(ended.reused), seconds=ended.seconds, agent=ended.agent)
    if ended.error:
        entry["error"] = asdict(ended.error)
    stored = ended.output_file
    if stored and stored.size > limits.VALUE_BYTES:
        entry["output_file"] = str(folder / stored.file)
    else:
        entry["output"] = stored or ended.output
    return entry
