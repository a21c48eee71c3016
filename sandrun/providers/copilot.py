"""GitHub Copilot CLI."""

from collections.abc import Iterator, Mapping
from typing import Any

from sandrun.errors import Fault
from sandrun.events import Usage
from sandrun.providers import stream
from sandrun.providers.base import (
    Belongings,
    Call,
    Format,
    Launch,
    Provider,
    Reader,
    count,
    folder_from,
    http_status,
    within,
)

_PERMISSIONS = {"read-only": "--deny-tool=write", "edit": "--allow-tool=write", "full": "--allow-all"}


def launch(call: Call) -> Launch:
    usage_file = call.folder / "usage.json"
    argv = ["copilot", "--output-format", "json", _PERMISSIONS[call.permissions], f"--add-dir={call.artifacts}"]
    argv += [f"--usage-output-file={usage_file}", *call.model_flag()]
    if call.resume:
        argv.append(f"--resume={call.resume.session_id}")
    # Inherited, this variable would turn every mode into `full`.
    env = {"COPILOT_ALLOW_ALL": "false"} if call.permissions != "full" and "COPILOT_ALLOW_ALL" in call.env else {}
    return Launch([*argv, *call.args], env=env, usage_file=usage_file)


def belongings(env: Mapping[str, str]) -> Belongings:
    folder = folder_from(env, "COPILOT_HOME", ".copilot")
    return Belongings(
        folder=folder,
        sessions=folder / "session-state",
        settings=within(folder, "config.json settings.json mcp-config.json copilot-instructions.md agents skills"),
        variables=("COPILOT_*", "GH_TOKEN", "GITHUB_TOKEN", "GH_HOST"),
    )


class CopilotReader(Reader):
    def __init__(self) -> None:
        self._tools: dict[str, str] = {}
        self._failure = stream.Retrying("a request failed")

    def stdout(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        match event:
            case {"type": str(kind), "data": dict(data)}:
                yield from self._session_event(
                    kind, data, is_own=not (event.get("agentId") or data.get("parentToolCallId"))
                )
            case {"type": "result"}:
                if isinstance(session := event.get("sessionId"), str):
                    yield stream.Session(session)
                if event.get("exitCode"):
                    yield stream.Failed("")
                yield stream.Finished()
            case {"modelMetrics": dict(models)}:
                used = [model.get("usage") for model in models.values() if isinstance(model, dict)]
                given, written, cached = (
                    sum(count(each, key) for each in used) for key in ("inputTokens", "outputTokens", "cacheReadTokens")
                )
                yield stream.SessionTotal(Usage(given, written, None, cached))

    def _session_event(self, kind: str, data: dict[str, Any], is_own: bool) -> Iterator[stream.StreamEvent]:
        match kind:
            case "assistant.message_delta" | "assistant.reasoning_delta" | "assistant.tool_call_delta":
                text = data.get("deltaContent") or data.get("inputDelta", "")
                yield stream.Fragment(str(text), is_speech=is_own and kind == "assistant.message_delta")
            case "tool.execution_partial_result":
                yield stream.Fragment("")
            case "assistant.turn_start":
                yield stream.Working()
            case "assistant.message" if is_own and isinstance(data.get("content"), str):
                yield stream.Message(data["content"])
            case "tool.execution_start":
                self._tools[str(data.get("toolCallId"))] = name = str(data.get("toolName"))
                yield stream.ToolCall(name, data.get("arguments"))
            case "tool.execution_complete":
                tool = self._tools.pop(str(data.get("toolCallId")), "a tool")
                match data.get("error"):
                    case {"code": "denied", "message": message}:
                        yield stream.Denial(tool, str(message).partition(". ")[0])
            case "model.call_failure":
                status, cause = http_status(data.get("statusCode")), str(data.get("errorMessage", "a request failed"))
                self._failure = stream.Retrying(f"HTTP {status}: {cause}" if status else cause, Fault.of_status(status))
            case "assistant.turn_retry":
                yield self._failure
            case "session.error":
                yield stream.Failed(str(data.get("message", "")), Fault.of_status(http_status(data.get("statusCode"))))
            case "abort":
                yield stream.Failed(f"it was aborted ({data.get('reason')})")


PROVIDER = Provider(
    program="copilot",
    package="@github/copilot",
    tested="1.0.102",
    launch=launch,
    belongings=belongings,
    format=Format(reader=CopilotReader),
    sessions=("continue",),
)
