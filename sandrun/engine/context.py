"""What all the nodes of one attempt share."""

import asyncio
import os
from collections import ChainMap, defaultdict, deque
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from sandrun.engine.budget import Ledger
from sandrun.engine.results import Result, error_view, node_view
from sandrun.engine.resuming.branches import BranchGuard
from sandrun.engine.resuming.definitions import Definitions
from sandrun.engine.resuming.digests import Digests, path_roles
from sandrun.engine.resuming.history import History
from sandrun.engine.resuming.premises import Premises
from sandrun.engine.scope import Scope
from sandrun.errors import ErrorInfo, Failure
from sandrun.execution_id import ExecutionId
from sandrun.git.calls import Git
from sandrun.git.layout import repository_of
from sandrun.git.lines import EditedLines
from sandrun.git.trees import Trees
from sandrun.light_dataclasses import light_dataclass
from sandrun.process.spawn import Spawner
from sandrun.records.recorder import Recorder
from sandrun.records.worktrees import WorktreeRecords
from sandrun.sandbox.confinement import Confinement
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.templates import Renderer
from sandrun.workflow.values import Lazy, Namespace


@light_dataclass
class AttemptOptions:
    """The flags that steer an attempt without changing the workflow."""

    keep_going: bool = False
    force: bool = False
    last_attempt: bool = False
    shows_output: bool = False
    accepts_changes: bool = False
    heeds_breaker: bool = True
    retries_failed: bool = False


@dataclass
class AttemptContext:
    loaded: LoadedWorkflow
    inputs: Mapping[str, Any]
    number: int
    options: AttemptOptions
    recorder: Recorder
    spawner: Spawner
    git: Git
    trees: Trees
    lines: EditedLines
    confinement: Confinement | None
    """None if the workflow has no sandbox anywhere."""
    worktrees: WorktreeRecords
    history: History
    ledger: Ledger
    slots: asyncio.Semaphore
    run_node: Callable[["AttemptContext", GraphNode, Scope], Awaitable[Result]]
    """A node's life. It is held here because groups run nodes and nodes may be groups."""
    is_rehearsal: bool = False
    """Only finding out what would be reused."""
    first_failure: Failure | None = None
    interruption: ErrorInfo | None = None
    skips_cleanup: bool = False
    cleanups: set[asyncio.Task[None]] = field(default_factory=set)
    unwatchable_trees: set[str] = field(default_factory=set)
    own_trees: set[str] = field(default_factory=set)
    """Those that its commands and agents have run in, or will."""
    own_branches: set[str | None] = field(default_factory=set)
    """Those that its nodes have committed or switched to."""
    branches: BranchGuard = field(default_factory=BranchGuard)
    repository_checks: set[tuple[str, str]] = field(default_factory=set)
    branch_users: dict[tuple[str, str, GraphNode | None], tuple[str, str | None]] = field(default_factory=dict)
    """For each branch and node, the first item that took it, and its path."""
    waiters: dict[str, deque[asyncio.Event]] = field(default_factory=lambda: defaultdict(deque))
    """By provider, the calls that wait for `limits`. Each is told when it is the first."""
    probes: dict[tuple[Path, bytes], asyncio.Event] = field(default_factory=dict)
    """By breaker, the probes under way. Each is set when it ends."""

    def __post_init__(self) -> None:
        self.directory = Path.cwd()
        self.definitions = Definitions(self.loaded)
        folder = self.recorder.folder
        roles = path_roles(repository_of(self.directory) or str(self.directory), str(folder.path.parent.parent))
        digests = Digests(self.recorder.masker, folder.id, roles)
        self.premises = Premises(self.definitions, digests, self.recorder, self.inputs, self.number)

    def note_failure(self, failure: Failure) -> None:
        self.first_failure = self.first_failure or failure

    def forget_tree(self, folder: str) -> None:
        self.trees.forget(folder)
        if self.confinement:
            self.confinement.forget(Path(folder))

    def names(self, node: GraphNode | None, scope: Scope) -> dict[str, Any]:
        """What the templates of `node`, or of the workflow itself, can read."""
        names = outer_names(
            self.inputs, scope.env, self.recorder.folder.id, self.number, self.recorder.folder.artifacts
        )
        names["run"]["error"] = error_view(scope.run_error)
        if worktree := scope.worktree:
            names["worktree"] = {"path": worktree.folder, "branch": worktree.branch, "base": worktree.base}
        nodes = self.views(self.definitions.nodes_read(node), scope.results)
        return {**names, **scope.loop_names, "nodes": nodes}

    def renderer(self, node: GraphNode | None, scope: Scope) -> Renderer:
        return Renderer(self.loaded.templates, self.names(node, scope))

    def own_variables(self, node: GraphNode, scope: Scope) -> dict[str, str]:
        """The node's `env`, rendered. The secrets in it are masked from here on."""
        variables = self.renderer(node, scope).variables(node.spec.env)
        owner = f"{ExecutionId(node.id, scope.steps).key}."
        self.recorder.masker.add_variables(variables, self.loaded.workflow.secrets, owner)
        return variables

    def views(self, node_ids: frozenset[str], results: Mapping[str, Result]) -> Namespace:
        entries = {node_id: Lazy(partial(self._view, node_id, results)) for node_id in sorted(node_ids)}
        return Namespace(entries, lambda node_id: f"there is no node `{node_id}` here")

    def _view(self, node_id: str, results: Mapping[str, Result]) -> Namespace:
        result = results.get(node_id)
        if result is None:
            around = [results.get(each.id) for each in self.loaded.graph.nodes[node_id].lineage]
            nearest = next(filter(None, reversed(around)), None)
            result = Result("skipped" if nearest and nearest.status in ("skipped", "succeeded") else "pending")
        return node_view(node_id, result, self.recorder.load)


def outer_names(
    inputs: Mapping[str, Any], env: Mapping[str, str], run_id: str, attempt: int, artifacts: Path
) -> dict[str, Any]:
    """The names that are known before any node runs."""
    variables = ChainMap({}, dict(env), os.environ)
    return {
        "inputs": inputs,
        "env": Namespace(variables, lambda name: f"the environment variable {name} is not set"),
        "run": {"id": run_id, "attempt": attempt, "artifacts": str(artifacts)},
    }
