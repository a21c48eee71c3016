"""What one node was given, did and gave back: in brief for `show RUN NODE`, and in full for `logs`."""

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from sandrun.durations import format_duration
from sandrun.errors import ErrorInfo
from sandrun.event_values import Stored, Usage
from sandrun.events import NodeFinished
from sandrun.records import files
from sandrun.records.attempts import Attempt, ExecutionRecord
from sandrun.records.state import RunState
from sandrun.records.transcripts import (
    Entry,
    LogPiece,
    Message,
    Note,
    Prompt,
    Tally,
    ToolCall,
    ToolResult,
    TranscriptReader,
    read_transcript,
)
from sandrun.report.terminal import (
    coloured,
    defusing,
    one_line,
    put_styled,
    put_text,
    with_guesses_masked,
    without_controls,
)
from sandrun.report.words import (
    Rows,
    cli_rows,
    describe_cause,
    describe_ending,
    describe_kind,
    describe_usage,
    given_rows,
    labelled,
    readable_message,
)
from sandrun.text import as_text

_TAIL_LINES = 20
_TAIL_BYTES = 4096
_LONGEST_TAIL_LINE = 240
_MOST_ROWS = 40
_RESULT_LINES = 3


def put_execution(state: RunState, attempt: Attempt, execution: ExecutionRecord, folder: Path) -> None:
    ended = execution.finished
    if ended:
        put_text(f"Node {execution.name}: {describe_ending(ended)} after {format_duration(ended.seconds)}")
    else:
        put_text(f"Node {execution.name}: {state.node_status(execution, attempt)}")
    diff = None
    if execution.folder:
        diff = folder / execution.folder / files.DIFF_FILE
    rows: Rows = []
    if execution.error:
        rows += _error_rows(execution.error, attempt, execution)
    if ended:
        rows += [("branch", ended.branch), ("commits", "\n".join(ended.commits or ())), ("condition", ended.condition)]
    if ended and ended.index is not None:
        rows.append(("item", as_text(ended.item)))
    given = given_rows(files.read_given(folder, execution.folder))
    rows += [(name, with_guesses_masked(text)) for name, text in given]
    rows += [
        ("agent", ended and ended.agent),
        *cli_rows(state.clis.get(execution.folder)),
        ("exit code", ended and ended.exit_code),
        ("output", ended and output_text(folder, ended.output_file or ended.output)),
        ("waited", "\n".join(dict.fromkeys(wait.message for wait in execution.waits))),
        *_run_rows(folder, execution),
        ("changed", _changed_files(ended, diff)),
    ]
    if diff and diff.exists():
        rows.append(("diff", diff))
    if not ended or ended.status != "succeeded":
        rows.append(("last seen", execution.last_seen))
    rows += _log_tails(folder, execution)
    usage = state.usage_of(execution.path, attempt)
    if usage.tokens or usage.unreported_calls:
        rows.append(("usage", describe_usage(usage)))
    elif execution.started and execution.started.agent:
        rows.append(("usage", "no tokens reported"))
    rows += [("session", execution.session_id), ("log", execution.folder and folder / execution.folder)]
    put_text(labelled(rows))


def _error_rows(error: ErrorInfo, attempt: Attempt, execution: ExecutionRecord) -> Rows:
    """Describes an error. One from a node inside this one gets a single line, as that node tells it in full."""
    rows: Rows = [("error", one_line(describe_cause(error)))]
    if error.node == execution.path:
        rows = [
            ("error", f"{error.type}: {readable_message(error)}"),
            ("kind", describe_kind(error)),
            ("reported", with_guesses_masked(error.reported or "")),
            ("hint", error.hint),
        ]
    rows.append(("failed at", f"{attempt.name_of(error.node or '')} ({error.source})"))
    rows.append(("worktree", error.worktree))
    return rows


def _run_rows(folder: Path, execution: ExecutionRecord) -> Iterator[tuple[str, object]]:
    """Yields the tool calls, and a row for each run if the execution ran its program several times."""
    runs = list(runs_of(execution))
    if not runs:
        yield "tools", _tool_calls(read_transcript(folder, execution))
    for run in runs:
        if run.agent:
            yield "call", f"{run.title}: {run.status}; {describe_usage(run.usage)}\n{folder / run.folder}"
            reader = TranscriptReader(folder / run.folder, run.agent, Path(run.folder))
            yield "tools", _tool_calls(reader.read(has_ended=True))
        else:
            yield "ran", f"{run.title}: {run.status}\n{folder / run.folder}"


