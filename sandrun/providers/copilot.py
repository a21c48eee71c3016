"""GitHub Copilot CLI: its command line, its settings and login, and its stream."""

import re
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from sandrun.errors import Fault, FaultKind
from sandrun.event_values import Usage
from sandrun.providers import stream
from sandrun.providers.base import (
    AttachRequest,
    Call,
    CliFiles,
    Launch,
    Provider,
    Reader,
    StreamFormat,
    flag_words,
    plain_words_problem,
)
from sandrun.providers.cli_home import CliHome, UserSettings, first_enabled, folder_from, https, within
from sandrun.providers.parsing import (
    count,
    field_of,
    http_status,
    is_spent_budget,
    listed,
    reset_in,
    text_or_none,
    value_at,
)

_PERMISSIONS = {"read-only": "--deny-tool=write", "edit": "--allow-tool=write", "full": "--allow-all"}
_SESSION_FLAGS = ("--resume", "-r", "--continue", "--session-id", "--connect")
_WITH_SUBCOMMANDS = (
    *("git", "gh", "glab", "npm", "npx", "yarn", "pnpm", "cargo", "go", "pip", "poetry"),
    *("dotnet", "mvn", "gradle", "bundle", "composer", "mix", "swift", "flutter"),
)
"""The programs whose subcommands copilot's rules tell apart. They know any other command by its program alone."""
_PLAN_HOSTS = (
    "api.githubcopilot.com",
    "api.individual.githubcopilot.com",
    "api.business.githubcopilot.com",
    "api.enterprise.githubcopilot.com",
)

_KINDS: dict[str, FaultKind] = {
    "authentication": "auth",
    "authorization": "auth",
    "quota": "quota",
    "rate_limit": "rate_limit",
    "context_limit": "request",
}
_NO_CREDIT = ("insufficient_quota", "quota_exceeded", "billing_not_configured", "billing_error")
_CUT_SHORT = {
    "length": "the answer was cut off at the output limit",
    "content_filter": "a content filter stopped the answer",
}
_MOST_CONTINUATIONS = 2
_LOW_BALANCE = "Your credit balance is too low"
_BROKEN_STREAM = re.compile("error decoding response body|Failed to finalize [\\w-]+ stream")
_IN_BACKGROUND = re.compile(r"<command started in background with shellId: ([^>\s]+)>")
_SHELL_NUMBER = re.compile(r"<shellId: \S+ (?=completed with exit code)")


def allow_problem(entry: str) -> str | None:
    problem = plain_words_problem(entry)
    if problem:
        return problem
    program, *arguments = entry.split()
    narrowest_rule = [program]
    if arguments and program in _WITH_SUBCOMMANDS and arguments[0][0].isalpha():
        narrowest_rule.append(arguments[0])
    if narrowest_rule == entry.split():
        return None
    wider = " ".join(narrowest_rule)
    return f"copilot has no rule as narrow as `{entry}`; under `allow`, list `{wider}` or a script that runs it"


def launch(call: Call) -> Launch:
    usage_file = call.folder / "usage.json"
    argv = ["copilot", "--output-format", "json", _PERMISSIONS[call.permissions], f"--add-dir={call.artifacts}"]
    argv += [f"--usage-output-file={usage_file}", *call.model_flag()]
    argv += [f"--allow-tool=shell({command}:*)" for command in call.allowed(allow_problem)]
    for script in call.scripts:  # It runs nothing that lies outside its folders.
        argv += [f"--add-dir={script.parent}", f"--deny-tool=write({script})"]
    argv += [f"--deny-tool=shell({command}:*)" for command in call.deny]
    if call.effort:
        argv.append(f"--reasoning-effort={call.effort}")
    session = None
    if call.resume:
        session = call.resume.session_id
        argv.append(f"--resume={session}")
    elif not any(word.partition("=")[0] in _SESSION_FLAGS for word in call.args):
        # The stream names the session only at its end, too late to follow the session's log.
        session = str(uuid.uuid4())
        argv.append(f"--session-id={session}")
    log = None
    if session:
        log = home(call.env).sessions / session / "events.jsonl"
    env = {}
    if call.permissions != "full" and "COPILOT_ALLOW_ALL" in call.env:
        env["COPILOT_ALLOW_ALL"] = "false"  # Inherited, this variable would turn every mode into `full`.
    return Launch([*argv, *call.args], env=env, usage_file=usage_file, session_log=log)


