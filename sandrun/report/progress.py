"""Plain lines on stderr as a run goes, and its summary."""

from collections import Counter
from typing import Literal

from sandrun.durations import format_duration
from sandrun.events import (
    AttemptStarted,
    BranchStarted,
    Event,
    NodeActivity,
    NodeFinished,
    NodePrinted,
    NodeStarted,
    Notice,
    RunCreated,
    WorkDiscarded,
    WorktreeOpened,
)
from sandrun.records.state import RunState
from sandrun.report.terminal import Colour, one_line, say
from sandrun.report.words import describe_cause, describe_ending, describe_usage, format_error, labelled, worktree_rows
from sandrun.text import plural

Verbosity = Literal["quiet", "normal", "verbose"]

_LONGEST_HELD_LINE = 4096
_MOST_LISTED = 20
_STATUS_COLOURS: dict[str, Colour] = {"succeeded": "green", "failed": "red"}


class Progress:
    def __init__(self, verbosity: Verbosity) -> None:
        self._verbosity = verbosity
        self._run = ""
        self._unfinished_lines: dict[str, str] = {}

    def __call__(self, event: Event) -> None:
        match event:
            case Notice(level="warning"):
                say(f"{f'[{event.path}] ' if event.path else ''}warning: {event.message}", "yellow")
            case _ if self._verbosity == "quiet":
                pass
            case RunCreated():
                self._run = f"run {event.run_id} of {one_line(event.workflow)}"
            case AttemptStarted():
                say(f"Starting {self._run}" if event.attempt == 1 else f"Resuming {self._run}, attempt {event.attempt}")
            case Notice() | WorkDiscarded():
                say(f"note: {event.message}")
            case WorktreeOpened(worktree=worktree):
                say(f"{f'[{event.path}] ' if event.path else ''}worktree {worktree.folder} on {worktree.branch}", "dim")
            case NodeStarted() if event.kind not in ("value", "fail", "worktree"):
                say(f"[{event.path}] started{f' on {event.agent}' if event.agent else ''}", "dim")
            case NodeActivity() if event.kind == "retry" or self._verbosity == "verbose":
                kind = "the CLI is retrying" if event.kind == "retry" else event.kind
                say(f"[{event.path}] {kind}: {one_line(event.message)}", "dim")
            case NodePrinted():
                self._show_output(event.path, event.text)
            case BranchStarted():
                say(
                    f"[{event.path}] failed, taking its error branch: {one_line(describe_cause(event.error))}", "yellow"
                )
            case NodeFinished() if event.role != "work":
                self._show_ending(event)

    def _show_output(self, path: str, text: str) -> None:
        *lines, rest = (
            (self._unfinished_lines.pop(path, "") + text).replace("\r\n", "\n").replace("\r", "\n").split("\n")
        )
        if len(rest) > _LONGEST_HELD_LINE:
            lines.append(rest)
        elif rest:
            self._unfinished_lines[path] = rest
        if lines:
            say("\n".join(f"[{path}] | {line}" for line in lines))

    def _show_ending(self, event: NodeFinished) -> None:
        if event.path in self._unfinished_lines:
            self._show_output(event.path, "\n")
        line = f"[{event.path}] {describe_ending(event)}"
        if event.status == "skipped":
            line += f", as `{one_line(event.condition or '')}` is false"
        elif not event.reused:
            line += f" after {format_duration(event.seconds)}"
        if event.error and event.error.node == event.path:
            line += f": {one_line(describe_cause(event.error)) if event.handled else event.error.type}"
        say(line, "yellow" if event.handled else _STATUS_COLOURS.get(event.status, "dim"))


def say_summary(state: RunState, verbosity: Verbosity) -> None:
    attempt = state.attempts[-1]
    assert attempt.finished
    if verbosity != "quiet":
        counts = Counter(
            _count_as(node.status, node.main.finished if node.main else None) for node in state.nodes(attempt)
        )
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        took = format_duration(attempt.finished.seconds)
        say(f"Run {state.created.run_id} {state.status} after {took}: {tally}", _STATUS_COLOURS.get(state.status))
        if details := _handled_failures(state) + _worktrees(state) + _usage(state):
            say(labelled(details))
    if error := attempt.finished.error:
        secrets = "".join(f" -i {name}=..." for name in attempt.started.secret_inputs)
        gap = "" if verbosity == "quiet" else "\n"
        say(gap + format_error(error, f"sandrun resume {state.created.run_id}{secrets}"))


def _count_as(status: str, ended: NodeFinished | None) -> str:
    if ended and ended.handled:
        return "failed but handled"
    return "reused" if ended and ended.reused else "not run" if status == "pending" else status


def _handled_failures(state: RunState) -> list[tuple[str, object]]:
    ended = (execution.finished for execution in state.attempts[-1].executions.values())
    rows: list[tuple[str, object]] = [
        ("handled", f"{each.path}, by {each.handled}: {one_line(describe_cause(each.error), 120)}")
        for each in ended
        if each and each.handled and each.error and each.kind != "for_each"
    ]
    return _first_few(rows, state)


def _worktrees(state: RunState) -> list[tuple[str, object]]:
    records = state.worktrees.by_folder.values()
    rows = worktree_rows(each for each in records if each.is_kept or (each.finished and not each.is_merged))
    merged = [each for each in records if each.is_merged]
    if commits := sum(len(each.finished.commits) for each in merged if each.finished):
        targets = ", ".join(dict.fromkeys(str(each.worktree.target) for each in merged))
        rows.insert(0, ("merged", f"{plural(commits, 'commit')} into {targets}"))
    return _first_few(rows, state)


def _first_few(rows: list[tuple[str, object]], state: RunState) -> list[tuple[str, object]]:
    if more := rows[_MOST_LISTED:]:
        return [*rows[:_MOST_LISTED], (more[0][0], f"and {len(more)} more; see `sandrun show {state.created.run_id}`")]
    return rows


def _usage(state: RunState) -> list[tuple[str, object]]:
    used = {node: usage for node, usage in state.usage_by_node().items() if usage.tokens}
    if len(used) > 1:
        used["in all"] = state.usage
    return [("usage", f"{node}: {describe_usage(usage)}") for node, usage in used.items()]
