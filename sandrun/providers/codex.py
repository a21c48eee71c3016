"""OpenAI Codex."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from sandrun.errors import Fault
from sandrun.providers import credentials, stream
from sandrun.providers.base import Call, CliFiles, Launch, Provider, Reader, StreamFormat
from sandrun.providers.cli_home import codex_home
from sandrun.providers.codex_faults import fault_in
from sandrun.providers.codex_sessions import SessionFiles, usage_in
from sandrun.providers.json_values import field_of, listed, result_text
from sandrun.text import as_text

_SANDBOXES = {"read-only": "read-only", "edit": "workspace-write", "full": "danger-full-access"}
_NOT_TOOLS = ("agent_message", "reasoning", "error", "todo_list")
# Only its log says how long it will sleep before a retry, and that an MCP server is down.
_LOGGED = "codex_core::responses_retry=warn,codex_mcp::rmcp_client=warn"
_RETRY = r"(?s)Reconnecting\.\.\. (?:(\d+)/\d+|[^(]*) \((.*)\)"
_SLEEP = r"(\d{4}-[\d-]{5}T[\d:.]+Z) +WARN codex_core::responses_retry: (?:.* retries=(\d+) )?.*delay=(\d+(?:\.\d+)?)s"
_FAILED_SERVER = r'\S+ +WARN codex_mcp::rmcp_client: MCP server startup failed server_name="([^"]*)"'
_NO_NAMESPACE = r"bwrap: .*(namespace|[ug]id map|RTM_NEWADDR|RTM_NEWLINK).*"
_SANDBOX_CURE = (
    "It needs user namespaces. On Ubuntu 24.04, allow them with "
    "`sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0`, or give bwrap an AppArmor profile. "
    "In a container that is itself the sandbox, set `permissions: full`."
)
_REJECTED_PATCH = re.compile(r" ERROR codex_core::\S+ error=(patch rejected.*)")


def launch(call: Call) -> Launch:
    """`allow` adds nothing: codex runs any command in its sandbox, and its own allow rules would lift that sandbox."""
    # Its help calls -c deprecated, but `exec` ignores -a and has no other flag for these two settings.
    argv = ["codex", "exec", "--json", "-c", 'approval_policy="never"', "-s", _SANDBOXES[call.permissions]]
    # A login shell would reset PATH, and so lose the virtual environment in which the checks run.
    argv += ["-c", "allow_login_shell=false"]
    if call.effort:
        argv += ["-c", f"model_reasoning_effort={json.dumps(call.effort)}"]
    if call.permissions == "edit":
        argv.append(f"--add-dir={call.artifacts}")
    argv += [*call.model_flag(), *call.args]
    if call.resume:
        argv += ["fork" if call.resume.mode == "fork" else "resume", call.resume.session_id]
    return Launch([*argv, "-"], {"RUST_LOG": f"{call.env.get('RUST_LOG') or 'error'},{_LOGGED}"})


class CodexReader(Reader):
    def __init__(self) -> None:
        self._thread = ""
        self._started: set[str] = set()
        self._subagents: set[str] | None = None
        self._failure: str | None = None
        self._answer: str | None = None
        self._owes_answer = self._ran_a_command = False
        self._sandbox_error: str | None = None
        # Both by the number of the retry. They come on two pipes, so either may be first.
        self._notices: dict[str | None, stream.Retrying] = {}
        self._wakings: dict[str | None, float] = {}

    def stdout(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        if self._notices and "item" in event:
            self._notices = {}
        match event:
            case {"type": "thread.started", "thread_id": str(session)}:
                self._thread = session
                yield stream.SessionId(session)
            case {"type": "turn.started"}:
                yield stream.Working()
            case {"type": "item.completed", "item": {"type": "agent_message", "text": str(text)}}:
                yield from self._message(text, is_commentary=event["item"].get("phase") == "commentary")
            case {"type": "item.completed", "item": {"type": "reasoning"}}:
                yield stream.Recovered()
            case {"type": "item.started" | "item.completed", "item": {"type": str(kind)}} if kind not in _NOT_TOOLS:
                yield from self._tool(event["item"], has_ended=event["type"] == "item.completed")
            case {"type": "error", "message": str(message)} if message.startswith("Reconnecting"):
                retry = re.match(_RETRY, message)
                notice = stream.Retrying(message, fault_in(retry[2]) if retry else None)
                self._notices = {retry[1] if retry else None: notice}
                yield self._notice_with_sleep() or notice
            case {"type": "error", "message": str(message)}:
                yield stream.Failed(message, fault_in(message))
            case {"type": "turn.failed"}:
                error = event.get("error")
                self._failure = str(error.get("message", "") if isinstance(error, dict) else error or "")
                yield stream.Failed(self._failure, fault_in(self._failure))
                yield stream.Finished()
            case {"type": "turn.completed"}:
                yield stream.SessionTotal(usage_in(event.get("usage")))
                yield stream.Recovered()
                if self._sandbox_error and not self._ran_a_command:
                    yield stream.Failed(f"codex's sandbox cannot start ({self._sandbox_error}). {_SANDBOX_CURE}")
                elif self._owes_answer:
                    yield stream.Failed("the model said what it would do, and then gave no answer", Fault("incomplete"))
                yield stream.Finished(self._answer)

    def results(self, event: dict[str, Any]) -> Iterator[stream.ToolResult]:
        match event:
            case {"type": "item.completed", "item": {"type": str(kind)}} if kind not in _NOT_TOOLS:
                item = event["item"]
                content = field_of(item.get("error"), "message") or field_of(item.get("result"), "content")
                content = item.get("aggregated_output", content or item.get("agents_states"))
                text = as_text(content) if type(content) is dict else None if content is None else result_text(content)
                is_error = item.get("status") in ("failed", "declined")
                yield stream.ToolResult(item.get("id"), text, is_error, item.get("exit_code"))

    def _message(self, text: str, is_commentary: bool) -> Iterator[stream.StreamEvent]:
        yield stream.Message(text)
        if is_commentary:
            self._owes_answer = self._answer is None
            yield stream.Working()  # So a signal in it does not count.
        elif text.strip():
            self._answer, self._owes_answer = text, False

    def _tool(self, item: dict[str, Any], has_ended: bool) -> Iterator[stream.StreamEvent]:
        item_id = str(item.get("id"))
        if item_id not in self._started:
            self._answer = None
            about = item.get("command") or item.get("changes") or item.get("tool") or item.get("query")
            if item.get("arguments"):
                about = f"{about} {as_text(item['arguments'])}"
            yield stream.ToolCall(item["type"], about, item_id)
        self._started.add(item_id)
        if has_ended:
            self._started.remove(item_id)
        if item.get("status") == "declined":
            yield stream.Denial(item["type"], "the command needs an approval", id=item_id)
        elif item["type"] == "collab_tool_call":
            self._subagents = {*(self._subagents or ()), *map(str, listed(item.get("receiver_thread_ids")))}
        elif item["type"] == "command_execution" and has_ended and not self._ran_a_command:
            self._note_command(item)

    def _note_command(self, item: dict[str, Any]) -> None:
        """One command that runs shows that the sandbox works, whatever the others print."""
        output = str(item.get("aggregated_output")).strip()
        has_failed = item.get("exit_code") == 1 and "bwrap" not in str(item.get("command"))
        if has_failed and re.fullmatch(_NO_NAMESPACE, output):
            self._sandbox_error = output
        else:
            self._ran_a_command = True

    def stderr(self, line: str) -> Iterator[stream.StreamEvent]:
        if rejected := _REJECTED_PATCH.search(line):
            yield stream.Denial("apply_patch", rejected[1])
        elif line.startswith("Error: Not logged in"):
            yield stream.Diagnosis(Fault("auth"))
        elif server := re.match(_FAILED_SERVER, line):
            yield stream.Caution(f"codex goes on without its MCP server {server[1]}, which failed to start")
        elif sleep := re.match(_SLEEP, line):
            with suppress(ValueError):
                self._wakings = {sleep[2]: datetime.fromisoformat(sleep[1]).timestamp() + float(sleep[3])}
            if notice := self._notice_with_sleep():
                yield notice

    def _notice_with_sleep(self) -> stream.Retrying | None:
        """The log also has the retries of subagents, which the stream leaves out and which stall nothing."""
        for retry in self._notices.keys() & self._wakings.keys():
            notice, wakes_at = self._notices[retry], self._wakings.pop(retry)
            if (wait := wakes_at - time.time()) > 0:
                del self._notices[retry]
                # It retries a 429 only when, and for as long as, the server says so.
                is_reset = "last status: 429" in notice.cause
                return stream.Retrying(notice.cause, Fault("rate_limit", wakes_at) if is_reset else notice.fault, wait)
        return None

    def afterwards(self, files: CliFiles) -> Iterator[stream.StreamEvent]:
        session = SessionFiles(codex_home(files.env).sessions, files, self._thread)
        if self._failure is not None:
            yield from session.failed_turn(self._failure)
        if self._subagents is not None:
            yield stream.Spent(session.subagents_usage(self._subagents))

    def version(self, files: CliFiles) -> Iterator[stream.CliVersion]:
        return stream.version_in(SessionFiles(codex_home(files.env).sessions, files, self._thread).cli_version())


PROVIDER = Provider(
    program="codex",
    package="@openai/codex",
    tested="0.177.4",
    launch=launch,
    credential=credentials.of_codex,
    cli_home=codex_home,
    # It shows nothing until an answer is whole, so silence after a retry may be a recovery.
    format=StreamFormat(reader=CodexReader, shows_recovery=False),
    efforts=("low", "medium", "high", "xhigh", "max", "ultra"),
    takes_allow=True,
)