def attach(request: AttachRequest) -> list[str]:
    flags = request.kept_flags("--model", "--reasoning-effort", "--agent", repeatable=["--add-dir"])
    return ["copilot", *flag_words(flags), f"--resume={request.session_id}"]


def home(env: Mapping[str, str]) -> CliHome:
    folder = folder_from(env, "COPILOT_HOME", ".copilot")
    return CliHome(
        folder=folder,
        sessions=folder / "session-state",
        settings=within(folder, "config.json settings.json mcp-config.json copilot-instructions.md agents skills"),
        login_advice="export a token as COPILOT_GITHUB_TOKEN, such as the one that `gh auth token` prints",
        variables=("COPILOT_*", "GH_TOKEN", "GITHUB_TOKEN", "GH_HOST"),
    )


def api_urls(settings: UserSettings) -> list[str]:
    env = settings.env
    if env.get("COPILOT_PROVIDER_BASE_URL"):
        return [env["COPILOT_PROVIDER_BASE_URL"]]
    host = (env.get("COPILOT_GH_HOST") or env.get("GH_HOST", "")).removeprefix("https://").rstrip("/")
    if host and host != "github.com":
        return https(host, f"api.{host}", f"copilot-api.{host}")
    return https("api.github.com", *_PLAN_HOSTS)


def credential(call: Call) -> stream.Credential | None:
    """Tells who pays. A GitHub token counts as a login, as both draw on their owner's Copilot plan."""
    if first_enabled(call.env, "COPILOT_PROVIDER_BASE_URL"):
        key = first_enabled(call.env, "COPILOT_PROVIDER_BEARER_TOKEN", "COPILOT_PROVIDER_API_KEY")
        return stream.Credential("api_key", key) if key else None
    return stream.Credential("login", first_enabled(call.env, "COPILOT_GITHUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN"))


