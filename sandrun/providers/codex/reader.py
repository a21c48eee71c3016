"""Reads what codex says of a call: its stream, and afterwards its session file, which has what the stream lacks.

The kind of a failure comes from the code in that file, or else from codex's own fixed wording.
"""

import os
import re
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from sandrun.errors import Fault, FaultKind
from sandrun.event_values import Usage
from sandrun.limits import MIB
from sandrun.providers import stream
from sandrun.providers.base import CliFiles, Reader
from sandrun.providers.cli_home import folder_from, names_in, read_part
from sandrun.providers.parsing import (
    Wordings,
    count,
    fault_worded,
    field_of,
    is_spent_budget,
    json_lines,
    listed,
    number,
    renewal_fault,
    reset_in,
    result_text,
    value_at,
)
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

_FIRST_LINE_BYTES = MIB // 4
_END_BYTES = 4 * MIB
_SUBAGENTS_BYTES = 64 * MIB
_DAY = 86400

KIND_OF_CODE: Mapping[str, FaultKind] = {
    "unauthorized": "auth",
    "api_key_spend_limit_exceeded": "quota",
    "project_spend_limit_exceeded": "quota",
    "organization_spend_limit_exceeded": "quota",
    "bad_request": "request",
    "context_window_exceeded": "request",
    "invalid_prompt": "request",
    "model_not_found": "request",
    "rate_limit_exceeded": "rate_limit",
    "internal_server_error": "server",
    "server_overloaded": "server",
    "bio_policy": "incomplete",
    "cyber_policy": "incomplete",
}
"""The kind of each error code in a session file.

`usage_limit_exceeded` is left out, as it stands both for spent credit and for a spent usage window.
"""

_CUT = "stream disconnected before completion: "
# Each is matched at the start, as the server's own text may follow.
_WORDINGS: Wordings = {
    "auth": "Missing environment variable|Your access token could not be refreshed",
    "quota": "Quota exceeded|Your workspace is out of credits|You hit your spend cap|To use Codex with your ChatGPT",
    "rate_limit": f"You.ve hit your usage limit|rate limit exceeded|{_CUT}Rate limit reached",
    "request": "Codex ran out of room in the model|The model `[^`]*` does not exist",
    "incomplete": f"({_CUT})?Incomplete response returned",
    "network": f"Connection failed|{_CUT}(Connection refused|failed to lookup address|error sending request)",
    "server": f"We.re currently experiencing high demand|Selected model is at capacity|{_CUT}",
}
_STATUS = r"(?:unexpected status|exceeded retry limit, last status:) (\d{3})"
_RESET_TIME = r"[Tt]ry again at (?:(\w{3} \d+)(?:st|nd|rd|th), (\d{4}) )?(\d+:\d\d [AP]M)"


class CodexReader(Reader):
    """Reads one turn of codex. Its answer is the last message that is no commentary and that no tool call follows."""

    def __init__(self) -> None:
        self._thread = ""
        self._running_tools: set[str] = set()
        self._subagents: set[str] | None = None
        self._failure: str | None = None
        self._answer: str | None = None
        self._owes_answer = False
        """The model has said what it will do, and has given no answer yet."""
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
            yield stream.Working()  # So a completion signal in the commentary does not count.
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
        """A retry with its wait, once both its notice on stdout and its wake time on stderr have come.

        A subagent's retries show only on stderr, so they are never reported, and count as no stall.
        """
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


def codex_folder(env: Mapping[str, str]) -> Path:
    return folder_from(env, "CODEX_HOME", ".codex")


def usage_in(counts: Any) -> Usage:
    cached = count(counts, "cached_input_tokens")
    return Usage(count(counts, "input_tokens"), count(counts, "output_tokens"), None, cached)


