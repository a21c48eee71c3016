"""The pi coding agent. It exits 0 on every API failure, so only its stream tells."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from sandrun.errors import AgentError, Fault
from sandrun.event_values import Usage
from sandrun.providers import stream
from sandrun.providers.base import AttachRequest, Call, CliFiles, Launch, Provider, Reader, StreamFormat
from sandrun.providers.cli_home import CliHome, UserSettings, first_enabled, folder_from, read_json, within
from sandrun.providers.model_apis import CLOUD_PROVIDERS, MODEL_KEYS, fault_of, provider_urls
from sandrun.providers.parsing import (
    count,
    field_of,
    number,
    result_text,
    seconds_in,
    table_at,
    text_at,
    text_in,
    value_at,
)

_TOOLS = {"read-only": "read,grep,find,ls", "edit": "read,grep,find,ls,edit,write"}
_WITHHELD = ("bash", "edit", "write")
_EFFORTS = ("off", "minimal", "low", "medium", "high", "xhigh", "max")
_WITHHELD_ANSWER = re.compile(r"Provider (finish_reason|stopped with): (content_filter|refusal|sensitive|SAFETY)")
_TESTED = (1, 11, 0)

# These are the versions from which pi behaves as each name says.
_TOOLS_BIND_EXTENSIONS = (0, 68)
_RENAMED = (0, 74)
_HAS_MAX_EFFORT = (0, 80, 6)
_TOOLS_SPARE_MCP = (1, 0, 4)


def launch(call: Call, version: tuple[int, ...] = _TESTED) -> Launch:
    argv = ["pi", "-p", "--mode", "json"]
    if call.permissions != "full":
        argv += ["--tools", _TOOLS[call.permissions]]
        if version >= _TOOLS_SPARE_MCP:
            argv.append("--no-mcp")
    if call.effort == "max" and version < _HAS_MAX_EFFORT:
        raise AgentError(f"this pi has no `effort: max`; use xhigh, or {PROVIDER.install}", retryable=False)
    if call.effort:
        argv += ["--thinking", call.effort]
    if call.model:
        argv += ["--model", call.model]
    if call.resume:
        argv += ["--fork" if call.resume.mode == "fork" else "--session", call.resume.session_id]
    return Launch([*argv, *call.args])


def for_version(version: tuple[int, ...]) -> Provider:
    if version < _TOOLS_BIND_EXTENSIONS:
        raise ValueError("its list of tools does not hold back those of extensions")
    provider = PROVIDER._replace(launch=partial(launch, version=version))
    if version < _RENAMED:
        return provider._replace(package="@mariozechner/pi-coding-agent", tested="0.73.1")
    return provider


def attach(request: AttachRequest) -> list[str]:
    argv = ["pi"]
    for flag, value in request.kept_flags("--model", "--provider", "--thinking", "--session-dir"):
        argv += [flag, value]  # pi takes no `--flag=value`.
    return [*argv, "--session", request.session_id]


def home(env: Mapping[str, str]) -> CliHome:
    folder = folder_from(env, "PI_CODING_AGENT_DIR", ".pi/agent")
    return CliHome(
        folder=folder,
        sessions=folder / "sessions",
        settings=within(folder, "settings.json models.json mcp.json AGENTS.md extensions skills prompts bin"),
        logins=within(folder, "auth.json"),
        subscriptions=("anthropic", "openai-codex"),
        renewal_lock=folder / "auth.json.lock",
        login_advice="use `/login` in pi",
        variables=("PI_*", *MODEL_KEYS),
    )


def api_urls(settings: UserSettings) -> list[str]:
    providers = table_at(settings.json("models.json"), "providers")
    configured = {name: text_at(provider, "baseUrl") for name, provider in providers.items()}
    if settings.model:
        chosen = settings.model.partition("/")[0]  # A model's bare name is looked for among all providers.
    else:
        chosen = text_at(settings.json("settings.json"), "defaultProvider")
    return provider_urls(chosen, configured, settings.env, settings.json("auth.json"))


def _credential(call: Call, provider: str) -> stream.Credential:
    """Tells who pays for `provider`, the model provider that the stream names. pi calls none without a credential."""
    if "--api-key" in call.args:
        return stream.Credential("api_key", "--api-key")
    saved = value_at(read_json(home(call.env).folder / "auth.json"), provider, "type")
    if saved == "oauth":
        return stream.Credential("login")
    if saved:
        return stream.Credential("api_key", "auth.json")
    if provider == "anthropic" and first_enabled(call.env, "ANTHROPIC_OAUTH_TOKEN"):
        return stream.Credential("login", "ANTHROPIC_OAUTH_TOKEN")
    if provider in CLOUD_PROVIDERS:
        return stream.Credential("cloud", provider)
    if provider == "github-copilot":
        return stream.Credential("login")
    return stream.Credential("api_key")


class PiReader(Reader):
    """Reads pi's stream, which names the model's provider and the usage with each message."""

    def __init__(self) -> None:
        self._is_compacting = False
        self._provider: Any = None

    def stdout(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        match event:
            case {"type": "message_update", "assistantMessageEvent": dict(update)}:
                yield stream.Fragment(str(update.get("delta", "")), is_speech=update.get("type") == "text_delta")
            case {"type": "message_start", "message": {"role": "assistant"}} | {"type": "tool_execution_update"}:
                # Each holds the text so far, which may end in half a secret.
                yield stream.Fragment("")
            case {"type": "session", "id": str(session)}:
                yield stream.SessionId(session)
            case {"type": "agent_start"}:
                yield stream.Working()
            case {"type": "message_end", "message": {"role": "assistant"} as message}:
                yield from self._new_credential(field_of(message, "provider"))
                yield from _assistant(dict(message))
            case {"type": "tool_execution_start", "toolName": str(name)}:
                yield stream.ToolCall(name, event.get("args"), event.get("toolCallId"))
            case {"type": "tool_execution_end", "isError": True, "toolName": name, "result": {"content": content}}:
                if name in _WITHHELD and text_in(content) == f"Tool {name} not found":
                    yield stream.Denial(name, "the tool is switched off", id=event.get("toolCallId"))
            case {"type": "auto_retry_start" | "summarization_retry_scheduled" as sort}:
                cause = str(event.get("errorMessage", ""))
                if sort == "auto_retry_start":
                    yield stream.Working()
                yield stream.Retrying(cause, _fault(cause), wait=seconds_in(event.get("delayMs")))
            case {"type": "summarization_retry_attempt_start"}:
                # A summary is not streamed, so an attempt that gets through would look like a stall.
                yield stream.Fragment("")
            case {"type": "compaction_start"}:
                self._is_compacting = True
                yield stream.Pending(("compaction",))
            case {"type": "compaction_end"}:
                self._is_compacting = False
                yield stream.Pending(())
                if isinstance(event.get("result"), dict):
                    yield stream.Spent(_usage(event["result"].get("usage")) or Usage(at_least=True))
            case {"type": "agent_end" | "agent_settled"} if not event.get("willRetry"):
                yield stream.Finished()

    def _new_credential(self, provider: Any) -> Iterator[stream.Credential]:
        if self.call and isinstance(provider, str) and provider != self._provider:
            self._provider = provider
            yield _credential(self.call, provider)

    def tool_results(self, event: dict[str, Any]) -> Iterator[stream.ToolResult]:
        if event.get("type") == "tool_execution_end":
            result = event.get("result")
            text = result_text(field_of(result, "content"))
            code = field_of(field_of(result, "structuredContent"), "exit_code")
            yield stream.ToolResult(event.get("toolCallId"), text, bool(event.get("isError")), code)

    def replay(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        match event:
            case {"type": "message_end", "message": {"role": "assistant", "stopReason": "length", "content": content}}:
                yield stream.Message(text_in(content))
        yield from super().replay(event)

    def stderr(self, line: str) -> Iterator[stream.StreamEvent]:
        if line.startswith("No API key found for "):
            yield stream.Diagnosis(Fault("auth"))
        elif re.match(r'Error: Model ".*" not found', line):
            yield stream.Diagnosis(Fault("request"))

    def afterwards(self, files: CliFiles) -> Iterator[stream.StreamEvent]:
        if self._is_compacting:  # The old package exits with its request for a summary under way.
            yield stream.Pending(())
            yield stream.Spent(Usage(at_least=True))


def _fault(message: str) -> Fault | None:
    if _WITHHELD_ANSWER.match(message):
        return Fault("incomplete")
    status = re.match(r"(?:[\w ]{1,30} API error \()?(\d{3})\b", message)
    return fault_of(message, int(status[1]) if status else None)


def _usage(used: Any) -> Usage | None:
    match used:
        case {"cost": {"total": cost}}:
            given = count(used, "input", "cacheRead", "cacheWrite")
            # pi prices a model that it does not know at 0.
            return Usage(given, count(used, "output"), number(cost) or None, count(used, "cacheRead"))
    return None


def _assistant(message: dict[str, Any]) -> Iterator[stream.StreamEvent]:
    usage = _usage(message.get("usage"))
    if usage:
        yield stream.Spent(usage)
    match message.get("stopReason"):
        case "error" | "aborted" as reason:
            cause = str(message.get("errorMessage") or reason)
            yield stream.Failed(cause, _fault(cause))
        case "length":
            yield stream.Failed("the answer was cut off at the model's output limit", Fault("incomplete"))
        case _:
            yield stream.Message(text_in(message.get("content")))


PROVIDER = Provider(
    program="pi",
    package="@earendil-works/pi-coding-agent",
    tested=".".join(map(str, _TESTED)),
    launch=launch,
    attach=attach,
    cli_home=home,
    api_urls=api_urls,
    format=StreamFormat(reader=PiReader, reports_cost=True, shows_recovery=True),
    efforts=_EFFORTS,
    for_version=for_version,
    # pi trims its prompt, so a space would not do.
    slash_guard="\\",
)
