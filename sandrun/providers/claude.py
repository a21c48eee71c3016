"""Claude Code."""

import json
import re
import time
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from sandrun.errors import Fault, FaultKind
from sandrun.events import Usage
from sandrun.providers import credentials, mentions, stream
from sandrun.providers.base import Call, Launch, Provider, Reader, StreamFormat
from sandrun.providers.cli_home import claude_home
from sandrun.providers.json_values import count, field_of, http_status, listed, number, result_text, text_in
from sandrun.providers.wording import is_spent_budget, reset_in

_MODES = {"read-only": "dontAsk", "edit": "acceptEdits", "full": "bypassPermissions"}
_DISABLED_TOOL = re.compile(r"No such tool available: (\w+)\. \w+ is disabled[^<]*")

# These write to the main checkout whatever the mode, or start work that outlives the call.
_WAYS_OUT = ("EnterWorktree", "ExitWorktree", "CronCreate", "CronDelete", "RemoteTrigger", "Agent(isolation:*)")
# dontAsk alone still honours a rule in the settings that allows edits, and a subagent whose definition accepts them.
_EDITS = ("Edit", "Write", "NotebookEdit", "Edit(//**)")
# A subagent's definition, a skill or a workflow can ask for a worktree too, and no rule covers those.
_REFUSE = {"type": "command", "command": "echo 'No worktree may be made here: work in the current folder.' >&2; exit 2"}
_NO_WORKTREES = json.dumps({"hooks": {"WorktreeCreate": [{"hooks": [_REFUSE]}]}})

_KINDS: dict[str, FaultKind] = {
    "authentication_failed": "auth",
    "billing_error": "quota",
    "invalid_request": "request",
    "model_not_found": "request",
    "rate_limit": "rate_limit",
    "overloaded": "server",
    "server_error": "server",
    "max_output_tokens": "incomplete",
}
_CUT_SHORT = {
    "max_tokens": "the answer was cut off at the output limit",
    "model_context_window_exceeded": "the answer was cut off at the end of the context window",
    "pause_turn": "the API paused the turn, and it was not taken up again",
    "refusal": "a safety filter stopped the answer",
}


def launch(call: Call) -> Launch:
    argv = ["claude", "--print", "--verbose", "--output-format", "stream-json", "--include-partial-messages"]
    argv += ["--permission-mode", _MODES[call.permissions], f"--add-dir={call.artifacts}", *call.model_flag()]
    argv += [f"--allowedTools=Bash({command} *)" for command in call.allowed()]
    files = {}
    if call.permissions != "full" or _is_in_worktree(call.cwd):
        denied = _EDITS * (call.permissions == "read-only") + _WAYS_OUT
        denied += tuple(f"Bash({command} *)" for command in call.deny)
        # As a plugin, since only the last --settings counts and `args` may hold one.
        plugin = call.folder / "stay-in-place"
        argv += [f"--disallowedTools={','.join(denied)}", f"--plugin-dir={plugin}"]
        files[plugin / "hooks/hooks.json"] = _NO_WORKTREES
    if call.effort:
        argv.append(f"--effort={call.effort}")
    if call.resume:
        argv += [f"--resume={call.resume.session_id}", *(["--fork-session"] if call.resume.mode == "fork" else [])]
    # This variable would beat the flag.
    env = {"CLAUDE_CODE_EFFORT_LEVEL": call.effort} if call.effort and "CLAUDE_CODE_EFFORT_LEVEL" in call.env else {}
    return Launch([*argv, *call.args, *_dollar_limit(call)], env=env, files=files)


def _is_in_worktree(cwd: Path) -> bool:
    marks = (folder / ".git" for folder in (cwd, *cwd.parents))
    return next((mark.is_file() for mark in marks if mark.exists()), False)


def _dollar_limit(call: Call) -> list[str]:
    """It counts this call alone, also in a continued session. A lower limit in `args` stands."""
    if call.usd_left is None:
        return []
    words = (word for argument in call.args for word in argument.split("=", 1))
    given = [value for flag, value in pairwise(words) if flag == "--max-budget-usd"]
    if given and re.fullmatch(r"\d*\.?\d+", given[-1]) and float(given[-1]) < call.usd_left:
        return []
    # Rounded up, so that the budget is sure to be spent when claude stops.
    return [f"--max-budget-usd={max(call.usd_left, 0) + 1e-6:.6f}"]


