"""Claude Code: its command line, its settings and login, and its stream."""

import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from sandrun.errors import Fault, FaultKind
from sandrun.event_values import Usage
from sandrun.providers import stream
from sandrun.providers.base import (
    LONGEST_MENTION,
    AttachRequest,
    Call,
    Exists,
    Launch,
    Mentions,
    Provider,
    Reader,
    StreamFormat,
    flag_words,
)
from sandrun.providers.cli_home import (
    CliHome,
    UserSettings,
    first_enabled,
    folder_from,
    https,
    read_json,
    read_settings,
    within,
)
from sandrun.providers.parsing import (
    count,
    field_of,
    http_status,
    is_spent_budget,
    listed,
    number,
    reset_in,
    result_text,
    seconds_in,
    table_at,
    text_at,
    text_in,
    text_or_none,
    value_at,
)

_MODES = {"read-only": "dontAsk", "edit": "acceptEdits", "full": "bypassPermissions"}
_DISABLED_TOOL = r"No such tool available: (\w+)\. \w+ is disabled[^<]*"
_CLOUD_VARIABLES = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")
_MENTION_START = r"(?<![^\s\ufeff\u3002\u3001\uff1f\uff01])@(?=@*[^\s@]|@*\Z)"

# These tools write to the main checkout whatever the mode, or start work that outlives the call.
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
    env = {}
    if call.permissions != "full" or _is_in_worktree(call.cwd):
        denied = [*_WAYS_OUT, *(f"Bash({command} *)" for command in call.deny)]
        if call.permissions == "read-only":
            denied = [*_EDITS, *denied]
        # The hook comes as a plugin, since only the last --settings counts and `args` may hold one.
        plugin = call.shared_folder / "stay-in-place"
        argv += [f"--disallowedTools={','.join(denied)}", f"--plugin-dir={plugin}"]
        files[plugin / "hooks/hooks.json"] = _NO_WORKTREES
    if call.effort:
        argv.append(f"--effort={call.effort}")
        if "CLAUDE_CODE_EFFORT_LEVEL" in call.env:  # This variable would beat the flag.
            env["CLAUDE_CODE_EFFORT_LEVEL"] = call.effort
    if call.resume:
        argv.append(f"--resume={call.resume.session_id}")
        if call.resume.mode == "fork":
            argv.append("--fork-session")
    return Launch([*argv, *call.args, *_dollar_limit(call)], env=env, files=files)


def _is_in_worktree(cwd: Path) -> bool:
    for folder in (cwd, *cwd.parents):
        if (folder / ".git").exists():
            return (folder / ".git").is_file()
    return False


def _dollar_limit(call: Call) -> list[str]:
    """The flag that holds this one call to what is left of the budget, unless `args` has a lower limit."""
    if call.usd_left is None:
        return []
    words = (word for argument in call.args for word in argument.split("=", 1))
    given = [value for flag, value in pairwise(words) if flag == "--max-budget-usd"]
    if given and re.fullmatch(r"\d*\.?\d+", given[-1]) and float(given[-1]) < call.usd_left:
        return []
    # Rounded up, so that the budget is sure to be spent when claude stops.
    return [f"--max-budget-usd={max(call.usd_left, 0) + 1e-6:.6f}"]


def attach(request: AttachRequest) -> list[str]:
    flags = request.kept_flags("--model", "--effort", "--agent", "--settings", repeatable=["--mcp-config"])
    return ["claude", *flag_words(flags), f"--resume={request.session_id}"]


def _may_attach(text: str, exists: Exists) -> bool:
    """Whether claude may attach something for `text`, which follows an `@`.

    A mention attaches a file or folder, a subagent, or an MCP server's resource, which is written `server:uri`.
    """
    word = re.split(r"[ \t\r\n]", text)[0]
    if len(word) == LONGEST_MENTION or word.startswith("agent-") or re.search(r":\S", word):
        return True
    if text.startswith('"'):
        word, closing_quote, _ = text[1:].partition('"')
        if not closing_quote or word.endswith("(agent)"):
            return True
    # It drops a range of lines and the punctuation at the end, so the name may stop at any such sign.
    names = {word, *(word[: sign.start()] for sign in re.finditer(r"[^\w./-]|[^\0-\x7f]", word))}
    names |= {name.rstrip("./-") for name in names}
    paths = {os.path.normpath(name.strip()) for name in names if name.strip()}
    return any(path.startswith(("/", "~", "..")) or exists(path) for path in paths)


