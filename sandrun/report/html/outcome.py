"""The top of the page: which items need a person and which have landed, and then how the run ended, and why."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sandrun.errors import ErrorInfo
from sandrun.event_values import Usage
from sandrun.execution_id import without_worktrees
from sandrun.records.attempts import ROWS_IN_A_SUMMARY, Attempt, ExecutionRecord
from sandrun.records.state import RunState
from sandrun.report.html.markup import Texts, folding, section, sign, tag, titled
from sandrun.report.html.work import Work, WorkHtml
from sandrun.report.questions import questions_json
from sandrun.report.tables import describe_passed_over, describe_work, items_json
from sandrun.report.words import change_rows, describe_cause, describe_cost, describe_tally, resume_command, why_force
from sandrun.text import plural, some

_LONGEST_TEXT = 20_000
_LONGEST_LOG = 1500
_MOST_LISTED = 200


class OutcomeHtml:
    def __init__(self, texts: Texts, bodies: WorkHtml, state: RunState, works: Sequence[Work], folder: Path) -> None:
        self._texts = texts
        self._bodies = bodies
        self._state = state
        self._journal = folder / "events.jsonl"
        self._latest = {work.record.path: work for work in works if work.attempt is state.attempts[-1]}
        self._anchors = {work.record.key: work.anchor for work in works}
        """The anchor of each execution's latest work, by key. So a reused node links to the attempt that ran it."""
        self._by_key = {work.record.key: work for work in self._latest.values()}

    def card(self) -> str:
        classes = f"card stack outcome {self._state.status}"
        attempt = self._state.last_attempt
        if attempt is None:
            return tag("div", classes, "<h2>No attempt has begun</h2>")
        return tag("div", classes, *self._parts(attempt))

    def _parts(self, attempt: Attempt) -> Iterator[str]:
        state = self._state
        ended = attempt.finished
        error = attempt.error
        if error:
            yield from self._failure(error)
        elif state.status == "succeeded":
            yield "<h2>The run succeeded</h2>"
        elif state.status == "interrupted" and ended and ended.signal:
            yield f"<h2>Interrupted by {self._texts.line(ended.signal)}</h2>"
        elif state.status == "interrupted":
            yield "<h2>Interrupted</h2>"
        elif state.status == "running":
            yield "<h2>Still running</h2>"
        elif state.status == "crashed":
            yield "<h2>The runner died before the run had ended</h2>"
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
        heading = self._state.status.capitalize()
        if error.node:
            heading += f" at {self._link(error.node)}"
        yield f"<h2>{heading}</h2>"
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
            path = question["node"]
            if question["choice"]:
                heading = f"<h2>{self._link(path)} is answered</h2>"
                answer = ("answered", question["choice"])
            else:
                heading = f"<h2>{self._link(path)} waits for an answer</h2>"
                answer = ("answer", "\n".join(question["commands"].values()))
            text = tag("pre", "", self._texts.excerpt(question["question"], _LONGEST_TEXT, self._journal))
            changes = titled("What has changed", self._bodies.changes(self._latest[path]))
            if changes and number >= ROWS_IN_A_SUMMARY:
                changes = folding("more", self._texts.line(question["changes"]), changes)
            yield heading + text + changes + self._texts.facts([answer], self._journal)
        if not all(question["choice"] for question in questions):
            yield '<p class="dim">To give a message with an answer, add <code>-m TEXT</code>.</p>'

    def _other_trouble(self, attempt: Attempt, told: ErrorInfo | None) -> Iterator[str]:
        """Lists the other nodes that went wrong themselves, but not the groups and loops around them."""
        around = {work.record.parent for work in self._latest.values()}
        failed: list[tuple[ExecutionRecord, str]] = []
        handled: list[tuple[ExecutionRecord, str]] = []
        unfinished: list[tuple[ExecutionRecord, str]] = []
        for path, record in attempt.executions.items():
            ended = record.finished
            work = self._latest.get(path)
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
        """Tells whether a failure only ended a round of a `repeat`, which is how a loop works and is no trouble."""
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
        rest = lines[ROWS_IN_A_SUMMARY:]
        if rest:
            lines[ROWS_IN_A_SUMMARY:] = [folding("more", f"{len(rows) - ROWS_IN_A_SUMMARY:,} more", *rest)]
        return titled(title, *lines)


_MOST_OPEN_ROWS = 12
_MOST_ROWS = 200
_SIGNS = {
    "parked": "failed",
    "failed": "failed",
    "waiting": "waiting",
    "failed but handled": "handled",
    "cancelled": "cancelled",
    "running": "running",
    "open": "interrupted",
    "held": "pending",
    "done": "succeeded",
    "succeeded": "succeeded",
    "skipped": "skipped",
}
"""The sign for each state of an item, in the order of the table."""
_FOR_A_PERSON = ("parked", "failed", "waiting")


