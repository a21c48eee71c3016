"""Gemini CLI: its command line and policies, its settings and login, and its stream.

Only its recording of the model's responses says why an answer ended. The kind of a failure comes from gemini's own
fixed wording, and from the error objects that it prints on stderr.
"""

import hashlib
import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sandrun.errors import Fault
from sandrun.event_values import Usage
from sandrun.limits import MIB
from sandrun.providers import stream
from sandrun.providers.base import (
    AttachRequest,
    Call,
    CliFiles,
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
    take_file,
    within,
)
from sandrun.providers.parsing import (
    Wordings,
    count,
    end_of_wait,
    fault_worded,
    field_of,
    is_spent_budget,
    json_lines,
    listed,
    reset_in,
    text_at,
    text_or_none,
    value_at,
)
from sandrun.providers.stream import Credential

# By entering and leaving plan mode, the model could grant itself every tool.
_PLAN_TOOLS = ["enter_plan_mode", "exit_plan_mode"]
_DENIED = {"read-only": [*_PLAN_TOOLS, "write_file", "replace", "run_shell_command"], "edit": _PLAN_TOOLS}
_MODES = {"read-only": "default", "edit": "auto_edit", "full": "yolo"}
# gemini attaches any file in its workspace whose name merely holds the word, so no mention is known to be safe.
_MENTIONS = Mentions(r"(?<!\\)@(?![ \t\r\n,;!?()\[\]{}'`])")

_KEY_LOGINS = (b'"gemini-api-key"', b'"vertex-ai"')
_KEY_VARIABLES = ("GEMINI_API_KEY", "GOOGLE_GENAI_USE_VERTEXAI")
_GOOGLE_LOGINS = (b'"oauth-personal"', b'"compute-default-credentials"', b'"cloud-shell"')
_GOOGLE_LOGIN_VARIABLES = ("GOOGLE_GENAI_USE_GCA", "GEMINI_CLI_USE_COMPUTE_ADC", "CLOUD_SHELL")
_SYSTEM_FOLDERS = ("/etc/gemini-cli", "/Library/Application Support/GeminiCli")

RECORDING_VARIABLE = "SANDRUN_GEMINI_RESPONSES"
"""The launch names the recording in this variable, by which the reader finds it."""
_RECORDING_BYTES = 16 * MIB

_WITHHELD = (
    "enter_plan_mode",
    "exit_plan_mode",
    "write_file",
    "replace",
    "run_shell_command",
    "web_fetch",
    "activate_skill",
)
"""The tools that gemini does not offer under lower permissions."""
_OUT_OF_BOUNDS = ("Path not in workspace", "Access denied")

# These overrule the status: a bad key is a 400, and spent credit a 429.
_API_WORDINGS: Wordings = {
    "auth": "API key not valid|API key expired|API_KEY_INVALID",
    "quota": r"credits are depleted|spend(ing)? cap|INSUFFICIENT_G1_CREDITS_BALANCE|limit: 0(?![\d.])",
    "network": "TypeError: fetch failed",
    "server": r"^\[API Error: (terminated|Incomplete JSON segment)",
}
_STREAM_WORDINGS: Wordings = {
    "incomplete": "The model response was blocked|Model response was truncated|The model returned reasoning thoughts",
    "server": "Model stream ended without a finish reason|The model returned an empty (text )?response",
}
_NO_LOGIN = "When using .* you must specify|Please set an Auth method|.*no longer supported for Gemini Code Assist"
_RESET = r"(?:Suggested retry after|Please retry in|quota will reset after) ((?:\d+(?:\.\d+)?(?:h|ms|m|s))+)"
_LONGEST_NOTICE_LINES = 20


def launch(call: Call) -> Launch:
    argv = ["gemini", "--output-format", "stream-json", "--approval-mode", _MODES[call.permissions]]
    argv += [f"--include-directories={call.artifacts}", *call.model_flag()]
    settings = home(call.env).folder
    files = {}
    if call.permissions in _DENIED or call.deny:
        policy = call.folder / "policy.toml"
        files[policy] = _policy(_DENIED.get(call.permissions, []), call.allowed(), call.deny)
        # --policy replaces the user's own policies, unless they are named too.
        argv += [f"--policy={policy}", f"--policy={settings / 'policies'}"]
    if call.resume and call.resume.mode == "fork":
        argv.append(f"--session-file={call.resume.file}")
    elif call.resume:
        argv.append(f"--resume={call.resume.session_id}")
    recording = _recording_file(call, settings)
    if recording:
        argv.append(f"--record-responses={recording}")
    # As the usage file, the recording is removed even after a call that was stopped.
    return Launch([*argv, *call.args], {RECORDING_VARIABLE: str(recording or "")}, files, usage_file=recording)


