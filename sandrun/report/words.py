"""The phrases and the labelled rows that the progress lines, the summary, `show` and the reports share."""

import shlex
import textwrap
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any

from sandrun.durations import format_duration
from sandrun.errors import CheckError, ErrorInfo, RepeatLimitError
from sandrun.event_values import Usage
from sandrun.events import CliIdentified, NodeFinished, Notice
from sandrun.records.attempts import ROWS_IN_A_SUMMARY, Attempt
from sandrun.records.state import RunState, WorktreeRecord, count_items, count_nodes
from sandrun.report.terminal import one_line, with_guesses_masked
from sandrun.text import as_text, plural, some

_MOST_REPORTED_LINES = 5
_MOST_REPORTED_CHARACTERS = 500
_LONGEST_LINE = 1000
_STREAM_CHARACTERS = 1800
_LONGEST_CAUSE = 4000
_MOST_TALLIED_NODES = 3
_OUTCOMES = (
    "reused",
    "succeeded",
    "failed but handled",
    "failed",
    "cancelled",
    "running",
    "waiting",
    "skipped",
    "not run",
)
_CREDENTIALS = {"login": "subscription login", "api_key": "API key", "cloud": "cloud account"}
_ROUNDING_USD = 1e-8
_TITLES = {"AgentError": "Agent invocation failed"}

_LONGEST_LIST = 400

Rows = list[tuple[str, object]]
"""Labels and their values, as `labelled` prints them."""


def describe_cost(usage: Usage, shared_by: int = 1) -> str:
    """Returns `$0.0420`, `at least $0.0420` or `unknown`, or nothing if nothing was used.

    The cost is divided by `shared_by`, which gives a mean.
    """
    if not _has_cost(usage):
        if usage.tokens or usage.at_least:
            return "unknown"
        return ""
    cost = f"${usage.known_usd / shared_by:.4f}{notional_mark(usage.notional_usd, usage.known_usd)}"
    if usage.usd is None or usage.at_least:
        return f"at least {cost}"
    return cost


def _has_cost(usage: Usage) -> bool:
    return usage.usd is not None or usage.known_usd != 0


def describe_seconds(seconds: float | None) -> str:
    """Returns a duration, or nothing for what never ran."""
    if seconds is None:
        return ""
    return format_duration(seconds)


def usage_json(usage: Usage) -> dict[str, Any]:
    counts = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens, "usd": usage.usd}
    for name in ("usd_at_least", "notional_usd", "unreported_calls", "at_least"):
        value = getattr(usage, name)
        if value:
            counts[name] = value
    return counts


def notional_mark(notional_usd: float, usd: float) -> str:
    """Returns the remark for a cost of `usd`, of which nobody is billed `notional_usd`."""
    if notional_usd < _ROUNDING_USD:
        return ""
    if usd - notional_usd < _ROUNDING_USD:
        return " (notional)"
    return " (partly notional)"


def cli_rows(cli: CliIdentified | None) -> Rows:
    if cli is None:
        return []
    credential = "unknown"
    if cli.credential:
        credential = _CREDENTIALS[cli.credential]
    if cli.credential_source:
        credential += f" ({cli.credential_source})"
    return [("version", cli.version or "unknown"), ("credential", credential)]


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{counts[each]:,} {each}" for each in _OUTCOMES if counts.get(each))


def describe_tally(state: RunState, attempt: Attempt) -> str:
    """Returns a line such as `1 succeeded, 1 failed; 6 items of task: 4 succeeded, 1 failed, 1 cancelled`."""
    parts = [describe_counts(count_nodes(state, attempt))]
    items = count_items(state, attempt)
    if len(items) > _MOST_TALLIED_NODES:
        in_all = sum(items.values(), Counter[str]())
        parts.append(describe_items(in_all, plural(len(items), "node")))
    else:
        parts += [describe_items(counts, node) for node, counts in items.items()]
    return "; ".join(parts)


def describe_items(counts: Counter[str], owner: str = "") -> str:
    text = plural(counts.total(), "item")
    if owner:
        text += f" of {owner}"
    return f"{text}: {describe_counts(counts)}".removesuffix(": ")


