"""What a node inherits from the file, the groups and the loops around it.

A scope is never changed. Each layer hands a copy with its own additions to the nodes inside it.
"""

import os
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from sandrun.engine.concurrency import FailureScope, Stopwatch
from sandrun.engine.definitions import Definitions
from sandrun.engine.results import Result, node_view
from sandrun.engine.secrets import add_declared_secrets, add_input_secrets
from sandrun.errors import Failure, TemplateError, WorkflowError
from sandrun.event_values import Worktree
from sandrun.events import Section
from sandrun.execution_id import ExecutionId, InWorktree, Item, Step
from sandrun.masking import Masker
from sandrun.records.recorder import Recorder
from sandrun.records.state import status_if_not_run
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.templates import Renderer
from sandrun.workflow.values import Lazy, Namespace

if TYPE_CHECKING:
    from sandrun.engine.backlog.turn import Turn
    from sandrun.engine.judging import AgentCalls
    from sandrun.engine.trees import RequiredCheck
    from sandrun.sandbox.spec import Sandbox


@dataclass(eq=False, repr=False)
class FileScope:
    """A workflow file with the inputs that it was given. Ids and `inputs` in a template mean those of its file."""

    loaded: LoadedWorkflow
    inputs: Mapping[str, Any]
    definitions: Definitions
    caller: "Scope | None" = None
    """For a used file, this is the scope in which its `with` was rendered."""
    input_digests: dict[str, dict[str, str]] = field(default_factory=dict)
    """A cache that `digests.py` fills."""


class Origin:
    """An `env` section or a `cwd` as it is written, and the scope in which it was rendered.

    A resume uses it to tell a value that a node has passed on from one that the workflow's author has changed.
    """

    def __init__(self, sources: Mapping[str, str], scope: "Scope") -> None:
        self.sources = sources
        self.scope = scope
        self.digests: dict[str, str | None] = {}
        """This is a cache that `digests.py` fills."""


@dataclass(eq=False, repr=False)
class Workplace:
    """Where a node works: its folder, and the worktree and the sandbox around that."""

    cwd: Path
    cwd_origin: Origin | None = None
    worktree: Worktree | None = None
    worktree_names: dict[str, str] = field(default_factory=dict)
    """Templates read these as `worktree`. A landing moves its `base` on when it merges the target in."""
    worktree_variables: Mapping[str, str] = field(default_factory=dict)
    """These point programs at the worktree. A declared variable beats them, and a resume does not compare them."""
    sandbox: "Sandbox | None" = None
    """This is the sandbox as it is declared. Each command adds its working folder and what else it needs."""

    @property
    def worktree_folder(self) -> str | None:
        if self.worktree is None:
            return None
        return self.worktree.folder

    @property
    def worktree_around_cwd(self) -> Worktree | None:
        """Returns the worktree, unless a `cwd` has led out of it."""
        if self.worktree and self.cwd.is_relative_to(self.worktree.folder):
            return self.worktree
        return None


@dataclass(eq=False, repr=False)
class Environment:
    """The environment variables of a node, by where they come from."""

    outer: Mapping[str, str]
    """The variables that sandrun was started with."""
    declared: Mapping[str, str] = field(default_factory=dict)
    """The variables of the `env` sections around the node."""
    origins: Mapping[str, Origin] = field(default_factory=dict)
    """The origins of the declared variables that may carry a node's value."""

    def get(self, name: str) -> str | None:
        return self.declared.get(name, self.outer.get(name))


def declared_env(declared: Mapping[str, str], of_worktree: Mapping[str, str]) -> dict[str, str]:
    """Merges the two. A declared PYTHONPATH must not turn Python back to the checkout, so the worktree stays first."""
    env = {**of_worktree, **declared}
    worktrees_path = of_worktree.get("PYTHONPATH")
    if worktrees_path and "PYTHONPATH" in declared:
        first_entry = worktrees_path.split(os.pathsep)[0]
        env["PYTHONPATH"] = os.pathsep.join([first_entry, declared["PYTHONPATH"]])
    return env