class ItemsHtml:
    def __init__(self, texts: Texts, state: RunState, works: Sequence[Work]) -> None:
        self._texts = texts
        self._state = state
        self._attempt = state.attempts[-1]
        anchors = {work.record.key: work.anchor for work in works}
        self._anchors = {
            row.path: anchors.get(without_worktrees(key)) for key, row in self._attempt.items.by_key.items()
        }
        self._changed_tests: dict[str, list[str]] = defaultdict(list)
        for weakened in state.weakened_tests.values():
            for row in self._attempt.items.around_path(weakened.path):
                self._changed_tests[row.path] += weakened.files

    def section(self) -> str:
        items = sorted(items_json(self._state, self._attempt), key=self._rank)
        notes = [tag("p", "dim", note) for note in self._notes(items)]
        if not items:
            return section("Items", *notes, classes="card stack")
        heading = f"Items: {self._tally(items)}"
        return section(heading, self._landed(items), self._table(items), *notes, classes="card stack")

    def _table(self, items: list[dict[str, Any]]) -> str:
        """Draws the rows. If all items succeeded but the run did not, all are folded, to keep the outcome in sight."""
        rows = [self._row(item) for item in items[:_MOST_ROWS]]
        if self._state.status != "succeeded" and all(map(_has_succeeded, items)):
            return folding("more", plural(len(rows), "item"), tag("div", "items", *rows))
        table = tag("div", "items", *rows[:_MOST_OPEN_ROWS])
        folded = rows[_MOST_OPEN_ROWS:]
        if folded:
            table += folding("more", plural(len(folded), "more item"), tag("div", "items", *folded))
        return table

    def _notes(self, items: list[dict[str, Any]]) -> Iterator[str]:
        created = self._state.created
        for line in describe_passed_over(self._attempt.items.passed_over):
            yield self._texts.line(line)
        if len(items) > _MOST_ROWS:
            yield f"{self._command('show', created.run_id, '--all')} lists all {len(items):,} items."
        if any(item["state"] == "parked" for item in items):
            yield f"To finish, reopen or skip a parked item: {self._command('items', created.file)}"

    def _command(self, *words: str) -> str:
        return tag("code", "", self._texts.line(shlex.join(["sandrun", *words]), 1000))

    def _landed(self, items: list[dict[str, Any]]) -> str:
        """Names the items that have landed, as their rows come last, and on a phone are below the first screen."""
        landed = [item["path"] for item in items if _state_of(item) == "landed"]
        if len(landed) in (0, len(items)):
            return ""
        names = ", ".join(landed[:_MOST_OPEN_ROWS])
        more = len(landed) - _MOST_OPEN_ROWS
        if more > 0:
            names += f" and {more:,} more"
        return tag("p", "succeeded", sign("succeeded"), "<b>Landed:</b> ", self._texts.line(names, 1000))

    def _rank(self, item: dict[str, Any]) -> tuple[int, bool, bool]:
        """Orders items by state. Within a state, those that this run worked on and those with changed tests lead."""
        path = item["path"]
        return list(_SIGNS).index(item["state"]), self._anchors[path] is None, path not in self._changed_tests

    def _tally(self, items: list[dict[str, Any]]) -> str:
        counts = Counter("for a person" if each["state"] in _FOR_A_PERSON else _state_of(each) for each in items)
        tally = ", ".join(f"{count:,} {state}" for state, count in counts.items())
        if self._changed_tests:
            tally += " " + tag("span", "alert", f"({len(self._changed_tests):,} with changed tests)")
        return tally

    def _row(self, item: dict[str, Any]) -> str:
        texts = self._texts
        status = _SIGNS[item["state"]]
        name = f"<b>{texts.line(item['path'])}</b> {texts.line(item['name'])}"
        anchor = self._anchors[item["path"]]
        if anchor:
            name = f'<a href="#{anchor}">{name}</a>'
        elif item["state"] in _FOR_A_PERSON:
            name += ' <span class="dim">(earlier run)</span>'
        note = texts.line(item["note"], 300)
        tests = sorted(set(self._changed_tests.get(item["path"], ())))
        if tests:
            alert = texts.line(f"Changed tests: {some(tests)}.")
            note = tag("span", "alert", alert, " ") + note
        cells = {
            "name": name,
            "state": sign(status) + _state_of(item),
            "note": note,
            "work": texts.line(describe_work(item["branch"], item["commit"])),
            "number": describe_cost(Usage(**item["usage"])),
        }
        html = "".join(tag("div", classes, cell) for classes, cell in cells.items())
        return tag("div", f"row {status}", html)


def _has_succeeded(item: dict[str, Any]) -> bool:
    return _SIGNS[item["state"]] == "succeeded"


def _state_of(item: dict[str, Any]) -> str:
    if item["commit"] and _has_succeeded(item):
        return "landed"
    return str(item["state"])
