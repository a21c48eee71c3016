"""The top of the page: how the run ended, and why."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from sandrun.errors import ErrorInfo
from sandrun.records.state import ROWS_IN_A_SUMMARY, Attempt, RunState
from sandrun.report.html.markup import Texts, tag, titled
from sandrun.report.html.work import Work, WorkHtml
from sandrun.report.questions import questions_json, resume_command
from sandrun.report.words import describe_cause, describe_tally
from sandrun.text import plural

_LONGEST_TEXT, _LONGEST_LOG = 20_000, 1500


class OutcomeHtml:
    def __init__(self, texts: Texts, bodies: WorkHtml, state: RunState, works: Sequence[Work], folder: Path) -> None:
        self._texts, self._bodies, self._state, self._journal = texts, bodies, state, folder / "events.jsonl"
        self._latest = {work.record.path: work for work in works if work.attempt is state.attempts[-1]}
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
        yield from self._other_trouble(error)
        yield tag("p", "dim", self._texts.line(describe_tally(state, attempt), 500))
        if state.status not in ("succeeded", "running"):
            command = tag("code", "", self._texts.line(resume_command(state), 1000))
            yield tag("p", "", tag("span", "dim", "To go on: "), command)

    def _link(self, path: str) -> str:
        work = self._latest.get(path)
        return f'<a href="#{work.anchor}">{self._texts.line(work.record.name)}</a>' if work else self._texts.line(path)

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
        for question in questions[:ROWS_IN_A_SUMMARY]:
            choice = question["choice"]
            yield f"<h2>{self._link(question['node'])} {'is answered' if choice else 'waits for an answer'}</h2>"
            yield tag("pre", "", self._texts.excerpt(question["question"], _LONGEST_TEXT, self._journal))
            answer = ("answered", choice) if choice else ("answer", "\n".join(question["commands"].values()))
            yield self._texts.facts([answer], self._journal)
        if more := len(questions[ROWS_IN_A_SUMMARY:]):
            yield tag("p", "", f"And {plural(more, 'more question')}.")

    def _other_trouble(self, told: ErrorInfo | None) -> Iterator[str]:
        """Of the nodes themselves, and not of the groups and loops around them."""
        around = {work.record.parent for work in self._latest.values()}
        failed: list[tuple[Work, str]] = []
        handled: list[tuple[Work, str]] = []
        unfinished: list[tuple[Work, str]] = []
        for path, work in self._latest.items():
            ended = work.record.finished
            if ended and ended.error and ended.is_handled_failure:
                handled.append((work, describe_cause(ended.error)))
            elif ended and ended.error and ended.error.node == path and not self._was_mended(work):
                failed += [(work, describe_cause(ended.error))] * (told is None or told.node != path)
            elif not ended and work.record.key not in around:
                unfinished.append((work, work.record.last_seen or ""))
        yield self._listed("Running now" if self._state.is_live else "Cut off", unfinished)
        yield self._listed("Also failed" if told else "Failed on the way", failed)
        yield self._listed("Failed but handled", handled)

    def _was_mended(self, work: Work) -> bool:
        """A check that ended only its round is how a loop works, and so is the round."""
        ended, around = work.record.finished, self._by_key.get(work.record.parent or "")
        if work.status != "failed" or (ended and ended.handled == "repeat"):
            return True
        return around is not None and around.status == "failed" and self._was_mended(around)

    def _listed(self, title: str, rows: list[tuple[Work, str]]) -> str:
        lines = [
            f'<p>{self._link(work.record.path)} <span class="dim">{self._texts.line(text)}</span></p>'
            for work, text in rows[:ROWS_IN_A_SUMMARY]
        ]
        more = len(rows) - len(lines)
        return titled(title, *lines, tag("p", "dim", f"and {more:,} more" * bool(more)))
