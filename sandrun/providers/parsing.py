"""Takes facts from what a CLI prints.

Values come from its JSON, where any field may be missing or of another type. What has failed, and how long to wait,
comes from the words of its messages where nothing else says so.
"""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from pydantic_core import from_json

from sandrun.durations import parse_duration
from sandrun.errors import Fault, FaultKind

_LARGEST_PLAUSIBLE = 1e15

Wordings = Mapping[FaultKind, str]
"""A pattern for each kind. The first that fits counts."""

_SPENT_BUDGET = (
    r"(?i)budget has been exceeded|budget_exceeded|crossed budget|exceeded ?budget|key limit exceeded"
    r"|(hit|reached|exceeded) (your|its|the) [\w' ]{0,40}(spend(ing)? (limit|cap)|specified (\w+ )?API usage limits)"
)
_FAILED_RENEWAL = r"(?i)(?:failed to refresh token|token refresh (?:request )?failed)\W+(?:.{0,200}?status=)?(\d{3})\b"
_RESET_TIME = r'"resets_at\\*": ?(\d{10})\b'
_RESET_DATE = r"Limit resets at: (\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) UTC"
_RESET_DELAY = (
    r"(?i)(?:try again|retry) (?:in|after) ~?((?:\d{1,9}(?:\.\d+)? ?(?:ms|min|[hms]))+)(?:ec|econd|ute|our)?s?\b"
)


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


def fault_worded(text: str, wordings: Wordings, fits: Callable[[str, str], object] = re.search) -> Fault | None:
    """The fault of the first pattern that fits the text."""
    for kind, pattern in wordings.items():
        if fits(pattern, text):
            return Fault(kind)
    return None


def end_of_wait(text: str, pattern: str) -> float | None:
    """When a wait that `text` names ends, in Unix seconds. The pattern's first group finds its length, as `1m30s`."""
    wait = re.search(pattern, text)
    if wait is None:
        return None
    return time.time() + parse_duration(wait[1].lower().replace("min", "m"))


def reset_in(text: str) -> float | None:
    """When a limit resets, in Unix seconds, as any API or gateway may word it."""
    moment = re.search(_RESET_TIME, text)
    if moment:
        return float(moment[1])
    date = re.search(_RESET_DATE, text)
    if date:
        with suppress(ValueError):
            return datetime.fromisoformat(f"{date[1]}Z").timestamp()
    return end_of_wait(text, _RESET_DELAY)


def is_spent_budget(text: str) -> bool:
    """Whether a gateway's budget or an account's spend limit is reached. That may come with 400, 403, 422 or 429."""
    return bool(re.search(_SPENT_BUDGET, text))


def renewal_fault(text: str) -> Fault | None:
    """The fault of a login that was not renewed. Only a refusal means that the user must log in again."""
    status = re.search(_FAILED_RENEWAL, text)
    if status is None:
        return None
    if status[1] in ("400", "401", "403"):
        return Fault("auth")
    return Fault("server")