class CopilotReader(Reader):
    """Reads copilot's stream, and its session's log, which alone tells the usage and why an answer ended."""

    def __init__(self) -> None:
        self._tools: dict[str, tuple[str, str]] = {}
        """The name and the command of each running call."""
        self._background: dict[str, str] = {}
        """The command of each shell that runs in the background."""
        self._failed_servers: set[str] = set()
        self._failure: stream.Retrying | None = None
        self._retry_is_reported = False
        self._has_failed = False
        self._deltas: list[str] = []
        """The pieces of a message that has not come whole. One that is cut at the output limit never does."""
        self._cut_parts = 0
        """How often the present message has been cut at the output limit and then continued."""
        self._answer_call: str | None = None
        """The id of the API call that gave the last whole message."""
        self._answer_cuts = 0
        """How often the last whole message was cut and continued."""
        self._finish_reasons: dict[str, str] = {}
        """Why each API call ended, by its id."""

    def stdout(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        match event:
            case {"type": str(kind), "data": dict(data)}:
                subagent = event.get("agentId") or data.get("parentToolCallId")
                yield from self._session_event(kind, data, str(subagent) if subagent else None)
            case {"type": "result"}:
                if isinstance(event.get("sessionId"), str):
                    yield stream.SessionId(event["sessionId"])
                self._has_failed = bool(event.get("exitCode"))
                if self._has_failed:
                    yield stream.Failed("")
                yield stream.Pending(())
                yield stream.Finished()
            case {"modelMetrics": dict(models)}:
                used = (_usage(model.get("usage")) for model in models.values() if isinstance(model, dict))
                yield stream.SessionTotal(sum(used, Usage()))

    def tool_results(self, event: dict[str, Any]) -> Iterator[stream.ToolResult]:
        match event:
            case {"type": "tool.execution_complete", "data": dict(data)}:
                text = text_or_none(field_of(data.get("result"), "content", value_at(data, "error", "message")))
                if text:
                    # Each command gets a new shell, whose number would make equal results differ.
                    text = _SHELL_NUMBER.sub("<", text)
                code = field_of(data.get("shellExecution"), "exitCode")
                is_error = data.get("success") is False
                yield stream.ToolResult(data.get("toolCallId"), text, is_error, code)

    def replay_fragments(self, text: str) -> Iterator[stream.StreamEvent]:
        self._deltas.append(text)
        yield stream.Fragment(text)

    def stderr(self, line: str) -> Iterator[stream.StreamEvent]:
        if line.startswith("Error: No authentication information found"):
            yield stream.Diagnosis(Fault("auth"))

    def session_log(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        match event:
            case {"type": "session.start", "data": {"copilotVersion": version}}:
                yield from stream.version_in(version)  # It updates itself, so this may not be its package's.
            case {"type": "session.usage_record", "data": {"usage": dict(usage)}}:
                reason = usage.get("finishReason")
                if usage.get("contentFilterTriggered"):
                    reason = "content_filter"
                self._finish_reasons[str(usage.get("apiCallId"))] = str(reason)
                yield stream.Spent(_usage(usage))
            case {"type": "session.compaction_complete", "data": dict(data)}:
                used = data.get("compactionTokensUsed")
                yield stream.Spent(_usage(used) if used else Usage(at_least=True), is_extra=True)

    def afterwards(self, files: CliFiles) -> Iterator[stream.StreamEvent]:
        reason = self._finish_reasons.get(str(self._answer_call))
        # Without the log, an answer that used up all continuations may or may not be whole.
        may_be_cut = reason is None and self._answer_cuts >= _MOST_CONTINUATIONS
        if self._cut_parts or may_be_cut:
            reason = "length"
        if reason in _CUT_SHORT and not self._has_failed:
            yield stream.Failed(_CUT_SHORT[reason], Fault("incomplete"))

    def _session_event(self, kind: str, data: dict[str, Any], subagent: str | None) -> Iterator[stream.StreamEvent]:
        is_own = subagent is None
        match kind:
            case "assistant.message_delta" | "assistant.reasoning_delta" | "assistant.tool_call_delta":
                text = str(data.get("deltaContent") or data.get("inputDelta", ""))
                is_speech = is_own and kind == "assistant.message_delta"
                if is_speech:
                    self._deltas.append(text)
                yield stream.Fragment(text, is_speech)
            case "tool.execution_partial_result":
                yield stream.Fragment("")
            case "assistant.turn_start":
                yield stream.Working()
                if is_own and self._background:
                    yield stream.Pending(())
            case "model.call_start" if self._failure:
                yield stream.Working()
                yield stream.Fragment("")  # It has woken from its wait.
            case "assistant.message" if is_own and isinstance(data.get("content"), str):
                yield stream.Message(data["content"], continues=self._cut_parts > 0)
                self._answer_call = str(data.get("apiCallId"))
                self._answer_cuts = self._cut_parts
                self._deltas = []
                self._cut_parts = 0
                self._failure = None
                if self._background and not data.get("toolRequests"):
                    yield stream.Pending(tuple(self._background.values()))
            case "assistant.turn_end" if is_own and "".join(self._deltas).strip():
                yield stream.Message("".join(self._deltas), continues=self._cut_parts > 0)
                self._deltas = []
                self._cut_parts += 1
            case "tool.execution_start" | "tool.execution_complete" | "system.notification":
                yield from self._tool_event(kind, data, subagent)
            case "session.mcp_servers_loaded":
                yield from stream.failed_servers("copilot", listed(data.get("servers")), self._failed_servers)
            case "session.mcp_server_status_changed":
                server = {**data, "name": data.get("serverName")}
                yield from stream.failed_servers("copilot", [server], self._failed_servers)
            case "model.call_failure" | "assistant.turn_retry":
                if is_own:
                    self._deltas = []
                yield from self._retry(kind, data)
            case "session.error":
                yield stream.Failed(str(data.get("message", "")), self._fault_of_error(data))
            case "abort":
                yield stream.Failed(f"it was aborted ({data.get('reason')})")

    def _tool_event(self, kind: str, data: dict[str, Any], subagent: str | None) -> Iterator[stream.StreamEvent]:
        call = str(data.get("toolCallId"))
        if kind == "tool.execution_start":
            name = str(data.get("toolName"))
            arguments = data.get("arguments")
            self._tools[call] = name, str(field_of(arguments, "command", name))
            yield stream.ToolCall(name, arguments, call, subagent)
            return
        name, command = self._tools.pop(call, ("a tool", ""))
        match data:
            case {"error": {"code": "denied", "message": message}}:
                yield stream.Denial(name, str(message).partition(". ")[0], id=call)
            case {"result": {"content": str(text)}} if started := _IN_BACKGROUND.match(text):
                self._background[started[1]] = command
            case {"kind": {"shellId": shell}}:
                self._background.pop(str(shell), None)

    def _retry(self, kind: str, data: dict[str, Any]) -> Iterator[stream.Retrying]:
        """Reports each retry once, though copilot has one event for the failure and another for the retry."""
        if kind == "model.call_failure":
            status = http_status(data.get("statusCode"))
            cause = str(data.get("errorMessage", "a request failed"))
            if status:
                cause = f"HTTP {status}: {cause}"
            self._failure = stream.Retrying(cause, _fault_of_request(data))
            # It announces a retry only once it has slept, which may be for hours.
            self._retry_is_reported = self._failure.fault not in (None, Fault("request"))
            if self._retry_is_reported:
                yield self._failure
        elif self._retry_is_reported:
            self._retry_is_reported = False
        elif self._failure and self._failure.fault == Fault("request"):
            yield stream.Retrying(self._failure.cause)  # It may have mended the request, as by compacting.
        else:
            yield self._failure or stream.Retrying("a request failed")

    def _fault_of_error(self, data: dict[str, Any]) -> Fault | None:
        before = self._failure.fault if self._failure else None
        message = str(data.get("message"))
        if before == Fault("quota") or data.get("errorCode") in _NO_CREDIT or is_spent_budget(message):
            return Fault("quota")
        kind = _KINDS.get(str(data.get("errorType")))
        if kind == "rate_limit":
            return Fault(kind, reset_in(message))
        if kind:
            return Fault(kind)
        if data.get("statusCode") is None and not before and _BROKEN_STREAM.search(message):
            return Fault("server")
        return Fault.of_status(http_status(data.get("statusCode"))) or before


def _fault_of_request(data: dict[str, Any]) -> Fault | None:
    message = str(data.get("errorMessage"))
    status = http_status(data.get("statusCode"))
    if data.get("errorCode") in _NO_CREDIT or data.get("errorType") in _NO_CREDIT or _LOW_BALANCE in message:
        return Fault("quota")
    if is_spent_budget(message):
        return Fault("quota")
    if status == 429:
        return Fault("rate_limit", reset_in(message))
    if status and status >= 400:
        return Fault.of_status(status)
    if _BROKEN_STREAM.search(message):
        return Fault("server")
    if data.get("failureKind") == "transport":
        return Fault("network")
    return None


def _usage(usage: Any) -> Usage:
    return Usage(count(usage, "inputTokens"), count(usage, "outputTokens"), None, count(usage, "cacheReadTokens"))


PROVIDER = Provider(
    program="copilot",
    package="@github/copilot",
    tested="1.0.102",
    launch=launch,
    attach=attach,
    credential=credential,
    api_urls=api_urls,
    cli_home=home,
    format=StreamFormat(reader=CopilotReader, shows_recovery=True, tokens_need_usage_file=True),
    sessions=("continue",),
    efforts=("none", "minimal", "low", "medium", "high", "xhigh", "max"),
    takes_allow=True,
    allow_problem=allow_problem,
)
