"""The top of the page: how the run ended, and why."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from sandrun.errors import ErrorInfo
from sandrun.records.state import ROWS_IN_A_SUMMARY, Attempt, ExecutionRecord, RunState
from sandrun.report.html.markup import Texts, folding, tag, titled
from sandrun.report.html.work import Work, WorkHtml
from sandrun.report.questions import questions_json, resume_command, why_force
from sandrun.report.words import change_rows, describe_cause, describe_tally

_LONGEST_TEXT, _LONGEST_LOG = 20_000, 1500
_MOST_LISTED = 200


class OutcomeHtml:
    def __init__(self, texts: Texts, bodies: WorkHtml, state: RunState, works: Sequence[Work], folder: Path) -> None:
        self._texts, self._bodies, self._state, self._journal = texts, bodies, state, folder / "events.jsonl"
        self._latest = {work.record.path: work for work in works if work.attempt is state.attempts[-1]}
        self._anchors = {work.record.key: work.anchor for work in works}
        """A reused node leads to the attempt that ran it."""
        self._by_key = {work.record.key: work for work in self._latest.values()}

    def card(self) -> str:
        state = self._state
        parts = self._parts(state.attempts[-1]) if state.attempts else ["<h2>No attempt has begun</h2>"]
        return tag("div", f"card stack outcome {state.status}", *parts)

    def _parts(self, attempt: Attempt) -> Iterator[str]:
        state, ended = self._state, attempt.finished
        error = ended.error if ended else None
        if error:
            yield from self._failure(error)
        elif state.status == "succeeded":
            yield "<h2>The run succeeded</h2>"
        elif state.status == "interrupted":
            yield f"<h2>Interrupted{self._texts.line(f' by {ended.signal}') if ended and ended.signal else ''}</h2>"
        elif not ended:
            yield "<h2>Still running</h2>" if state.is_live else "<h2>The runner died before the run had ended</h2>"
        yield from self._questions(attempt)
        if ended:
            yield titled("Output", self._bodies.output(ended.output_file or ended.output, _LONGEST_TEXT))
        yield from self._other_trouble(attempt, error)
        alarming = [row for row in change_rows(state) if row[0] != "changed"]
        yield titled("To look at", self._texts.facts(alarming, self._journal))
        yield tag("p", "dim", self._texts.line(describe_tally(state, attempt), 500))
        if state.status not in ("succeeded", "running"):
            command = tag("code", "", self._texts.line(resume_command(state), 1000))
            yield tag("p", "", tag("span", "dim", "To go on: "), command)
            yield tag("p", "alert", self._texts.line(why_force(state) or "", 1000))

    def _link(self, path: str) -> str:
        record = self._state.attempts[-1].executions.get(path)
        if record is None or record.key not in self._anchors:
            return self._texts.line(path)
        return f'<a href="#{self._anchors[record.key]}">{self._texts.line(record.name)}</a>'

    def _failure(self, error: ErrorInfo) -> Iterator[str]:
        place = f" at {self._link(error.node)}" if error.node else ""
        yield f"<h2>{self._state.status.capitalize()}{place}</h2>"
        yield self._bodies.error(error, _LONGEST_TEXT)
        work = self._latest.get(error.node or "")
        # A test runner tells the cause on stdout, while the error quotes a warning on stderr.
        if work and work.log and work.record.kind == "run" and error.detail_source != "stdout":
            yield titled("stdout", tag("pre", "", self._texts.file(work.log / "stdout.log", _LONGEST_LOG)))
        rows = [
            ("last seen", work and work.record.last_seen),
            ("defined at", error.source),
            ("worktree", error.worktree),
        ]
        yield self._texts.facts(rows, self._journal)

    def _questions(self, attempt: Attempt) -> Iterator[str]:
        questions = questions_json(self._state, attempt)
        for number, question in enumerate(questions):
            path, choice = question["node"], question["choice"]
            heading = f"<h2>{self._link(path)} {'is answered' if choice else 'waits for an answer'}</h2>"
            text = tag("pre", "", self._texts.excerpt(question["question"], _LONGEST_TEXT, self._journal))
            changes = titled("What has changed", self._bodies.changes(self._latest[path]))
            if changes and number >= ROWS_IN_A_SUMMARY:
                changes = folding("more", self._texts.line(question["changes"]), changes)
            answer = ("answered", choice) if choice else ("answer", "\n".join(question["commands"].values()))
            yield heading + text + changes + self._texts.facts([answer], self._journal)
        if not all(question["choice"] for question in questions):
            yield '<p class="dim">To give a message with an answer, add <code>-m TEXT</code>.</p>'

    def _other_trouble(self, attempt: Attempt, told: ErrorInfo | None) -> Iterator[str]:
        """Of the nodes themselves, and not of the groups and loops around them."""
        around = {work.record.parent for work in self._latest.values()}
        failed: list[tuple[ExecutionRecord, str]] = []
        handled: list[tuple[ExecutionRecord, str]] = []
        unfinished: list[tuple[ExecutionRecord, str]] = []
        for path, record in attempt.executions.items():
            ended, work = record.finished, self._latest.get(path)
            if ended and ended.error and ended.is_handled_failure:
                handled.append((record, describe_cause(ended.error)))
            elif work and ended and ended.error and ended.error.node == path and work.status == "failed":
                if (told is None or told.node != path) and not self._ended_only_a_round(work):
                    failed.append((record, describe_cause(ended.error)))
            elif work and not ended and record.key not in around:
                unfinished.append((record, record.last_seen or ""))
        yield self._listed("Running now" if self._state.is_live else "Cut off", unfinished)
        yield self._listed("Also failed" if told else "Failed on the way", failed)
        yield self._listed("Failed but handled", handled)

    def _ended_only_a_round(self, work: Work) -> bool:
        """A failed check in a loop is how the loop works. If the loop runs out, that is the failure."""
        around: Work | None = work
        while around and around.record.finished and around.record.finished.status == "failed":
            if around.record.finished.handled == "repeat":
                return True
            around = self._by_key.get(around.record.parent or "")
        return False

    def _listed(self, title: str, rows: list[tuple[ExecutionRecord, str]]) -> str:
        lines = [
            f'<p>{self._link(record.path)} <span class="dim">{self._texts.line(text)}</span></p>'
            for record, text in rows[:_MOST_LISTED]
        ]
        if len(rows) > len(lines):
            lines.append(tag("p", "dim", 'The button "Only failed" below finds the rest.'))
        first, rest = lines[:ROWS_IN_A_SUMMARY], lines[ROWS_IN_A_SUMMARY:]
        return titled(title, *first, folding("more", f"{len(rows) - len(first):,} more", *rest) if rest else "")
