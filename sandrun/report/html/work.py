"""What each node, item and round did in one attempt: what it was given, printed and changed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandrun.errors import ErrorInfo
from sandrun.event_values import Stored
from sandrun.events import CliIdentified
from sandrun.records import files
from sandrun.records.attempts import Attempt, ExecutionRecord
from sandrun.records.state import RunState, WorktreeRecord
from sandrun.records.transcripts import TranscriptReader
from sandrun.report.html.markup import Texts, TranscriptHtml, changes_html, folding, sign, tag, titled
from sandrun.report.show_node import Run, output_text, runs_of
from sandrun.report.words import cli_rows, describe_kind, describe_usage, given_rows, worktree_rows
from sandrun.text import as_text, plural

# These are all in characters.
_ROOM_FOR_FAILURES = 4_000_000
_ROOM_FOR_THE_REST = 8_000_000
_LEAST_ROOM = 1600
_MOST_ROOM = 400_000
_LONGEST_OUTPUT = 60_000


@dataclass(eq=False, repr=False)
class Work:
    """An execution that really ran, and was not reused or skipped."""

    attempt: Attempt
    record: ExecutionRecord
    status: str
    anchor: str
    seconds: float
    cli: CliIdentified | None
    log: Path | None = None
    room: int = _LEAST_ROOM
    """How many characters of the page it may take."""
    tool_calls: int = 0
    failed_tool_calls: int = 0
    """Both are known once its transcript is read."""

    @property
    def changed_files(self) -> set[str]:
        if self.record.finished is None:
            return set()
        return {change.path for change in self.record.finished.changes}


def status_class(status: str, record: ExecutionRecord | None) -> str:
    """Returns the CSS class for a status. A failure that was handled has its own."""
    if record and record.finished and record.finished.handled:
        return "handled"
    return status


def all_work(state: RunState, folder: Path) -> list[Work]:
    """Lists the work of all attempts, oldest first, and shares the page's room out. Failures have their own part."""
    found: list[Work] = []
    troubled: list[Work] = []
    others: list[Work] = []
    for attempt in state.attempts:
        has_crashed = state.status_of(attempt) == "crashed"
        by_key = {record.key: record for record in attempt.executions.values()}
        for record in attempt.executions.values():
            seconds = attempt.seconds_in(record)
            if seconds is None:
                continue
            status = state.node_status(record, attempt)
            if has_crashed and not record.finished:
                status = "crashed"
            anchor = f"w{len(found)}"
            work = Work(attempt, record, status_class(status, record), anchor, seconds, state.clis.get(record.folder))
            found.append(work)
            log_folder = record.folder or (record.started and record.started.folder)
            if not log_folder:
                continue
            work.log = folder / log_folder
            if status in ("failed", "crashed", "waiting") or _is_in_failed_item(record, by_key):
                troubled.append(work)
            else:
                others.append(work)
    _share_room(_ROOM_FOR_FAILURES, troubled)
    _share_room(_ROOM_FOR_THE_REST, others)
    return found


