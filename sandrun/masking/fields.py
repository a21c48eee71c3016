"""Which fields of a dataclass may hold a secret: all that can hold text, unless they are marked `Safe`."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import cache
from types import NoneType
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from sandrun.errors import ErrorInfo

T = TypeVar("T")

_SAFE = "safe"
Safe = Annotated[T, _SAFE]
"""A field that is never masked: an id, a digest, or a name that must be read back exactly, as in `key: Safe[str]`."""

# `errors` lies below this package, so it cannot mark them itself.
_SAFE_IN_AN_ERROR = ("type", "node", "source", "log", "worktree")


def change_text(record: T, change: Callable[[Any], Any]) -> T:
    """`record` with `change` applied to the text in its fields, at any depth; `record` itself if none differs."""
    changes = {}
    for name, is_json in _text_fields(type(record)):  # type: ignore[arg-type]
        if (value := getattr(record, name)) is not None:
            changed = change(value) if is_json else _change_typed(value, change)
            if changed is not value:
                changes[name] = changed
    return replace(record, **changes) if changes else record  # type: ignore[type-var]


def _change_typed(value: Any, change: Callable[[Any], Any]) -> Any:
    """Numbers stay here: a mask in place of one would not fit the field's type."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_change_typed(key, change): _change_typed(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_change_typed(item, change) for item in value) if value else value
    return change_text(value, change) if is_dataclass(value) else value


@cache
def _text_fields(kind: type) -> list[tuple[str, bool]]:
    """Each field that may hold text, and whether it takes any JSON value."""
    safe = _SAFE_IN_AN_ERROR if kind is ErrorInfo else ()
    return [
        (each.name, Any in (each.type, *get_args(each.type)))
        for each in fields(kind)
        if each.name not in safe and _may_hold_text(each.type)
    ]


def _may_hold_text(annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal or (origin is Annotated and _SAFE in arguments):
        return False
    if arguments:
        return any(map(_may_hold_text, arguments))
    if isinstance(annotation, type) and is_dataclass(annotation):
        return bool(_text_fields(annotation))
    return annotation not in (int, float, bool, NoneType, ...)
