"""What a running call reports to the record, and so to those who watch: what the agent does, and what that costs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal, cast

from sandrun.event_values import Usage
from sandrun.events import CliIdentified, NodeActivity, ToolAnswered, UsageReported
from sandrun.masking import MaskedStream
from sandrun.nodes.agent.plan import CallPlan
from sandrun.nodes.leaf import LAST_SEEN_CHARACTERS, RunContext
from sandrun.providers import stream
from sandrun.providers.replay import main_argument, shortened
from sandrun.providers.transcript import Transcript
from sandrun.text import plural, to_bytes

BILLED_EVENTS = {stream.Spent, stream.SessionTotal, stream.NotionalPrice, stream.Credential, stream.CliVersion}
"""The stream events that are for `Billing.take`."""

_MOST_MESSAGES_AT_ONCE = 20
_HELD_BACK = "(held back, as the answer is a secret)"


class ActivityReporter:
    """Reports the agent's messages, tool calls, retries and denials, and shows its words as they are streamed."""

    def __init__(self, context: RunContext) -> None:
        self._record = context.record
        self._tool_calls = context.tool_calls
        self._masker = self._record.recorder.masker
        self._answer_is_secret = self._record.learn_secrets is not None
        self._speech = MaskedStream(self._masker)
        self._print = self._record.printer()
        self._unsent: list[str] = []
        self._is_speaking = False
        self._pending: tuple[str, ...] = ()
        self.last_seen = ""

    def thinned(self, events: list[stream.StreamEvent]) -> Iterator[stream.StreamEvent]:
        """Of a flood of messages that came in one read, all are shown but only the last is passed on."""
        for kind, group in groupby(events, type):
            if kind is not stream.Message:
                yield from group
                continue
            messages = cast(list[stream.Message], list(group))
            if len(messages) <= _MOST_MESSAGES_AT_ONCE or messages[-1].continues:
                yield from messages
                continue
            *earlier, last = [message.text for message in messages if message.text.strip()] or [""]
            self.end_speech()
            self._speak("\n".join(earlier))
            self.end_speech()
            yield stream.Message(last)

    def take(self, event: stream.StreamEvent) -> None:
        match event:
            case stream.Fragment() if event.text:
                self.last_seen = "text that was still being streamed"
                if event.is_speech:
                    self._speak(event.text)
            case stream.Message() if event.text.strip():
                if not self._is_speaking:
                    self._speak(event.text)
                self._report("message", event.text)
            case stream.ToolCall():
                self._report("tool", f"{event.name} {main_argument(event.arguments)}")
                if self._tool_calls is not None:
                    self._tool_calls.append(main_argument(event.arguments))
            case stream.ToolResult() if self._record.shows_results:
                self._show_result(event)
            case stream.Retrying():
                self._report("retry", event.cause)
            case stream.Denial():
                self._report("denial", f"{event.tool}: {event.reason}")
            case stream.Pending():
                self._pending = event.tasks
                self._report_waiting()
            case stream.Finished():
                self._report_waiting()

    @property
    def background(self) -> str:
        """The tasks that the CLI is waiting for, if any."""
        if not self._pending:
            return ""
        names = _HELD_BACK if self._answer_is_secret else "; ".join(self._pending)
        return f"{plural(len(self._pending), 'background task')}: {self._masker.clip(names, LAST_SEEN_CHARACTERS)}"

    def describe(self, tool: str, arguments: Any) -> str:
        """A tool call in a few words, for a message."""
        if not arguments or self._answer_is_secret:
            return tool
        return f"{tool} `{self._masker.clip(main_argument(arguments).strip(), LAST_SEEN_CHARACTERS)}`"

    def flush(self) -> None:
        """Shows the words that have been streamed so far."""
        if self._unsent:
            self._print(self._speech.feed(to_bytes("".join(self._unsent))))
            self._unsent.clear()

    def end_speech(self) -> None:
        if self._is_speaking:
            self.flush()
            self._print(self._speech.end() + b"\n")
            self._is_speaking = False

    def _speak(self, text: str) -> None:
        if self._record.shows_output and not self._answer_is_secret:
            self._unsent.append(text)
            self._is_speaking = True

    def _report(self, kind: Literal["message", "tool", "retry", "denial"], text: str) -> None:
        self.end_speech()
        if self._answer_is_secret and kind != "retry":
            text = _HELD_BACK
        message = self._masker.clip(text.strip(), LAST_SEEN_CHARACTERS)
        noun = "tool call" if kind == "tool" else kind
        self.last_seen = f"a {noun}, {message}"
        self._record.recorder.emit(NodeActivity(**self._record.identity, kind=kind, message=message))

    def _report_waiting(self) -> None:
        if self._pending:
            self.end_speech()
            self._record.recorder.emit(
                NodeActivity(**self._record.identity, kind="waiting", message=f"waiting for {self.background}")
            )

    def _show_result(self, result: stream.ToolResult) -> None:
        self.end_speech()
        record = self._record
        text = _HELD_BACK
        if not self._answer_is_secret:
            text = self._masker.mask((result.text or "").strip("\r\n"))
        text = shortened(text, f"in {record.recorder.folder.path / record.folder}/stdout.log")
        record.recorder.emit(
            ToolAnswered(**record.identity, outcome=result.outcome, is_error=result.has_failed, text=text)
        )


