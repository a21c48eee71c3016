"""The wording that the live lines, the summary and `show` share."""

import textwrap
import time
from collections.abc import Iterable

from sandrun.durations import format_duration
from sandrun.errors import ErrorInfo
from sandrun.events import NodeFinished, Usage
from sandrun.records.worktrees import WorktreeRecord
from sandrun.text import plural

_MOST_REPORTED_LINES, _MOST_REPORTED_CHARACTERS = 5, 500
_TITLES = {"AgentError": "Agent invocation failed"}


def describe_usage(usage: Usage) -> str:
    cost = "cost unknown" if usage.usd is None else f"${usage.usd:.4f}"
    return f"{'at least ' * usage.at_least}{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out, {cost}"


def describe_ending(ended: NodeFinished) -> str:
    handled = f", handled by {ended.handled}" if ended.handled else ""
    return f"{ended.status}{handled}{' (reused)' if ended.reused else ''}"


def describe_cause(error: ErrorInfo) -> str:
    """The error with its likeliest cause first, for where there is room for one line."""
    headline = error.message.removesuffix(f"\n{error.detail}")
    return f"{error.type}{f' ({error.kind})' if error.kind else ''}: {headline} {error.reported or error.detail or ''}"


def describe_kind(error: ErrorInfo) -> str | None:
    if error.retry_at is None:
        return error.kind
    until = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(error.retry_at))
    return f"{error.kind}, until {until}" + (f" (in {format_duration(error.retry_after)})" if error.retry_after else "")


def _first_lines(text: str) -> str:
    """So that the rows below the detail stay on one screen."""
    start = "\n".join(text[:_MOST_REPORTED_CHARACTERS].split("\n")[:_MOST_REPORTED_LINES])
    return text if start == text else f"{start} ..."


def _where_work_is(record: WorktreeRecord) -> str:
    worktree, finished = record.worktree, record.finished
    if record.is_kept:
        return f"{worktree.folder} (branch {worktree.branch})"
    if finished is None:
        return f"its folder is gone (branch {worktree.branch})"
    commits = plural(len(finished.commits), "commit")
    return f"{commits} merged into {worktree.target}" if finished.merged else f"{commits} on {worktree.branch}"


def worktree_rows(records: Iterable[WorktreeRecord]) -> list[tuple[str, object]]:
    return [
        ("kept" if each.is_kept else "worktree", f"{each.opened.path or 'the run'}: {_where_work_is(each)}")
        for each in records
    ]


def kept_file_rows(records: Iterable[WorktreeRecord]) -> list[tuple[str, object]]:
    return [
        ("kept", f"{each.opened.path or 'the run'}: files that are not on the branch, in {folder}")
        for each in records
        if (folder := each.kept_files)
    ]


def labelled(rows: Iterable[tuple[str, object]], indent: str = "  ") -> str:
    """Labels in one column and their values in the next. Rows without a value are left out."""
    filled = [(label, str(value).rstrip("\n")) for label, value in rows if value not in (None, "")]
    width = max([len("reported"), *(len(label) for label, _ in filled)]) + 2
    hang = indent + " " * width
    return "\n".join(
        f"{indent}{label:<{width}}{textwrap.indent(value, hang).removeprefix(hang)}" for label, value in filled
    )


def format_error(error: ErrorInfo, resume_command: str | None = None) -> str:
    rows = [
        ("reported", error.reported and _first_lines(error.reported)),
        ("kind", describe_kind(error)),
        ("hint", error.hint),
        ("node", error.node and f"{error.node} ({error.source})"),
        ("log", error.log),
        ("worktree", error.worktree),
        ("resume", resume_command),
    ]
    return f"{_TITLES.get(error.type, error.type)}: {error.message}\n\n{labelled(rows)}".rstrip()