@dataclass(eq=False, repr=False)
class Loops:
    """What the fan-outs and the `repeat` loops around a node give it."""

    names: Mapping[str, Any] = field(default_factory=dict)
    """What templates read as `item`, `index` and `iteration`."""
    last_round: Mapping[str, Result] | None = None
    """The results of the nearest loop's previous round."""
    checks_of_rounds: tuple[list["RequiredCheck"], ...] = ()
    """For each round around the node, the checks that have passed in it. A later round's checks take their place."""
    backlog_turn: "Turn | None" = None
    """This is the run's turn at the nearest backlog item that the node works on."""


class Parent:
    """The recorded execution around a node. It collects the results of the executions directly inside it."""

    def __init__(self, key: str | None) -> None:
        self.key = key
        self.children: list[tuple[Section, Result]] = []

    def results(self, *sections: Section) -> list[Result]:
        return [result for section, result in self.children if section in sections]


@dataclass(eq=False, repr=False)
class Group:
    """A group around a node, with the scope of the group's nodes."""

    node: GraphNode
    scope: "Scope"
    has_ended: bool = False
    """A check that runs again after the group's end needs the group's set-up once more."""
    waiting_groups: list[tuple[GraphNode, "Scope"]] = field(default_factory=list)
    """The groups inside it that wait for an answer, innermost first. If it fails, it runs their `finally` too."""


class RunMode:
    """Says when a node runs although it has run before, or although the run has gone wrong."""

    def __init__(self, *, always_run: bool = False, is_cleanup: bool = False, is_reaction: bool = False) -> None:
        self.always_run = always_run
        self.is_cleanup = is_cleanup
        """The node is in a `finally`."""
        self.is_reaction = is_reaction
        """The node may act again after each new ending: in a `finally`, a `then: stop` branch or a check's set-up."""

    def but(self, **changes: bool) -> "RunMode":
        return RunMode(**(vars(self) | changes))


