"""Checks on the keys that all kinds share, that their shape alone cannot make."""

from collections.abc import Iterator
from contextlib import suppress

from sandrun import limits
from sandrun.workflow.document import Location
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.models import GroupNode, UsesNode
from sandrun.workflow.templates import as_template, is_template
from sandrun.workflow.values import describe

Problems = Iterator[tuple[Location, str]]


def node_problems(node: GraphNode) -> Problems:
    """Each problem, with its location from the node."""
    spec = node.spec
    if spec.for_each is not None and not isinstance(spec.for_each, str | list):
        yield ("for_each",), f"`for_each` takes a list, or an expression that gives one, not {describe(spec.for_each)}"
    if isinstance(spec.for_each, list) and len(spec.for_each) > limits.ITEMS:
        yield ("for_each",), f"the list passes the limit of {limits.ITEMS:,} items"
    if spec.max_parallel and spec.for_each is None:
        yield ("max_parallel",), "on a node, `max_parallel` limits its `for_each`; for the run, put it at the top"
    if spec.once_per:
        yield from ((("once_per",), problem) for problem in _backlog_problems(node, spec.once_per))
    if spec.repeat and not (spec.repeat.until or spec.check or any(each.spec.calls_agent for each in node.walk())):
        yield (
            ("repeat",),
            "give `until` or `check`: there is no agent in this loop to end it with the completion signal",
        )
    if spec.protect and not any(each.spec.calls_agent for each in node.walk()):
        yield ("protect",), "`protect` holds for agents, and this node has none"
    for key in ("worktree", "sandbox"):
        if getattr(spec, key) and not (spec.starts_program or spec.check or isinstance(spec, GroupNode | UsesNode)):
            yield (key,), f"a {spec.kind} node starts no program, so `{key}` would do nothing"
    if spec.worktree and (branch := spec.worktree.branch) and spec.for_each is not None and not is_template(branch):
        yield ("worktree", "branch"), "the items would share this branch; put `{{ index }}` or the item's name in it"


def _backlog_problems(node: GraphNode, key: str) -> Iterator[str]:
    if node.spec.for_each is None:
        yield "`once_per` gives a key to each item of a `for_each`, and this node has none"
        return
    if node.spec.always_run:
        yield "`always_run` would do again what `once_per` does once; put it on the node that makes the list"
    with suppress(ValueError):  # A template that is not well formed is reported with all others.
        read = {each[0] for each in node.graph.templates.reads(as_template(key))}
        if "item" not in read or not read.isdisjoint(("index", "run", "iteration")):
            yield "a key must name the same item in every run, so make it from `item`, as in `item.number`"
    around = (each.spec.worktree for each in node.lineage[:-1] if each.encloses(node))
    if any(worktree and not worktree.branch for worktree in around):
        yield (
            "an item would be remembered as done while its work waits in a worktree that no later run finds; "
            "put the `worktree` beside the `for_each`, or give it a `branch`"
        )
