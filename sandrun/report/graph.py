"""`graph`: a workflow's shape."""

import re
from collections.abc import Iterator, Mapping

from sandrun.events import Section
from sandrun.report.inert import one_line
from sandrun.text import plural
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import BaseNode

Blocks = Mapping[Section, list[GraphNode]]

_HEADINGS: dict[Section, str] = {"finally": "finally", "branch": "on error"}


def _traits(node: GraphNode) -> list[str]:
    """What it is, then its keys from the outside in."""
    spec = node.spec
    items, repeat = spec.for_each, spec.repeat
    rounds = repeat and (f"{most} rounds" if (most := node.open_round_limit) else plural(repeat.max, "round"))
    traits = [
        " or ".join(node.providers) or (spec.kind != "check" and spec.label),
        spec.when and f"when {spec.when}",
        items is not None and f"for each of {plural(len(items), 'item') if isinstance(items, list) else items}",
        spec.on_error != "stop" and f"on error {spec.strategy or 'branch, then stop'}",
        *_isolation(spec),
        *(_isolation(node.body.spec) if node.used else []),
        repeat and f"up to {rounds} until {node.loop_goal}",
        *_check(node),
        *(_check(node.body) if node.used else []),
    ]
    return [one_line(trait, 100) for trait in traits if trait]


def _check(node: GraphNode) -> list[str]:
    return [f"check `{node.check.spec.script}`"] if node.check else []


def _isolation(spec: BaseNode) -> list[str]:
    worktree = ["merged worktree" if spec.worktree.merge else "worktree"] if spec.worktree else []
    return worktree + ([] if spec.sandbox is None else ["sandbox" if spec.sandbox else "no sandbox"])


def as_tree(loaded: LoadedWorkflow) -> Iterator[str]:
    root = loaded.graph.root
    checks = [one_line(each, 100) for each in _check(root)]
    yield "  ".join(filter(None, [one_line(loaded.name), "; ".join(_isolation(root.spec) + checks)]))
    yield from _tree(loaded.graph.root.blocks, "")


def _tree(blocks: Blocks, indent: str) -> Iterator[str]:
    entries: list[tuple[str, Blocks]] = [(_tree_label(node), _blocks(node)) for node in blocks.get("nodes", [])]
    entries += [(f"{heading}:", {"nodes": blocks[name]}) for name, heading in _HEADINGS.items() if blocks.get(name)]
    for number, (label, inner) in enumerate(entries, 1):
        is_last = number == len(entries)
        yield f"{indent}{'└─' if is_last else '├─'} {label}"
        yield from _tree(inner, indent + ("   " if is_last else "│  "))


def _blocks(node: GraphNode) -> Blocks:
    return {**node.blocks, **node.body.blocks}


def _tree_label(node: GraphNode) -> str:
    kind, *traits = _traits(node)
    if node.spec.needs is not None and (node.needs or node.number):
        traits.insert(0, f"after {', '.join(need.name for need in node.needs)}" if node.needs else "starts at once")
    return f"{node.name}  {'; '.join([kind, *traits])}"


def as_mermaid(loaded: LoadedWorkflow) -> Iterator[str]:
    # An id such as `end` would be a keyword.
    names = {node: f"n{number}" for number, node in enumerate(loaded.graph.nodes.values())}

    def block(nodes: list[GraphNode], indent: str) -> Iterator[str]:
        for node in nodes:
            name, label = names[node], "<br>".join(map(_mermaid_text, [node.name, "; ".join(_traits(node))]))
            if node.block("nodes"):
                yield f'{indent}subgraph {name}["{label.replace("<br>", ": ")}"]'
                yield from body(node.body.blocks, name, f"{indent}  ")
                yield f"{indent}end"
            else:
                yield f'{indent}{name}["{label}"]'
            yield from (f"{indent}{names[need]} --> {name}" for need in node.needs)
            yield from block(branch := node.block("branch"), indent)
            yield from (f"{indent}{name} -. on error .-> {names[each]}" for each in branch if not each.needs)

    def body(blocks: Blocks, owner: str, indent: str) -> Iterator[str]:
        yield from block(blocks["nodes"], indent)
        if blocks["finally"]:
            yield f'{indent}subgraph {owner}_finally["finally"]'
            yield from block(blocks["finally"], f"{indent}  ")
            yield f"{indent}end"
            needed = {need for node in blocks["nodes"] for need in node.needs}
            yield from (f"{indent}{names[last]} -.-> {owner}_finally" for last in blocks["nodes"] if last not in needed)

    yield "flowchart TD"
    yield from body(loaded.graph.root.blocks, "run", "  ")
    if check := loaded.graph.root.check:
        yield f'  {names[check]}["{_mermaid_text(one_line(_check(loaded.graph.root)[0], 100))}"]'
        nodes = loaded.graph.root.block("nodes")
        needed = {need for node in nodes for need in node.needs}
        yield from (f"  {names[last]} --> {names[check]}" for last in nodes if last not in needed)


def _mermaid_text(text: str) -> str:
    return re.sub(r"[^\w .,;-]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"#{ord(match[0])};", text)
