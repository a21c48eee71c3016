"""What all the nodes of one attempt share."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from sandrun.engine.digests import Digests, ValueDigests, path_roles
from sandrun.engine.history import History
from sandrun.engine.results import Result, node_view
from sandrun.engine.scope import FileScope, Scope
from sandrun.engine.trees import RequiredChecks, Trees
from sandrun.errors import ErrorInfo, Failure
from sandrun.events import Notice
from sandrun.execution_id import ExecutionId
from sandrun.git.calls import Git
from sandrun.git.layout import repository_of
from sandrun.git.snapshots import Snapshots
from sandrun.nodes.leaf import Action, LeafNode, PrepareContext
from sandrun.process.spawn import Spawner
from sandrun.records.recorder import Recorder
from sandrun.records.side_files import Person
from sandrun.records.state import WorktreeRecords, status_if_not_run
from sandrun.workflow.graph import GraphNode, container_declared_by
from sandrun.workflow.templates import Renderer
from sandrun.workflow.values import Lazy, Namespace

if TYPE_CHECKING:
    from sandrun.engine.call_admission import Ledger
    from sandrun.engine.checks import Checks
    from sandrun.engine.execution import Reuse
    from sandrun.engine.sandboxing import Sandboxes
    from sandrun.engine.worktrees.manager import WorktreeManager
    from sandrun.records.memory import Memory
    from sandrun.sandbox.confinement import Confinement


@dataclass(eq=False, repr=False)
class AttemptOptions:
    """The flags that steer an attempt without changing the workflow."""

    keep_going: bool = False
    force: bool = False
    last_attempt: bool = False
    shows_output: bool = False
    shows_results: bool = False
    accepts_changes: bool = False
    heeds_breaker: bool = True
    """An open breaker refuses the attempt's calls."""
    tells_breaker: bool = True
    """The breaker learns how the attempt's calls went."""
    retries_failed: bool = False
    from_execution: ExecutionId | None = None
    """The execution that `--from` names."""
    person: Person | None = None
    """The person at the terminal, who can answer an `ask` there and then."""


