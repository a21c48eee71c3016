"""The agent as a kind of node: how it is prepared, and what is checked about it before a run.

The checks ask whether each node's provider can do what it is told, and whether the session it names can go on.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from sandrun.errors import AgentError, UsageError
from sandrun.nodes.agent.call import prepare_call
from sandrun.nodes.agent.cli_version import UnsupportedVersion, as_installed
from sandrun.nodes.agent.keys import AgentKeys, SessionSource
from sandrun.nodes.agent.plan import is_free
from sandrun.nodes.leaf import Action, PrepareContext
from sandrun.process.spawn import Spawner
from sandrun.providers.base import Provider
from sandrun.providers.registry import BUILT_IN, CLIS, ECHO, FORMATS, declared_provider
from sandrun.text import suggest
from sandrun.workflow.checks import Problems, why_unreadable
from sandrun.workflow.graph import Graph, GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import Workflow
from sandrun.workflow.options import DeclaredProvider, Overrides
from sandrun.workflow.templates import is_template


class AgentNode(AgentKeys):
    kind = "agent"
    default_timeout = 3600.0
    starts_program = True
    calls_agent = True

    def warnings(self, node: GraphNode, loaded: LoadedWorkflow) -> Problems:
        for name in node.providers:
            if name in loaded.workflow.providers and self.permissions == "read-only":
                yield (), f"only {name}'s own command can enforce `read-only`; it is told in $SANDRUN_PERMISSIONS"
        if self.agent in CLIS and node.sandbox and node.sandbox.network is False:
            yield (), f"with `network: false`, {self.agent} cannot reach its model"

    def needed_program(self, workflow: Workflow) -> tuple[str, str] | None:
        if is_template(str(self.agent)):
            return None
        provider = provider_named(str(self.agent), workflow.providers)
        return provider.program, provider.install

    def prepare(self, context: PrepareContext) -> Action:
        provider = self._provider_in(context)
        if context.sandbox:
            from sandrun.nodes.agent import in_sandbox

            return in_sandbox.prepare_call(self, context, provider)
        return prepare_call(self, context, provider)

    async def prepare_to_run(self, context: PrepareContext, spawner: Spawner) -> Action:
        """Prepares the call for the version of the CLI that this node would start."""
        provider = self._provider_in(context)
        try:
            if context.sandbox:
                from sandrun.nodes.agent import in_sandbox

                return await in_sandbox.prepare_to_run(self, context, provider, spawner)
            provider = await as_installed(provider, context.cwd, context.env, spawner)
        except UnsupportedVersion as error:
            raise AgentError(str(error), retryable=False) from None
        return prepare_call(self, context, provider)

    def _provider_in(self, context: PrepareContext) -> Provider:
        declared = context.agent.providers
        return provider_named(str(self.agent), declared, lambda item: context.render.text(item, "command"))


def agents_of(node: GraphNode) -> list[AgentNode]:
    """An agent node as each provider of its list would get it, in order. Empty for any other kind."""
    return [each for each in (node.spec, *node.backups) if isinstance(each, AgentNode)]


def session_of(node: GraphNode) -> SessionSource | None:
    return node.spec.session if isinstance(node.spec, AgentNode) else None


def provider_named(name: str, declared: Mapping[str, DeclaredProvider], render: Callable[[str], str] = str) -> Provider:
    """A workflow's own provider of that name, or else the built-in one."""
    if name in declared:
        return declared_provider([render(item) for item in declared[name].command], declared[name].format)
    return BUILT_IN[name]


def provider_problems(loaded: LoadedWorkflow, flags: Overrides) -> Problems:
    """Finds names that are no provider's, and nodes that ask of their provider what it cannot do."""
    workflow = loaded.workflow
    known = [*BUILT_IN, *workflow.providers]

    def unknown(name: str) -> str:
        return f"there is no provider `{name}`; {suggest(name, known)}"

    if flags.agent is not None and flags.agent not in known:
        raise UsageError(f"--agent: {unknown(flags.agent)}")
    for name, declared in workflow.providers.items():
        if declared.format not in FORMATS:
            yield ("providers", name, "format"), f"unknown format; {suggest(declared.format, FORMATS)}"
    for name in workflow.limits:
        if name not in known and not any(name in each.workflow.providers for each in loaded.graph.graphs):
            yield ("limits", name), unknown(name)
    default_agents = [each.agent for each in workflow.defaults.choices or []] or [workflow.defaults.agent or ""]
    for name in default_agents:
        if name and name not in known and not is_template(name):
            yield ("defaults", "agent"), unknown(name)
    for node in loaded.graph.named.values():
        for spec in agents_of(node):
            if spec.agent is None:
                fix = f"add `agent:` here or under `defaults`, or pass --agent ({', '.join(known)})"
                yield node.location, f"`{node.name}` names no agent; {fix}"
            elif spec.agent in known:
                for key, message in _unsupported(spec, node.graph):
                    yield (*node.location, key), message
            elif spec.agent not in default_agents and not is_template(spec.agent):
                yield (*node.location, "agent"), unknown(spec.agent)


