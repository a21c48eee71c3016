"""Reads what codex prints: the events on stdout, and the log on stderr, which alone tells of waits and MCP servers."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from sandrun.errors import Fault
from sandrun.providers import stream
from sandrun.providers.base import CliFiles, Reader
from sandrun.providers.codex.faults import fault_in
from sandrun.providers.codex.sessions import SessionFiles, codex_folder, usage_in
from sandrun.providers.parsing import listed, result_text, value_at
from sandrun.text import as_text

_NOT_TOOLS = ("agent_message", "reasoning", "error", "todo_list")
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


class CodexReader(Reader):
    """Reads one turn of codex. Its answer is the last message that is no commentary and that no tool call follows."""

    def __init__(self) -> None:
        self._thread = ""
        self._running_tools: set[str] = set()
        self._subagents: set[str] | None = None
        self._failure: str | None = None
        self._answer: str | None = None
        self._owes_answer = False
        self._ran_a_command = False
        self._sandbox_error: str | None = None
        # A retry's notice comes on stdout and the end of its wait on stderr, so either may be first.
        # Each is kept under the number of its retry until the other has come.
        self._notices: dict[str | None, stream.Retrying] = {}
        self._wake_times: dict[str | None, float] = {}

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
                yield self._retry(message)
            case {"type": "error", "message": str(message)}:
                yield stream.Failed(message, fault_in(message))
            case {"type": "turn.failed"}:
                error = event.get("error")
                if isinstance(error, dict):
                    error = str(error.get("message", ""))
                self._failure = str(error or "")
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

    def tool_results(self, event: dict[str, Any]) -> Iterator[stream.ToolResult]:
        match event:
            case {"type": "item.completed", "item": {"type": str(kind)}} if kind not in _NOT_TOOLS:
                item = event["item"]
                is_error = item.get("status") in ("failed", "declined")
                yield stream.ToolResult(item.get("id"), _output_of(item), is_error, item.get("exit_code"))

    def _message(self, text: str, is_commentary: bool) -> Iterator[stream.StreamEvent]:
        yield stream.Message(text)
        if is_commentary:
            self._owes_answer = self._answer is None
            yield stream.Working()  # So a signal in it does not count.
        elif text.strip():
            self._answer = text
            self._owes_answer = False

    def _tool(self, item: dict[str, Any], has_ended: bool) -> Iterator[stream.StreamEvent]:
        item_id = str(item.get("id"))
        if item_id not in self._running_tools:
            self._answer = None
            about = item.get("command") or item.get("changes") or item.get("tool") or item.get("query")
            if item.get("arguments"):
                about = f"{about} {as_text(item['arguments'])}"
            yield stream.ToolCall(item["type"], about, item_id)
        self._running_tools.add(item_id)
        if has_ended:
            self._running_tools.remove(item_id)
        if item.get("status") == "declined":
            yield stream.Denial(item["type"], "the command needs an approval", id=item_id)
        elif item["type"] == "collab_tool_call":
            self._subagents = {*(self._subagents or ()), *map(str, listed(item.get("receiver_thread_ids")))}
        elif item["type"] == "command_execution" and has_ended and not self._ran_a_command:
            self._check_sandbox(item)

    def _check_sandbox(self, item: dict[str, Any]) -> None:
        """Notices a sandbox that cannot start. One command that runs shows that it works, whatever the others print."""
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
                self._wake_times = {sleep[2]: datetime.fromisoformat(sleep[1]).timestamp() + float(sleep[3])}
            notice = self._notice_with_sleep()
            if notice:
                yield notice

    def _retry(self, message: str) -> stream.Retrying:
        retry = re.match(_RETRY, message)
        if retry:
            notice = stream.Retrying(message, fault_in(retry[2]))
            self._notices = {retry[1]: notice}
        else:
            notice = stream.Retrying(message)
            self._notices = {None: notice}
        return self._notice_with_sleep() or notice

    def _notice_with_sleep(self) -> stream.Retrying | None:
        """A retry of which both halves have come. Those of subagents are only in the log, and stall nothing."""
        for retry in self._notices.keys() & self._wake_times.keys():
            wakes_at = self._wake_times.pop(retry)
            wait = wakes_at - time.time()
            if wait > 0:
                notice = self._notices.pop(retry)
                fault = notice.fault
                # codex retries a 429 only when, and for as long as, the server says so.
                if "last status: 429" in notice.cause:
                    fault = Fault("rate_limit", wakes_at)
                return stream.Retrying(notice.cause, fault, wait)
        return None

    def afterwards(self, files: CliFiles) -> Iterator[stream.StreamEvent]:
        session = SessionFiles(codex_folder(files.env) / "sessions", files, self._thread)
        if self._failure is not None:
            yield from session.failed_turn(self._failure)
        if self._subagents is not None:
            yield stream.Spent(session.subagents_usage(self._subagents))

    def version(self, files: CliFiles) -> Iterator[stream.CliVersion]:
        return stream.version_in(SessionFiles(codex_folder(files.env) / "sessions", files, self._thread).cli_version())


def _output_of(item: dict[str, Any]) -> str | None:
    """What a command printed, or what another tool returned."""
    returned = value_at(item, "error", "message") or value_at(item, "result", "content") or item.get("agents_states")
    content = item.get("aggregated_output", returned)
    if content is None:
        return None
    if isinstance(content, dict):
        return as_text(content)
    return result_text(content)
