"""Reading the logs and values in a run's folder. All that comes out is still masked."""

import codecs
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandrun.errors import RecordError
from sandrun.event_values import Stored
from sandrun.limits import MIB
from sandrun.text import from_bytes

_END_BYTES = 4096

LOG_STREAMS = ("stdout", "stderr")
DIFF_FILE = "changes.diff"
GIVEN_FILE = "given.json"
GIVEN_TEXTS = ("prompt", "stdin", "body")
"""What a node was given under one of these names gets a text file of its own."""


def read_given(folder: Path, node_folder: str | None, texts: Iterable[str] = GIVEN_TEXTS) -> dict[str, Any]:
    """Returns what a node was given, as far as its runner lived to write it down."""
    given: dict[str, Any] = {}
    if not node_folder:
        return given
    own_folder = f"{folder}/{node_folder}"
    with suppress(FileNotFoundError, ValueError):
        given |= json.loads(_text_in(f"{own_folder}/{GIVEN_FILE}"))
    for name in texts:
        with suppress(FileNotFoundError):
            given[name] = _text_in(f"{own_folder}/{name}.txt")
    return given


def _text_in(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return file.read().decode(errors="replace")


def read_bytes(folder: Path, stored: Stored, start: int = 0, end: int | None = None) -> bytes:
    if end is None or end > stored.size:
        end = stored.size
    length = end - start
    try:
        with (folder / stored.file).open("rb") as file:
            file.seek(start)
            data = file.read(length)
    except OSError as error:
        raise RecordError(f"{folder / stored.file} cannot be read: {error.strerror}") from None
    if len(data) != length:
        raise RecordError(f"{folder / stored.file} is shorter than the record says")
    return data


def byte_chunks(folder: Path, stored: Stored) -> Iterator[bytes]:
    return (read_bytes(folder, stored, at, at + MIB) for at in range(0, stored.size, MIB))


def text_chunks(folder: Path, stored: Stored) -> Iterator[str]:
    return codecs.iterdecode(byte_chunks(folder, stored), "utf-8", errors="surrogateescape")


def json_chunks(folder: Path, value: Any) -> Iterator[str]:
    """Yields a value as JSON, without holding a stored one in memory."""
    if not isinstance(value, Stored):
        yield json.dumps(value)
    elif value.form == "json":
        yield from text_chunks(folder, value)
    else:
        yield '"'
        yield from (json.dumps(chunk)[1:-1] for chunk in text_chunks(folder, value))
        yield '"'


def read_value(folder: Path, stored: Stored) -> Any:
    text = from_bytes(read_bytes(folder, stored))
    if stored.form == "json":
        return json.loads(text)
    return text


def last_lines(folder: Path, stored: Stored, count: int, most_bytes: int) -> str:
    """Returns the last `count` lines that are not blank. A first line that had to be cut starts with `...`."""
    start = max(0, stored.size - most_bytes)
    text = read_bytes(folder, stored, start).decode(errors="replace")
    if start:
        text = f"...{text}"
    lines = [line.removesuffix("\r") for line in text.split("\n") if line.strip()]
    return "\n".join(lines[-count:])


def two_ends(folder: Path, stored: Stored) -> str:
    """Returns the text, or if it is very long its start and end, with the file's path between them."""
    if stored.size <= 3 * _END_BYTES:
        return read_bytes(folder, stored).decode(errors="replace").strip()
    head = read_bytes(folder, stored, 0, _END_BYTES).decode(errors="replace")
    tail = read_bytes(folder, stored, stored.size - _END_BYTES).decode(errors="replace")
    gap = f"[... {stored.size - 2 * _END_BYTES:,} bytes are left out here; all of it is in {folder / stored.file} ...]"
    return f"{head}\n{gap}\n{tail}".strip()
