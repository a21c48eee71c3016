"""What a node inherits from the file, the groups and the loops around it.

A scope is never changed. Each layer hands a copy with its own additions to the nodes inside it.
"""

import os
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from sandrun.engine.concurrency import FailureScope, Stopwatch
from sandrun.engine.definitions import Definitions
from sandrun.engine.results import Result
from sandrun.engine.secrets import add_declared_secrets, add_input_secrets
from sandrun.errors import Failure, TemplateError, WorkflowError
from sandrun.event_values import Worktree
from sandrun.events import Section
from sandrun.execution_id import ExecutionId, Step
from sandrun.masking import Masker
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.templates import Renderer
from sandrun.workflow.values import Namespace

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


@dataclass(eq=False, repr=False)
class Origin:
    """An `env` section or a `cwd` as it is written, and the scope in which it was rendered.

    A resume uses it to tell a value that a node has passed on from one that the workflow's author has changed.
    """

    sources: Mapping[str, str]
    scope: "Scope"
    digests: dict[str, str | None] = field(default_factory=dict)
    """A cache that `digests.py` fills."""


@dataclass(eq=False, repr=False)
class Environment:
    """The environment variables of a node, by where they come from."""

    outer: Mapping[str, str]
    """The variables that sandrun was started with."""
    declared: Mapping[str, str] = field(default_factory=dict)
    """The variables of the `env` sections around the node."""
    origins: Mapping[str, Origin] = field(default_factory=dict)
    """The origins of the declared variables that may carry a node's value."""
    of_worktree: Mapping[str, str] = field(default_factory=dict)
    """Variables that point programs at the worktree. A declared one beats them, and a resume does not compare them."""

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
    turn: "Turn | None" = None
    """The nearest backlog item that the node works on."""


@dataclass(eq=False, repr=False)
class Parent:
    """The recorded execution around a node. It collects the results of the executions directly inside it."""

    key: str | None
    children: list[tuple[Section, Result]] = field(default_factory=list)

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


@dataclass(eq=False, repr=False)
class Scope:
    """All that a node inherits at one place in the run."""

    # Where the node works, and what its templates read.
    file: FileScope
    cwd: Path
    env: Environment
    run_names: Mapping[str, Any]
    """What templates read as `run`."""
    cwd_origin: Origin | None = None
    worktree: Worktree | None = None
    worktree_names: dict[str, str] = field(default_factory=dict)
    """What templates read as `worktree`. A landing moves its `base` on when it merges the target in."""
    sandbox: "Sandbox | None" = None
    """The sandbox as it is declared. Each command adds its working folder and what else it needs."""
    results: ChainMap[str, Result] = field(default_factory=ChainMap)
    feedback: str | None = None
    """What the agents here are told about an earlier try, such as why the last round failed."""

    # Where the node is in the run.
    parent: Parent = field(default_factory=lambda: Parent(None))
    section: Section = "nodes"
    steps: tuple[Step, ...] = ()
    """The items, rounds and worktrees around the node. With its id, they identify an execution."""
    loops: Loops = field(default_factory=Loops)
    groups: tuple[Group, ...] = ()
    agents: tuple["AgentCalls", ...] = ()
    """The collected calls of each node around this one that judges its agents' work."""
    upstream_stamp: str = ""
    """A digest of the stamps of all the work that came before. It changes when any of that runs again."""

    # What stops the node, and what makes it run.
    failure_scope: FailureScope = field(default_factory=FailureScope)
    stopwatches: tuple[Stopwatch, ...] = ()
    always_run: bool = False
    is_cleanup: bool = False
    """The node is in a `finally`."""
    is_reaction: bool = False
    """The node is in a `finally` or a `then: stop` branch, which answer each new ending anew."""

    @property
    def worktree_folder(self) -> str | None:
        if self.worktree is None:
            return None
        return self.worktree.folder

    @property
    def whole_env(self) -> dict[str, str]:
        return {**self.env.outer, **self.env.declared}

    @property
    def added_variables(self) -> dict[str, str]:
        """The variables that the workflow and the worktree add to those that sandrun was started with."""
        of_worktree = self.env.of_worktree
        if self.sandbox:
            of_worktree = self.sandbox.suitable(of_worktree)
        return declared_env(self.env.declared, of_worktree)

    def renderer(self, nodes: Namespace | None = None, kind: type[Renderer] = Renderer) -> Renderer:
        """Makes a renderer for the templates in this scope. `nodes` are the results that they read."""
        variables = ChainMap(dict(self.env.declared), cast(dict[str, str], self.env.outer))
        env = Namespace(variables, lambda name: f"the environment variable {name} is not set")
        names = {"inputs": self.file.inputs, "env": env, "run": self.run_names, **self.loops.names}
        if self.worktree:
            names["worktree"] = self.worktree_names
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
        cwd = self.cwd / folder
        if "\0" not in folder:  # Such a path cannot be resolved. The node fails when it starts there.
            cwd = cwd.resolve()
        return replace(self, cwd=cwd, cwd_origin=Origin({"cwd": source}, self))

    def moved_into(self, other: "Scope") -> "Scope":
        """Returns this scope in the same folder of the other's worktree, if it works in that repository."""
        worktree = other.worktree
        if worktree is None or worktree.folder == self.worktree_folder:
            return self
        own_tree = worktree.repository
        if self.worktree and self.worktree.repository == worktree.repository:
            own_tree = self.worktree.folder
        if not self.cwd.is_relative_to(own_tree):
            return self
        groups = []
        for group in self.groups:
            if group.has_ended:  # Its set-up may have to run again.
                groups.append(replace(group, scope=group.scope.moved_into(other)))
            else:
                groups.append(group)
        return replace(
            self,
            cwd=worktree.folder / self.cwd.relative_to(own_tree),
            env=replace(self.env, of_worktree=other.env.of_worktree),
            worktree=worktree,
            worktree_names=other.worktree_names,
            groups=tuple(groups),
        )

    def one_pass(self, step: Step, **names: Any) -> "Scope":
        """Returns the scope of one item or round, whose templates also read `names`."""
        loops = replace(self.loops, names={**self.loops.names, **names})
        return replace(self, results=self.results.new_child(), loops=loops, steps=(*self.steps, step))

    def enter_file(
        self, node: GraphNode, inputs: Mapping[str, Any], masker: Masker, kind: type[Renderer] = Renderer
    ) -> "Scope":
        """Returns the scope of the file that `node` uses. The secrets in its inputs and `env` are masked from now."""
        loaded = self.file.loaded.used[node.name]
        owner = f"{ExecutionId(node.id, self.steps).key}."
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


@contextmanager
def failing_at(group: GraphNode, key: str) -> Iterator[None]:
    """A top-level key of a used file fails its `uses` node, but the line to look at is the key's own."""
    try:
        yield
    except Failure as failure:
        if group.parent and group is group.graph.root:
            failure.note(source=group.graph.place((key,)))
        raise
