"""`nodes.ID.messages`. They are read from the call's log when a template asks, so a call keeps none of them."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import PurePath

from sandrun import limits
from sandrun.errors import RecordError, TemplateError
from sandrun.events import Stored
from sandrun.providers import stream
from sandrun.providers.replay import LogReplay, stream_format_of
from sandrun.records.files import read_given
from sandrun.records.recorder import Recorder
from sandrun.text import from_bytes

STUB_FILE = "messages.json"
"""A stub has no stream, and leaves its messages here."""


def read_messages(recorder: Recorder, stdout: Stored, agent: str | None) -> list[str]:
    """With their secrets."""
    file, unmask = recorder.folder.path / stdout.file, recorder.masker.unmask
    try:
        if file.with_name(STUB_FILE).exists():
            return list(unmask(json.loads(file.with_name(STUB_FILE).read_bytes())))
        given = read_given(recorder.folder.path, str(PurePath(stdout.file).parent), texts=())
        if (name := stream_format_of(file, given.get("format", agent))) == "text":
            return plain_messages(recorder.load(stdout))
        with file.open("rb") as log:
            lines = iter(partial(log.readline, limits.LINE_BYTES + 1), b"")
            # A mask stands for the secret as it was spelled in the line of JSON.
            return _messages(name, lines, lambda text: json.loads(unmask(json.dumps(text)), strict=False))
    except OSError as error:
        raise RecordError(f"{file} cannot be read: {error.strerror}") from None


def messages_in(format_name: str, stdout: bytes) -> list[str]:
    if format_name == "text":
        return plain_messages(from_bytes(stdout))
    return _messages(format_name, stdout.split(b"\n"), str, limit=len(stdout))


def plain_messages(text: str) -> list[str]:
    return [text.rstrip("\r\n")] if text.strip() else []


def _messages(
    format_name: str, lines: Iterable[bytes], restore: Callable[[str], str], limit: int = limits.VALUE_BYTES
) -> list[str]:
    retelling, size = LogReplay(format_name), 0
    messages: list[list[str]] = []
    for line in lines:
        for event in retelling.line(line):
            if isinstance(event, stream.Message):
                if (size := size + len(event.text)) > limit:
                    raise TemplateError(f"the agent's messages pass the limit of {limits.in_mib(limit)} for a value")
                if not (event.continues and messages):
                    messages.append([])
                messages[-1].append(restore(event.text))
    return list(map("".join, messages))