def _tool_calls(transcript: Iterable[Entry]) -> str | None:
    """Lists each call with its outcome and the end of its result; of very many, the last and the first failures."""
    tally = Tally()
    waiting: dict[int, str] = {}
    last: deque[tuple[int, str, ToolResult]] = deque(maxlen=_MOST_ROWS)
    failed: list[tuple[int, str, ToolResult]] = []
    for entry in transcript:
        tally.count(entry)
        if isinstance(entry, ToolCall):
            waiting[entry.number] = f"{entry.name} {entry.text}"
        elif isinstance(entry, ToolResult):
            last.append((entry.number, waiting.pop(entry.number), entry))
            if entry.is_error and len(failed) < _MOST_ROWS:
                failed.append(last[-1])
    rows = sorted({*failed, *last}, key=itemgetter(0))
    if not rows:
        return None
    lines = [str(tally)]
    if len(rows) < tally.calls:
        lines[0] += f"; {len(rows)} are listed here, and all in `sandrun logs`"
    for number, call, result in rows:
        lines.append(f"{number:>2}. {one_line(with_guesses_masked(call))}")
        lines.append(f"    {_describe_result(result)}")
    return "\n".join(lines)


def _describe_result(result: ToolResult) -> str:
    lines = with_guesses_masked(result.text).split("\n")
    end = one_line(" ".join(lines[-_RESULT_LINES:]))
    if end:
        return f"{result.outcome}: {end}"
    return result.outcome


def _changed_files(ended: NodeFinished | None, diff: Path | None) -> str:
    """Lists the changed files with their counts of lines. An `ask` node changes none, so it has those of its diff."""
    marks: dict[str, str] = {}
    if ended:
        for change in ended.changes:
            marks[change.path] = _change_mark(is_new=change.before is None, is_deleted=change.after is None)
    if diff:
        for each in read_file_diffs(diff):
            if each.path not in marks:
                marks[each.path] = _change_mark(is_new="added" in each.notes, is_deleted="deleted" in each.notes)
            if each.added or each.removed:
                marks[each.path] += f"  +{each.added:,} -{each.removed:,}"
    lines = [one_line(path, 1000) + mark for path, mark in marks.items()]
    if len(lines) > _MOST_ROWS:
        lines[_MOST_ROWS:] = [f"and {len(lines) - _MOST_ROWS:,} more"]
    return "\n".join(lines)


def _change_mark(is_new: bool, is_deleted: bool) -> str:
    if is_new:
        return " (new)"
    if is_deleted:
        return " (deleted)"
    return ""


def _log_tails(folder: Path, execution: ExecutionRecord) -> Iterator[tuple[str, str]]:
    """Yields the end of each log, unless the output or the error has told it already."""
    if not execution.folder:
        return
    ended = execution.finished
    in_error = ""
    if execution.error:
        in_error = execution.error.detail or ""
    for stream in files.LOG_STREAMS:
        if stream == "stdout" and ended and ended.status == "succeeded":
            continue
        with suppress(FileNotFoundError):
            file = f"{execution.folder}/{stream}.log"
            log = Stored(file, (folder / file).stat().st_size)
            tail = files.last_lines(folder, log, _TAIL_LINES, _TAIL_BYTES)
            if tail not in in_error:
                lines = with_guesses_masked(tail).split("\n")
                yield stream, "\n".join(map(_cut_if_long, lines))


def _cut_if_long(line: str) -> str:
    if len(line) > _LONGEST_TAIL_LINE:
        return one_line(line, _LONGEST_TAIL_LINE)
    return line


def output_text(folder: Path, output: Any) -> str | None:
    if isinstance(output, Stored):
        return files.two_ends(folder, output)
    if output is None or isinstance(output, str):
        return output
    return json.dumps(output, indent=2, ensure_ascii=False)


class Run(NamedTuple):
    """One of the several times that an execution ran its program: an agent of a list, or a run of a check."""

    folder: str
    agent: str | None
    title: str
    status: str
    usage: Usage
    """This is the call's own usage, without that of the agents before it."""


def runs_of(execution: ExecutionRecord) -> Iterator[Run]:
    """Yields each time that the execution ran its program, or nothing if it did so only once."""
    if len(execution.starts) < 2:
        return
    used = Usage()
    for number, start in enumerate(execution.starts):
        started = start.started
        so_far = start.usage_so_far or used
        if number == 0:
            title = started.agent or "The first time"
        elif started.agent:
            title = f"{started.agent}, which took over"
        else:
            title = f"Again, as {started.rerun_reason or 'its check ran again'}"
        if start.finished:
            status = start.finished.status
        elif started.agent and (execution.finished or start is not execution.starts[-1]):
            status = "failed"  # Only a failure hands over to the next agent.
        else:
            status = "pending"
        yield Run(str(started.folder), started.agent, title, status, _used_since(used, so_far))
        used = so_far


