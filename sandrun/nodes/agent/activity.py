"""Tells the record and the watchers what an agent is saying and doing."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, cast

from sandrun.events import NodeActivity, ToolAnswered
from sandrun.masking import MaskedStream
from sandrun.nodes.contexts import LAST_SEEN_CHARACTERS, RunContext
from sandrun.providers import stream
from sandrun.providers.replay import main_argument, shortened
from sandrun.text import plural, to_bytes

_FLOOD = 20
_HELD_BACK = "(held back, as the answer is a secret)"


class ActivityReporter:
    def __init__(self, context: RunContext) -> None:
        self._context, self._masker = context, context.recorder.masker
        self._speech, self._print = MaskedStream(self._masker), context.printer()
        self._unsent: list[str] = []
        self._is_speaking = False
        self._pending: tuple[str, ...] = ()
        self.last_seen = ""

    def thinned(self, events: list[stream.StreamEvent]) -> Iterator[stream.StreamEvent]:
        """Of a flood of messages that came in one read, all are spoken but only the last is taken and recorded."""
        for kind, run in groupby(events, type):
            if kind is not stream.Message:
                yield from run
            elif len(messages := cast(list[stream.Message], [*run])) <= _FLOOD or messages[-1].continues:
                yield from messages
            else:
                *earlier, last = [*filter(str.strip, map(attrgetter("text"), messages))] or [""]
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
                self._note("message", event.text)
            case stream.ToolCall():
                self._note("tool", f"{event.name} {main_argument(event.arguments)}")
                if self._context.tool_calls is not None:
                    self._context.tool_calls.append(main_argument(event.arguments))
            case stream.ToolResult() if self._context.shows_results:
                self._show_result(event)
            case stream.Retrying():
                self._note("retry", event.cause)
            case stream.Denial():
                self._note("denial", f"{event.tool}: {event.reason}")
            case stream.Pending():
                self._pending = event.tasks
                self._note_waiting()
            case stream.Finished():
                self._note_waiting()

    @property
    def background(self) -> str:
        """The tasks that the CLI is waiting for, if any."""
        if not self._pending:
            return ""
        names = _HELD_BACK if self._context.learn_secrets else "; ".join(self._pending)
        return f"{plural(len(self._pending), 'background task')}: {self._masker.clip(names, LAST_SEEN_CHARACTERS)}"

    def describe(self, tool: str, arguments: Any) -> str:
        """A tool call in a few words, for a message."""
        if not arguments or self._context.learn_secrets:
            return tool
        return f"{tool} `{self._masker.clip(main_argument(arguments).strip(), LAST_SEEN_CHARACTERS)}`"

    def _show_result(self, result: stream.ToolResult) -> None:
        self.end_speech()
        context = self._context
        text = _HELD_BACK if context.learn_secrets else self._masker.mask((result.text or "").strip("\r\n"))
        text = shortened(text, f"in {context.recorder.folder.path / context.folder}/stdout.log")
        context.recorder.emit(
            ToolAnswered(**context.identity, outcome=result.outcome, is_error=result.has_failed, text=text)
        )

    def _note_waiting(self) -> None:
        if self._pending:
            self.end_speech()
            message = f"waiting for {self.background}"
            self._context.recorder.emit(NodeActivity(**self._context.identity, kind="waiting", message=message))

    def _speak(self, text: str) -> None:
        if self._context.shows_output and not self._context.learn_secrets:
            self._unsent.append(text)
            self._is_speaking = True

    def flush(self) -> None:
        if self._unsent:
            self._print(self._speech.feed(to_bytes("".join(self._unsent))))
            self._unsent.clear()

    def end_speech(self) -> None:
        if self._is_speaking:
            self.flush()
            self._print(self._speech.end() + b"\n")
            self._is_speaking = False

    def _note(self, kind: Literal["message", "tool", "retry", "denial"], text: str) -> None:
        self.end_speech()
        if self._context.learn_secrets and kind != "retry":
            text = _HELD_BACK
        message = self._masker.clip(text.strip(), LAST_SEEN_CHARACTERS)
        self.last_seen = f"a {'tool call' if kind == 'tool' else kind}, {message}"
        self._context.recorder.emit(NodeActivity(**self._context.identity, kind=kind, message=message))
