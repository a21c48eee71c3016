"""What a node inherits from the groups and loops around it."""

import os
from collections import ChainMap
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from sandrun.engine.failure_scopes import FailureScope, Stopwatch
from sandrun.engine.results import Result
from sandrun.engine.resuming.definitions import Definitions
from sandrun.errors import TemplateError
from sandrun.events import Section, Worktree
from sandrun.execution_id import Step
from sandrun.light_dataclasses import light_dataclass, mutable_dataclass
from sandrun.sandbox.spec import Sandbox
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.templates import Renderer
from sandrun.workflow.values import Namespace

if TYPE_CHECKING:
    from sandrun.engine.backlog.turn import Turn
    from sandrun.engine.layers.agent_calls import AgentCalls
    from sandrun.engine.tree_use import OwedCheck


def declared_env(declared: Mapping[str, str], of_worktree: Mapping[str, str]) -> dict[str, str]:
    """A declared PYTHONPATH must not turn Python back to the checkout, so the worktree's entry stays first."""
    env = {**of_worktree, **declared}
    if "PYTHONPATH" in declared and (ours := of_worktree.get("PYTHONPATH")):
        env["PYTHONPATH"] = os.pathsep.join([ours.split(os.pathsep)[0], declared["PYTHONPATH"]])
    return env


@light_dataclass
class Parent:
    """The recorded execution around a node. It collects the results of those directly inside it."""

    key: str | None
    children: list[tuple[Section, Result]] = field(default_factory=list)

    def results(self, *sections: Section) -> list[Result]:
        return [result for section, result in self.children if section in sections]


@light_dataclass
class FileScope:
    """A workflow file with the inputs that it was given. Ids and `inputs` in a template mean those of its file."""

    loaded: LoadedWorkflow
    inputs: Mapping[str, Any]
    definitions: Definitions
    caller: "Scope | None" = None
    """For a used file, the scope in which its `with` was rendered."""
    input_premises: dict[str, dict[str, str]] = field(default_factory=dict)


@light_dataclass
class Origin:
    """An `env` section or a `cwd` as it is written, and the scope in which it was rendered."""

    sources: Mapping[str, str]
    scope: "Scope"
    premises: dict[str, str | None] = field(default_factory=dict)


@mutable_dataclass
class Group:
    """A group around a node, with the scope of its nodes. A check that runs again after its end needs its set-up."""

    node: GraphNode
    scope: "Scope"
    has_ended: bool = False


@light_dataclass
class Scope:
    file: FileScope
    cwd: Path
    outer_env: Mapping[str, str]
    """The environment that sandrun was started with."""
    run_names: Mapping[str, Any]
    """What templates read as `run`."""
    env: Mapping[str, str] = field(default_factory=dict)
    """What the workflow has declared so far."""
    env_origins: Mapping[str, Origin] = field(default_factory=dict)
    """For those of `env` that may carry a node's value."""
    cwd_origin: Origin | None = None
    results: ChainMap[str, Result] = field(default_factory=ChainMap)
    failure_scope: FailureScope = field(default_factory=FailureScope)
    parent: Parent = field(default_factory=lambda: Parent(None))
    section: Section = "nodes"
    worktree: Worktree | None = None
    worktree_env: Mapping[str, str] = field(default_factory=dict)
    """Variables that point programs at the worktree. A declared one beats them, and a resume does not compare them."""
    sandbox: Sandbox | None = None
    """As declared. Each command adds its working folder and what else it needs."""
    upstream_version: str = ""
    """Stands for all the work that came before: it changes when any of that runs again."""
    loop_names: Mapping[str, Any] = field(default_factory=dict)
    last_round: Mapping[str, Result] | None = None
    steps: tuple[Step, ...] = ()
    turn: "Turn | None" = None
    """That of the nearest backlog's item around it."""
    stopwatches: tuple[Stopwatch, ...] = ()
    waiting_groups: list[tuple[GraphNode, "Scope"]] = field(default_factory=list)
    """Those inside the nearest group, innermost first. If that fails, it runs their `finally` too."""
    groups: tuple[Group, ...] = ()
    checks_of_rounds: tuple[list["OwedCheck"], ...] = ()
    """For each round around it, the checks that have passed there. A later round takes their place."""
    feedback: str | None = None
    """Why the last round failed, for the agents of this one."""
    agents: tuple["AgentCalls", ...] = ()
    """Those of each node around it that judges its agents' work."""
    deliver: Callable[["Scope"], Awaitable[None]] | None = None
    """Commits and lands the worktree. A loop beside the `worktree` does that in its last round."""
    is_checking_again: bool = False
    always_run: bool = False
    is_cleanup: bool = False
    """In `finally`."""
    is_reaction: bool = False
    """In `finally` or a `then: stop` branch, which answer each new ending anew."""

    @property
    def worktree_folder(self) -> str | None:
        return self.worktree.folder if self.worktree else None

    @property
    def whole_env(self) -> dict[str, str]:
        return {**self.outer_env, **self.env}

    @property
    def declared_env(self) -> dict[str, str]:
        return declared_env(self.env, self.sandbox.suitable(self.worktree_env) if self.sandbox else self.worktree_env)

    def variable(self, name: str) -> str | None:
        return self.env.get(name, self.outer_env.get(name))

    def renderer(self, nodes: Namespace | None = None, kind: type[Renderer] = Renderer) -> Renderer:
        """For the templates in this scope. `nodes` are the results that they read."""
        variables = ChainMap(dict(self.env), cast(dict[str, str], self.outer_env))
        env = Namespace(variables, lambda name: f"the environment variable {name} is not set")
        names = {"inputs": self.file.inputs, "env": env, "run": self.run_names, **self.loop_names}
        if worktree := self.worktree:
            names["worktree"] = {"path": worktree.folder, "branch": worktree.branch, "base": worktree.base}
        return kind(self.file.loaded.templates, names if nodes is None else {**names, "nodes": nodes})

    def with_env(self, variables: Mapping[str, str], sources: Mapping[str, str] | None = None) -> "Scope":
        origins = {**self.env_origins, **dict.fromkeys(sources, Origin(sources, self))} if sources else None
        return replace(self, env={**self.env, **variables}, env_origins=origins or self.env_origins)

    def with_cwd(self, source: str, render: Renderer) -> "Scope":
        if not (folder := render.text(source, "cwd")):
            raise TemplateError("`cwd` is empty once its template is rendered")
        cwd = self.cwd / (os.path.expanduser(folder) if source.startswith("~") else folder)
        return replace(self, cwd=cwd if "\0" in folder else cwd.resolve(), cwd_origin=Origin({"cwd": source}, self))

    def one_pass(self, step: Step, **loop_names: Any) -> "Scope":
        """The scope of one item or round."""
        names = {**self.loop_names, **loop_names}
        return replace(self, results=self.results.new_child(), loop_names=names, steps=(*self.steps, step))
