"""The keys that `once_per` gives the items of a list."""

from collections.abc import Iterator
from typing import Any

from sandrun.engine.execution import NodeExecution
from sandrun.errors import TemplateError
from sandrun.execution_id import Item, spell_key
from sandrun.masking.credentials import credentials_in
from sandrun.text import as_text
from sandrun.workflow.templates import as_template
from sandrun.workflow.values import describe

LONGEST_KEY = 300


def keys_of(whole: NodeExecution, items: list[Any]) -> list[str]:
    """As they are spelled in paths. Raises TemplateError if one is missing or doubled."""
    indexes: dict[str, int] = {}
    for index, key in enumerate(_rendered(whole, items)):
        if key in indexes:
            raise TemplateError(f"`once_per` gives the items at {indexes[key]} and {index} the same key, `{key}`")
        indexes[key] = index
    return list(indexes)


def _rendered(whole: NodeExecution, items: list[Any]) -> Iterator[str]:
    source = as_template(str(whole.node.spec.once_per))
    for index, item in enumerate(items):
        scope = whole.scope.one_pass(Item(""), item=item, index=index)
        what = f"once_per, for the item at {index}"
        key = whole.attempt.renderer(whole.node, scope).value(source, what)
        if fault := _why_no_key(whole, key):
            raise TemplateError(f"`once_per` gives the item at {index} no key: {fault}")
        yield spell_key(as_text(key))


def _why_no_key(whole: NodeExecution, key: Any) -> str | None:
    if isinstance(key, bool) or not isinstance(key, str | int | float):
        return f"it must be a text or a whole number, and is {describe(key)}"
    if isinstance(key, float):  # 1.1 and 1.10 would be one item.
        return f"it must be a text or a whole number, and is {key}; have the list give it in quotes"
    text = as_text(key)
    if not text.strip():
        return "it is empty"
    if len(text) > LONGEST_KEY:
        return f"it is longer than {LONGEST_KEY} characters"
    if whole.attempt.recorder.masker.mask_text(text) != text or any(credentials_in("", "", text)):
        return "it holds a secret, and keys are shown and stored"
    return None
