"""What one call's stream adds up to so far. It keeps the last message, not the stream."""

from collections.abc import Sequence

from sandrun.errors import Fault
from sandrun.events import Usage
from sandrun.providers import stream
from sandrun.providers.completion import WINDOW, ends_with_signal, why_not_counted


class Transcript:
    def __init__(self, prompt: str, signals: Sequence[str], session_so_far: Usage) -> None:
        self._prompt, self._signals = prompt[-WINDOW:], signals
        self._session_before = session_so_far
        self.session_id: str | None = None
        self.error: stream.Failed | None = None
        self.retry: stream.Retrying | None = None
        """The last notice of a retry, until the CLI makes progress."""
        self._diagnosis: Fault | None = None
        self.tool_calls = 0
        self.has_final_event = False
        self.gave_signal = False
        self._went_on_after_signal = False
        self.own_limit: stream.OverBudget | None = None
        self.pending: tuple[str, ...] = ()
        self._message: list[str] = []
        self._message_end = ""
        self._message_is_open = False
        self._streamed = self._extra = Usage()
        self.session_total = session_so_far
        """The last running total that the CLI gave. It stays empty for a CLI that counts each call alone."""

    @property
    def answer(self) -> str:
        return "".join(self._message)

    @property
    def is_finished(self) -> bool:
        return (self.has_final_event and not self.pending) or self.gave_signal

    @property
    def fault(self) -> Fault | None:
        """The kind of its present failure. An error in unknown words is not taken for the retries before it."""
        latest = self.error if self.error and (self.error.message or self.error.fault) else self.retry
        return self._diagnosis or (latest.fault if latest else None)

    @property
    def missed_signal(self) -> str | None:
        """Why a completion signal that it gave does not count."""
        if self.gave_signal:
            return None
        reason = why_not_counted(self.answer or self._message_end, self._signals, self._prompt)
        return reason or ("the agent went on working after it" if self._went_on_after_signal else None)

    def take(self, event: stream.StreamEvent) -> None:
        match event:
            case stream.SessionId():
                self.session_id = event.id
            case stream.Fragment(is_message=True):
                self._note_progress()
                self._say(event.text, continues=self._message_is_open)
                self._message_is_open = True
            case stream.Message():
                self._note_progress()
                if event.continues or event.text.strip():
                    self._say(event.text, event.continues)
            case stream.ToolCall():
                self._note_progress()
                self.tool_calls += 1
                self.gave_signal = self._message_is_open = False
            case stream.Retrying():
                self.retry = event
                self._message_is_open = False
            case stream.Failed():
                # A final event often says only that it failed, after an earlier one said why.
                self.error = event if event.message or event.fault or not self.error else self.error
            case stream.Diagnosis():
                self._diagnosis = event.fault
            case stream.OverBudget():
                self.own_limit = event
            case stream.Recovered():
                self.error = self.retry = self._diagnosis = None
            case stream.Working():
                self.has_final_event = self.gave_signal = False
            case stream.Pending():
                self.pending = event.tasks
            case stream.Finished():
                self.has_final_event = True
                if event.answer and event.answer.strip():
                    self._say(event.answer)
            case stream.Spent(is_extra=True):
                self._extra += event.usage
            case stream.Spent():
                self._streamed += event.usage
            case stream.SessionTotal():
                if event.usage.tokens or not (self._streamed.tokens or self.session_total.tokens):
                    self.session_total, self._streamed = event.usage, Usage(at_least=self._streamed.at_least)

    def take_plain_text(self, text: str) -> None:
        """For a CLI whose stdout is its answer: the log keeps that, and only its end is needed here."""
        self._note_message_end(self._message_end + text)

    def _note_progress(self) -> None:
        self.error = self.retry = self._diagnosis = None
        self.has_final_event = False

    def _say(self, text: str, continues: bool = False) -> None:
        if not continues:
            self._message, self._message_end = [], ""
        self._message.append(text)
        self._note_message_end(self._message_end + text)

    def _note_message_end(self, text: str) -> None:
        self._message_end = text[-WINDOW - 1 :]
        self.gave_signal = ends_with_signal(self._message_end, self._signals, self._prompt)
        self._went_on_after_signal |= self.gave_signal

    @property
    def has_reported_usage(self) -> bool:
        """A session's total counts even if it has not grown."""
        has_total = self.session_total is not self._session_before and self.session_total.tokens > 0
        return has_total or bool(self.usage.tokens or self.usage.usd)

    @property
    def usage(self) -> Usage:
        """What this call has used: the session's total less its earlier calls, plus what came after that total."""
        total, before = self.session_total, self._session_before
        if total.tokens < before.tokens:
            return total + self._streamed + self._extra  # The CLI began its count anew.
        own = Usage(
            total.input_tokens - before.input_tokens,
            total.output_tokens - before.output_tokens,
            None if total.usd is None or total is before else round(max(0, total.usd - (before.usd or 0)), 9),
            total.cached_tokens - before.cached_tokens,
            total.at_least and total is not before,
        )
        return own + self._streamed + self._extra