def describe_usage(usage: Usage) -> str:
    cost = "cost unknown"
    if _has_cost(usage):
        cost = describe_cost(usage)
    if not usage.tokens:
        return f"no tokens reported, {cost}"
    tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    if usage.at_least:
        return f"at least {tokens}, {cost}"
    return f"{tokens}, {cost}"


def describe_ending(ended: NodeFinished) -> str:
    text: str = ended.status
    if ended.strategy:
        text += f", handled by {ended.strategy}"
    if ended.reused:
        text += " (reused)"
    return text


def describe_notice(notice: Notice) -> str:
    if notice.path:
        return f"{notice.name}: {notice.message}"
    return notice.message


def describe_cause(error: ErrorInfo) -> str:
    """Returns the error with its likeliest cause first, for where there is room for one line."""
    headline = error.message.removesuffix(f"\n{error.detail}")
    detail = error.reported or error.detail or ""
    # A test runner gives its verdict last.
    if error.detail and error.type in (CheckError.__name__, RepeatLimitError.__name__):
        detail = error.detail.rpartition("\n")[2]
    cause = f"{headline} {detail}"[:_LONGEST_CAUSE]
    title = error.type
    if error.kind:
        title += f" ({error.kind})"
    return f"{title}: {with_guesses_masked(cause)}"


def describe_kind(error: ErrorInfo) -> str | None:
    if error.retry_at is None:
        return error.kind
    until = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(error.retry_at))
    text = f"{error.kind}, until {until}"
    if error.retry_after:
        text += f" (in {format_duration(error.retry_after)})"
    return text


