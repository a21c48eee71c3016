"""What is shown of a workflow before it runs: the plan of `--dry-run`, its worst case, and the shape for `graph`."""

import math
import re
from collections.abc import Iterator, Mapping

from sandrun.attempt.dry_run import PlannedNode
from sandrun.attempt.worst_case import WorstCase
from sandrun.durations import format_duration
from sandrun.events import Section
from sandrun.report.terminal import one_line, put_text
from sandrun.report.words import given_rows, labelled
from sandrun.text import plural
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import BaseNode


def put_plan(description: str | None, plan: list[PlannedNode]) -> None:
    if description:
        put_text(f"{description.strip()}\n")
    for number, node in enumerate(plan, 1):
        indent = "    " * node.depth
        about: str = node.kind
        if node.section == "finally":
            about += ", in finally"
        elif node.section == "branch":
            about += ", in the error branch"
        if node.needs:
            about += f", after {', '.join(node.needs)}"
        put_text(f"{indent}{number}. {node.id} ({about})")
        if node.given:
            put_text(labelled(given_rows(node.given), f"{indent}   "))


def put_resume_plan(executions: list[dict[str, str]]) -> None:
    width = max((len(each["node"]) for each in executions), default=0)
    for each in executions:
        put_text(f"{each['action']:<12} {each['node']:<{width}}  {one_line(each['reason'])}")


def describe_worst_case(worst: WorstCase) -> str:
    total = worst.seconds + worst.cleanup_seconds
    if math.isinf(total):
        return "its clocks set no limit, as a node has `timeout: none`"
    text = f"its clocks allow {format_duration(total)} at worst"
    if worst.open_lists:
        text += f", counting one item for {', '.join(worst.open_lists)}"
    return text


Blocks = Mapping[Section, list[GraphNode]]

_HEADINGS: dict[Section, str] = {"finally": "finally", "branch": "on error"}


def _traits(node: GraphNode) -> list[str]:
    """Returns the node's kind or agents, and then a phrase for each key that wraps it, from the outside in."""
    spec = node.spec
    kind = " or ".join(node.providers) or spec.label
    if spec.kind == "check":
        kind = _check(node)
    traits = [kind]
    if spec.when:
        traits.append(f"when {spec.when}")
    if isinstance(spec.for_each, list):
        traits.append(f"for each of {plural(len(spec.for_each), 'item')}")
    elif spec.for_each is not None:
        traits.append(f"for each of {spec.for_each}")
    if spec.once_per:
        traits.append(f"once per {spec.once_per}")
    if spec.on_error != "stop":
        traits.append(f"on error {spec.strategy or 'branch, then stop'}")
    traits += _isolation(spec)
    if node.used:
        traits += _isolation(node.body.spec)
    if spec.repeat and node.open_round_limit:
        traits.append(f"up to {node.open_round_limit} rounds until {node.loop_goal}")
    elif spec.repeat:
        traits.append(f"up to {plural(spec.repeat.max, 'round')} until {node.loop_goal}")
    if node.used:
        traits.append(_check(node.body))
    if spec.kind != "check":
        traits.append(_check(node))
    traits.append(_protection(spec))
    return [one_line(trait, 100) for trait in traits if trait]


def _check(node: GraphNode) -> str:
    if node.check is None:
        return ""
    first, *others = str(node.check.spec.script).strip().split("\n")
    script = one_line(first, 80)
    if others:
        script += " ..."
    return f"check `{script}`"


def _protection(spec: BaseNode) -> str:
    if isinstance(spec.protect, list):
        return one_line(f"protects {', '.join(spec.protect)}", 100)
    if spec.protect:
        return "protects the tests"
    return ""


def _isolation(spec: BaseNode) -> Iterator[str]:
    if spec.worktree and spec.worktree.merge:
        yield "merged worktree"
    elif spec.worktree:
        yield "worktree"
    if spec.sandbox:
        yield "sandbox"
    elif spec.sandbox is not None:
        yield "no sandbox"


def as_tree(loaded: LoadedWorkflow) -> Iterator[str]:
    root = loaded.graph.root
    traits = "; ".join(filter(None, [*_isolation(root.spec), _check(root), _protection(root.spec)]))
    yield "  ".join(filter(None, [one_line(loaded.name), traits]))
    yield from _tree(loaded.graph.root.blocks, "")


def _tree(blocks: Blocks, indent: str) -> Iterator[str]:
    entries = [(_tree_label(node), _blocks(node)) for node in blocks.get("nodes", [])]
    for section, heading in _HEADINGS.items():
        if blocks.get(section):
            entries.append((f"{heading}:", {"nodes": blocks[section]}))
    for number, (label, inner) in enumerate(entries, 1):
        if number < len(entries):
            yield f"{indent}├─ {label}"
            yield from _tree(inner, f"{indent}│  ")
        else:
            yield f"{indent}└─ {label}"
            yield from _tree(inner, f"{indent}   ")


def _blocks(node: GraphNode) -> Blocks:
    """Returns the blocks to draw under a node. A `uses` node has those of its file, and its own error branch."""
    return {**node.blocks, **node.body.blocks}


def _tree_label(node: GraphNode) -> str:
    kind, *traits = _traits(node)
    names_its_needs = node.spec.needs is not None
    if names_its_needs and node.needs:
        traits.insert(0, "after " + ", ".join(need.name for need in node.needs))
    elif names_its_needs and node.number:
        traits.insert(0, "starts at once")
    return f"{node.name}  {'; '.join([kind, *traits])}"


def as_mermaid(loaded: LoadedWorkflow) -> Iterator[str]:
    # An id such as `end` would be a keyword.
    names = {node: f"n{number}" for number, node in enumerate(loaded.graph.nodes.values())}

    def block(nodes: list[GraphNode], indent: str) -> Iterator[str]:
        for node in nodes:
            name = names[node]
            title = _mermaid_text(node.name)
            traits = _mermaid_text("; ".join(_traits(node)))
            if node.block("nodes"):
                yield f'{indent}subgraph {name}["{title}: {traits}"]'
                yield from body(node.body, name, f"{indent}  ")
                yield f"{indent}end"
            else:
                yield f'{indent}{name}["{title}<br>{traits}"]'
            for need in node.needs:
                yield f"{indent}{names[need]} --> {name}"
            branch = node.block("branch")
            yield from block(branch, indent)
            for each in branch:
                if not each.needs:
                    yield f"{indent}{name} -. on error .-> {names[each]}"

    def body(group: GraphNode, owner: str, indent: str) -> Iterator[str]:
        blocks = group.blocks
        yield from block(blocks["nodes"], indent)
        needed = {need for node in blocks["nodes"] for need in node.needs}
        ends = [node for node in blocks["nodes"] if node not in needed]
        if group.check and group.parent is None:  # Any other check is in the label of its node.
            yield f'{indent}{names[group.check]}["{_mermaid_text(_check(group))}"]'
            for last in ends:
                yield f"{indent}{names[last]} --> {names[group.check]}"
            ends = [group.check]
        if blocks["finally"]:
            yield f'{indent}subgraph {owner}_finally["finally"]'
            yield from block(blocks["finally"], f"{indent}  ")
            yield f"{indent}end"
            for last in ends:
                yield f"{indent}{names[last]} -.-> {owner}_finally"

    yield "flowchart TD"
    yield from body(loaded.graph.root, "run", "  ")


def _mermaid_text(text: str) -> str:
    """Writes as a numeric entity each character that Mermaid might take for syntax or Markdown in a label."""
    return re.sub(r"[^\w .,;-]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"#{ord(match[0])};", text)