def _unsupported(spec: AgentNode, graph: Graph) -> Iterator[tuple[str, str]]:
    """Each key of a node that its provider cannot follow, with a message."""
    provider = provider_named(str(spec.agent), graph.workflow.providers)
    if spec.session and spec.session.mode not in provider.sessions:
        fix = "use `continue`" if provider.sessions else "put the earlier output in the prompt"
        yield "session", f"{spec.agent} cannot {spec.session.mode} a session; {fix}"
    # A declared provider is handed these, whatever its name, and `echo` stands in for any agent.
    if spec.agent in CLIS and spec.agent not in graph.workflow.providers:
        for message in _allow_problems(spec, provider):
            yield "allow", message
        if spec.effort and not provider.efforts:
            yield "effort", f"{spec.agent} has no setting for `effort`; remove it"
        elif spec.effort and spec.effort not in provider.efforts:
            yield "effort", f"{spec.agent} has no effort `{spec.effort}`; {suggest(spec.effort, provider.efforts)}"
    for message in _budget_problems(spec, provider, graph):
        yield "agent", message


def _allow_problems(spec: AgentNode, provider: Provider) -> Iterator[str]:
    if not spec.allow or spec.permissions == "full":
        return
    if not provider.takes_allow:
        fix = "run them in a `run` node, or use `permissions: full` in a sandbox"
        yield f"{spec.agent} has no setting that allows single commands; {fix}"
        return
    for entry in spec.allow:
        problem = provider.allow_problem(entry)
        if problem and not is_template(entry):
            yield problem


def _budget_problems(spec: AgentNode, provider: Provider, graph: Graph) -> Iterator[str]:
    budget = graph.top.workflow.budget
    if not (budget and provider.calls_a_model):
        return
    has_tokens = provider.format and provider.format.reports_tokens
    has_cost = provider.format and provider.format.reports_cost
    costs_nothing = is_free(str(spec.agent), spec.model, graph.workflow.free_models)
    if budget.usd is not None and not (has_cost or costs_nothing):
        fix = "use `budget.tokens`" if has_tokens else "remove the budget or use another provider"
        fix += ", or list a model that costs nothing under `free_models`"
        yield f"{spec.agent} reports no cost, so `budget.usd` could not hold it; {fix}"
    elif budget.tokens is not None and not has_tokens:
        yield f"{spec.agent} reports no tokens, so `budget.tokens` could not hold it; remove the budget"


def session_problems(graph: Graph) -> Problems:
    """Finds the nodes whose `session` cannot be carried on."""
    sessions = {}
    continuers = defaultdict(list)
    for node in graph.named.values():
        session = session_of(node)
        if session:
            sessions[node] = session
            continuers[session.continue_].append(node)
    for node, session in sessions.items():
        message = _why_no_session(node, session, graph, continuers[session.source])
        if message:
            yield (*node.location, "session"), message


def continues_last_round(node: GraphNode, source: GraphNode) -> bool:
    """Tells whether a session comes from the round before: from the node itself, or from a later one in its loop."""
    return bool(node.loop and node.loop.encloses(source) and not node.follows(source))


def _why_no_session(node: GraphNode, session: SessionSource, graph: Graph, continuers: list[GraphNode]) -> str | None:
    """Returns why a node cannot carry on its session, if it cannot. `continuers` are all nodes that continue it."""
    source = graph.named.get(session.source)
    if source is None:
        return f"there is no node `{session.source}`; {suggest(session.source, graph.named)}"
    if not source.spec.calls_agent:
        return f"`{source.name}` is no agent node, so it has no session"
    if any(map(is_template, (*source.providers, *node.providers))):
        return None  # It is checked again once the inputs are known.
    for name in source.providers:
        if name not in node.providers:
            runs = "may run" if source.backups else "runs"
            return f"`{source.name}` {runs} on {name}, so {node.spec.provider} cannot carry its session on"
    if node.spec.provider != ECHO and bool(source.sandbox) != bool(node.sandbox):
        return f"a sandbox keeps its sessions apart from your own, so put both this node and `{source.name}` in one"
    if not continues_last_round(node, source):
        reason = why_unreadable(source, node, "work")
        if reason:
            return reason
    if source.spec.for_each is not None and source not in node.lineage:
        return f"`{source.name}` has a session for each item; put both nodes in one group with the `for_each`"
    if session.fork:
        return None
    if any(each.spec.for_each is not None and each not in source.lineage for each in node.lineage):
        return "the items would all write to one session; use `fork`"
    for other in continuers:
        if _may_overlap(node, other):
            return f"`{other.name}` could continue the same session at the same time; order the two, or use `fork`"
    return None


def _may_overlap(node: GraphNode, other: GraphNode) -> bool:
    return not (other in node.lineage or node in other.lineage or node.follows(other) or other.follows(node))