@dataclass(eq=False, repr=False)
class Scope:
    """All that a node inherits at one place in the run."""

    # Where the node works, and what its templates read.
    file: FileScope
    workplace: Workplace
    env: Environment
    run_names: Mapping[str, Any]
    """Templates read these as `run`."""
    results: ChainMap[str, Result] = field(default_factory=ChainMap)
    feedback: str | None = None
    """The agents here are told this about an earlier try, such as why the last round failed."""

    # Where the node is in the run.
    parent: Parent = field(default_factory=lambda: Parent(None))
    section: Section = "nodes"
    steps: tuple[Step, ...] = ()
    """These are the items, rounds and worktrees around the node. With its id, they identify an execution."""
    loops: Loops = field(default_factory=Loops)
    groups: tuple[Group, ...] = ()
    judged_calls: tuple["AgentCalls", ...] = ()
    """Each node around this one that judges its agents' work collects their calls in one of these."""
    upstream_stamp: str = ""
    """This digests the stamps of all the work that came before. It changes when any of that runs again."""

    # What stops the node, and what makes it run.
    failure_scope: FailureScope = field(default_factory=FailureScope)
    stopwatches: tuple[Stopwatch, ...] = ()
    mode: RunMode = field(default_factory=RunMode)

    def id_of(self, node: GraphNode) -> ExecutionId:
        """Returns the id of the node's execution in this scope."""
        return ExecutionId(node.id, self.steps)

    @property
    def whole_env(self) -> dict[str, str]:
        """Returns the outer and the declared variables, without those that a worktree adds."""
        return {**self.env.outer, **self.env.declared}

    @property
    def added_variables(self) -> dict[str, str]:
        """The variables that the workflow and the worktree add to those that sandrun was started with."""
        of_worktree = self.workplace.worktree_variables
        if self.workplace.sandbox:
            of_worktree = self.workplace.sandbox.suitable(of_worktree)
        return declared_env(self.env.declared, of_worktree)

    def renderer(self, nodes: Namespace | None = None, kind: type[Renderer] = Renderer) -> Renderer:
        """Makes a renderer for the templates in this scope. `nodes` are the results that they read."""
        variables = ChainMap(dict(self.env.declared), cast(dict[str, str], self.env.outer))
        env = Namespace(variables, lambda name: f"the environment variable {name} is not set")
        names = {"inputs": self.file.inputs, "env": env, "run": self.run_names, **self.loops.names}
        if self.workplace.worktree:
            names["worktree"] = self.workplace.worktree_names
        if nodes is not None:
            names["nodes"] = nodes
        return kind(self.file.loaded.templates, names)

    def last_output(self, nodes: list[GraphNode]) -> Any:
        """Returns the output of the last of these nodes, in the file's order, that was not skipped."""
        for node in reversed(nodes):
            result = self.results.get(node.id)
            if result and result.status != "skipped":
                return result.output
        return None

    def with_env(self, variables: Mapping[str, str], sources: Mapping[str, str] | None = None) -> "Scope":
        """Adds declared variables. `sources` are the templates that they were rendered from."""
        origins = self.env.origins
        if sources:
            origins = {**origins, **dict.fromkeys(sources, Origin(sources, self))}
        return replace(self, env=replace(self.env, declared={**self.env.declared, **variables}, origins=origins))

    def with_cwd(self, source: str, render: Renderer) -> "Scope":
        folder = render.text(source, "cwd")
        if not folder:
            raise TemplateError("`cwd` is empty once its template is rendered")
        if source.startswith("~"):  # Only the author's own tilde is expanded, and not one in a value.
            folder = os.path.expanduser(folder)
        cwd = self.workplace.cwd / folder
        if "\0" not in folder:  # Such a path cannot be resolved. The node fails when it starts there.
            cwd = cwd.resolve()
        return self.working_in(cwd=cwd, cwd_origin=Origin({"cwd": source}, self))

    def working_in(self, **changes: Any) -> "Scope":
        """Returns this scope with other values for those fields of its `Workplace`."""
        return replace(self, workplace=replace(self.workplace, **changes))

    def moved_into(self, other: "Scope") -> "Scope":
        """Returns this scope, moved to the matching folder in the other scope's worktree.

        It is unchanged if there is no such worktree, or if its folder is outside that repository.
        """
        here = self.workplace
        there = other.workplace
        if there.worktree is None or there.worktree.folder == here.worktree_folder:
            return self
        own_tree = there.worktree.repository
        if here.worktree and here.worktree.repository == there.worktree.repository:
            own_tree = here.worktree.folder
        if not here.cwd.is_relative_to(own_tree):
            return self
        groups = []
        for group in self.groups:
            if group.has_ended:  # Its set-up may have to run again.
                groups.append(replace(group, scope=group.scope.moved_into(other)))
            else:
                groups.append(group)
        cwd = there.worktree.folder / here.cwd.relative_to(own_tree)
        moved = replace(there, cwd=cwd, cwd_origin=here.cwd_origin, sandbox=here.sandbox)
        return replace(self, workplace=moved, groups=tuple(groups))

    def in_worktree_step(self) -> "Scope":
        """Returns the scope of a node's work, which is recorded apart from the commit and merge around it."""
        return replace(self, steps=(*self.steps, InWorktree()))

    def one_pass(self, step: Step, **names: Any) -> "Scope":
        """Returns the scope of one item or round, whose templates also read `names`."""
        loops = replace(self.loops, names={**self.loops.names, **names})
        return replace(self, results=self.results.new_child(), loops=loops, steps=(*self.steps, step))

    def before_item(self, item: Any, index: int) -> "Scope":
        """Returns the scope in which an item's label or key is rendered. The item has no name until then."""
        return self.one_pass(Item(""), item=item, index=index)

    def enter_file(
        self, node: GraphNode, inputs: Mapping[str, Any], masker: Masker, kind: type[Renderer] = Renderer
    ) -> "Scope":
        """Returns the scope of the file that `node` uses. The secrets in its inputs and `env` are masked from now."""
        loaded = self.file.loaded.used[node.name]
        owner = f"{self.id_of(node).key}."
        add_input_secrets(masker, loaded, inputs, owner)
        try:
            loaded = loaded.with_inputs(inputs)
        except WorkflowError as error:
            raise TemplateError(f"in `with`: {error}") from None
        file = FileScope(loaded, inputs, self.file.definitions, caller=self)
        scope = replace(self, file=file, loops=replace(self.loops, names={}, last_round=None))
        with failing_at(loaded.graph.root, "env"):
            scope = scope.with_env(scope.renderer(kind=kind).variables(loaded.workflow.env), loaded.workflow.env)
        scope.mask_declared_secrets(masker, owner)
        return scope

    def mask_declared_secrets(self, masker: Masker, owner: str = "") -> None:
        """Adds the secrets in the `env` sections of the scope's file to the masker."""
        add_declared_secrets(masker, self.file.loaded, self.env.declared, self.renderer(), owner)


