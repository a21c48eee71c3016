"""What the items of a `for_each` are called. A label is only ever shown, and no result rests on it."""

import re
from collections.abc import Iterable
from typing import Any

from sandrun.engine.execution import NodeExecution
from sandrun.execution_id import Item
from sandrun.masking import Masker
from sandrun.masking.credentials import credentials_in
from sandrun.text import as_text
from sandrun.workflow.template_fields import items_template
from sandrun.workflow.templates import strings_in

_NAMING_KEYS = ("title", "name", "id")
_LONGEST = 40
_LONGEST_READ = 1000
_MASK = r"\*\*\*\[secret:[^\]]*\]"
_TERMINAL_STYLE = r"\x1b\[[0-?]*[ -/]*[@-~]"


def item_labels(whole: NodeExecution, items: list[Any]) -> Iterable[str]:
    """A `label` that cannot be rendered fails the node here, before any item has started."""
    attempt, masker = whole.attempt, whole.attempt.recorder.masker
    if source := whole.node.spec.item_label:
        scopes = (whole.scope.one_pass(Item(""), item=item, index=index) for index, item in enumerate(items))
        return [as_label(attempt.renderer(whole.node, scope).text(source, "label"), masker) for scope in scopes]
    if _is_made_from_a_secret(whole):
        return [""] * len(items)
    names = map(_own_name, items)
    return ("" if name == str(index) else as_label(name, masker) for index, name in enumerate(names))


def _own_name(item: Any) -> str:
    values = [item.get(key) for key in _NAMING_KEYS] if isinstance(item, dict) else [item]
    texts = (as_text(value) for value in values if isinstance(value, str | int | float))
    return next((text for text in texts if text.strip()), "")


def _is_made_from_a_secret(whole: NodeExecution) -> bool:
    """Its items may be pieces of the secret, which no mask would find."""
    scope, templates = whole.scope, whole.node.graph.templates
    reads = {read for _, source in strings_in(items_template(whole.node.spec)) for read in templates.reads(source)}
    values = [scope.file.inputs.get(read[1]) for read in reads if read[0] == "inputs" and read[1:]]
    values += [scope.variable(read[1]) for read in reads if read[0] == "env" and read[1:]]
    return bool(whole.attempt.recorder.masker.mask(values) != values)


def as_label(text: str, masker: Masker) -> str:
    """One short, printable line. Secrets go before it is cut, as half of one would pass every mask."""
    start = masker.clip(text, _LONGEST_READ)
    line = _without_secrets(start, masker)
    if not line.isprintable():
        line = "".join(each if each.isprintable() else " " for each in re.sub(_TERMINAL_STYLE, "", line))
    # With no bracket in it, a label cannot pass for the end of a name.
    line = _without_secrets(" ".join(line.split()), masker).replace("[", "(").replace("]", ")")
    if len(line) <= _LONGEST:
        return line
    is_path = "/" in line and " " not in line and start == text
    return f"...{line[3 - _LONGEST :]}" if is_path else f"{line[: _LONGEST - 3].rstrip()}..."


def _without_secrets(text: str, masker: Masker) -> str:
    """Also those that no node has used yet, such as the password in a URL."""
    text = re.sub(_MASK, "***", masker.mask_text(text))
    for _, credential in credentials_in("", "", text):
        text = text.replace(credential, "***")
    return text
