"""`graph`: a workflow's shape."""

import re
from collections.abc import Iterator, Mapping

from sandrun.events import Section
from sandrun.report.inert import one_line
from sandrun.text import plural
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import HttpNode, Node, Workflow
from sandrun.workflow.outline import Place

Blocks = Mapping[Section, list[Place]]

_HEADINGS: dict[Section, str] = {"finally": "finally", "branch": "on error"}


def _traits(place: Place) -> list[str]:
    """What it is, then its keys from the outside in."""
    node = place.node
    kind = f"http {node.http.method}" if isinstance(node, HttpNode) else node.kind
    items, repeat = node.for_each, node.repeat
    traits = [
        " or ".join(str(each.agent) for each in place.agents) or kind,
        node.when and f"when {node.when}",
        items is not None and f"for each of {plural(len(items), 'item') if isinstance(items, list) else items}",
        node.on_error != "stop" and f"on error {node.strategy or 'branch, then stop'}",
        *_isolation(node),
        repeat and f"up to {plural(repeat.max, 'round')} until {repeat.until or 'the completion signal'}",
    ]
    return [one_line(trait, 100) for trait in traits if trait]


def _isolation(holder: Node | Workflow) -> list[str]:
    worktree = ["merged worktree" if holder.worktree.merge else "worktree"] if holder.worktree else []
    return worktree + ([] if holder.sandbox is None else ["sandbox" if holder.sandbox else "no sandbox"])


def as_tree(loaded: LoadedWorkflow) -> Iterator[str]:
    yield "  ".join(filter(None, [one_line(loaded.name), "; ".join(_isolation(loaded.workflow))]))
    yield from _tree(loaded.outline.blocks, "")


def _tree(blocks: Blocks, indent: str) -> Iterator[str]:
    entries: list[tuple[str, Blocks]] = [(_tree_label(place), place.blocks) for place in blocks.get("nodes", [])]
    entries += [(f"{heading}:", {"nodes": blocks[name]}) for name, heading in _HEADINGS.items() if blocks.get(name)]
    for number, (label, inner) in enumerate(entries, 1):
        is_last = number == len(entries)
        yield f"{indent}{'└─' if is_last else '├─'} {label}"
        yield from _tree(inner, indent + ("   " if is_last else "│  "))


def _tree_label(place: Place) -> str:
    kind, *traits = _traits(place)
    if place.node.needs is not None and (place.needs or place.number):
        traits.insert(0, f"after {', '.join(need.id for need in place.needs)}" if place.needs else "starts at once")
    return f"{place.id}  {'; '.join([kind, *traits])}"


def as_mermaid(loaded: LoadedWorkflow) -> Iterator[str]:
    # An id such as `end` would be a keyword.
    names = {place: f"n{number}" for number, place in enumerate(loaded.outline.places.values())}

    def block(places: list[Place], indent: str) -> Iterator[str]:
        for place in places:
            name, label = names[place], "<br>".join(map(_mermaid_text, [place.id, "; ".join(_traits(place))]))
            if place.block("nodes"):
                yield f'{indent}subgraph {name}["{label.replace("<br>", ": ")}"]'
                yield from body(place.blocks, name, f"{indent}  ")
                yield f"{indent}end"
            else:
                yield f'{indent}{name}["{label}"]'
            yield from (f"{indent}{names[need]} --> {name}" for need in place.needs)
            yield from block(branch := place.block("branch"), indent)
            yield from (f"{indent}{name} -. on error .-> {names[each]}" for each in branch if not each.needs)

    def body(blocks: Blocks, owner: str, indent: str) -> Iterator[str]:
        yield from block(blocks["nodes"], indent)
        if blocks["finally"]:
            yield f'{indent}subgraph {owner}_finally["finally"]'
            yield from block(blocks["finally"], f"{indent}  ")
            yield f"{indent}end"
            needed = {need for place in blocks["nodes"] for need in place.needs}
            yield from (f"{indent}{names[last]} -.-> {owner}_finally" for last in blocks["nodes"] if last not in needed)

    yield "flowchart TD"
    yield from body(loaded.outline.blocks, "run", "  ")


def _mermaid_text(text: str) -> str:
    return re.sub(r"[^\w .,;-]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"#{ord(match[0])};", text)
