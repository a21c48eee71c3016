"""OpenAI Codex."""

import re
from collections.abc import Iterator, Mapping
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

_SANDBOXES = {"read-only": "read-only", "edit": "workspace-write", "full": "danger-full-access"}
_NOT_TOOLS = ("agent_message", "reasoning", "error", "todo_list")
_STATUS = re.compile(r"unexpected status (\d{3})")
_REJECTED_PATCH = re.compile(r" ERROR codex_core::\S+ error=(patch rejected.*)")


def launch(call: Call) -> Launch:
    argv = ["codex", "exec", "--json", "-c", 'approval_policy="never"', "-s", _SANDBOXES[call.permissions]]
    if call.permissions == "edit":
        argv.append(f"--add-dir={call.artifacts}")
    argv += [*call.model_flag(), *call.args]
    if call.resume:
        argv += ["fork" if call.resume.mode == "fork" else "resume", call.resume.session_id]
    return Launch([*argv, "-"])


def belongings(env: Mapping[str, str]) -> Belongings:
    folder = folder_from(env, "CODEX_HOME", ".codex")
    return Belongings(
        folder=folder,
        sessions=folder / "sessions",
        settings=within(folder, "config.toml AGENTS.md rules prompts"),
        logins=(folder / "auth.json",),
        variables=("OPENAI_*", "CODEX_*"),
    )


class CodexReader(Reader):
    def __init__(self) -> None:
        self._started: set[str] = set()

    def stdout(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        match event:
            case {"type": "thread.started", "thread_id": str(session)}:
                yield stream.Session(session)
            case {"type": "turn.started"}:
                yield stream.Working()
            case {"type": "item.completed", "item": {"type": "agent_message", "text": str(text)}}:
                yield stream.Message(text)
            case {"type": "item.completed", "item": {"type": "reasoning"}}:
                yield stream.Recovered()
            case {"type": "item.started" | "item.completed", "item": {"type": str(kind)}} if kind not in _NOT_TOOLS:
                yield from self._tool(event["item"], has_ended=event["type"] == "item.completed")
            case {"type": "error", "message": str(message)} if message.startswith("Reconnecting"):
                # A proxy may refuse WebSockets with a 403, and codex then succeeds over HTTPS.
                status = None if "url: ws" in message else _STATUS.search(message)
                yield stream.Retrying(message, Fault.of_status(int(status[1]) if status else None))
            case {"type": "error", "message": str(message)}:
                yield stream.Failed(message)
            case {"type": "turn.failed"}:
                error = event.get("error")
                yield stream.Failed(str(error.get("message", "") if isinstance(error, dict) else error or ""))
                yield stream.Finished()
            case {"type": "turn.completed"}:
                used = event.get("usage")
                cached = count(used, "cached_input_tokens")
                yield stream.SessionTotal(
                    Usage(count(used, "input_tokens"), count(used, "output_tokens"), None, cached)
                )
                yield stream.Recovered()
                yield stream.Finished()

    def _tool(self, item: dict[str, Any], has_ended: bool) -> Iterator[stream.StreamEvent]:
        item_id = str(item.get("id"))
        if item_id not in self._started:
            yield stream.ToolCall(item["type"], item.get("command") or item.get("changes") or item.get("tool"))
        self._started.add(item_id)
        if has_ended:
            self._started.remove(item_id)
        if item.get("status") == "declined":
            yield stream.Denial(item["type"], "the command needs an approval")

    def stderr(self, line: str) -> Iterator[stream.StreamEvent]:
        if rejected := _REJECTED_PATCH.search(line):
            yield stream.Denial("apply_patch", rejected[1])


PROVIDER = Provider(
    program="codex",
    package="@openai/codex",
    tested="0.177.4",
    launch=launch,
    belongings=belongings,
    format=Format(reader=CodexReader),
)
