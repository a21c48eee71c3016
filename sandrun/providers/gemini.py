"""Gemini CLI."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from sandrun.errors import Fault
from sandrun.events import Usage
from sandrun.providers import credentials, gemini_responses, mentions, stream
from sandrun.providers.base import Call, CliFiles, Launch, Provider, Reader, StreamFormat
from sandrun.providers.cli_home import gemini_home
from sandrun.providers.gemini_faults import NO_LOGIN, ErrorLog, stream_fault
from sandrun.providers.json_values import count, field_of

# By entering and leaving plan mode, the model could grant itself every tool.
_PLAN_TOOLS = ["enter_plan_mode", "exit_plan_mode"]
_DENIED = {"read-only": [*_PLAN_TOOLS, "write_file", "replace", "run_shell_command"], "edit": _PLAN_TOOLS}
_MODES = {"read-only": "default", "edit": "auto_edit", "full": "yolo"}
_WITHHELD = (*_DENIED["read-only"], "web_fetch", "activate_skill")
_OUT_OF_BOUNDS = ("Path not in workspace", "Access denied")


def launch(call: Call) -> Launch:
    argv = ["gemini", "--output-format", "stream-json", "--approval-mode", _MODES[call.permissions]]
    argv += [f"--include-directories={call.artifacts}", *call.model_flag()]
    settings, files = gemini_home(call.env).folder, {}
    if call.permissions in _DENIED or call.deny:
        policy = call.folder / "policy.toml"
        files[policy] = _policy(_DENIED.get(call.permissions, []), call.allowed(), call.deny)
        # --policy replaces the user's own policies, unless they are named too.
        argv += [f"--policy={policy}", f"--policy={settings / 'policies'}"]
    if call.resume and call.resume.mode == "fork":
        argv.append(f"--session-file={call.resume.file}")
    elif call.resume:
        argv.append(f"--resume={call.resume.session_id}")
    if recording := gemini_responses.recording_for(call, settings):
        argv.append(f"--record-responses={recording}")
    # As the usage file, the recording is removed even after a call that was stopped.
    return Launch([*argv, *call.args], {gemini_responses.VARIABLE: str(recording or "")}, files, usage_file=recording)


def _policy(denied_tools: list[str], allowed: Sequence[str], denied: Sequence[str]) -> str:
    """gemini holds each part of a chained command to these rules, of which the highest priority wins."""
    rules = [_command_rule(command, "deny", 999) for command in denied]
    rules += [_command_rule(command, "allow", 998) for command in allowed]
    if denied_tools:
        rules.append(f'toolName = {json.dumps(denied_tools)}\ndecision = "deny"\npriority = {997 if allowed else 999}')
    return "".join(f"[[rule]]\n{rule}\n" for rule in rules)


def _command_rule(command: str, decision: str, priority: int) -> str:
    pattern = json.dumps(_command_pattern(command), ensure_ascii=False)
    return f'toolName = "run_shell_command"\ncommandRegex = {pattern}\ndecision = "{decision}"\npriority = {priority}'


def _command_pattern(command: str) -> str:
    """It is matched against the command as JSON. `commandPrefix` would let `pytest"x"` pass for `pytest`."""
    as_json = json.dumps(command, ensure_ascii=False)[1:-1]
    return re.sub(r"[^0-9A-Za-z\x80-\U0010ffff]", lambda sign: f"\\x{ord(sign[0]):02x}", as_json) + '[ "]'


class GeminiReader(Reader):
    def __init__(self) -> None:
        self._tools: dict[str, str] = {}
        self._speech: list[str] = []
        self._tool_error = ""
        self._errors = ErrorLog()
        self._has_begun = self._has_failed = self._has_succeeded = self._lacks_login = False
        self._api_error: str | None = None

    def stdout(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        match event:
            case {"type": "message", "role": "assistant", "content": str(text)}:
                self._speech.append(text)
                yield stream.Fragment(text, is_speech=True, is_message=True)
            case {"type": "init", "session_id": str(session)}:
                self._has_begun = True
                yield stream.SessionId(session)
            case {"type": "tool_use", "tool_name": str(name)}:
                self._tools[str(event.get("tool_id"))] = name
                self._speech.clear()
                yield stream.ToolCall(name, event.get("parameters"), event.get("tool_id"))
            case {"type": "tool_result"}:
                error = event.get("error")
                self._tool_error = str(error.get("message")) if isinstance(error, dict) else self._tool_error
                yield from _denial(self._tools.pop(str(event.get("tool_id")), "a tool"), event.get("tool_id"), error)
            case {"type": "error", "message": str(message)}:
                # Giving up on a loop is only a warning to gemini, and its result then says success.
                if event.get("severity") != "warning" or message.startswith("Loop detected"):
                    self._has_failed = True
                    yield stream.Failed(message, stream_fault(message))
            case {"type": "result"}:
                used = event.get("stats")
                given = count(used, "input_tokens")
                # The total also holds the thinking tokens.
                written = max(count(used, "output_tokens"), count(used, "total_tokens") - given)
                yield stream.Spent(Usage(given, written, None, count(used, "cached")))
                self._has_succeeded = event.get("status") == "success" and not self._has_failed
                if event.get("status") != "success":
                    error = event.get("error")
                    self._api_error = str(field_of(error, "message", ""))
                    yield stream.Failed(self._api_error, self._errors.fault(self._api_error) if error else None)
                yield stream.Finished()

    def results(self, event: dict[str, Any]) -> Iterator[stream.ToolResult]:
        if event.get("type") == "tool_result":
            call, text = str(event.get("tool_id")), event.get("output") or field_of(event.get("error"), "message")
            # To gemini, a command that ran is a success, and only the model is told its exit code.
            is_error = event.get("status") != "success" or (None if call.startswith("run_shell_command") else False)
            # Of a file that was read, the stream has an empty text.
            if text is None and call.startswith("run_shell_command"):
                text = event.get("output")
            yield stream.ToolResult(call, text if type(text) is str else None, is_error)

    def retell(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        for each in super().retell(event):
            yield stream.Message(each.text) if isinstance(each, stream.Fragment) else each

    def streamed(self, text: str) -> Iterator[stream.Message]:
        yield stream.Message(text)

    def stderr(self, line: str) -> Iterator[stream.StreamEvent]:
        if len(line) > 1 and line in self._tool_error:
            return  # It repeats a tool's error here, and that may say anything.
        if line.startswith("MCP issues detected"):
            yield stream.Caution("gemini reports a problem with an MCP server; `gemini mcp list` shows which")
        self._lacks_login = self._lacks_login or (not self._has_begun and bool(re.match(NO_LOGIN, line)))
        if self._tools and line.startswith("Attempt 1 failed"):
            yield stream.Recovered()  # A subagent's progress is not shown, but it has come to a new request.
        yield from self._errors.read(line)

    def afterwards(self, files: CliFiles) -> Iterator[stream.StreamEvent]:
        recording = gemini_responses.take_recording(files)
        if self._has_succeeded:
            yield from gemini_responses.check_answer(recording, "".join(self._speech))
        elif self._lacks_login and not self._has_begun:
            yield stream.Diagnosis(Fault("auth"))
        elif self._api_error and (fault := self._errors.fault(self._api_error)):
            yield stream.Diagnosis(fault)  # Only now is all of stderr sure to have come.


def _denial(tool: str, call_id: Any, error: Any) -> Iterator[stream.Denial]:
    match error:
        case {"type": "tool_not_registered"} if tool in _WITHHELD:
            yield stream.Denial(tool, "the tool is switched off", id=call_id)
        case {"type": kind, "message": str(message)}:
            if kind in ("policy_violation", "path_not_in_workspace") or message.startswith(_OUT_OF_BOUNDS):
                yield stream.Denial(tool, message, id=call_id)


def _status_of_exit(exit_code: int) -> int | None:
    """After an API error gemini exits with the HTTP status, of which the low byte arrives."""
    return exit_code + 256 if exit_code + 256 >= 400 else None


PROVIDER = Provider(
    program="gemini",
    package="@google/gemini-cli",
    tested="0.72.0",
    launch=launch,
    credential=credentials.of_gemini,
    cli_home=gemini_home,
    # It does not show the model's thinking, so silence after a retry may be a recovery.
    format=StreamFormat(reader=GeminiReader, shows_recovery=False, status_of_exit=_status_of_exit),
    takes_allow=True,
    session_files=lambda env, session: (gemini_home(env).sessions, f"*/chats/session-*-{session[:8]}.json*"),
    mentions=mentions.GEMINI,
    slash_guard=" ",
)
