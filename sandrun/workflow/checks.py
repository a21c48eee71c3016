"""Checks on single nodes that their shape alone cannot make."""

import re
from collections.abc import Iterator

from sandrun import limits
from sandrun.text import suggest
from sandrun.workflow.document import Location
from sandrun.workflow.graph import Graph, GraphNode
from sandrun.workflow.models import AgentNode, GroupNode, RunNode, Workflow
from sandrun.workflow.reads import why_unreadable
from sandrun.workflow.templates import is_template
from sandrun.workflow.values import describe

# Go templates, as in `docker ps --format '{{.ID}}'` or `{{index .Labels "a"}}`, are not ours.
_OUR_NAMES = r"(?<![\w.$\"'])(?:(?:inputs|nodes|env|run|iteration|worktree)[.\[]|item\b|index\s*(?=\}\}|[|+*-]))"
_TEMPLATE_IN_SCRIPT = re.compile(rf"\{{[{{%][^{{}}\n]{{0,200}}?{_OUR_NAMES}[^{{}}\n]{{0,200}}[}}%]\}}")

Problems = Iterator[tuple[Location, str]]


def node_problems(node: GraphNode, graph: Graph, workflow: Workflow) -> Problems:
    """Each fault, with its location from the node."""
    spec = node.spec
    if isinstance(spec, RunNode) and isinstance(spec.run, str) and (found := _TEMPLATE_IN_SCRIPT.search(spec.run)):
        fix = f'add `env: {{VALUE: "{found[0]}"}}` and write "$VALUE" in the script, or use `stdin` or the list form'
        yield ("run",), f"a `run` string is never a template, as the shell would read the value as code; {fix}"
    if spec.for_each is not None and not isinstance(spec.for_each, str | list):
        yield ("for_each",), f"`for_each` takes a list, or an expression that gives one, not {describe(spec.for_each)}"
    if isinstance(spec.for_each, list) and len(spec.for_each) > limits.ITEMS:
        yield ("for_each",), f"the list passes the limit of {limits.ITEMS:,} items"
    if spec.max_parallel and spec.for_each is None:
        yield ("max_parallel",), "on a node, `max_parallel` limits its `for_each`; for the run, put it at the top"
    if spec.repeat and not spec.repeat.until and not any(isinstance(each.spec, AgentNode) for each in node.walk()):
        yield ("repeat",), "give `until`: there is no agent in this loop to end it with the completion signal"
    if isinstance(spec, AgentNode) and spec.session:
        yield from ((("session",), message) for message in _session_problems(node, spec, graph, workflow))
    for key in ("worktree", "sandbox"):
        if getattr(spec, key) and not isinstance(spec, AgentNode | RunNode | GroupNode):
            yield (key,), f"a {spec.kind} node starts no program, so `{key}` would do nothing"
    if spec.worktree and (branch := spec.worktree.branch) and spec.for_each is not None and not is_template(branch):
        yield ("worktree", "branch"), "the items would share this branch; put `{{ index }}` or the item's name in it"


def continues_last_round(node: GraphNode, source: GraphNode) -> bool:
    """Whether a session comes from the round before: from the node itself, or from a later one in its loop."""
    return bool(node.loop and node.loop.encloses(source) and not node.follows(source))


def _session_problems(node: GraphNode, spec: AgentNode, graph: Graph, workflow: Workflow) -> Iterator[str]:
    assert spec.session
    source = graph.nodes.get(spec.session.source)
    if source is None:
        yield f"there is no node `{spec.session.source}`; {suggest(spec.session.source, graph.nodes)}"
        return
    if not isinstance(source.spec, AgentNode):
        yield f"`{source.id}` is no agent node, so it has no session"
    elif others := [each.agent for each in source.agents if all(each.agent != own.agent for own in node.agents)]:
        may = "may run" if source.agents[1:] else "runs"
        yield f"`{source.id}` {may} on {others[0]}, so {spec.agent} cannot carry its session on"
    elif spec.agent != "echo" and bool(source.sandbox_within(workflow)) != bool(node.sandbox_within(workflow)):
        yield f"a sandbox keeps its sessions apart from your own, so put both this node and `{source.id}` in one"
    elif not continues_last_round(node, source) and (reason := why_unreadable(source, node, "work")):
        yield reason
    elif source.spec.for_each is not None and source not in node.lineage:
        yield f"`{source.id}` has a session for each item; put both nodes in one group with the `for_each`"
    elif spec.session.continue_:
        if any(each.spec.for_each is not None and each not in source.lineage for each in node.lineage):
            yield "the items would all write to one session; use `fork`"
        elif rival := next((each for each in graph.continuers[source.id] if _may_overlap(node, each)), None):
            yield f"`{rival.id}` could continue the same session at the same time; order the two, or use `fork`"


def _may_overlap(node: GraphNode, other: GraphNode) -> bool:
    return not (other in node.lineage or node in other.lineage or node.follows(other) or other.follows(node))