def _policy(denied_tools: list[str], allowed: Sequence[str], denied: Sequence[str]) -> str:
    """The text of a policy file. gemini checks each part of a chained command, and the highest priority wins."""
    rules = [_command_rule(command, "deny", 999) for command in denied]
    rules += [_command_rule(command, "allow", 998) for command in allowed]
    if denied_tools:
        priority = 997 if allowed else 999  # An allowed command must beat the denial of the whole shell.
        rules.append(f'toolName = {json.dumps(denied_tools)}\ndecision = "deny"\npriority = {priority}')
    return "".join(f"[[rule]]\n{rule}\n" for rule in rules)


def _command_rule(command: str, decision: str, priority: int) -> str:
    pattern = json.dumps(_command_pattern(command), ensure_ascii=False)
    return f'toolName = "run_shell_command"\ncommandRegex = {pattern}\ndecision = "{decision}"\npriority = {priority}'


def _command_pattern(command: str) -> str:
    """A pattern for the command as JSON, which is what gemini matches. A prefix would let `pytest"x"` pass."""
    as_json = json.dumps(command, ensure_ascii=False)[1:-1]
    return re.sub(r"[^0-9A-Za-z\x80-\U0010ffff]", lambda sign: f"\\x{ord(sign[0]):02x}", as_json) + '[ "]'


def _recording_file(call: Call, settings_folder: Path) -> Path | None:
    """Where gemini is to record the model's responses. They are not masked, so they stay out of the run's record."""
    if not _uses_a_key(call, settings_folder) or any(word.startswith("--record-responses") for word in call.args):
        return None
    return settings_folder / "tmp" / f"sandrun-{hashlib.sha256(bytes(call.folder)).hexdigest()[:16]}.jsonl"


def _uses_a_key(call: Call, settings_folder: Path) -> bool:
    """Whether gemini surely has a key. Under a Google login, recording stops it from fetching an admin's controls."""
    files = [settings_folder / "settings.json", call.cwd / ".gemini/settings.json"]
    files += [Path(folder, name) for folder in _SYSTEM_FOLDERS for name in ("settings.json", "system-defaults.json")]
    files += [Path(path) for name, path in call.env.items() if name.startswith("GEMINI_CLI_SYSTEM_")]
    settings = b"".join(map(read_settings, files))
    if any(login in settings for login in _GOOGLE_LOGINS) or any(map(call.env.get, _GOOGLE_LOGIN_VARIABLES)):
        return False
    return any(login in settings for login in _KEY_LOGINS) or any(map(call.env.get, _KEY_VARIABLES))


def attach(request: AttachRequest) -> list[str]:
    flags = request.kept_flags("--model", short={"-m": "--model"})
    return ["gemini", *flag_words(flags), f"--resume={request.session_id}"]


def home(env: Mapping[str, str]) -> CliHome:
    folder = folder_from(env, "GEMINI_CLI_HOME", "") / ".gemini"
    return CliHome(
        folder=folder,
        sessions=folder / "tmp",
        settings=within(folder, "settings.json trustedFolders.json GEMINI.md .env policies commands extensions"),
        logins=within(folder, "oauth_creds.json google_accounts.json gemini-credentials.json"),
        login_advice="export GEMINI_API_KEY, or put it in ~/.gemini/.env",
        variables=("GEMINI_*", "GOOGLE_API_KEY", "GOOGLE_GEMINI_*", "GOOGLE_GENAI_*", "GOOGLE_CLOUD_*"),
    )


def api_urls(settings: UserSettings) -> list[str]:
    url = settings.env.get("GOOGLE_GEMINI_BASE_URL") or settings.env.get("GOOGLE_VERTEX_BASE_URL")
    in_file = re.search(r"(?m)^(?:export )?GOOGLE_GEMINI_BASE_URL=[\"']?([^\s\"']+)", settings.text(".env"))
    if in_file and not url:
        url = in_file[1]
    login_urls = https("cloudcode-pa.googleapis.com", "oauth2.googleapis.com")
    if not url:
        return [*https("generativelanguage.googleapis.com"), *login_urls]
    if text_at(settings.json("oauth_creds.json"), "refresh_token"):
        return [url, *login_urls]
    return [url]


def credential(call: Call) -> Credential | None:
    chosen = _chosen_login(call.cwd / ".gemini") or _chosen_login(home(call.env).folder)
    key = first_enabled(call.env, "GEMINI_API_KEY")
    if chosen == "gemini-api-key":
        return Credential("api_key", key)
    if chosen == "oauth-personal":
        return Credential("login")
    if chosen in ("vertex-ai", "compute-default-credentials", "cloud-shell"):
        return Credential("cloud", chosen)
    if first_enabled(call.env, "GOOGLE_GENAI_USE_GCA"):
        return Credential("login")
    cloud = first_enabled(call.env, "GOOGLE_GENAI_USE_VERTEXAI")
    if cloud:
        return Credential("cloud", cloud)
    return Credential("api_key", key) if key else None


