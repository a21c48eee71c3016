"""Claude Code."""

import re
from collections.abc import Iterable, Iterator, Mapping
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
    listed,
    number,
    text_in,
    within,
)

_MODES = {"read-only": "dontAsk", "edit": "acceptEdits", "full": "bypassPermissions"}
_DISABLED_TOOL = re.compile(r"No such tool available: (\w+)\. \w+ is disabled[^<]*")
_MENTION = re.compile(r"(?<![^\s\ufeff\u3002\u3001\uff1f\uff01])@(?=@*[^\s@]|@*\Z)")


def launch(call: Call) -> Launch:
    argv = ["claude", "--print", "--verbose", "--output-format", "stream-json", "--include-partial-messages"]
    argv += ["--permission-mode", _MODES[call.permissions], f"--add-dir={call.artifacts}", *call.model_flag()]
    if call.permissions == "read-only":
        # dontAsk alone still honours a rule in the user's or the project's settings that allows edits.
        argv.append("--disallowedTools=Edit,Write,NotebookEdit")
    if call.resume:
        argv += [f"--resume={call.resume.session_id}", *(["--fork-session"] if call.resume.mode == "fork" else [])]
    return Launch([*argv, *call.args])


def belongings(env: Mapping[str, str]) -> Belongings:
    folder = folder_from(env, "CLAUDE_CONFIG_DIR", ".claude")
    account = folder_from(env, "CLAUDE_CONFIG_DIR", "") / ".claude.json"
    return Belongings(
        folder=folder,
        sessions=folder / "projects",
        settings=(account, *within(folder, "settings.json CLAUDE.md agents commands skills rules plugins hooks")),
        logins=(folder / ".credentials.json",),
        variables=("ANTHROPIC_*", "CLAUDE_*", "DISABLE_*"),
    )


class ClaudeReader(Reader):
    def __init__(self) -> None:
        self._counted_message: Any = None
        self._denied: set[str] = set()

    def stdout(self, event: dict[str, Any]) -> Iterable[stream.StreamEvent]:
        # By type first: a mapping pattern that does not match costs half as much as parsing the line.
        match event.get("type"):
            case "stream_event" if type(inner := event.get("event")) is dict:
                is_own = not event.get("parent_tool_use_id")
                if inner.get("type") == "content_block_delta" and type(delta := inner.get("delta")) is dict:
                    text = delta.get("text") or delta.get("partial_json") or delta.get("thinking", "")
                    return (stream.Fragment(str(text), is_own and "text" in delta),)
                return (stream.Working(),) if is_own and inner.get("type") == "message_start" else ()
            case "assistant" if type(message := event.get("message")) is dict and not event.get("error"):
                return self._assistant(message, not event.get("parent_tool_use_id"))
            case "user" if type(message := event.get("message")) is dict:
                return self._tool_results(listed(message.get("content")))
            case "system":
                return self._system(event)
            case "result":
                return self._result(event)
        return ()

    def _system(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        match event:
            case {"subtype": "init", "session_id": str(session)}:
                yield stream.Session(session)
            case {"subtype": "api_retry"}:
                status, wait = http_status(event.get("error_status")), number(event.get("retry_delay_ms"))
                cause = f"{event.get('error', 'unknown')} ({f'HTTP {status}' if status else 'no answer from the API'})"
                yield stream.Retrying(cause, Fault.of_status(status), wait=wait and wait / 1000)
            case {"subtype": "permission_denied"}:
                yield from self._denial(event.get("tool_use_id"), event.get("tool_name"), event.get("message", ""))
            case {"subtype": "background_tasks_changed", "tasks": list(tasks)}:
                yield stream.Pending(tuple(map(str, tasks)))

    def _denial(self, call_id: Any, tool: Any, reason: Any) -> Iterator[stream.Denial]:
        if str(call_id) not in self._denied:
            self._denied.add(str(call_id))
            yield stream.Denial(str(tool), str(reason))

    def _assistant(self, message: dict[str, Any], is_own: bool) -> Iterator[stream.StreamEvent]:
        # Each block of a message comes as an event of its own, with the same usage.
        if "usage" in message and message.get("id") != self._counted_message:
            self._counted_message = message.get("id")
            yield stream.Spent(_usage(message.get("usage")))
        content = message.get("content")
        if is_own:
            yield stream.Message(text_in(content))
        for block in listed(content):
            if type(block) is dict and block.get("type") == "tool_use" and type(name := block.get("name")) is str:
                yield stream.ToolCall(name, block.get("input"))

    def _tool_results(self, blocks: list[Any]) -> Iterator[stream.Denial]:
        for block in blocks:
            match block:
                case {"is_error": True, "content": str(text)} if text.startswith("<tool_use_error>"):
                    if disabled := _DISABLED_TOOL.search(text):
                        yield from self._denial(block.get("tool_use_id"), disabled[1], disabled[0])

    def _result(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        if isinstance(session := event.get("session_id"), str):
            yield stream.Session(session)
        yield stream.SessionTotal(_session_total(event))
        for denial in listed(event.get("permission_denials")):
            match denial:
                case {"tool_name": tool}:
                    yield from self._denial(denial.get("tool_use_id"), tool, "permission was not granted")
        text = event["result"] if isinstance(event.get("result"), str) else None
        if event.get("is_error") or str(event.get("subtype")).startswith("error"):
            cause = text or "\n".join(map(str, listed(event.get("errors")))) or event.get("subtype") or ""
            yield stream.Failed(
                "" if cause == "success" else str(cause), Fault.of_status(http_status(event.get("api_error_status")))
            )
            yield stream.Finished()
        elif event.get("num_turns") == 0:
            yield stream.Failed(f"it took the prompt for a command of its own and called no model: {text}")
            yield stream.Finished()
        else:
            yield stream.Recovered()
            yield stream.Finished(text)


def _usage(usage: Any, usd: float | None = None) -> Usage:
    given = count(usage, "input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
    return Usage(given, count(usage, "output_tokens"), usd, count(usage, "cache_read_input_tokens"))


def _session_total(result: dict[str, Any]) -> Usage:
    usd, by_model = number(result.get("total_cost_usd")), result.get("modelUsage")
    if not by_model or not isinstance(by_model, dict):
        return _usage(result.get("usage"), usd)
    # Unlike `usage`, this covers subagents and every turn.
    models = by_model.values()
    given = sum(count(model, "inputTokens", "cacheCreationInputTokens", "cacheReadInputTokens") for model in models)
    written = sum(count(model, "outputTokens") for model in models)
    return Usage(given, written, usd, sum(count(model, "cacheReadInputTokens") for model in models))


PROVIDER = Provider(
    program="claude",
    package="@anthropic-ai/claude-code",
    tested="2.1.358",
    launch=launch,
    belongings=belongings,
    format=Format(reader=ClaudeReader, reports_cost=True),
    escape_value=lambda value: _MENTION.sub(r"\\@", value),
    slash_guard=" ",
)
