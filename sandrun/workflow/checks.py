"""Checks on single nodes that their shape alone cannot make."""

import re
from collections.abc import Iterator

from sandrun import limits
from sandrun.text import suggest
from sandrun.workflow.document import Location
from sandrun.workflow.models import AgentNode, GroupNode, RunNode, Workflow
from sandrun.workflow.outline import Outline, Place
from sandrun.workflow.reads import why_unreadable
from sandrun.workflow.templates import is_template
from sandrun.workflow.values import describe

# Go templates, as in `docker ps --format '{{.ID}}'` or `{{index .Labels "a"}}`, are not ours.
_OUR_NAMES = r"(?<![\w.$\"'])(?:(?:inputs|nodes|env|run|iteration|worktree)[.\[]|item\b|index\s*(?=\}\}|[|+*-]))"
_TEMPLATE_IN_SCRIPT = re.compile(rf"\{{[{{%][^{{}}\n]{{0,200}}?{_OUR_NAMES}[^{{}}\n]{{0,200}}[}}%]\}}")

Faults = Iterator[tuple[Location, str]]


def node_faults(place: Place, outline: Outline, workflow: Workflow) -> Faults:
    """Each fault, with its location from the node."""
    node = place.node
    if isinstance(node, RunNode) and isinstance(node.run, str) and (found := _TEMPLATE_IN_SCRIPT.search(node.run)):
        fix = f'add `env: {{VALUE: "{found[0]}"}}` and write "$VALUE" in the script, or use `stdin` or the list form'
        yield ("run",), f"a `run` string is never a template, as the shell would read the value as code; {fix}"
    if node.for_each is not None and not isinstance(node.for_each, str | list):
        yield ("for_each",), f"`for_each` takes a list, or an expression that gives one, not {describe(node.for_each)}"
    if isinstance(node.for_each, list) and len(node.for_each) > limits.ITEMS:
        yield ("for_each",), f"the list passes the limit of {limits.ITEMS:,} items"
    if node.max_parallel and node.for_each is None:
        yield ("max_parallel",), "on a node, `max_parallel` limits its `for_each`; for the run, put it at the top"
    if node.repeat and not node.repeat.until and not any(isinstance(each.node, AgentNode) for each in place.walk()):
        yield ("repeat",), "give `until`: there is no agent in this loop to end it with the completion signal"
    if isinstance(node, AgentNode) and node.session:
        yield from ((("session",), message) for message in _session_faults(place, node, outline, workflow))
    for key in ("worktree", "sandbox"):
        if getattr(node, key) and not isinstance(node, AgentNode | RunNode | GroupNode):
            yield (key,), f"a {node.kind} node starts no program, so `{key}` would do nothing"
    if node.worktree and (branch := node.worktree.branch) and node.for_each is not None and not is_template(branch):
        yield ("worktree", "branch"), "the items would share this branch; put `{{ index }}` or the item's name in it"


def continues_last_round(place: Place, source: Place) -> bool:
    """Whether a session comes from the round before: from the node itself, or from a later one in its loop."""
    return bool(place.loop and place.loop.encloses(source) and not place.follows(source))


def _session_faults(place: Place, node: AgentNode, outline: Outline, workflow: Workflow) -> Iterator[str]:
    assert node.session
    source = outline.places.get(node.session.source)
    if source is None:
        yield f"there is no node `{node.session.source}`; {suggest(node.session.source, outline.places)}"
        return
    if not isinstance(source.node, AgentNode):
        yield f"`{source.id}` is no agent node, so it has no session"
    elif others := [each.agent for each in source.agents if all(each.agent != own.agent for own in place.agents)]:
        may = "may run" if source.agents[1:] else "runs"
        yield f"`{source.id}` {may} on {others[0]}, so {node.agent} cannot carry its session on"
    elif node.agent != "echo" and bool(source.sandbox_within(workflow)) != bool(place.sandbox_within(workflow)):
        yield f"a sandbox keeps its sessions apart from your own, so put both this node and `{source.id}` in one"
    elif not continues_last_round(place, source) and (reason := why_unreadable(source, place, "work")):
        yield reason
    elif source.node.for_each is not None and source not in place.lineage:
        yield f"`{source.id}` has a session for each item; put both nodes in one group with the `for_each`"
    elif node.session.continue_:
        if any(each.node.for_each is not None and each not in source.lineage for each in place.lineage):
            yield "the items would all write to one session; use `fork`"
        elif rival := next((each for each in outline.continuers[source.id] if _may_overlap(place, each)), None):
            yield f"`{rival.id}` could continue the same session at the same time; order the two, or use `fork`"


def _may_overlap(place: Place, other: Place) -> bool:
    return not (other in place.lineage or place in other.lineage or place.follows(other) or other.follows(place))