def home(env: Mapping[str, str]) -> CliHome:
    return _home_at(folder_from(env, "CLAUDE_CONFIG_DIR", ".claude"), folder_from(env, "CLAUDE_CONFIG_DIR", ""))


@cache
def _home_at(folder: Path, folder_of_account: Path) -> CliHome:
    account = folder_of_account / ".claude.json"
    return CliHome(
        folder=folder,
        sessions=folder / "projects",
        settings=(account, *within(folder, "settings.json CLAUDE.md agents commands skills rules plugins hooks")),
        logins=within(folder, ".credentials.json"),
        subscriptions=("claudeAiOauth",),
        renewal_lock=folder / ".oauth_refresh.lock",
        login_advice="run `claude setup-token`, and export its token as CLAUDE_CODE_OAUTH_TOKEN",
        variables=("ANTHROPIC_*", "CLAUDE_*", "DISABLE_*"),
    )


def api_urls(settings: UserSettings) -> list[str]:
    url = text_at(settings.json("settings.json"), "env", "ANTHROPIC_BASE_URL") or settings.env.get("ANTHROPIC_BASE_URL")
    if not url:
        return https("api.anthropic.com", "platform.claude.com")
    if text_at(settings.json(".credentials.json"), "claudeAiOauth", "refreshToken"):
        return [url, *https("platform.claude.com")]
    return [url]


def _credential(env: Mapping[str, str], key_source: str) -> stream.Credential:
    """Tells who pays. `key_source` is the stream's `apiKeySource`, which is "none" for all but a plain API key."""
    if key_source != "none":
        is_a_variable = bool(env.get(key_source))
        return stream.Credential("api_key", key_source, overrides_login=is_a_variable and _has_login(env))
    env_in_settings = value_at(read_json(home(env).folder / "settings.json"), "env")
    cloud = first_enabled(env, *_CLOUD_VARIABLES) or first_enabled(env_in_settings, *_CLOUD_VARIABLES)
    if cloud:
        return stream.Credential("cloud", cloud)
    if first_enabled(env, "ANTHROPIC_AUTH_TOKEN"):
        return stream.Credential("api_key", "ANTHROPIC_AUTH_TOKEN", overrides_login=_has_login(env))
    if value_at(env_in_settings, "ANTHROPIC_AUTH_TOKEN"):
        return stream.Credential("api_key", "settings.json")
    return stream.Credential("login", first_enabled(env, "CLAUDE_CODE_OAUTH_TOKEN"))


def _has_login(env: Mapping[str, str]) -> bool:
    if first_enabled(env, "CLAUDE_CODE_OAUTH_TOKEN") or _saved_login(env):
        return True
    # On macOS the login is in the keychain, and only the account is in a file.
    return b'"oauthAccount"' in read_settings(folder_from(env, "CLAUDE_CONFIG_DIR", "") / ".claude.json")


def _saved_login(env: Mapping[str, str]) -> Any:
    return value_at(read_json(home(env).logins[0]), "claudeAiOauth")


