"""Gemini CLI."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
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
    within,
)

# By entering and leaving plan mode, the model could grant itself every tool.
_PLAN_TOOLS = ["enter_plan_mode", "exit_plan_mode"]
_DENIED = {"read-only": [*_PLAN_TOOLS, "write_file", "replace", "run_shell_command"], "edit": _PLAN_TOOLS}
_MODES = {"read-only": "default", "edit": "auto_edit", "full": "yolo"}
_WITHHELD = (*_DENIED["read-only"], "web_fetch", "activate_skill")
_OUT_OF_BOUNDS = ("Path not in workspace", "Access denied")
_RETRY = re.compile(r"Attempt \d+ failed(?: with (?:status )?(\d{3}))?.*Retrying (?:after (\d+)ms|with backoff)")
_MENTION = re.compile(r"(?<!\\)@(?!\s)")


def launch(call: Call) -> Launch:
    argv = ["gemini", "--output-format", "stream-json", "--approval-mode", _MODES[call.permissions]]
    argv += [f"--include-directories={call.artifacts}", *call.model_flag()]
    files = {}
    if denied := _DENIED.get(call.permissions):
        policy = call.folder / "policy.toml"
        files[policy] = f'[[rule]]\ntoolName = {json.dumps(denied)}\ndecision = "deny"\npriority = 999\n'
        # --policy replaces the user's own policies, unless they are named too.
        argv += [f"--policy={policy}", f"--policy={_settings_folder(call.env) / 'policies'}"]
    if call.resume and call.resume.mode == "fork":
        argv.append(f"--session-file={call.resume.file}")
    elif call.resume:
        argv.append(f"--resume={call.resume.session_id}")
    return Launch([*argv, *call.args], files=files)


def _settings_folder(env: Mapping[str, str]) -> Path:
    return folder_from(env, "GEMINI_CLI_HOME", "") / ".gemini"


def belongings(env: Mapping[str, str]) -> Belongings:
    folder = _settings_folder(env)
    return Belongings(
        folder=folder,
        sessions=folder / "tmp",
        settings=within(folder, "settings.json trustedFolders.json GEMINI.md .env policies commands extensions"),
        logins=within(folder, "oauth_creds.json google_accounts.json gemini-credentials.json"),
        variables=("GEMINI_*", "GOOGLE_API_KEY", "GOOGLE_GEMINI_*", "GOOGLE_GENAI_*", "GOOGLE_CLOUD_*"),
    )


class GeminiReader(Reader):
    def __init__(self) -> None:
        self._tools: dict[str, str] = {}

    def stdout(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        match event:
            case {"type": "message", "role": "assistant", "content": str(text)}:
                yield stream.Fragment(text, is_speech=True, is_message=True)
            case {"type": "init", "session_id": str(session)}:
                yield stream.Session(session)
            case {"type": "tool_use", "tool_name": str(name)}:
                self._tools[str(event.get("tool_id"))] = name
                yield stream.ToolCall(name, event.get("parameters"))
            case {"type": "tool_result"}:
                yield from _denial(self._tools.pop(str(event.get("tool_id")), "a tool"), event.get("error"))
            case {"type": "error", "message": str(message)}:
                # Giving up on a loop is only a warning to gemini, and its result then says success.
                if event.get("severity") != "warning" or message.startswith("Loop detected"):
                    yield stream.Failed(message)
            case {"type": "result"}:
                used = event.get("stats")
                given = count(used, "input_tokens")
                # The total also holds the thinking tokens.
                written = max(count(used, "output_tokens"), count(used, "total_tokens") - given)
                yield stream.Spent(Usage(given, written, None, count(used, "cached")))
                if event.get("status") != "success":
                    error = event.get("error")
                    yield stream.Failed(str(error.get("message", "")) if isinstance(error, dict) else "")
                yield stream.Finished()

    def stderr(self, line: str) -> Iterator[stream.StreamEvent]:
        if retry := _RETRY.match(line):
            status, wait = int(retry[1]) if retry[1] else None, int(retry[2]) / 1000 if retry[2] else None
            yield stream.Retrying(line, Fault.of_status(status), wait=wait)


def _denial(tool: str, error: Any) -> Iterator[stream.Denial]:
    match error:
        case {"type": "tool_not_registered"} if tool in _WITHHELD:
            yield stream.Denial(tool, "the tool is switched off")
        case {"type": kind, "message": str(message)}:
            if kind in ("policy_violation", "path_not_in_workspace") or message.startswith(_OUT_OF_BOUNDS):
                yield stream.Denial(tool, message)


def _status_of_exit(exit_code: int) -> int | None:
    """After an API error gemini exits with the HTTP status, of which the low byte arrives."""
    return exit_code + 256 if exit_code + 256 >= 400 else None


PROVIDER = Provider(
    program="gemini",
    package="@google/gemini-cli",
    tested="0.72.0",
    launch=launch,
    belongings=belongings,
    format=Format(reader=GeminiReader, status_of_exit=_status_of_exit),
    session_files=lambda env, session: (_settings_folder(env) / "tmp", f"*/chats/session-*-{session[:8]}.json*"),
    escape_value=lambda value: _MENTION.sub(r"\\@", value),
    slash_guard=" ",
)
