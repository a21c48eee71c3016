"""What OpenCode 1 and 2 print. Neither has a final event, and their retries show only on stderr."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from sandrun.errors import Fault, FaultKind
from sandrun.event_values import Usage
from sandrun.providers import stream
from sandrun.providers.base import Reader
from sandrun.providers.model_apis import fault_of
from sandrun.providers.parsing import count, field_of, http_status, number, seconds_in, text_or_none, value_at

PLUGIN = """\
const report = (facts) => process.stderr.write(`sandrun-plugin ${JSON.stringify(facts)}\\n`);

async function follow(context) {
  for await (const { type, data } of context.event.subscribe()) {
    if (type === "session.retry.scheduled") report({ retry: data.error, wait: data.at - Date.now() });
    const isUnseen =
      type === "session.compaction.ended" ||
      (type === "session.step.ended" && (await context.session.get({ sessionID: data.sessionID })).parentID);
    if (isUnseen) report({ tokens: data.tokens, cost: data.cost });
  }
}

export default { id: "sandrun", setup: (context) => void follow(context).catch(() => report({ lost: true })) };
"""
"""This makes OpenCode 2 print why it retries, and what compaction and subagents use."""

_WITHHELD = ("bash", "edit", "write", "patch", "apply_patch", "multiedit")
_REFUSED = (
    "The user rejected permission",
    "The user has specified a rule which prevents",
    "Permission denied: ",
    "Blocked by ",
    "This non-interactive run cannot ask the user for permission",
)
_STREAM_ERROR = re.compile(
    r'timestamp=(\S+) .*?message="stream error"(.*? small=false .*?)error\.error(?:\.message)?="?(.*?)"?$'
)
_KINDS: dict[str, FaultKind] = {
    "ProviderAuthError": "auth",
    "ContextOverflowError": "request",
    "ContentFilterError": "incomplete",
    "MessageOutputLengthError": "incomplete",
    "provider.auth": "auth",
    "provider.quota": "quota",
    "provider.invalid-request": "request",
    "provider.no-route": "request",
    "provider.rate-limit": "rate_limit",
    "provider.internal": "server",
    "provider.invalid-output": "server",
    "provider.transport": "network",
    "provider.content-filter": "incomplete",
}


class OpencodeReader(Reader):
    """Reads a stream of steps, each of which is one request to the model. The step that stops the turn ends it."""

    def __init__(self) -> None:
        self._in_step = False
        self._step_began = self._failed_at = 0.0
        """When the last step began and the last error came. They give the order, which stdout and stderr may lose."""
        self._is_retrying = False
        self._has_broken = False
        self._has_plugin = False
        self._texts: list[str] = []
        # Each of the last two steps has an answer only if it stopped the turn.
        self._answer_of_last_step: str | None = None
        self._answer_of_earlier_step: str | None = None
        self._answer_before_compaction: str | None = None

    def stdout(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        if isinstance(event.get("sessionID"), str):
            yield stream.SessionId(event["sessionID"])
        match event:
            case {"type": "step_start"}:
                self._step_began = seconds_in(event.get("timestamp")) or self._failed_at
                yield from self._start_step()
            case {"type": "text", "part": {"synthetic": True, "metadata": {"compaction_continue": True}}}:
                # The last step was the summary. If the one before had answered, what follows replies to this prompt.
                self._answer_before_compaction = self._answer_before_compaction or self._answer_of_earlier_step
                yield stream.Working()
            case {"type": "text", "part": {"text": str(text)} as part} if not part.get("synthetic"):
                # Held back until the step ends: a truncated stream gives its text too.
                self._texts.append(text)
            case {"type": "tool_use", "part": {"tool": str(name), "state": dict(state)}}:
                self._answer_before_compaction = None
                yield from self._message()
                yield from _tool(name, state)
                if name == "task" or (name == "subagent" and not self._has_plugin):
                    yield stream.Spent(Usage(at_least=True))
            case {"type": "step_finish", "part": dict(part)}:
                self._in_step = False
                yield from self._finish_step(part)
            case {"type": "error"}:
                yield _failure(event.get("error"))
                yield stream.Finished()

    def tool_results(self, event: dict[str, Any]) -> Iterator[stream.ToolResult]:
        """A call is printed once it has ended, in one line with its result."""
        match event:
            case {"type": "tool_use", "part": {"tool": str(name), "state": dict(state)}}:
                text = text_or_none(state.get("output", state.get("error")))
                facts = state.get("metadata")
                code = field_of(field_of(facts, "metadata", facts), "exit")  # OpenCode 2 has it one level down.
                is_error = state.get("status") == "error" or name == "invalid"
                yield stream.ToolResult(None, text, is_error, code)

    def replay(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        """Gives each text as it comes, whether or not it turns out to be an answer."""
        yield from (each for each in super().replay(event) if not isinstance(each, stream.Message))
        yield from map(stream.Message, self._texts)
        self._texts = []

    def _start_step(self) -> Iterator[stream.StreamEvent]:
        """Begins a step, which may show that the last one broke off, or that a retry got through.

        OpenCode 1 starts a step once the API begins to answer, and then prints nothing until the answer is whole.
        """
        if self._in_step and not self._has_plugin:
            yield self._broken("the model's stream broke off")
        if self._is_retrying and self._step_began >= self._failed_at:
            self._is_retrying = False
            if self._has_broken:
                # Streams that break again and again are one stall, though each of them begins well.
                yield stream.Fragment("")
            else:
                yield stream.Recovered()
        self._in_step = True
        self._texts = []
        yield stream.Working()
        yield stream.MayHaveActed()

    def _broken(self, cause: str) -> stream.Retrying:
        self._has_broken = self._is_retrying = True
        return stream.Retrying(cause, Fault("server"))

    def _message(self) -> Iterator[stream.Message]:
        if self._texts:
            yield stream.Message("\n".join(self._texts))
            self._texts = []

    def _finish_step(self, part: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        yield from _spent(part)
        reason = part.get("reason")
        if reason == "unknown":
            yield self._broken("the model's stream ended without a finish reason")
            return
        self._has_broken = self._is_retrying = False
        self._answer_of_earlier_step = self._answer_of_last_step
        self._answer_of_last_step = None
        if reason == "stop":
            self._answer_of_last_step = "\n".join(self._texts)
            if self._answer_before_compaction:
                self._texts = [self._answer_before_compaction]
            yield from self._message()
            yield stream.Recovered()
            yield stream.Finished()
        elif reason == "tool-calls":
            yield stream.Recovered()
        else:
            fault = Fault("incomplete") if reason in ("length", "content-filter") else None
            yield stream.Failed(f"the model stopped early, with the reason `{reason}`", fault)

    def stderr(self, line: str) -> Iterator[stream.StreamEvent]:
        with suppress(ValueError):
            if line.startswith("sandrun-plugin "):
                self._has_plugin = True
                yield from _plugin_report(json.loads(line.partition(" ")[2]))
            elif error := _STREAM_ERROR.match(line):
                failed_at = datetime.fromisoformat(error[1]).timestamp()
                if failed_at >= self._step_began:
                    self._failed_at = failed_at
                    yield from self._stream_error(error[3], is_from_subagent="mode=primary" not in error[2])
            elif re.match(r'timestamp=\S+ level=ERROR \S+ message=failed \S+ error="ProviderModelNotFoundError', line):
                yield stream.Diagnosis(Fault("request"))

    def _stream_error(self, cause: str, is_from_subagent: bool) -> Iterator[stream.StreamEvent]:
        # An error that came within the stream is logged field by field.
        cause, _, fields = cause.partition('" error.error.')
        code = re.search(r"\bcode=(\d{3})\b", fields)
        status = int(code[1]) if code else None
        message = re.sub(r"^\w*Error: ", "", cause)
        fault = fault_of(message, status) or fault_of(fields)
        yield stream.Retrying(cause, fault)
        if is_from_subagent and fault != Fault("quota"):
            yield stream.Recovered()  # Nothing would show that it got through.
        else:
            self._is_retrying = True


def _plugin_report(report: Any) -> Iterator[stream.StreamEvent]:
    match report:
        case {"retry": error}:
            failure = _failure(error)
            yield stream.Retrying(failure.message, failure.fault, seconds_in(report.get("wait")))
        case {"tokens": _}:
            yield from _spent(report)
            yield stream.Recovered()
        case _:
            yield stream.Spent(Usage(at_least=True))


def _spent(step: dict[str, Any]) -> Iterator[stream.Spent]:
    used = step.get("tokens")
    if isinstance(used, dict):
        given = count(used, "input") + count(used.get("cache"), "write")
        cached = count(used.get("cache"), "read")
        # opencode prices a model that it does not know at 0.
        cost = number(step.get("cost")) or None
        yield stream.Spent(Usage(given + cached, count(used, "output", "reasoning"), cost, cached))


def _failure(error: Any) -> stream.Failed:
    match error:
        case {"data": {"message": message} as data}:  # This is OpenCode 1's form.
            name = error.get("name")
            status = data.get("statusCode")
            body = data.get("responseBody", "")
            header = str(value_at(data, "responseHeaders", "retry-after"))
            retry_after = number(int(header[:15])) if header.isdecimal() else None
        case {"type": name, "message": message}:
            status = error.get("status")
            body = field_of(error.get("response"), "body", "")
            retry_after = seconds_in(error.get("retryAfterMs"))
        case _:
            return stream.Failed(json.dumps(error))
    relayed = fault_of(f"{message}\n{body}", http_status(status), retry_after)
    return stream.Failed(str(message), _likelier_fault(_KINDS.get(str(name)), relayed, str(message)))


def _likelier_fault(kind: FaultKind | None, relayed: Fault | None, message: str) -> Fault | None:
    """Chooses between the kind under which opencode files an error and the fault that the API's own words show."""
    if kind is None:
        return relayed
    if relayed is None:
        return Fault(kind)
    # OpenCode 2 files a spent usage window, which resets, under quota.
    is_window = kind == "quota" and (relayed.retry_at or "usage limit" in message)
    if is_window or relayed.kind in (kind, "quota", "auth"):
        return relayed
    return Fault(kind)


def _tool(name: str, state: dict[str, Any]) -> Iterator[stream.StreamEvent]:
    yield stream.ToolCall(name, state.get("input"))
    match state:
        case {"input": {"tool": str(tool), "error": str(error)}} if name == "invalid":
            if tool in _WITHHELD and "unavailable tool" in error and not _has_stand_in(tool, error):
                yield stream.Denial(tool, "the tool is switched off")
        case {"status": "error", "error": str(error)} if error.startswith(_REFUSED):
            yield stream.Denial(name, error.partition(" Here are")[0])
        case {"status": "error", "error": str(error)} if error.startswith(f'No tool named "{name}"'):
            if name in ("shell", "edit", "write", "patch"):
                yield stream.Denial(name, "the tool is switched off")


def _has_stand_in(tool: str, error: str) -> bool:
    """Whether the error lists another editing tool that the model could have used.

    Each model is offered only some of the editing tools, so asking for another is a slip and not a denial.
    """
    offered = re.findall(r"\w+", error.partition("Available tools:")[2])
    return tool != "bash" and any(name in offered for name in ("edit", "apply_patch"))
