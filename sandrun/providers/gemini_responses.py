"""gemini's recording of the model's responses: the one place that says why an answer ended."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sandrun.errors import Fault
from sandrun.limits import MIB
from sandrun.providers import stream
from sandrun.providers.base import Call, CliFiles
from sandrun.providers.json_values import field_of, listed
from sandrun.providers.untrusted_files import json_lines, read_settings, take_file

VARIABLE = "SANDRUN_GEMINI_RESPONSES"
_END_BYTES = 16 * MIB
_KEY_LOGINS = (b'"gemini-api-key"', b'"vertex-ai"')
_KEY_VARIABLES = ("GEMINI_API_KEY", "GOOGLE_GENAI_USE_VERTEXAI")
_GOOGLE_LOGINS = (b'"oauth-personal"', b'"compute-default-credentials"', b'"cloud-shell"')
_GOOGLE_LOGIN_VARIABLES = ("GOOGLE_GENAI_USE_GCA", "GEMINI_CLI_USE_COMPUTE_ADC", "CLOUD_SHELL")
_SYSTEM_FOLDERS = ("/etc/gemini-cli", "/Library/Application Support/GeminiCli")


def recording_for(call: Call, settings_folder: Path) -> Path | None:
    """It is not masked, so it lies beside gemini's own chats and not with the logs."""
    if not _uses_a_key(call, settings_folder) or any(word.startswith("--record-responses") for word in call.args):
        return None
    return settings_folder / "tmp" / f"sandrun-{hashlib.sha256(bytes(call.folder)).hexdigest()[:16]}.jsonl"


def _uses_a_key(call: Call, settings_folder: Path) -> bool:
    """Under a Google login, gemini would not fetch the administrator's controls while it records."""
    files = [settings_folder / "settings.json", call.cwd / ".gemini/settings.json"]
    files += [Path(folder, name) for folder in _SYSTEM_FOLDERS for name in ("settings.json", "system-defaults.json")]
    files += [Path(path) for name, path in call.env.items() if name.startswith("GEMINI_CLI_SYSTEM_")]
    settings = b"".join(map(read_settings, files))
    if any(login in settings for login in _GOOGLE_LOGINS) or any(map(call.env.get, _GOOGLE_LOGIN_VARIABLES)):
        return False
    return any(login in settings for login in _KEY_LOGINS) or any(map(call.env.get, _KEY_VARIABLES))


def take_recording(files: CliFiles) -> bytes:
    file = files.env.get(VARIABLE)
    return take_file(files.on_host(Path(file)), _END_BYTES) if file else b""


def check_answer(recording: bytes, streamed: str) -> Iterator[stream.StreamEvent]:
    """`streamed` is what the stream showed after the last tool call."""
    responses = [_read(entry.get("response")) for entry in json_lines(recording, b'"method":"generateContentStream"')]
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


def _read(chunks: Any) -> tuple[str, str | None]:
    """A response's text and finish reason."""
    texts, reason = [], None
    for chunk in listed(chunks):
        match chunk:
            case {"candidates": [dict(candidate), *_]}:
                reason = str(candidate["finishReason"]) if candidate.get("finishReason") else reason
                for part in listed(field_of(candidate.get("content"), "parts")):
                    if isinstance(field_of(part, "text"), str) and not part.get("thought"):
                        texts.append(part["text"])
    return "".join(texts), reason