class Ending:
    """Why the attempt is ending early, if it is, and the clean-up that it must wait for."""

    def __init__(self) -> None:
        self.first_failure: Failure | None = None
        self.interruption: ErrorInfo | None = None
        self.skips_cleanup = False
        self._cleanups: set[asyncio.Task[None]] = set()

    def fail(self, failure: Failure) -> None:
        if self.first_failure is None:
            self.first_failure = failure

    def start_cleanup(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `work` in a task of its own, which only `skip_cleanup` cancels."""
        task = asyncio.create_task(work)
        self._cleanups.add(task)
        task.add_done_callback(self._cleanups.discard)
        return task

    def skip_cleanup(self) -> None:
        """Cancels the clean-up that is running and forbids more, as a second signal asks."""
        self.skips_cleanup = True
        for task in self._cleanups:
            task.cancel()


class WaitingCalls:
    """What the attempt's agent calls wait for before they start. `call_admission.py` owns it."""

    def __init__(self) -> None:
        self.waiters: dict[str, deque[asyncio.Event]] = defaultdict(deque)
        """The calls that wait for each provider's `limits`. An event is set when its call is the first."""
        self.probes: dict[tuple[Path, bytes], asyncio.Event] = {}
        """The probe that is under way for each open breaker. Its event is set when it ends."""


@dataclass(eq=False, repr=False)
class AttemptContext:
    """The services and the state of one attempt. What differs from node to node is in `Scope`."""

    root_scope: Scope
    number: int
    options: AttemptOptions
    is_rehearsal: bool
    """A rehearsal starts nothing. The planner of a resume uses one to find out what would be reused."""

    recorder: Recorder
    history: History
    ledger: "Ledger"
    worktrees: WorktreeRecords

    spawner: Spawner
    slots: asyncio.Semaphore
    git: Git
    snapshots: Snapshots
    trees: Trees

    # Each of these is None, and its code is not loaded, unless the workflow uses the feature.
    sandboxes: "Sandboxes | None"
    worktree_manager: "WorktreeManager | None"
    memory: "Memory | None"

    # These two work on the context, so they are set once it exists.
    checks: "Checks | None" = field(init=False)
    reuse: "Reuse" = field(init=False)

    stub_for: Callable[[ExecutionId, LeafNode, PrepareContext], Action | None] = lambda *_: None
    """Under `sandrun test`, this returns what a leaf does in place of its work."""

    ending: Ending = field(default_factory=Ending)
    required_checks: RequiredChecks = field(default_factory=RequiredChecks)
    waiting_calls: WaitingCalls = field(default_factory=WaitingCalls)
    _done_once: set[tuple[str, ...]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.directory = self.root_scope.cwd
        self.loaded = self.root_scope.file.loaded
        self.definitions = self.root_scope.file.definitions

        folder = self.recorder.folder
        checkout = repository_of(self.directory) or str(self.directory)
        roles = path_roles(checkout, str(folder.path.parent.parent), self.root_scope.env.outer)
        self.digests = Digests(ValueDigests(self.recorder.masker, folder.id, roles), self.recorder, self.number)

    @property
    def confinement(self) -> "Confinement | None":
        if self.sandboxes is None:
            return None
        return self.sandboxes.confinement

    def warn(
        self, message: str, path: str | None = None, level: Literal["info", "warning", "error"] = "warning"
    ) -> None:
        self.recorder.emit(Notice(message=message, level=level, path=path))

    def is_first_time(self, *topic: str) -> bool:
        """Returns True only once for each topic, so that a fan-out gives a warning once and not for every item."""
        if topic in self._done_once:
            return False
        self._done_once.add(topic)
        return True

    def forget_tree(self, folder: str) -> None:
        """Drops what is cached about a git tree whose files sandrun itself has just changed."""
        self.snapshots.forget(folder)
        if self.confinement:
            self.confinement.forget(Path(folder))

    def renderer(self, node: GraphNode, scope: Scope) -> Renderer:
        node_ids = scope.file.definitions.nodes_read(node)
        return scope.renderer(self.views(node_ids, scope.results, scope.file))

    def own_variables(self, node: GraphNode, scope: Scope) -> dict[str, str]:
        """Renders the node's `env`. The secrets in it are masked from here on."""
        variables = self.renderer(node, scope).variables(node.spec.env)
        owner = f"{ExecutionId(node.id, scope.steps).key}."
        self.recorder.masker.add_variables(variables, self.loaded.graph.secrets, owner)
        return variables

    def own_scope(self, node: GraphNode, scope: Scope) -> Scope:
        """Returns `scope` with the node's `env` and `cwd`."""
        if node.spec.env:
            scope = scope.with_env(self.own_variables(node, scope), node.spec.env)
        if node.spec.cwd:
            scope = scope.with_cwd(node.spec.cwd, self.renderer(node, scope))
        return scope

    def with_sandbox(self, node: GraphNode, scope: Scope) -> Scope:
        """Returns `scope` under the node's `sandbox`, which replaces one from further out."""
        settings = node.spec.sandbox
        if settings is None:
            return scope
        if not settings:  # `sandbox: false`
            return replace(scope, sandbox=None)
        assert self.confinement
        render = None if self.is_rehearsal else self.renderer(node, scope)
        sandbox = self.confinement.declared_sandbox(settings, container_declared_by(node), render, self.directory)
        return replace(scope, sandbox=sandbox)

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
        return node_view(node.id, results.get(node.id) or _result_if_not_run(node, results), self.recorder)


def _result_if_not_run(node: GraphNode, results: Mapping[str, Result]) -> Result:
    """A node that never started takes its status from the nearest node around it that did."""
    for outer in reversed(node.lineage_in_file[1:]):
        if outer.id in results:
            return Result(status_if_not_run(results[outer.id].status))
    return Result(status_if_not_run(None))
