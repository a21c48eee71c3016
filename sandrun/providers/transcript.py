"""What one call's stream adds up to, and from that and its exit code, whether the call has failed."""

import signal
from collections.abc import Sequence

from sandrun.errors import AgentError, DetailSource, Fault
from sandrun.event_values import Usage
from sandrun.providers import stream
from sandrun.providers.answers import WINDOW, ends_with_signal, why_not_counted
from sandrun.providers.base import StreamFormat

_NOISE_CHARACTERS = 400


class Transcript:
    """The state of a call after the events so far. It keeps the last message, not the stream."""

    def __init__(self, prompt: str, signals: Sequence[str], session_so_far: Usage) -> None:
        self._prompt = prompt[-WINDOW:]
        self._signals = signals
        self.session_id: str | None = None
        self.tool_calls = 0
        self.has_final_event = False
        self.pending: tuple[str, ...] = ()

        self.error: stream.Failed | None = None
        self.retry: stream.Retrying | None = None
        """The last notice of a retry, until the CLI makes progress."""
        self._diagnosis: Fault | None = None
        self.own_limit: stream.OverBudget | None = None

        self._message: list[str] = []
        self._message_end = ""
        self._message_is_open = False
        self.gave_signal = False
        self._ever_gave_signal = False

        self._session_before = session_so_far
        self.session_total = session_so_far
        """The last running total that the CLI gave. It stays empty for a CLI that counts each call alone."""
        self._since_total = Usage()
        self._outside_total = Usage()

    @property
    def answer(self) -> str:
        return "".join(self._message)

    @property
    def is_finished(self) -> bool:
        return (self.has_final_event and not self.pending) or self.gave_signal

    @property
    def fault(self) -> Fault | None:
        """The kind of the present failure. An unrecognised error does not inherit an earlier retry's kind."""
        if self._diagnosis:
            return self._diagnosis
        if self.error and (self.error.message or self.error.fault):
            return self.error.fault
        if self.retry:
            return self.retry.fault
        return None

    @property
    def missed_signal(self) -> str | None:
        """Why a completion signal that the agent gave does not count."""
        if self.gave_signal:
            return None
        reason = why_not_counted(self.answer or self._message_end, self._signals, self._prompt)
        if reason is None and self._ever_gave_signal:
            return "the agent went on working after it"
        return reason

    def take(self, event: stream.StreamEvent) -> None:
        match event:
            case stream.SessionId():
                self.session_id = event.id
            case stream.Fragment(is_message=True):
                self._mark_progress()
                self._add_text(event.text, continues=self._message_is_open)
                self._message_is_open = True
            case stream.Message():
                self._mark_progress()
                if event.continues or event.text.strip():
                    self._add_text(event.text, event.continues)
            case stream.ToolCall():
                self._mark_progress()
                self.tool_calls += 1
                self.gave_signal = self._message_is_open = False
            case stream.Retrying():
                self.retry = event
                self._message_is_open = False
            case stream.Failed():
                # A final event often says only that it failed, after an earlier one said why.
                if event.message or event.fault or not self.error:
                    self.error = event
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
                    self._add_text(event.answer)
            case stream.Spent(is_extra=True):
                self._outside_total += event.usage
            case stream.Spent():
                self._since_total += event.usage
            case stream.SessionTotal():
                # An empty total must not wipe out what has been counted.
                if event.usage.tokens or not (self._since_total.tokens or self.session_total.tokens):
                    self.session_total = event.usage
                    self._since_total = Usage(at_least=self._since_total.at_least)

    def take_plain_text(self, text: str) -> None:
        """Follows a CLI whose stdout is its answer. The log keeps that, and only its end is needed here."""
        self._extend_message_end(text)

    def _mark_progress(self) -> None:
        self.error = self.retry = self._diagnosis = None
        self.has_final_event = False

    def _add_text(self, text: str, continues: bool = False) -> None:
        if not continues:
            self._message = []
            self._message_end = ""
        self._message.append(text)
        self._extend_message_end(text)

    def _extend_message_end(self, text: str) -> None:
        self._message_end = (self._message_end + text)[-WINDOW - 1 :]
        self.gave_signal = ends_with_signal(self._message_end, self._signals, self._prompt)
        self._ever_gave_signal |= self.gave_signal

    @property
    def has_reported_usage(self) -> bool:
        """Whether the CLI has said what it used. A session's total counts even if it has not grown."""
        has_total = self.session_total is not self._session_before and self.session_total.tokens > 0
        return has_total or bool(self.usage.tokens or self.usage.usd)

    @property
    def usage(self) -> Usage:
        """What this call has used: the session's total less its earlier calls, plus what that total lacks."""
        return self._growth_of_total() + self._since_total + self._outside_total

    def _growth_of_total(self) -> Usage:
        total, before = self.session_total, self._session_before
        if total is before:
            return Usage()
        if total.tokens < before.tokens:
            return total  # The CLI began its count anew.
        usd = None
        if total.usd is not None:
            usd = round(max(0, total.usd - (before.usd or 0)), 9)
        return Usage(
            total.input_tokens - before.input_tokens,
            total.output_tokens - before.output_tokens,
            usd,
            total.cached_tokens - before.cached_tokens,
            total.at_least,
        )


def describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"


def why_call_failed(transcript: Transcript, has_stream: bool, exit_code: int | None, has_answer: bool) -> str | None:
    """Returns what is wrong with a call, worded to follow the CLI's name, or None if it succeeded.

    The exit code is None if the CLI had finished but did not exit, so that sandrun ended it.
    """
    if exit_code:
        has_problem = transcript.error or transcript.retry or transcript.fault
        if transcript.has_final_event and has_answer and not has_problem:
            return f"{describe_exit(exit_code)}, although its stream reported success"
        return describe_exit(exit_code)
    ended = "exited with code 0" if exit_code == 0 else "finished without exiting"
    if transcript.error and transcript.fault == Fault("incomplete"):
        return f"{ended}, but its answer is not whole"
    if transcript.error:
        return f"{ended}, but its stream ended in an error"
    if has_stream and exit_code == 0 and not transcript.has_final_event:
        return f"{ended}, but its stream stopped short of its final event"
    if not has_answer and not transcript.tool_calls:
        return f"{ended}, but gave neither an answer nor a tool call"
    return None


def agent_error(
    message: str,
    transcript: Transcript,
    stream_format: StreamFormat | None,
    exit_code: int | None,
    *,
    stderr: str,
    stdout: str,
) -> AgentError:
    """The error of a failed call. `stderr` and `stdout` are as much of each as an error may show."""
    source, detail = _best_detail(transcript, exit_code, stderr, stdout)
    if not detail:
        message += ", and printed nothing"
    fault = transcript.fault
    if transcript.error and stream_format and exit_code and fault is None:
        fault = Fault.of_status(stream_format.status_of_exit(exit_code))
    facts = fault.facts() if fault else {}
    reported = _cause_beyond(detail or "", transcript)
    return AgentError(message, exit_code=exit_code, detail=detail, detail_source=source, reported=reported, **facts)


def _best_detail(
    transcript: Transcript, exit_code: int | None, stderr: str, stdout: str
) -> tuple[DetailSource | None, str | None]:
    """The text that most likely explains a failure, and where it is from."""
    result = ""
    if transcript.error:
        result = transcript.error.message.strip()
    elif transcript.has_final_event:
        result = transcript.answer.strip()
    # After an exit code of 0, only the stream can say what went wrong.
    if result and transcript.error and not exit_code:
        return "result", result
    if stderr.strip():
        return "stderr", stderr
    if result:
        return "result", result
    if stdout.strip():
        return "stdout", stdout
    return None, None


def _cause_beyond(detail: str, transcript: Transcript) -> str | None:
    """The cause that the stream reported, unless `detail` shows it at a glance."""
    cause = ""
    if transcript.error:
        cause = transcript.error.message.strip()
    if transcript.retry and not cause:
        cause = transcript.retry.cause.strip()
    if cause in detail and len(detail) - len(cause) < _NOISE_CHARACTERS:
        return None
    return cause or None