class Billing:
    """Reports who pays for one call and what it has used: its credential, its CLI's version, its tokens and dollars."""

    def __init__(self, plan: CallPlan, transcript: Transcript, context: RunContext) -> None:
        self._provider = plan.provider
        self._declared_variables = plan.declared_variables
        self._transcript = transcript
        self._record = context.record
        self._spending = context.spending
        self.version = plan.provider.version
        self._credential: stream.Credential | None = None
        self._has_notional_price = False
        self._reported_identity: tuple[object, ...] = (None, None, None)
        self._reported_usage = Usage()

    def take(self, events: Iterable[stream.StreamEvent]) -> None:
        has_spent = False
        for event in events:
            match event:
                case stream.Spent() | stream.SessionTotal():
                    self._transcript.take(event)
                    has_spent = True
                case stream.NotionalPrice():
                    self._has_notional_price = True
                case stream.Credential():
                    self._credential = event
                case stream.CliVersion():
                    self.version = event.version
        self._report_identity()
        if has_spent:
            self._report_usage(self._usage())

    def close(self, may_have_called_model: bool) -> None:
        """Makes the last report. A call that may have cost something and has not said so is counted as unreported."""
        self._report_identity()
        transcript = self._transcript
        usage = self._usage()
        if not transcript.has_reported_usage:
            if not may_have_called_model or transcript.retry or transcript.error or transcript.fault:
                return  # A call that only ever met errors has used nothing.
            if not self._provider.is_free:
                usage = Usage(at_least=True, unreported_calls=1)
        if usage != self._reported_usage:
            self._report_usage(usage)

    def _usage(self) -> Usage:
        transcript = self._transcript
        usage = transcript.usage
        # If this report turns out to be the last, the call was cut off with a request under way.
        if self._provider.format and (not transcript.has_final_event or transcript.pending):
            usage = replace(usage, at_least=True)
        if self._provider.is_free:
            return replace(usage, usd=0.0, usd_at_least=0)
        if self._has_notional_price or (self._credential and self._credential.kind == "login"):
            return replace(usage, notional_usd=usage.known_usd)
        return usage

    def _report_usage(self, usage: Usage) -> None:
        self._reported_usage = usage
        self._spending.used = self._spending.used_before + usage
        stream_format = self._provider.format
        report = UsageReported(
            **self._record.identity,
            usage=self._spending.used,
            session_id=self._transcript.session_id,
            session_total=self._transcript.session_total,
            price_follows=bool(stream_format and stream_format.prices_at_end),
        )
        self._record.recorder.emit(report)

    def _report_identity(self) -> None:
        credential = self._credential
        kind = None
        source = None
        if credential:
            kind = credential.kind
            source = credential.source
        if (self.version, kind, source) == self._reported_identity:
            return
        self._reported_identity = (self.version, kind, source)
        self._record.recorder.emit(
            CliIdentified(**self._record.identity, version=self.version, credential=kind, credential_source=source)
        )
        provider = self._provider
        # A key that the workflow itself sets is no stray one.
        if credential and credential.overrides_login and source not in self._declared_variables:
            self._record.warn_once(
                f"{provider.program} bills the API key in {source}, not your login; "
                "unset it to use the login, or set it in the workflow's `env` if you mean to use the key"
            )
        if self.version and provider.tested and _major(self.version) > _major(provider.tested):
            self._record.warn_once(
                f"{provider.program} {self.version} is a newer major version than the tested {provider.tested}, "
                f"so its permissions and its stream may differ; if it misbehaves: {provider.install}@{provider.tested}"
            )


def _major(version: str) -> int:
    return int(version.partition(".")[0])