def _share_room(room: int, works: list[Work]) -> None:
    for work in works:
        work.room = max(_LEAST_ROOM, min(room // len(works), _MOST_ROOM))


def _is_in_failed_item(record: ExecutionRecord, by_key: dict[str, ExecutionRecord]) -> bool:
    """Tells whether the item around the execution failed. An agent that succeeded may still be the cause."""
    around: ExecutionRecord | None = record
    while around and around.finished:
        if around.finished.role == "item":
            return around.finished.status == "failed"
        around = by_key.get(around.parent or "")
    return False


class WorkHtml:
    """Makes the HTML that shows one `Work`. A `most` is the number of characters that a part may take."""

    def __init__(self, texts: Texts, state: RunState, folder: Path) -> None:
        self._texts = texts
        self._folder = folder
        self._journal = folder / "events.jsonl"
        self._state = state

    def of(self, work: Work) -> str:
        record = work.record
        log = work.log
        given = {}
        if log:
            given = files.read_given(log, ".")
        parts = [self._own_error(work), self._question(work), self._what_to_know(work)]
        runs = list(runs_of(record))
        printed = ""
        if runs:
            printed = "".join(self._one_of_several(work, run) for run in runs)
            parts.append(printed)
        elif log:
            printed = self._printed(work, log, _agent(record), given)
            parts += [self._given(work, log, given), printed, self._stderr(work, log)]
        title = "Changes"
        if runs and runs[0].agent:
            title += ", by all its agents"
        parts.append(titled(title, self.changes(work)))
        if not printed:
            parts.append(self._folded_output(work))
        parts.append(self._details(work, given))
        return "".join(parts)

    def _folded_output(self, work: Work) -> str:
        ended = work.record.finished
        if ended is None:
            return ""
        output = self.output(ended.output_file or ended.output, work.room // 2)
        if not output:
            return ""
        return folding("more", "Output", output, is_open=work.record.kind in ("value", "http"))

    def _details(self, work: Work, given: dict[str, Any]) -> str:
        shown_above = set(files.GIVEN_TEXTS)
        if work.record.kind != "agent":
            shown_above |= {"argv", "command"}
        rest = {name: value for name, value in given.items() if name not in shown_above}
        rows = [*self._facts(work), *given_rows(rest)]
        facts = self._texts.facts(rows, work.log or self._journal, work.room // 8)
        if not facts:
            return ""
        return folding("more", "Details", facts)

    def changes(self, work: Work) -> str:
        if work.log is None:
            return ""
        return changes_html(self._texts, work.log / files.DIFF_FILE, work.record.finished, work.room // 2)

    def _one_of_several(self, work: Work, run: Run) -> str:
        """Shows one run of an execution that ran its program several times."""
        log = self._folder / run.folder
        given = files.read_given(log, ".")
        usage = describe_usage(run.usage) if run.agent else run.status
        summary = f'{sign(run.status)}<b>{self._texts.line(run.title)}</b><span class="brief">{usage}</span>'
        parts = [self._given(work, log, given), self._printed(work, log, run.agent, given), self._stderr(work, log)]
        return folding("earlier", summary, tag("div", "stack", *parts), is_open=True)

    def _given(self, work: Work, log: Path, given: dict[str, Any]) -> str:
        parts = []
        most = min(work.room // 8, _LONGEST_OUTPUT)
        if work.record.kind != "agent":
            command = dict(given_rows(given)).get("command", "")
            parts.append(self._text("Command", command, most, log / files.GIVEN_FILE))
        for name in files.GIVEN_TEXTS:
            if name in given:
                parts.append(self._text(name.capitalize(), as_text(given[name]), most, log / f"{name}.txt"))
        return "".join(parts)

    def _printed(self, work: Work, log: Path, agent: str | None, given: dict[str, Any]) -> str:
        if work.record.kind == "agent":
            return self._transcript(work, log, agent, given)
        return self._stream(log, "stdout", work.room // 2)

    def _stderr(self, work: Work, log: Path) -> str:
        if work.status == "succeeded":
            return self._stream(log, "stderr", work.room // 8)
        return self._stream(log, "stderr", work.room // 2)

    def _what_to_know(self, work: Work) -> str:
        """Lists what the node waited for, which tests it changed, and where its worktree's work has gone."""
        record = work.record
        ended = record.finished
        weakened = self._state.weakened_tests.get(ended.key if ended else record.key)
        rows = [
            ("waited", "\n".join(dict.fromkeys(wait.message for wait in record.waits))),
            ("changed tests", weakened and "\n".join(weakened.files)),
            *worktree_rows(self._worktrees_of(record)),
            ("commits", ended and "\n".join(ended.commits or ())),
        ]
        return self._texts.facts(rows, self._journal)

    def landing(self, execution: ExecutionRecord | None) -> str:
        """Says in a few words where a worktree's commits are. It is empty for a node without one."""
        for record in self._worktrees_of(execution):
            if record.finished and record.commits:
                commits = plural(len(record.commits), "commit")
                if record.is_merged:
                    return f"{commits} landed on {record.worktree.target}"
                return f"{commits} on {record.worktree.branch}"
        return ""

    def _worktrees_of(self, execution: ExecutionRecord | None) -> list[WorktreeRecord]:
        if not (execution and execution.finished and execution.finished.kind == "worktree"):
            return []
        worktrees = self._state.worktrees
        folders = worktrees.folders_by_key.get(execution.finished.key, ())
        return [worktrees.by_folder[folder] for folder in sorted(folders)]

    def _own_error(self, work: Work) -> str:
        """Shows an error that arose in this execution, but not the output that it quotes, which follows anyway."""
        error = work.record.error
        if not error or error.node not in (work.record.path, None):
            return ""
        is_quoting = error.detail_source in files.LOG_STREAMS and work.record.kind == "run"
        return self.error(error, work.room // 8, with_detail=not is_quoting)

    def error(self, error: ErrorInfo, most: int, with_detail: bool = True) -> str:
        texts = self._texts
        most = min(most, 8000)
        detail = ""
        if with_detail and error.detail:
            detail = error.detail
        headline = error.message.removesuffix(f":\n{error.detail}")
        rows = [("reported", error.reported), ("kind", describe_kind(error)), ("hint", error.hint)]
        return (
            f"<p><b>{texts.line(error.type)}</b> {texts.excerpt(headline, most, self._journal)}</p>"
            + tag("pre", "", texts.excerpt(detail, most, self._journal))
            + texts.facts(rows, self._journal, most)
        )

    def output(self, value: Any, most: int) -> str:
        if isinstance(value, Stored):
            return tag("pre", "", self._texts.file(self._folder / value.file, most))
        text = output_text(self._folder, value)
        return tag("pre", "", self._texts.excerpt(text or "", most, self._journal))

    def _text(self, title: str, text: str, most: int, whole: Path) -> str:
        return titled(title, tag("pre", "", self._texts.excerpt(text, most, whole)))

    def _stream(self, log: Path, name: str, most: int) -> str:
        return titled(name, tag("pre", "", self._texts.file(log / f"{name}.log", min(most, _LONGEST_OUTPUT))))

    def _transcript(self, work: Work, log: Path, agent: str | None, given: dict[str, Any]) -> str:
        transcript = TranscriptHtml(self._texts, log / "stdout.log", work.room // 2)
        # Nothing is shortened before it is masked, as a cut may go through a secret.
        html = transcript.of(TranscriptReader(log, agent, None).read(has_ended=True, given=given))
        work.tool_calls += transcript.tool_calls
        work.failed_tool_calls += transcript.failed_tool_calls
        return titled("Transcript", html)

    def _question(self, work: Work) -> str:
        question = work.attempt.questions.get(work.record.path)
        if question is None:
            return ""
        answer = work.attempt.answers.get(question.id)
        rows = [("choices", ", ".join(question.choices))]
        if answer:
            rows += [("answer", answer.choice), ("message", answer.message)]
        return self._text("Question", question.text, work.room, self._journal) + self._texts.facts(rows, self._journal)

    def _facts(self, work: Work) -> list[tuple[str, object]]:
        record = work.record
        ended = record.finished
        call = work.attempt.usage.get(record.path)
        item = None
        if ended and ended.role == "item":
            item = as_text(ended.item)
        return [
            ("attempt", work.log and work.attempt.number),
            ("ran again", record.started and record.started.rerun_reason),
            ("handled by", ended and ended.strategy),
            ("item", item),
            ("agent", _agent(record)),
            *cli_rows(work.cli),
            ("usage", call and describe_usage(call.usage)),
            ("session", record.session_id),
            ("exit code", ended and ended.exit_code),
            ("log", work.log),
        ]


def _agent(record: ExecutionRecord) -> str | None:
    for event in (record.finished, record.started):
        if event and event.agent:
            return event.agent
    return None
