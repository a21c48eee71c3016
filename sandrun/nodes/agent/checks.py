"""Checks that each agent node's provider can do what it asks, and that the session it names can be carried on."""

from collections import defaultdict
from collections.abc import Iterator

from sandrun.errors import UsageError
from sandrun.nodes.agent.billing import is_free
from sandrun.nodes.agent.spec import AgentNode, SessionSource, agents_of, provider_named, session_of
from sandrun.providers.registry import BUILT_IN, CLIS, FORMATS
from sandrun.text import suggest
from sandrun.workflow.checks import Problems
from sandrun.workflow.graph import Graph, GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.options import Overrides
from sandrun.workflow.reads import why_unreadable
from sandrun.workflow.templates import is_template


def provider_problems(loaded: LoadedWorkflow, flags: Overrides) -> Problems:
    workflow = loaded.workflow
    known = [*BUILT_IN, *workflow.providers]
    if flags.agent is not None and flags.agent not in known:
        raise UsageError(f"--agent: there is no provider `{flags.agent}`; {suggest(flags.agent, known)}")
    for name, declared in workflow.providers.items():
        if declared.format not in FORMATS:
            yield ("providers", name, "format"), f"unknown format; {suggest(declared.format, FORMATS)}"
    for name in workflow.limits:
        if name not in known and not any(name in each.workflow.providers for each in loaded.graph.graphs):
            yield ("limits", name), f"there is no provider `{name}`; {suggest(name, known)}"
    usual = [each.agent for each in workflow.defaults.choices or []] or [workflow.defaults.agent or ""]
    for name in usual:
        if name and name not in known and not is_template(name):
            yield ("defaults", "agent"), f"there is no provider `{name}`; {suggest(name, known)}"
    for node in loaded.graph.named.values():
        for spec in agents_of(node):
            if spec.agent is None:
                fix = f"add `agent:` here or under `defaults`, or pass --agent ({', '.join(known)})"
                yield node.location, f"`{node.name}` names no agent; {fix}"
            elif spec.agent in known:
                yield from (((*node.location, key), message) for key, message in _unsupported(spec, node.graph))
            elif spec.agent not in usual and not is_template(spec.agent):
                yield (*node.location, "agent"), f"there is no provider `{spec.agent}`; {suggest(spec.agent, known)}"


def _unsupported(spec: AgentNode, graph: Graph) -> Iterator[tuple[str, str]]:
    provider, budget = provider_named(str(spec.agent), graph.workflow.providers), graph.top.workflow.budget
    if spec.session and (mode := "fork" if spec.session.fork else "continue") not in provider.sessions:
        fix = "use `continue`" if provider.sessions else "put the earlier output in the prompt"
        yield "session", f"{spec.agent} cannot {mode} a session; {fix}"
    # A declared provider is handed these, whatever its name, and `echo` stands in for any agent.
    if spec.agent in CLIS and spec.agent not in graph.workflow.providers:
        if spec.allow and spec.permissions != "full" and not provider.takes_allow:
            fix = "run them in a `run` node, or use `permissions: full` in a sandbox"
            yield "allow", f"{spec.agent} has no setting that allows single commands; {fix}"
        elif spec.allow and spec.permissions != "full":
            problems = (provider.allow_problem(each) for each in spec.allow if not is_template(each))
            yield from (("allow", problem) for problem in problems if problem)
        if spec.effort and not provider.efforts:
            yield "effort", f"{spec.agent} has no setting for `effort`; remove it"
        elif spec.effort and spec.effort not in provider.efforts:
            yield "effort", f"{spec.agent} has no effort `{spec.effort}`; {suggest(spec.effort, provider.efforts)}"
    if budget and provider.calls_a_model:
        has_tokens = bool(provider.format and provider.format.reports_tokens)
        has_cost = bool(provider.format and provider.format.reports_cost)
        if budget.usd is not None and not (
            has_cost or is_free(str(spec.agent), spec.model, graph.workflow.free_models)
        ):
            fix = "use `budget.tokens`" if has_tokens else "remove the budget or use another provider"
            fix += ", or list a model that costs nothing under `free_models`"
            yield "agent", f"{spec.agent} reports no cost, so `budget.usd` could not hold it; {fix}"
        elif budget.tokens is not None and not has_tokens:
            yield "agent", f"{spec.agent} reports no tokens, so `budget.tokens` could not hold it; remove the budget"


def session_problems(graph: Graph) -> Problems:
    sessions = {node: session for node in graph.named.values() if (session := session_of(node))}
    continuers = defaultdict(list)
    for node, session in sessions.items():
        continuers[session.continue_].append(node)
    for node, session in sessions.items():
        for message in _why_no_session(node, session, graph, continuers[session.source]):
            yield (*node.location, "session"), message


def continues_last_round(node: GraphNode, source: GraphNode) -> bool:
    """Whether a session comes from the round before: from the node itself, or from a later one in its loop."""
    return bool(node.loop and node.loop.encloses(source) and not node.follows(source))


def _why_no_session(node: GraphNode, session: SessionSource, graph: Graph, rivals: list[GraphNode]) -> Iterator[str]:
    source = graph.named.get(session.source)
    if source is None:
        yield f"there is no node `{session.source}`; {suggest(session.source, graph.named)}"
        return
    if not source.spec.calls_agent:
        yield f"`{source.name}` is no agent node, so it has no session"
    elif any(map(is_template, (*source.providers, *node.providers))):
        return  # Checked once the inputs are known.
    elif others := [name for name in source.providers if name not in node.providers]:
        may = "may run" if source.backups else "runs"
        yield f"`{source.name}` {may} on {others[0]}, so {node.spec.provider} cannot carry its session on"
    elif node.spec.provider != "echo" and bool(source.sandbox) != bool(node.sandbox):
        yield f"a sandbox keeps its sessions apart from your own, so put both this node and `{source.name}` in one"
    elif not continues_last_round(node, source) and (reason := why_unreadable(source, node, "work")):
        yield reason
    elif source.spec.for_each is not None and source not in node.lineage:
        yield f"`{source.name}` has a session for each item; put both nodes in one group with the `for_each`"
    elif session.continue_:
        if any(each.spec.for_each is not None and each not in source.lineage for each in node.lineage):
            yield "the items would all write to one session; use `fork`"
        elif rival := next((each for each in rivals if _may_overlap(node, each)), None):
            yield f"`{rival.name}` could continue the same session at the same time; order the two, or use `fork`"


def _may_overlap(node: GraphNode, other: GraphNode) -> bool:
    return not (other in node.lineage or node in other.lineage or node.follows(other) or other.follows(node))
