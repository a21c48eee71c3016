"""Gemini CLI: its command line and policies, its settings and its login."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from sandrun.providers.base import AttachRequest, Call, Launch, Mentions, Provider, StreamFormat, flag_words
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
from sandrun.providers.gemini.reader import RECORDING_VARIABLE, GeminiReader
from sandrun.providers.parsing import text_at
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
    """gemini holds each part of a chained command to these rules, of which the highest priority wins."""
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
    """After an API error gemini exits with the HTTP status, of which the low byte arrives."""
    status = exit_code + 256
    if status < 400:
        return None
    return status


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
