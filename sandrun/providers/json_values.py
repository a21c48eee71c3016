"""Parses a CLI's JSON and takes values from it. Any field may be missing or of another type."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

_LARGEST_PLAUSIBLE = 1e15


def parse_line(line: bytes) -> Any:
    """The value on a line of JSON, or None if it has none."""
    try:
        return from_json(line, cache_strings="keys")
    except ValueError:
        pass
    # This parser is slower, but it takes the lone surrogates that JavaScript programs emit.
    try:
        return json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def json_lines(content: bytes, *words: bytes) -> Iterator[dict[str, Any]]:
    """The objects on those lines that hold one of `words`. A cut or broken line is passed over."""
    for line in content.split(b"\n"):
        if any(word in line for word in words):
            parsed = parse_line(line)
            if isinstance(parsed, dict):
                yield parsed


def field_of(mapping: Any, key: str, default: Any = None) -> Any:
    return mapping.get(key, default) if isinstance(mapping, dict) else default


def value_at(data: Any, *keys: str) -> Any:
    """The value at a path of keys, or None."""
    for key in keys:
        data = field_of(data, key)
    return data


def text_at(data: Any, *keys: str) -> str:
    """The string at a path of keys, or an empty one."""
    return text_or_none(value_at(data, *keys)) or ""


def table_at(data: Any, *keys: str) -> dict[str, Any]:
    """The object at a path of keys, or an empty one."""
    value = value_at(data, *keys)
    return value if isinstance(value, dict) else {}


def text_or_none(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def http_status(value: Any) -> int | None:
    return value if type(value) is int else None


def count(mapping: Any, *keys: str) -> int:
    """The sum of those of `keys` that hold a plausible count."""
    values = [field_of(mapping, key) for key in keys]
    return sum(value for value in values if type(value) is int and 0 <= value < _LARGEST_PLAUSIBLE)


def number(value: Any) -> float | None:
    """The value, if it is a plausible amount."""
    if type(value) in (int, float) and 0 <= value < _LARGEST_PLAUSIBLE:
        return float(value)
    return None


def seconds_in(milliseconds: Any) -> float | None:
    amount = number(milliseconds)
    if amount is None:
        return None
    return amount / 1000


def text_in(content: Any) -> str:
    """The text of a message's content, which is a string or a list of typed blocks."""
    if isinstance(content, str):
        return content
    text = ""
    for block in listed(content):
        if field_of(block, "type") == "text" and isinstance(block.get("text"), str):
            text += block["text"]
    return text


def result_text(content: Any) -> str:
    """The content of a tool's result, with a block that is not text, such as an image, by its type."""
    if type(content) is not list:
        return text_in(content)
    return "\n".join(str(field_of(block, "text", f"[{field_of(block, 'type')}]")) for block in content)
