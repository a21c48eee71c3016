"""Between files, bytes, values and text."""

import difflib
import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandrun.limits import JSON_DEPTH, in_mib


def read_text_file(path: Path, limit: int) -> str:
    """A user's file as text. Raises ValueError with the reason, worded to follow the file's name."""
    try:
        with path.open("rb") as file:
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
    """One name for a file however it was reached. A link to it keeps its own name, and so its own neighbours."""
    return file.parent.resolve() / file.name


def to_bytes(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:  # JavaScript programs emit lone surrogates, which stand for no byte.
        return text.encode(errors="replace")


def from_bytes(data: bytes) -> str:
    """Text from which `to_bytes` gives the same bytes back, even if they are not UTF-8."""
    return data.decode(errors="surrogateescape")


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def json_for_ci(chunk: str) -> str:
    """A piece of JSON text with the same value. CI runners act on "##[" even in the middle of a line."""
    return re.sub(r"(?<=#)#|\A#", r"\\u0023", chunk)


def parse_json(text: str) -> Any:
    """Strict JSON: Python's own NaN and Infinity would make sandrun's JSON output invalid."""

    def finite(spelled: str) -> float:
        number = float(spelled)
        if number - number != 0:
            raise ValueError(f"{spelled} is not a JSON number")
        return number

    with suppress(RecursionError):
        level = [value := json.loads(text, parse_constant=finite, parse_float=finite)]
        for _ in range(JSON_DEPTH + 1):
            containers = [each for each in level if isinstance(each, dict | list)]
            if not containers:
                return value
            level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(f"it nests deeper than the limit of {JSON_DEPTH} levels")


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def nearest(word: str, choices: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower(), list(choices), n=1)), None)


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a wrong name: the nearest right one, or else some that there are."""
    names = list(choices)
    if match := nearest(word, names):
        return f"did you mean `{match}`?"
    if not names:
        return "there are none"
    return f"expected one of: {', '.join(names[:30])}{', ...' if names[30:] else ''}"


def some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_code_block(text: str) -> str:
    """For Markdown, with a fence that nothing in the text can close."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}\n{text.strip()}\n{fence}"