class SessionFiles:
    """The files of one call's thread and of its subagents."""

    def __init__(self, folder: Path, files: CliFiles, thread: str) -> None:
        self._root = files.on_host(folder)
        self._files = files
        self._thread = thread

    def failed_turn(self, message: str) -> Iterator[stream.StreamEvent]:
        """The usage and the fault of a turn that has failed with this message."""
        file = self._files_around(_began(self._thread)).get(self._thread)
        content = read_part(self._root, file, _END_BYTES, from_end=True) if file else b""
        total = Usage()
        limits = None
        code = ""
        for entry in self._of_this_call(content, b'"token_count"', b'"task_complete"'):
            match entry.get("payload"):
                case {"type": "token_count", "info": info, "rate_limits": limits}:
                    used = usage_in(field_of(info, "total_token_usage"))
                    if used.tokens:
                        total = used
                case {"type": "task_complete", "error": {"codex_error_info": str(code)}}:
                    pass
        if total.tokens:
            yield stream.SessionTotal(total)
        elif not content:
            yield stream.Spent(Usage(at_least=True))
        fault = fault_in(message)
        if code in KIND_OF_CODE and not (fault and fault.kind in (KIND_OF_CODE[code], "quota")):
            fault = Fault(KIND_OF_CODE[code])
        if fault and fault.kind == "rate_limit" and fault.retry_at is None:
            fault = Fault("rate_limit", _reset(limits, self._named_reset(message)))
        if fault:
            yield stream.Diagnosis(fault)

    def cli_version(self) -> Any:
        file = self._files_around(_began(self._thread)).get(self._thread)
        if file is None:
            return None
        return self._session_meta(file).get("cli_version")

    def _session_meta(self, file: Path) -> dict[str, Any]:
        match next(json_lines(read_part(self._root, file, _FIRST_LINE_BYTES), b'"session_meta"'), None):
            case {"payload": dict(meta)}:
                return meta
        return {}

    def subagents_usage(self, known: Collection[str]) -> Usage:
        """What all subagents used. The stream names only the `known` ones, not those that they started in turn."""
        used = Usage()
        missing = set(known)
        bytes_left = _SUBAGENTS_BYTES
        for thread, file in self._files_around(self._files.since, time.time(), *map(_began, known)).items():
            if thread not in known and not self._is_new_subagent(thread, file):
                continue
            content = read_part(self._root, file, bytes_left)
            bytes_left -= len(content)
            for entry in self._of_this_call(content, b'"token_usage_record"'):
                match entry:
                    # A subagent's file may begin with a copy of its parent's history.
                    case {"type": "token_usage_record", "payload": {"thread_id": owner, "usage": counts}} if (
                        owner == thread
                    ):
                        used += usage_in(counts)
                        missing.discard(thread)
        return used + Usage(at_least=bool(missing) or not known or not bytes_left)

    def _is_new_subagent(self, thread: str, file: Path) -> bool:
        if thread == self._thread or _began(thread) < self._files.since:
            return False
        return self._session_meta(file).get("session_id") == self._thread

    def _files_around(self, *moments: float) -> dict[str, Path]:
        """The file of each thread that began near these moments. Its folder is its day, in an unknown time zone."""
        days = {time.strftime("%Y/%m/%d", time.gmtime(at + shift)) for at in moments for shift in (-_DAY, 0, _DAY)}
        return {
            name.removesuffix(".jsonl")[-36:]: Path(day, name)
            for day in days
            for name in names_in(self._root, Path(day))
            if name.endswith(".jsonl")
        }

    def _of_this_call(self, content: bytes, *words: bytes) -> Iterator[dict[str, Any]]:
        began = f"{datetime.fromtimestamp(self._files.since, UTC):%Y-%m-%dT%H:%M:%S.%f}"
        return (entry for entry in json_lines(content, *words) if str(entry.get("timestamp")) >= began)

    def _named_reset(self, message: str) -> float | None:
        """The reset that a message names, read in the time zone of the call, which may not be ours."""
        zone = self._files.env.get("TZ")
        if zone == os.environ.get("TZ"):
            return _end_of_reset_minute(message, None)
        with suppress(KeyError, ValueError, OSError):
            return _end_of_reset_minute(message, ZoneInfo((zone or "localtime").lstrip(":")))
        return None


def _began(thread: str) -> float:
    """When a thread began. Its id is a version 7 UUID, which starts with its time."""
    start = re.match(r"([0-9a-f]{8})-([0-9a-f]{4})-7", thread)
    if start is None:
        return 0
    return int(start[1] + start[2], 16) / 1000


def _reset(limits: Any, named: float | None) -> float | None:
    """When a rate limit resets, given the usage windows in `limits` and the reset that the message has `named`.

    That is the last reset of the windows that are spent or that reset in the named minute, and otherwise `named`.
    """
    resets = []
    for window in (field_of(limits, "primary"), field_of(limits, "secondary")):
        at = number(field_of(window, "resets_at"))
        if at:
            is_spent = (number(window.get("used_percent")) or 0) >= 100
            if is_spent or (named and named - 60 <= at < named):
                resets.append(at)
    latest = max(resets, default=None)
    # The message may name a later limit, of which the windows say nothing.
    if latest is None or (named and latest < named - 120):
        return named
    return latest


def fault_in(message: str) -> Fault | None:
    if is_spent_budget(message):
        return Fault("quota")
    if message.startswith("{"):
        return Fault("request")  # The body of a 400, which it passes on as it is.
    status = re.match(_STATUS, message)
    if status:
        # A proxy may refuse WebSockets with any status, and codex then succeeds over HTTPS.
        if "url: ws" in message and "Incorrect API key" not in message:
            return None
        return Fault.of_status(int(status[1]))
    fault = fault_worded(message, _WORDINGS, re.match) or renewal_fault(message)
    if fault == Fault("rate_limit"):
        return Fault("rate_limit", reset_in(message))
    return fault


def _end_of_reset_minute(message: str, zone: tzinfo | None) -> float | None:
    """The end of the minute in which a message says that a limit resets, in Unix seconds.

    codex drops the seconds, so only by then is the limit sure to have reset.
    """
    named = re.search(_RESET_TIME, message)
    if named:
        date, year, clock = named.groups()
        day = f"{datetime.now(zone):%b %d %Y}"
        if date:
            day = f"{date} {year}"
        with suppress(ValueError, OverflowError):
            minute = datetime.strptime(f"{day} {clock}", "%b %d %Y %I:%M %p")
            return minute.replace(tzinfo=zone).timestamp() + 60
    return None