class Rendering:
    """Renders a node's templates in a scope, where they read the results of other nodes."""

    def __init__(self, recorder: Recorder, loaded: LoadedWorkflow) -> None:
        """`loaded` is the workflow that the run was started with."""
        self.masker = recorder.masker
        self._recorder = recorder
        self._loaded = loaded

    def renderer(self, node: GraphNode, scope: Scope) -> Renderer:
        node_ids = scope.file.definitions.nodes_read(node)
        return scope.renderer(self.views(node_ids, scope.results, scope.file))

    def own_variables(self, node: GraphNode, scope: Scope) -> dict[str, str]:
        """Renders the node's `env`. The secrets in it are masked from here on."""
        variables = self.renderer(node, scope).variables(node.spec.env)
        owner = f"{scope.id_of(node).key}."
        self.masker.add_variables(variables, self._loaded.graph.secrets, owner)
        return variables

    def own_scope(self, node: GraphNode, scope: Scope) -> Scope:
        """Returns `scope` with the node's `env` and `cwd`."""
        if node.spec.env:
            scope = scope.with_env(self.own_variables(node, scope), node.spec.env)
        if node.spec.cwd:
            scope = scope.with_cwd(node.spec.cwd, self.renderer(node, scope))
        return scope

    def views(self, node_ids: frozenset[str], results: Mapping[str, Result], file: FileScope) -> Namespace:
        """Returns the results of those nodes, as the templates of `file` see them."""
        graph = file.loaded.graph
        entries = {}
        for node_id in sorted(node_ids):
            name = node_id.removeprefix(graph.prefix)
            if node_id.startswith(graph.prefix) and name in graph.named:
                entries[name] = Lazy(partial(self._view, graph.nodes[node_id], results))
        return Namespace(entries, lambda node_id: f"there is no node `{node_id}` here")

    def _view(self, node: GraphNode, results: Mapping[str, Result]) -> Namespace:
        return node_view(node.id, results.get(node.id) or _result_if_not_run(node, results), self._recorder)


def _result_if_not_run(node: GraphNode, results: Mapping[str, Result]) -> Result:
    """A node that never started takes its status from the nearest node around it that did."""
    for outer in reversed(node.lineage_in_file[1:]):
        if outer.id in results:
            return Result(status_if_not_run(results[outer.id].status))
    return Result(status_if_not_run(None))


@contextmanager
def failing_at(group: GraphNode, key: str) -> Iterator[None]:
    """Points a failure at this key's line, and not at the `uses` node, if the group is the root of a used file."""
    try:
        yield
    except Failure as failure:
        if group.parent and group is group.graph.root:
            failure.fill_in(source=group.graph.place((key,)))
        raise