def _chosen_login(folder: Path) -> str:
    return text_at(read_json(folder / "settings.json"), "security", "auth", "selectedType")


def _status_of_exit(exit_code: int) -> int | None:
    """The HTTP status that an exit code stands for. gemini exits with the status, of which the low byte arrives."""
    status = exit_code + 256
    if status < 400:
        return None
    return status


class GeminiReader(Reader):
    """Reads gemini's stream, in which a message comes only as fragments."""

    def __init__(self) -> None:
        self._tools: dict[str, str] = {}
        self._speech: list[str] = []
        self._tool_error = ""
        self._errors = ErrorLog()
        self._has_begun = False
        self._has_failed = False
        self._has_succeeded = False
        self._lacks_login = False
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
                if isinstance(error, dict):
                    self._tool_error = str(error.get("message"))
                yield from _denial(self._tools.pop(str(event.get("tool_id")), "a tool"), event.get("tool_id"), error)
            case {"type": "error", "message": str(message)}:
                # Giving up on a loop is only a warning to gemini, and its result then says success.
                if event.get("severity") != "warning" or message.startswith("Loop detected"):
                    self._has_failed = True
                    yield stream.Failed(message, fault_worded(message, _STREAM_WORDINGS, re.match))
            case {"type": "result"}:
                yield stream.Spent(_usage(event.get("stats")))
                self._has_succeeded = event.get("status") == "success" and not self._has_failed
                if event.get("status") != "success":
                    error = event.get("error")
                    self._api_error = str(field_of(error, "message", ""))
                    fault = self._errors.fault(self._api_error) if error else None
                    yield stream.Failed(self._api_error, fault)
                yield stream.Finished()

    def tool_results(self, event: dict[str, Any]) -> Iterator[stream.ToolResult]:
        if event.get("type") == "tool_result":
            yield _tool_result(event)

    def replay(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        for each in super().replay(event):
            if isinstance(each, stream.Fragment):
                yield stream.Message(each.text)
            else:
                yield each

    def replay_fragments(self, text: str) -> Iterator[stream.Message]:
        yield stream.Message(text)

    def stderr(self, line: str) -> Iterator[stream.StreamEvent]:
        if len(line) > 1 and line in self._tool_error:
            return  # It repeats a tool's error here, and that may say anything.
        if line.startswith("MCP issues detected"):
            yield stream.Caution("gemini reports a problem with an MCP server; `gemini mcp list` shows which")
        if not self._has_begun and re.match(_NO_LOGIN, line):
            self._lacks_login = True
        if self._tools and line.startswith("Attempt 1 failed"):
            yield stream.Recovered()  # A subagent's progress is not shown, but it has come to a new request.
        yield from self._errors.read(line)

    def afterwards(self, files: CliFiles) -> Iterator[stream.StreamEvent]:
        recording = _take_recording(files)
        if self._has_succeeded:
            yield from _check_answer(recording, "".join(self._speech))
        elif self._lacks_login and not self._has_begun:
            yield stream.Diagnosis(Fault("auth"))
        elif self._api_error:
            fault = self._errors.fault(self._api_error)  # Only now is all of stderr sure to have come.
            if fault:
                yield stream.Diagnosis(fault)


def _usage(stats: Any) -> Usage:
    given = count(stats, "input_tokens")
    # The total also holds the thinking tokens.
    written = max(count(stats, "output_tokens"), count(stats, "total_tokens") - given)
    return Usage(given, written, None, count(stats, "cached"))


def _denial(tool: str, call_id: Any, error: Any) -> Iterator[stream.Denial]:
    match error:
        case {"type": "tool_not_registered"} if tool in _WITHHELD:
            yield stream.Denial(tool, "the tool is switched off", id=call_id)
        case {"type": kind, "message": str(message)}:
            if kind in ("policy_violation", "path_not_in_workspace") or message.startswith(_OUT_OF_BOUNDS):
                yield stream.Denial(tool, message, id=call_id)


def _tool_result(event: dict[str, Any]) -> stream.ToolResult:
    call_id = str(event.get("tool_id"))
    is_command = call_id.startswith("run_shell_command")
    text = event.get("output") or value_at(event, "error", "message")
    # Only a command's empty output is real. The stream also has an empty text for a file that was read.
    if text is None and is_command:
        text = event.get("output")
    has_failed = event.get("status") != "success"
    if is_command and not has_failed:
        # To gemini, a command that ran is a success, and only the model is told its exit code.
        return stream.ToolResult(call_id, text_or_none(text), is_error=None)
    return stream.ToolResult(call_id, text_or_none(text), has_failed)


class ErrorLog:
    """Follows stderr, where a notice of a retry and the report of a last error each take several lines."""

    def __init__(self) -> None:
        self._notice: list[str] = []
        self._in_report = False
        self._status: int | None = None
        self._retry_at: float | None = None
        self._reason = ""

    def fault(self, message: str) -> Fault | None:
        """The fault of the error with which gemini gave up."""
        return api_fault(f"{message}\n{self._reason}", self._status, self._retry_at)

    def read(self, line: str) -> Iterator[stream.Retrying]:
        if line.startswith("Error when talking to Gemini API"):
            self._begin_report(line)
        elif attempt := re.match(r"Attempt \d+ failed(?: with (?:status )?(\d{3}))?", line):
            self._in_report = False
            self._notice = [line]
            if "Retrying with backoff" in line:
                self._notice = []
                status = int(attempt[1]) if attempt[1] else None
                yield stream.Retrying(line, api_fault(line, status))
        elif self._in_report:
            self._read_field(line)
        elif 0 < len(self._notice) < _LONGEST_NOTICE_LINES:
            self._notice.append(line)
        wait = re.search(r"Retrying after (\d{1,15})ms\.\.\.$", line)
        if wait and self._notice:
            # Only a quota error that names its delay is worded so.
            cause = "\n".join(self._notice)
            self._notice = []
            yield stream.Retrying(cause, api_fault(cause, 429), wait=int(wait[1]) / 1000)

    def _begin_report(self, line: str) -> None:
        self._in_report = True
        self._notice = []
        self._retry_at = None
        self._reason = ""
        self._status = None
        if " ModelNotFoundError: " in line:
            self._status = 404
        elif "QuotaError: " in line:
            self._status = 429

    def _read_field(self, line: str) -> None:
        if status := re.fullmatch(r"  status: (\d{3}),?", line):
            self._status = int(status[1])
        elif delay := re.fullmatch(r"  retryDelayMs: (\d+(?:\.\d+)?),?", line):
            self._retry_at = time.time() + float(delay[1]) / 1000
        elif line.startswith("  reason: "):
            self._reason = line
        self._in_report = line != "}"


def api_fault(message: str, status: int | None, retry_at: float | None = None) -> Fault | None:
    if is_spent_budget(message):
        return Fault("quota")
    fault = fault_worded(message, _API_WORDINGS)
    if fault:
        return fault
    retry_at = retry_at or end_of_wait(message, _RESET) or reset_in(message)
    fault = Fault.of_status(status)
    if fault and fault.kind in ("rate_limit", "server"):
        return Fault(fault.kind, retry_at)
    return fault


def _take_recording(files: CliFiles) -> bytes:
    file = files.env.get(RECORDING_VARIABLE)
    if not file:
        return b""
    return take_file(files.on_host(Path(file)), _RECORDING_BYTES)


def _check_answer(recording: bytes, streamed: str) -> Iterator[stream.StreamEvent]:
    """Fails an answer that the recording shows to be cut off, and corrects one that begins with a broken response.

    `streamed` is the text that the stream showed after the last tool call.
    """
    entries = json_lines(recording, b'"method":"generateContentStream"')
    responses = [_text_and_reason(entry.get("response")) for entry in entries]
    if not responses:
        return
    reason = responses[-1][1]
    if reason is None:
        yield stream.Failed("the model's last response broke off without a finish reason", Fault("server"))
    elif reason != "STOP":
        yield stream.Failed(f"the model's answer is not whole: it ended with {reason[:40]}", Fault("incomplete"))
    else:
        # After a broken response gemini asks again, and streams the new answer right behind the old piece.
        answer = ""
        for text, reason in reversed(responses):
            if reason not in ("STOP", "MAX_TOKENS") or not text or not streamed.endswith(text + answer):
                break
            answer = text + answer
        if answer and answer != streamed:
            yield stream.Finished(answer)


def _text_and_reason(chunks: Any) -> tuple[str, str | None]:
    texts = []
    reason = None
    for chunk in listed(chunks):
        match chunk:
            case {"candidates": [dict(candidate), *_]}:
                if candidate.get("finishReason"):
                    reason = str(candidate["finishReason"])
                for part in listed(field_of(candidate.get("content"), "parts")):
                    if isinstance(field_of(part, "text"), str) and not part.get("thought"):
                        texts.append(part["text"])
    return "".join(texts), reason


PROVIDER = Provider(
    program="gemini",
    package="@google/gemini-cli",
    tested="0.72.0",
    launch=launch,
    attach=attach,
    credential=credential,
    api_urls=api_urls,
    cli_home=home,
    # It does not show the model's thinking, so silence after a retry may be a recovery.
    format=StreamFormat(reader=GeminiReader, shows_recovery=False, status_of_exit=_status_of_exit),
    takes_allow=True,
    session_files=lambda env, session: (home(env).sessions, f"*/chats/session-*-{session[:8]}.json*"),
    mentions=_MENTIONS,
    slash_guard=" ",
)
