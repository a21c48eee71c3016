"""The pi coding agent. It exits 0 on every API failure, so only its stream tells."""

import re
from collections.abc import Iterator, Mapping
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
    number,
    text_in,
    within,
)

_TOOLS = {"read-only": "read,grep,find,ls", "edit": "read,grep,find,ls,edit,write"}
_WITHHELD = ("bash", "edit", "write")


def launch(call: Call) -> Launch:
    argv = ["pi", "-p", "--mode", "json"]
    if call.permissions != "full":
        argv += ["--tools", _TOOLS[call.permissions]]
    if call.model:
        argv += ["--model", call.model]
    if call.resume:
        argv += ["--fork" if call.resume.mode == "fork" else "--session", call.resume.session_id]
    return Launch([*argv, *call.args])


def belongings(env: Mapping[str, str]) -> Belongings:
    folder = folder_from(env, "PI_CODING_AGENT_DIR", ".pi/agent")
    return Belongings(
        folder=folder,
        sessions=folder / "sessions",
        # A key in auth.json may be a shell command, so that is no more writable than the settings.
        settings=within(folder, "auth.json settings.json models.json AGENTS.md extensions skills prompts bin"),
        variables=("PI_*", *MODEL_KEYS),
    )


class PiReader(Reader):
    def stdout(self, event: dict[str, Any]) -> Iterator[stream.StreamEvent]:
        match event:
            case {"type": "message_update", "assistantMessageEvent": dict(update)}:
                yield stream.Fragment(str(update.get("delta", "")), is_speech=update.get("type") == "text_delta")
            case {"type": "message_start", "message": {"role": "assistant"}} | {"type": "tool_execution_update"}:
                # Each holds the text so far, which may end in half a secret.
                yield stream.Fragment("")
            case {"type": "session", "id": str(session)}:
                yield stream.Session(session)
            case {"type": "agent_start"}:
                yield stream.Working()
            case {"type": "message_end", "message": {"role": "assistant"} as message}:
                yield from _assistant(dict(message))
            case {"type": "tool_execution_start", "toolName": str(name)}:
                yield stream.ToolCall(name, event.get("args"))
            case {"type": "tool_execution_end", "isError": True, "toolName": name, "result": {"content": content}}:
                if name in _WITHHELD and text_in(content) == f"Tool {name} not found":
                    yield stream.Denial(name, "the tool is switched off")
            case {"type": "auto_retry_start"}:
                cause, wait = str(event.get("errorMessage", "")), number(event.get("delayMs"))
                status = re.match(r"\d{3}\b", cause)
                yield stream.Working()
                yield stream.Retrying(
                    cause, Fault.of_status(int(status[0]) if status else None), wait=wait and wait / 1000
                )
            case {"type": "compaction_start" | "compaction_end"}:
                yield stream.Pending(("compaction",) if event["type"] == "compaction_start" else ())
            case {"type": "agent_end"}:
                yield stream.Finished()


def _assistant(message: dict[str, Any]) -> Iterator[stream.StreamEvent]:
    match message.get("usage"):
        case {"cost": {"total": cost}} as used:
            given = count(used, "input", "cacheRead", "cacheWrite")
            # pi prices a model that it does not know at 0.
            yield stream.Spent(Usage(given, count(used, "output"), number(cost) or None, count(used, "cacheRead")))
    match message.get("stopReason"):
        case "error" | "aborted" as reason:
            yield stream.Failed(str(message.get("errorMessage") or reason))
        case "length":
            yield stream.Failed("the answer was cut off at the model's output limit")
        case _:
            yield stream.Message(text_in(message.get("content")))


PROVIDER = Provider(
    program="pi",
    package="@mariozechner/pi-coding-agent",
    tested="0.73.1",
    launch=launch,
    belongings=belongings,
    format=Format(reader=PiReader, reports_cost=True),
    # pi trims its prompt, so a space would not do.
    slash_guard="\\",
)