def readable_message(error: ErrorInfo) -> str:
    """Returns the message with its very long lines shortened. The record and the JSON keep them whole."""
    headline, *lines = with_guesses_masked(error.message).split("\n")
    most = _LONGEST_LINE
    if error.type == "AgentError" and error.detail_source == "stdout" and len(error.message) > _STREAM_CHARACTERS:
        most = min(most, _STREAM_CHARACTERS // max(1, len(lines)))  # These are raw events, which are seldom read.
    return "\n".join([headline, *(_shortened(line, most) for line in lines)])


def _shortened(line: str, most: int) -> str:
    if len(line) <= most:
        return line
    gap = f" [... {len(line):,} characters in all] "
    end = max(0, most - len(gap)) // 3
    return line[: 2 * end] + gap + line[len(line) - end :]


def _first_lines(text: str) -> str:
    """Cuts a long text short, so that the rows below it stay on one screen."""
    lines = text[:_MOST_REPORTED_CHARACTERS].split("\n")
    start = "\n".join(lines[:_MOST_REPORTED_LINES])
    if start == text:
        return text
    return f"{start} ..."


def _where_work_is(record: WorktreeRecord) -> str:
    worktree = record.worktree
    finished = record.finished
    if record.new_owner:
        return f"run {record.new_owner} has taken over {worktree.folder}"
    if record.is_kept:
        return f"{worktree.folder} (branch {worktree.branch})"
    if finished is None:
        return f"its folder is gone (branch {worktree.branch})"
    commits = plural(len(finished.commits), "commit")
    if finished.merged:
        return f"{commits} merged into {worktree.target}"
    return f"{commits} on {worktree.branch}"


def _owner_name(record: WorktreeRecord) -> str:
    return record.opened.name or "the run"


def worktree_rows(records: Iterable[WorktreeRecord]) -> Rows:
    rows: Rows = []
    for record in records:
        label = "kept" if record.is_kept else "worktree"
        rows.append((label, f"{_owner_name(record)}: {_where_work_is(record)}"))
    return rows


def kept_file_rows(records: Iterable[WorktreeRecord]) -> Rows:
    return [
        ("kept", f"{_owner_name(each)}: files that are not on the branch, in {each.kept_files}")
        for each in records
        if each.kept_files
    ]


def change_rows(state: RunState) -> Rows:
    """Lists the files that the run has changed, and then what of that a person should look at."""
    rows: Rows = []
    paths = state.changed_paths
    if paths:
        rows.append(("changed", _some_files(paths)))
    tests: Rows = []
    for weakened in state.weakened_tests.values():
        tests.append(("tests", f"{weakened.name} cut, rewrote or deleted {_some_files(weakened.files)}"))
    rows += first_few(tests, ROWS_IN_A_SUMMARY, f"sandrun show {state.created.run_id} --json")
    for rescue in state.rescues:
        loss = f"uncommitted work in {_some_files(rescue.files)} disappeared during {rescue.name}"
        if rescue.command:
            rows.append(("lost", f"{loss}; to bring it back:\n{rescue.command}"))
        else:
            rows.append(("lost", f"{loss}; no snapshot could hold it"))
    return rows


def _some_files(paths: Iterable[str]) -> str:
    return one_line(some(list(paths)), _LONGEST_LIST)


def blocked_rows(attempt: Attempt | None) -> Rows:
    if attempt is None:
        return []
    return [("blocked", describe_blocked(each.host, each.by, each.reason)) for each in attempt.blocked.values()]


def describe_blocked(host: str, by: str, reason: str) -> str:
    return one_line(f"{host}, for {by}: {reason}", 500)


def first_few(rows: Rows, most: int | None, command: str, total: int | None = None) -> Rows:
    """Returns the first `most` rows, and one more that counts the rest and names the `command` that lists them.

    `total` is for when there were more than `rows` still holds.
    """
    if total is None:
        total = len(rows)
    listed = rows[:most]
    if total > len(listed):
        label = listed[-1][0]
        listed.append((label, f"and {total - len(listed):,} more; see `{command}`"))
    return listed


def labelled(rows: Iterable[tuple[str, object]], indent: str = "  ") -> str:
    """Puts labels in one column and their values in the next. Rows without a value are left out."""
    filled = [(label, value) for label, value in rows if value not in (None, "")]
    longest = max((len(label) for label, _ in filled), default=0)
    width = max(longest, len("reported")) + 2
    hang = indent + " " * width
    lines = []
    for label, value in filled:
        text = textwrap.indent(str(value).rstrip("\n"), hang)
        lines.append(indent + label.ljust(width) + text.removeprefix(hang))
    return "\n".join(lines)


def format_error(error: ErrorInfo, resume_command: str | None = None, name: str | None = None) -> str:
    """Returns an error in full, with its facts below it. `name` is that of the failed execution, with its labels."""
    rows = [
        ("reported", error.reported and _first_lines(with_guesses_masked(error.reported))),
        ("kind", describe_kind(error)),
        ("hint", error.hint),
        ("node", error.node and f"{name or error.node} ({error.source})"),
        ("log", error.log),
        ("worktree", error.worktree),
        ("resume", resume_command),
    ]
    title = _TITLES.get(error.type, error.type)
    return f"{title}: {readable_message(error)}\n\n{labelled(rows)}".rstrip()


def local_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")


def why_force(state: RunState) -> str | None:
    """Returns why a resume is refused without --force, going by the workflow of the last attempt."""
    acts = [act.name for act in state.unfinished_acts.values()]
    if acts and state.status != "waiting":  # A failed node does not run again while its error branch waits.
        return f"--force repeats {some(acts)}, which may have acted already; first check what it did"
    most = state.attempts[-1].started.max_attempts
    if most is not None and state.has_used(most):
        return f"--force goes past the run's max_attempts of {most}"
    return None


def resume_command(state: RunState) -> str:
    command = f"sandrun resume {state.created.run_id}"
    if why_force(state):
        command += " --force"
    for name in state.attempts[-1].started.secret_inputs:
        command += f" -i {name}=..."
    return command


def way_on(state: RunState) -> str:
    """Returns the command that resumes the run, and below it the reason for its --force."""
    return "\n".join(filter(None, [resume_command(state), why_force(state)]))


def given_rows(given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each thing that a node was given, such as its command or its prompt."""
    for name, value in given.items():
        if name == "argv":
            yield "command", shlex.join(value)
        elif name == "env":
            yield name, "\n".join(f"{key}={item}" for key, item in value.items())
        elif name == "headers":
            yield name, "\n".join(f"{key}: {item}" for key, item in value.items())
        else:
            yield name, as_text(value)
