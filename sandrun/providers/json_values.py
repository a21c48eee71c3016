"""Takes values from a CLI's JSON, in which any field may be missing or of another type."""

from typing import Any


def count(mapping: Any, *keys: str) -> int:
    """The sum of those of `keys` that hold a plausible count."""
    values = (mapping.get(key) for key in keys) if isinstance(mapping, dict) else ()
    return sum(value for value in values if type(value) is int and 0 <= value < 1e15)


def number(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < 1e15 else None


def field_of(mapping: Any, key: str, default: Any = None) -> Any:
    return mapping.get(key, default) if isinstance(mapping, dict) else default


def http_status(value: Any) -> int | None:
    return value if type(value) is int else None


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def text_in(content: Any) -> str:
    """The text of a message's content, which is a string or a list of typed blocks."""
    if type(content) is not list:
        return content if type(content) is str else ""
    text = ""
    for block in content:
        if type(block) is dict and block.get("type") == "text" and type(part := block.get("text")) is str:
            text += part
    return text


def result_text(content: Any) -> str:
    """The content of a tool's result, with a block that is not text, such as an image, by its type."""
    if type(content) is not list:
        return text_in(content)
    return "\n".join(str(field_of(block, "text", f"[{field_of(block, 'type')}]")) for block in content)
