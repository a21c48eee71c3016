"""What each node, item and round did in one attempt: what it was given, printed and changed."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandrun.errors import ErrorInfo
from sandrun.events import CliIdentified, Stored
from sandrun.records import files
from sandrun.records.state import Attempt, ExecutionRecord, RunState
from sandrun.records.transcripts import TranscriptReader
from sandrun.report.html.diffs import changes_html
from sandrun.report.html.markup import Texts, folding, tag, titled
from sandrun.report.html.transcript import TranscriptHtml
from sandrun.report.show_node import given_rows
from sandrun.report.words import cli_rows, describe_kind, describe_usage
from sandrun.text import as_text

_ROOM_FOR_FAILURES, _ROOM_FOR_THE_REST = 4_000_000, 8_000_000
_LEAST_ROOM, _MOST_ROOM = 1600, 400_000
_LONGEST_OUTPUT = 60_000
"""All in characters."""


@dataclass(eq=False)
class Work:
    """An execution that really ran, and was not reused or skipped."""

    attempt: Attempt
    record: ExecutionRecord
    status: str
    anchor: str
    log: Path | None
    cli: CliIdentified | None = None
    room: int = _LEAST_ROOM
    tool_calls: int = 0
    failed_tool_calls: int = 0
    """Both are known once its transcript is read."""

    @property
    def changed_files(self) -> set[str]:
        return {change.path for change in (self.record.finished.changes)} if self.record.finished else set()


def status_class(status: str, record: ExecutionRecord | None) -> str:
    return "handled" if record and record.finished and record.finished.handled else status


def all_work(state: RunState, folder: Path) -> list[Work]:
    """Oldest first. They share the page's room, and those that went wrong have a part of it to themselves."""
    found: list[Work] = []
    by_room: dict[int, list[Work]] = defaultdict(list)
    for attempt in state.attempts:
        has_crashed = state.status_of(attempt) == "crashed"
        for record in attempt.executions.values():
            if attempt.seconds_in(record) is None:
                continue
            status = "crashed" if has_crashed and not record.finished else state.node_status(record, attempt)
            own = record.folder or (record.started and record.started.folder)
            work = Work(attempt, record, status_class(status, record), f"w{len(found)}", folder / own if own else None)
            work.cli = state.clis.get(record.folder)
            found.append(work)
            if own:
                by_room[_ROOM_FOR_FAILURES if status in ("failed", "crashed") else _ROOM_FOR_THE_REST].append(work)
    for room, sharers in by_room.items():
        for work in sharers:
            work.room = max(_LEAST_ROOM, min(room // len(sharers), _MOST_ROOM))
    return found


class WorkHtml:
    def __init__(self, texts: Texts, folder: Path) -> None:
        self._texts, self._folder, self._journal = texts, folder, folder / "events.jsonl"

    def of(self, work: Work) -> str:
        record, ended, log = work.record, work.record.finished, work.log
        given = files.read_given(log, ".") if log else {}
        rows = dict(given_rows({name: value for name, value in given.items() if name not in files.GIVEN_TEXTS}))
        parts, printed = [self._own_error(work), self._question(work)], ""
        if log:
            little, much = min(work.room // 8, _LONGEST_OUTPUT), min(work.room // 2, _LONGEST_OUTPUT)
            is_agent = record.kind == "agent"
            if not is_agent:
                parts.append(self._text("Command", rows.pop("command", ""), little, log / files.GIVEN_FILE))
            for name in filter(given.__contains__, files.GIVEN_TEXTS):
                parts.append(self._text(name.capitalize(), as_text(given[name]), little, log / f"{name}.txt"))
            printed = self._transcript(work, log, given) if is_agent else self._stream(log, "stdout", much)
            parts += [printed, self._stream(log, "stderr", little if work.status == "succeeded" else much)]
            changes = changes_html(self._texts, log / files.DIFF_FILE, ended, work.room // 2)
            parts.append(titled("Changes", tag("div", "stack", changes)))
        if ended and not printed and (output := self.output(ended.output_file or ended.output, work.room // 2)):
            parts.append(folding("more", "Output", output, is_open=record.kind in ("value", "http")))
        facts = self._texts.facts([*self._facts(work), *rows.items()], log or self._journal, work.room // 8)
        return "".join(parts) + (facts and folding("more", "Details", facts))

    def _own_error(self, work: Work) -> str:
        """A command's error quotes its output, which follows in any case."""
        error = work.record.finished.error if work.record.finished else None
        if not error or error.node not in (work.record.path, None):
            return ""
        is_quoting = error.detail_source in files.LOG_STREAMS and work.record.kind == "run"
        return self.error(error, work.room // 8, with_detail=not is_quoting)

    def error(self, error: ErrorInfo, most: int, with_detail: bool = True) -> str:
        texts, most = self._texts, min(most, 8000)
        headline = error.message.removesuffix(f":\n{error.detail}")
        rows = [("reported", error.reported), ("kind", describe_kind(error)), ("hint", error.hint)]
        return (
            f"<p><b>{texts.line(error.type)}</b> {texts.excerpt(headline, most, self._journal)}</p>"
            + tag("pre", "", texts.excerpt((error.detail or "") * with_detail, most, self._journal))
            + texts.facts(rows, self._journal, most)
        )

    def output(self, value: Any, most: int) -> str:
        if isinstance(value, Stored):
            return tag("pre", "", self._texts.file(self._folder / value.file, most))
        if value is None:
            return ""
        text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
        return tag("pre", "", self._texts.excerpt(text, most, self._journal))

    def _text(self, title: str, text: str, most: int, whole: Path) -> str:
        return titled(title, tag("pre", "", self._texts.excerpt(text, most, whole)))

    def _stream(self, log: Path, name: str, most: int) -> str:
        return titled(name, tag("pre", "", self._texts.file(log / f"{name}.log", most)))

    def _transcript(self, work: Work, log: Path, given: dict[str, Any]) -> str:
        transcript = TranscriptHtml(self._texts, log / "stdout.log", work.room // 2)
        # Nothing is shortened before it is masked, as a cut may go through a secret.
        html = transcript.of(TranscriptReader(log, _agent(work.record), None).read(has_ended=True, given=given))
        work.tool_calls, work.failed_tool_calls = transcript.tool_calls, transcript.failed_tool_calls
        return titled("Transcript", html)

    def _question(self, work: Work) -> str:
        if not (question := work.attempt.questions.get(work.record.path)):
            return ""
        answer = work.attempt.answers.get(question.id)
        rows = [("choices", ", ".join(question.choices)), ("answer", answer and answer.choice)]
        rows.append(("message", answer and answer.message))
        return self._text("Question", question.text, work.room, self._journal) + self._texts.facts(rows, self._journal)

    def _facts(self, work: Work) -> list[tuple[str, object]]:
        record, ended, call = work.record, work.record.finished, work.attempt.usage.get(work.record.path)
        return [
            ("attempt", work.log and work.attempt.started.attempt),
            ("ran again", record.started and record.started.rerun_reason),
            ("handled by", ended and ended.strategy),
            ("item", as_text(ended.item) if ended and ended.role == "item" else None),
            ("agent", _agent(record)),
            *cli_rows(work.cli),
            ("usage", call and describe_usage(call.usage)),
            ("session", record.session_id),
            ("exit code", ended and ended.exit_code),
            ("branch", ended and ended.branch),
            ("commits", ended and "\n".join(ended.commits or ())),
            ("log", work.log),
        ]


def _agent(record: ExecutionRecord) -> str | None:
    return (record.finished and record.finished.agent) or (record.started and record.started.agent) or None
