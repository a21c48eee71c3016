"""opencode. It has no final event, and retries mostly in silence."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from sandrun.errors import Fault
from sandrun.events import Usage
from sandrun.providers import stream
from sandrun.providers.base import (
    MODEL_KEYS,
    Belongings,
    Call,
    Format,
    Launch,
    Provider,
    Reader,
    count,
    folder_from,
    http_status,
    number,
    within,
)

_WITHHELD = ("bash", "edit", "write", "patch", "apply_patch", "multiedit")
_REFUSED = ("The user rejected permission", "The user has specified a rule which prevents")
_STREAM_ERROR = re.compile(r'message="stream error".* small=false .*error\.error="?(.*?)"?$')


def launch(call: Call) -> Launch:
    argv = ["opencode", "run", "--format", "json", "--title", "sandrun", f"--dir={call.cwd}"]
    argv += ["--print-logs", "--log-level", "ERROR", *call.model_flag()]
    if call.resume:
        argv += [f"--session={call.resume.session_id}", *(["--fork"] if call.resume.mode == "fork" else [])]
    if call.permissions == "full":
        return Launch([*argv, "--auto", *call.args])
    return Launch([*argv, *call.args], env={"OPENCODE_PERMISSION": json.dumps(_rules(call))})


def _rules(call: Call) -> dict[str, Any]:
    """Ours, after any that the user set in the same variable: the last rule that matches wins."""
    rules: dict[str, Any] = {}
    with suppress(ValueError, TypeError):
        rules.update(json.loads(call.env.get("OPENCODE_PERMISSION", "{}")))
    outside = rules.pop("external_directory", {})
    outside = outside if isinstance(outside, dict) else {"*": outside}
    ours = {
        "edit": "allow" if call.permissions == "edit" else "deny",
        "bash": "deny",
        "external_directory": {**outside, f"{call.artifacts}/*": "allow"},
    }
    return {**{name: rule for name, rule in rules.items() if name not in ours}, **ours}


def belongings(env: Mapping[str, str]) -> Belongings:
    folder = folder_from(env, "XDG_CONFIG_HOME", ".config") / "opencode"
    data = folder_from(env, "XDG_DATA_HOME", ".local/share") / "opencode"
    return Belongings(
        folder=folder,
        sessions=data,
        # A login in auth.json may name remote config to load, so that is no more writable than the settings.
        settings=(data / "auth.json", *within(folder, "opencode.json opencode.jsonc AGENTS.md agents commands skills")),
        variables=("OPENCODE_*", "XDG_CONFIG_HOME", "XDG_DATA_HOME", *MODEL_KEYS),
    )


class OpencodeReader(Reader):
    def __init__(self) -> None:
        self._in_step = False
        self._texts: list[str] = []

    def stdout(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        if isinstance(session := event.get("sessionID"), str):
            yield stream.Session(session)
        match event:
            case {"type": "step_start"}:
                if self._in_step:
                    yield stream.Retrying("the model's stream broke off")
                self._in_step, self._texts = True, []
                yield stream.Working()
                yield stream.MayHaveActed()
            case {"type": "text", "part": {"text": str(text)}}:
                # Held back until the step ends: a truncated stream gives its text too.
                self._texts.append(text)
            case {"type": "tool_use", "part": {"tool": str(name), "state": dict(state)}}:
                yield from self._message()
                yield from _tool(name, state)
            case {"type": "step_finish", "part": dict(part)}:
                self._in_step = False
                yield from self._finish_step(part)
            case {"type": "error", "error": {"data": {"message": message} as data}}:
                yield stream.Failed(str(message), Fault.of_status(http_status(data.get("statusCode"))))
                yield stream.Finished()
            case {"type": "error"}:
                yield stream.Failed(json.dumps(event.get("error")))
                yield stream.Finished()

    def _message(self) -> Iterator[stream.Message]:
        if self._texts:
            yield stream.Message("\n".join(self._texts))
            self._texts = []

    def _finish_step(self, part: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        if isinstance(used := part.get("tokens"), dict):
            given, cached = count(used, "input") + count(used.get("cache"), "write"), count(used.get("cache"), "read")
            # opencode prices a model that it does not know at 0.
            cost = number(part.get("cost")) or None
            yield stream.Spent(Usage(given + cached, count(used, "output", "reasoning"), cost, cached))
        match part.get("reason"):
            case "stop":
                yield from self._message()
                yield stream.Recovered()
                yield stream.Finished()
            case "tool-calls":
                yield stream.Recovered()
            case "unknown":
                yield stream.Retrying("the model's stream ended without a finish reason")
            case reason:
                yield stream.Failed(f"the model stopped early, with the reason `{reason}`")

    def stderr(self, line: str) -> Iterator[stream.StreamEvent]:
        if error := _STREAM_ERROR.search(line):
            yield stream.Retrying(error[1])


def _tool(name: str, state: dict[str, Any]) -> Iterator[stream.StreamEvent]:
    yield stream.ToolCall(name, state.get("input"))
    match state:
        case {"input": {"tool": str(tool), "error": str(error)}} if name == "invalid":
            if tool in _WITHHELD and "unavailable tool" in error and not _has_stand_in(tool, error):
                yield stream.Denial(tool, "the tool is switched off")
        case {"status": "error", "error": str(error)} if error.startswith(_REFUSED):
            yield stream.Denial(name, error.partition(" Here are")[0])


def _has_stand_in(tool: str, error: str) -> bool:
    """Each model is offered only some of the editing tools; asking for another is a slip, not a denial."""
    offered = re.findall(r"\w+", error.partition("Available tools:")[2])
    return tool != "bash" and any(name in offered for name in ("edit", "apply_patch"))


PROVIDER = Provider(
    program="opencode",
    package="opencode-ai",
    tested="1.19.5",
    launch=launch,
    belongings=belongings,
    format=Format(reader=OpencodeReader, reports_cost=True),
)
