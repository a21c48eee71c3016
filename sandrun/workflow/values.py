"""What templates are given: JSON data, and namespaces that explain what they lack."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sandrun import limits

Escape = Callable[[str, list[str]], str]
"""Makes one interpolated value safe for where it goes. It also gets the pieces rendered so far."""


@dataclass(eq=False, repr=False)
class Lazy:
    """A value that is fetched only if a template reads it."""

    fetch: Callable[[], Any]


class Namespace(Mapping[str, Any]):
    """A mapping for templates to read, such as `nodes`, that can say why it lacks a name."""

    def __init__(self, entries: Mapping[str, Any], explain_missing: Callable[[str], str]) -> None:
        self._entries = entries
        self.explain_missing = explain_missing

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        if isinstance(entry, Lazy):
            return entry.fetch()
        return entry

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def require_digits(bits: float) -> None:
    """Raises ValueError if a number of that many bits has too many digits."""
    if bits * math.log10(2) > limits.NUMBER_DIGITS:
        raise ValueError(f"a number passes the limit of {limits.NUMBER_DIGITS:,} digits")


def plain(value: Any) -> Any:
    """Returns `value` as JSON data, with lazy lists run out. A missing value inside it raises as it is iterated."""
    if value is None:
        return value
    if isinstance(value, int):
        require_digits(value.bit_length())
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"{value} is not a JSON number")
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, Iterable):
        return [plain(item) for item in value]
    raise ValueError("the result is a method, not data; call it with ()")


def is_longer_than(data: Any, characters: int) -> bool:
    """Estimates whether JSON data is that long as text. A list that repeats one text is long, yet small in memory."""
    pending = [data]
    while pending and characters >= 0:
        value = pending.pop()
        if isinstance(value, dict):
            pending += (*value, *value.values())
        elif isinstance(value, list):
            pending += value
        if isinstance(value, int):
            characters -= value.bit_length() * 3 // 10  # Ten bits make three digits.
        elif isinstance(value, str | list | dict):
            characters -= len(value)
    return characters < 0


def describe(value: Any) -> str:
    """Says what sort of value this is, for a message."""
    if isinstance(value, str):
        if len(value) > 80:
            return "a text"
        return f"the text {value!r}"
    if value is None:
        return "null"
    sorts = {bool: "a boolean", list: "a list", dict: "a mapping"}
    return sorts.get(type(value), f"the number {value}")
