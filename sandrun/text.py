"""Conversions between files, bytes, values and text, and the small phrases that many messages share."""

import difflib
import hashlib
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandrun.limits import JSON_DEPTH, in_mib

_MOST_SUGGESTED = 30
_MOST_LISTED = 5


def read_text_file(path: Path | int, limit: int) -> str:
    """Reads a file or a descriptor as text. Raises ValueError with the reason, worded to follow the file's name."""
    try:
        with open(path, "rb", closefd=isinstance(path, Path)) as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    if len(data) > limit:
        raise ValueError(f"is larger than the limit of {in_mib(limit)}")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"is not UTF-8 or UTF-16 text (see line {line}); save it as UTF-8") from None


def canonical_path(file: Path) -> Path:
    """Returns one name for a file, however it was reached. A link to a file keeps its own name and its own folder."""
    return file.parent.resolve() / file.name


def to_bytes(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:  # JavaScript programs emit lone surrogates, which stand for no byte.
        return text.encode(errors="replace")


def from_bytes(data: bytes) -> str:
    """Returns text from which `to_bytes` gives the same bytes back, even if they are not UTF-8."""
    return data.decode(errors="surrogateescape")


def as_text(value: Any) -> str:
    """Returns text as it is, and anything else as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def json_for_ci(chunk: str) -> str:
    """Escapes "##[" in a piece of JSON text, as CI runners act on it even in the middle of a line.

    Every "#" that follows another or starts the piece is escaped, as "##[" may be split between two pieces.
    """
    return re.sub(r"(?<=#)#|\A#", r"\\u0023", chunk)


def parse_json(text: str) -> Any:
    """Parses strict JSON: Python's own NaN and Infinity would make sandrun's JSON output invalid."""

    def finite(spelled: str) -> float:
        number = float(spelled)
        if not math.isfinite(number):
            raise ValueError(f"{spelled} is not a JSON number")
        return number

    with suppress(RecursionError):
        value = json.loads(text, parse_constant=finite, parse_float=finite)
        if not _nests_too_deep(value):
            return value
    raise ValueError(f"it nests deeper than the limit of {JSON_DEPTH} levels")


def _nests_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(JSON_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return False
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return True


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns the end of a message about a wrong name: the nearest right one, or else some that there are."""
    names = list(choices)
    if match := nearest(word, names):
        return f"did you mean `{match}`?"
    if not names:
        return "there are none"
    if len(names) > _MOST_SUGGESTED:
        names = [*names[:_MOST_SUGGESTED], "..."]
    return f"expected one of: {', '.join(names)}"


def some(names: list[str]) -> str:
    """Lists the first few names, and counts the rest."""
    listed = ", ".join(names[:_MOST_LISTED])
    if len(names) > _MOST_LISTED:
        return f"{listed} and {len(names) - _MOST_LISTED} more"
    return listed


def plural(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def as_code_block(text: str) -> str:
    """Returns a Markdown code block, with a fence that nothing in the text can close."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}\n{text.strip()}\n{fence}"