class ClaudeReader(Reader):
    def __init__(self) -> None:
        self._counted: dict[str, Any] = {}
        """The last message of the agent and of each subagent."""
        self._output_counted = 0
        self._denied: set[str] = set()
        self._failed_servers: set[str] = set()
        self._fault: Fault | None = None
        self._resets_at: float | None = None
        self._has_spent_window = False
        self._has_login = False
        self._is_streaming = False
        self._stop_reason: str | None = None
        self._message_id: Any = None
        self._text_parts = 0
        """Of the message so far, counting those that it continues."""
        self._was_filtered = False

    def stdout(self, event: dict[str, Any]) -> Iterable[stream.StreamEvent]:
        # By type first: a mapping pattern that does not match costs half as much as parsing the line.
        match event.get("type"):
            case "stream_event" if type(inner := event.get("event")) is dict:
                is_own = not event.get("parent_tool_use_id")
                if inner.get("type") == "content_block_delta" and type(delta := inner.get("delta")) is dict:
                    text = delta.get("text") or delta.get("partial_json") or delta.get("thinking", "")
                    return (stream.Fragment(str(text), is_own and "text" in delta),)
                return self._message_edge(inner) if is_own else ()
            case "assistant" if type(message := event.get("message")) is dict:
                if not event.get("error"):
                    return self._assistant(message, event.get("parent_tool_use_id"))
                if not event.get("parent_tool_use_id"):
                    self._fault = self._fault_in(event, event.get("api_error_status"))
            case "user" if type(message := event.get("message")) is dict:
                return self._tool_results(listed(message.get("content")))
            case "rate_limit_event" if type(limit := event.get("rate_limit_info")) is dict:
                is_spent = limit.get("status") == "rejected" and not limit.get("isUsingOverage")
                self._resets_at = number(limit.get("resetsAt")) if is_spent else None
                self._has_spent_window = self._resets_at is not None and limit.get("rateLimitType") != "overage"
            case "system":
                return self._system(event)
            case "result":
                return self._result(event)
        return ()

    def with_results(self, event: dict[str, Any]) -> Iterable[stream.StreamEvent]:
        # Most lines hold none, and a look for them would add a tenth to their cost.
        return super().with_results(event) if event.get("type") == "user" else self.stdout(event)

    def results(self, event: dict[str, Any]) -> Iterator[stream.ToolResult]:
        for block in listed(field_of(event.get("message"), "content")) if event.get("type") == "user" else ():
            if field_of(block, "type") == "tool_result":
                text, is_error = result_text(block.get("content")), bool(block.get("is_error"))
                exited = re.match(r"Exit code (\d{1,3})(?:\n|$)", text) if is_error else None
                text = text[exited.end() :] if exited else text
                yield stream.ToolResult(block.get("tool_use_id"), text, is_error, exited and int(exited[1]))

    def _message_edge(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        match event:
            case {"type": "message_start"}:
                self._is_streaming, self._fault = True, None
                yield stream.Working()
            case {"type": "message_delta", "delta": {"stop_reason": str(reason)}}:
                self._is_streaming, self._stop_reason = False, reason
                self._was_filtered |= reason == "refusal"
                # A message's blocks come with the count from its start.
                if (more := count(event.get("usage"), "output_tokens") - self._output_counted) > 0:
                    self._output_counted += more
                    yield stream.Spent(Usage(0, more))

    def _fault_in(self, event: dict[str, Any], status: Any) -> Fault | None:
        match event:
            case {"message": {"stop_reason": "refusal"}}:
                return Fault("incomplete")
            case {"api_error": "connection_failed"}:
                was_cut = self._is_streaming or "ECONNRESET" in str(event.get("api_error_params"))
                return Fault("server" if was_cut else "network")
        kind = _KINDS.get(str(event.get("error")))
        fault = Fault(kind) if kind else Fault.of_status(http_status(status))
        said = str(event.get("result") or text_in(field_of(event.get("message"), "content")))
        is_capped = field_of(event.get("api_error_params"), "limit_kind") == "spend_cap"
        # Once a window is spent it draws on extra usage, and names that limit too. The window resets all the same.
        if status and (is_capped or is_spent_budget(said)) and not self._has_spent_window:
            return Fault("quota")
        if status == 401 and self._renewal_has_failed():
            return Fault("server")
        return Fault("rate_limit", self._resets_at or reset_in(said)) if fault == Fault("rate_limit") else fault

    def _renewal_has_failed(self) -> bool:
        """If the token service refuses, claude says so and ends. If that is down, it goes on with the old token."""
        return bool(self.call and self._has_login and credentials.claude_login_awaits_renewal(self.call.env))

    def _system(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        match event:
            case {"subtype": "init", "session_id": str(session)}:
                yield stream.SessionId(session)
                yield from stream.version_in(event.get("claude_code_version"))
                if self.call and isinstance(key_source := event.get("apiKeySource"), str):
                    credential = credentials.of_claude(self.call, key_source)
                    self._has_login = credential.kind == "login" and credential.source is None
                    yield credential
                yield from stream.failed_servers("claude", listed(event.get("mcp_servers")), self._failed_servers)
            case {"subtype": "api_retry"}:
                yield self._retry(event)
            case {"subtype": "permission_denied"}:
                yield from self._denial(event.get("tool_use_id"), event.get("tool_name"), event.get("message", ""))
            case {"subtype": "background_tasks_changed", "tasks": list(tasks)}:
                names = (task.get("description") if type(task) is dict else task for task in tasks)
                yield stream.Pending(tuple(str(name or "unnamed") for name in names))

    def _retry(self, event: dict[str, Any]) -> stream.Retrying:
        status, wait = http_status(event.get("error_status")), (number(event.get("retry_delay_ms")) or 0) / 1000
        cause = f"{event.get('error', 'unknown')} ({f'HTTP {status}' if status else 'no answer from the API'})"
        fault = self._fault_in(event, status)
        if not (fault or status):
            fault = Fault("server" if self._is_streaming else "network")
        elif status == 400 and fault == Fault("request"):
            fault = None  # It retries this only with a request that it has mended.
        elif status == 401 and fault == Fault("server"):
            cause = "its login has run out, and the token service did not renew it (HTTP 401)"
        elif fault and fault in (Fault("rate_limit"), Fault("server")) and wait > _longest_backoff(event):
            fault = Fault(fault.kind, time.time() + wait)
        return stream.Retrying(cause, fault, wait)

    def _denial(self, call_id: Any, tool: Any, reason: Any, arguments: Any = None) -> Iterator[stream.Denial]:
        if str(call_id) not in self._denied:
            self._denied.add(str(call_id))
            is_way_out = tool in _WAYS_OUT or (tool == "Agent" and "isolation:" in str(reason))
            yield stream.Denial(str(tool), str(reason), is_way_out, call_id, arguments)

    def _assistant(self, message: dict[str, Any], parent: Any) -> list[stream.StreamEvent]:
        """A list, as a generator would add a tenth to the cost of a line."""
        events: list[stream.StreamEvent] = []
        message_id, content = message.get("id"), message.get("content")
        # Each block of a message comes as an event of its own, with the same usage.
        if "usage" in message and message_id != self._counted.get(str(parent)):
            self._counted[str(parent)], usage = message_id, _usage(message["usage"])
            self._output_counted = self._output_counted if parent else usage.output_tokens
            events.append(stream.Spent(usage))
        if not parent:
            if message_id != self._message_id or message_id is None:
                if self._stop_reason not in ("max_tokens", "pause_turn"):
                    self._text_parts = 0
                self._message_id, self._stop_reason = message_id, None
            events.append(stream.Message(text := text_in(content), self._text_parts > 0))
            if text and not text.isspace():
                self._text_parts += 1
        for block in content if type(content) is list else ():
            if type(block) is dict and block.get("type") == "tool_use" and type(name := block.get("name")) is str:
                if not parent:
                    self._text_parts, self._was_filtered = 0, False
                events.append(stream.ToolCall(name, block.get("input"), block.get("id"), parent and str(parent)))
        return events

    def _tool_results(self, blocks: list[Any]) -> Iterator[stream.Denial]:
        for block in blocks:
            match block:
                case {"is_error": True, "content": str(text)} if text.startswith("<tool_use_error>"):
                    if disabled := _DISABLED_TOOL.search(text):
                        yield from self._denial(block.get("tool_use_id"), disabled[1], disabled[0])

    def _result(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        if isinstance(session := event.get("session_id"), str):
            yield stream.SessionId(session)
        by_model = event.get("modelUsage")
        if isinstance(by_model, dict) and any(field_of(each, "costBasis") == "unknown" for each in by_model.values()):
            yield stream.NotionalPrice()
        yield stream.SessionTotal(_session_total(event))
        for denial in listed(event.get("permission_denials")):
            match denial:
                case {"tool_name": tool}:
                    call_id, arguments = denial.get("tool_use_id"), denial.get("tool_input")
                    yield from self._denial(call_id, tool, "permission was not granted", arguments)
        text = event["result"] if isinstance(event.get("result"), str) else None
        stop_reason = "refusal" if self._was_filtered else str(event.get("stop_reason"))
        if event.get("subtype") == "error_max_budget_usd":
            yield stream.OverBudget(self._stop_reason == stop_reason == "end_turn" and self._text_parts > 0)
        answer = None
        if event.get("is_error") or str(event.get("subtype")).startswith("error"):
            cause = text or "\n".join(map(str, listed(event.get("errors")))) or event.get("subtype") or ""
            fault = self._fault or self._fault_in(event, event.get("api_error_status"))
            yield stream.Failed("" if cause == "success" else str(cause), fault)
        elif event.get("num_turns") == 0:
            yield stream.Failed(f"it took the prompt for a command of its own and called no model: {text}")
        elif stop_reason in _CUT_SHORT:
            yield stream.Failed(_CUT_SHORT[stop_reason], Fault("incomplete"))
        else:
            yield stream.Recovered()
            answer = None if self._text_parts > 1 else text  # `result` holds only the last part.
        yield stream.Finished(answer)


def _longest_backoff(retry: dict[str, Any]) -> float:
    """claude's own wait doubles from half a second up to 32, plus a quarter at random. A longer one is the API's."""
    attempt = count(retry, "attempt")
    return 1.25 * (0.5 * 2.0 ** (attempt - 1) if 0 < attempt < 7 else 32)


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
    cli_home=claude_home,
    format=StreamFormat(reader=ClaudeReader, reports_cost=True, prices_at_end=True),
    mentions=mentions.CLAUDE,
    slash_guard=" ",
    efforts=("low", "medium", "high", "xhigh", "max"),
    takes_allow=True,
)