class ClaudeReader(Reader):
    """Reads claude's stream, in which the messages of subagents are mixed with the agent's own."""

    def __init__(self) -> None:
        self._last_counted: dict[str, Any] = {}
        """For the agent and each subagent, the id of the last message whose usage was counted."""
        self._output_counted = 0
        """The output tokens of the agent's present message that are reported already."""
        self._denied_calls: set[str] = set()
        self._failed_servers: set[str] = set()
        self._fault: Fault | None = None
        self._resets_at: float | None = None
        self._has_spent_window = False
        self._uses_saved_login = False
        self._is_streaming = False
        self._stop_reason: str | None = None
        self._message_id: Any = None
        self._text_parts = 0
        """How many texts the present message has, counting those of the messages that it continues."""
        self._was_filtered = False

    def stdout(self, event: dict[str, Any]) -> Iterable[stream.StreamEvent]:
        subagent = event.get("parent_tool_use_id")
        match event.get("type"):
            case "stream_event" if isinstance(event.get("event"), dict):
                return self._streamed(event["event"], subagent)
            case "assistant" if isinstance(event.get("message"), dict):
                if not event.get("error"):
                    return self._assistant(event["message"], subagent)
                if not subagent:
                    self._fault = self._fault_in(event, event.get("api_error_status"))
            case "user":
                return self._disabled_tools(listed(value_at(event, "message", "content")))
            case "rate_limit_event" if isinstance(event.get("rate_limit_info"), dict):
                self._remember_limit(event["rate_limit_info"])
            case "system":
                return self._system(event)
            case "result":
                return self._result(event)
        return ()

    def tool_results(self, event: dict[str, Any]) -> Iterable[stream.ToolResult]:
        if event.get("type") != "user":
            return ()
        blocks = listed(value_at(event, "message", "content"))
        return [_tool_result(block) for block in blocks if field_of(block, "type") == "tool_result"]

    def _streamed(self, event: dict[str, Any], subagent: Any) -> Iterable[stream.StreamEvent]:
        delta = event.get("delta")
        if event.get("type") == "content_block_delta" and isinstance(delta, dict):
            text = delta.get("text") or delta.get("partial_json") or delta.get("thinking", "")
            return [stream.Fragment(str(text), "text" in delta and not subagent)]
        if subagent:
            return ()
        return self._message_start_or_end(event)

    def _message_start_or_end(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        match event:
            case {"type": "message_start"}:
                self._is_streaming = True
                self._fault = None
                yield stream.Working()
            case {"type": "message_delta", "delta": {"stop_reason": str(reason)}}:
                self._is_streaming = False
                self._stop_reason = reason
                self._was_filtered |= reason == "refusal"
                # A message's blocks came with the count from its start.
                uncounted = count(event.get("usage"), "output_tokens") - self._output_counted
                if uncounted > 0:
                    self._output_counted += uncounted
                    yield stream.Spent(Usage(0, uncounted))

    def _assistant(self, message: dict[str, Any], subagent: Any) -> Iterator[stream.StreamEvent]:
        # Each block of a message comes as an event of its own, with the same usage.
        if "usage" in message and message.get("id") != self._last_counted.get(str(subagent)):
            self._last_counted[str(subagent)] = message.get("id")
            usage = _usage(message["usage"])
            if not subagent:
                self._output_counted = usage.output_tokens
            yield stream.Spent(usage)
        if not subagent:
            yield self._own_message(message)
        for block in listed(message.get("content")):
            if field_of(block, "type") == "tool_use" and isinstance(block.get("name"), str):
                if not subagent:
                    self._text_parts = 0
                    self._was_filtered = False
                yield stream.ToolCall(block["name"], block.get("input"), block.get("id"), subagent and str(subagent))

    def _own_message(self, message: dict[str, Any]) -> stream.Message:
        message_id = message.get("id")
        if message_id != self._message_id or message_id is None:
            if self._stop_reason not in ("max_tokens", "pause_turn"):
                self._text_parts = 0
            self._message_id = message_id
            self._stop_reason = None
        continues = self._text_parts > 0
        text = text_in(message.get("content"))
        if text.strip():
            self._text_parts += 1
        return stream.Message(text, continues)

    def _system(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        match event:
            case {"subtype": "init", "session_id": str(session)}:
                yield stream.SessionId(session)
                yield from stream.version_in(event.get("claude_code_version"))
                if self.call and isinstance(event.get("apiKeySource"), str):
                    credential = _credential(self.call.env, event["apiKeySource"])
                    self._uses_saved_login = credential.kind == "login" and credential.source is None
                    yield credential
                yield from stream.failed_servers("claude", listed(event.get("mcp_servers")), self._failed_servers)
            case {"subtype": "api_retry"}:
                yield self._retry(event)
            case {"subtype": "permission_denied"}:
                yield from self._denial(event.get("tool_use_id"), event.get("tool_name"), event.get("message", ""))
            case {"subtype": "background_tasks_changed", "tasks": list(tasks)}:
                yield stream.Pending(tuple(map(_task_name, tasks)))

    def _disabled_tools(self, blocks: list[Any]) -> Iterator[stream.Denial]:
        for block in blocks:
            match block:
                case {"is_error": True, "content": str(text)} if text.startswith("<tool_use_error>"):
                    disabled = re.search(_DISABLED_TOOL, text)
                    if disabled:
                        yield from self._denial(block.get("tool_use_id"), disabled[1], disabled[0])

    def _denial(self, call_id: Any, tool: Any, reason: Any, arguments: Any = None) -> Iterator[stream.Denial]:
        """Gives a denial only once, although claude may report it in several events."""
        if str(call_id) not in self._denied_calls:
            self._denied_calls.add(str(call_id))
            is_way_out = tool in _WAYS_OUT or (tool == "Agent" and "isolation:" in str(reason))
            yield stream.Denial(str(tool), str(reason), is_way_out, call_id, arguments)

    def _result(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        if isinstance(event.get("session_id"), str):
            yield stream.SessionId(event["session_id"])
        if any(field_of(model, "costBasis") == "unknown" for model in table_at(event, "modelUsage").values()):
            yield stream.NotionalPrice()
        yield stream.SessionTotal(_session_total(event))
        for denial in listed(event.get("permission_denials")):
            match denial:
                case {"tool_name": tool}:
                    reason = "permission was not granted"
                    yield from self._denial(denial.get("tool_use_id"), tool, reason, denial.get("tool_input"))
        text = text_or_none(event.get("result"))
        stop_reason = "refusal" if self._was_filtered else str(event.get("stop_reason"))
        if event.get("subtype") == "error_max_budget_usd":
            yield stream.OverBudget(self._stop_reason == stop_reason == "end_turn" and self._text_parts > 0)
        answer = None
        if event.get("is_error") or str(event.get("subtype")).startswith("error"):
            errors = "\n".join(map(str, listed(event.get("errors"))))
            cause = text or errors or event.get("subtype") or ""
            fault = self._fault or self._fault_in(event, event.get("api_error_status"))
            yield stream.Failed("" if cause == "success" else str(cause), fault)
        elif event.get("num_turns") == 0:
            yield stream.Failed(f"it took the prompt for a command of its own and called no model: {text}")
        elif stop_reason in _CUT_SHORT:
            yield stream.Failed(_CUT_SHORT[stop_reason], Fault("incomplete"))
        else:
            yield stream.Recovered()
            if self._text_parts <= 1:  # Of several parts, `result` holds only the last.
                answer = text
        yield stream.Finished(answer)

    def _remember_limit(self, limit: dict[str, Any]) -> None:
        """Keeps the reset of a subscription's spent window, for the error that may follow."""
        is_spent = limit.get("status") == "rejected" and not limit.get("isUsingOverage")
        self._resets_at = number(limit.get("resetsAt")) if is_spent else None
        self._has_spent_window = self._resets_at is not None and limit.get("rateLimitType") != "overage"

    def _retry(self, event: dict[str, Any]) -> stream.Retrying:
        status = http_status(event.get("error_status"))
        wait = seconds_in(event.get("retry_delay_ms")) or 0.0
        response = f"HTTP {status}" if status else "no answer from the API"
        cause = f"{event.get('error', 'unknown')} ({response})"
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

    def _fault_in(self, event: dict[str, Any], status: Any) -> Fault | None:
        """The fault that an error, a retry or a result shows. `status` is its HTTP status, if it has one."""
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
        if fault == Fault("rate_limit"):
            return Fault("rate_limit", self._resets_at or reset_in(said))
        return fault

    def _renewal_has_failed(self) -> bool:
        """Whether the saved login has run out although it could be renewed, which means that its service is down.

        If that service refuses, claude says so and ends. If it is down, claude goes on with the old token.
        """
        if not (self.call and self._uses_saved_login):
            return False
        login = _saved_login(self.call.env)
        expires_at = seconds_in(field_of(login, "expiresAt"))
        return bool(field_of(login, "refreshToken") and expires_at and expires_at < time.time())


def _tool_result(block: dict[str, Any]) -> stream.ToolResult:
    text = result_text(block.get("content"))
    is_error = bool(block.get("is_error"))
    exited = re.match(r"Exit code (\d{1,3})(?:\n|$)", text)
    if is_error and exited:
        return stream.ToolResult(block.get("tool_use_id"), text[exited.end() :], is_error, int(exited[1]))
    return stream.ToolResult(block.get("tool_use_id"), text, is_error)


def _task_name(task: Any) -> str:
    if isinstance(task, dict):
        task = task.get("description")
    return str(task or "unnamed")


def _longest_backoff(retry: dict[str, Any]) -> float:
    """The most seconds that claude would wait of its own accord before this retry. A longer wait is the API's.

    Its wait doubles from half a second up to 32, plus a quarter at random.
    """
    attempt = count(retry, "attempt")
    seconds = 32.0
    if 0 < attempt < 7:
        seconds = 0.5 * 2 ** (attempt - 1)
    return 1.25 * seconds


def _usage(usage: Any, usd: float | None = None) -> Usage:
    given = count(usage, "input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
    return Usage(given, count(usage, "output_tokens"), usd, count(usage, "cache_read_input_tokens"))


def _session_total(result: dict[str, Any]) -> Usage:
    usd = number(result.get("total_cost_usd"))
    by_model = table_at(result, "modelUsage")
    if not by_model:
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
    attach=attach,
    cli_home=home,
    api_urls=api_urls,
    format=StreamFormat(reader=ClaudeReader, reports_cost=True, prices_at_end=True),
    mentions=Mentions(_MENTION_START, _may_attach),
    slash_guard=" ",
    efforts=("low", "medium", "high", "xhigh", "max"),
    takes_allow=True,
)