def _used_since(before: Usage, now: Usage) -> Usage:
    usd = round(now.known_usd - before.known_usd, 9)
    return Usage(
        input_tokens=now.input_tokens - before.input_tokens,
        output_tokens=now.output_tokens - before.output_tokens,
        usd=usd if usd or now.usd is not None else None,
        at_least=now.at_least,
        notional_usd=now.notional_usd - before.notional_usd,
        unreported_calls=now.unreported_calls - before.unreported_calls,
    )


_COUNTS = re.compile(r"(?m)^# (\d+) added, (\d+) removed\.\n")


class FileDiff(NamedTuple):
    """One file's part of a `changes.diff`, with the number of lines that it has gained and lost."""

    path: str
    notes: list[str]
    """These say that the file is added or deleted, and why its lines are not there."""
    added: int
    removed: int
    hunks: bytes


def read_file_diffs(file: Path) -> list[FileDiff]:
    try:
        data = file.read_bytes()
    except FileNotFoundError:
        return []
    _, *sections = (b"\n" + data).split(b"\ndiff --git ")
    return [_parse_file_diff(section) for section in sections]


def _parse_file_diff(section: bytes) -> FileDiff:
    start, mark, rest = section.partition(b"\n@@")
    hunks = mark + rest
    heading = start.decode(errors="replace")
    added = hunks.count(b"\n+")
    removed = hunks.count(b"\n-")
    counts = _COUNTS.search(heading)  # A file whose lines are left out has its counts in the heading.
    if counts:
        added, removed = map(int, counts.groups())
    names, *lines = _COUNTS.sub("", heading).split("\n")
    notes = [line.removeprefix("# ") for line in lines if line.startswith("# ")]
    if "--- /dev/null" in lines:
        notes.insert(0, "added")
    if "+++ /dev/null" in lines:
        notes.insert(0, "deleted")
    path = names[: len(names) // 2].strip('"').removeprefix("a/")
    return FileDiff(path, notes, added, removed, hunks.strip(b"\n"))


_STDOUT = 1
_HANG = " " * 11
"""Only labels start at the margin, so no text of an agent's can pass for a tool's result."""
_LINE_START = re.compile(r"\n(?=[^\n])")


def put_logs(pieces: Iterable[LogPiece]) -> None:
    put_styled(defusing(_with_headings(pieces)))


def _with_headings(pieces: Iterable[LogPiece]) -> Iterator[str]:
    source = None
    is_mid_line = False
    for piece in pieces:
        if (piece.name, piece.stream) != source:
            source = piece.name, piece.stream
            if is_mid_line:
                yield "\n"
            yield f"==> {piece.name} {piece.stream} <==\n"
            is_mid_line = False
        if isinstance(piece.content, str):
            text = without_controls(piece.content)
        else:
            text = _format_entry(piece.content, is_mid_line)
        if text:
            yield text
            is_mid_line = not text.endswith("\n")
    if is_mid_line:
        yield "\n"


def _format_entry(entry: Entry | Tally, is_mid_line: bool) -> str:
    if isinstance(entry, Message) and entry.continues:
        text = _hanging(entry.text)
        if is_mid_line or not text or text.startswith("\n"):
            return text
        return _HANG + text
    label, text, is_error = _parts_of(entry)
    text = _hanging(text)
    may_go_on = isinstance(entry, Message) and not entry.is_whole
    if not (may_go_on or text.endswith("\n")):
        text += "\n"
    first, newline, rest = text.partition("\n")
    first = f"{label.ljust(len(_HANG) - 1)} {first}"
    if is_error:
        first = coloured(first, "red", _STDOUT)
    if is_mid_line:
        first = f"\n{first}"
    return first + newline + rest


def _parts_of(entry: Entry | Tally) -> tuple[str, str, bool]:
    """Returns an entry's label, its text, and whether it tells of a failure."""
    match entry:
        case Prompt():
            return "prompt", entry.text, False
        case Message():
            return "agent", entry.text, False
        case ToolCall():
            return f"tool {entry.number}", f"{entry.name} {entry.text}".rstrip(), False
        case ToolResult():
            return f"result {entry.number}", f"{entry.outcome}\n{entry.text}", entry.is_error
        case Note():
            label = "error" if entry.is_error else "note"
            return label, entry.text, entry.is_error
        case Tally():
            return "in all", str(entry), entry.failed > 0


def _hanging(text: str) -> str:
    """Masks the text, and indents the lines after its first so that they clear the column of labels."""
    return _LINE_START.sub(f"\n{_HANG}", with_guesses_masked(text))
