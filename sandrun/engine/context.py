"""What all the nodes of one attempt share."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from sandrun.engine.budget import Ledger
from sandrun.engine.ports import Ports
from sandrun.engine.results import Result, node_view
from sandrun.engine.resuming.branches import BranchGuard
from sandrun.engine.resuming.digests import Digests, path_roles
from sandrun.engine.resuming.finality import Finality
from sandrun.engine.resuming.history import History
from sandrun.engine.resuming.premises import Premises
from sandrun.engine.scope import FileScope, Scope
from sandrun.engine.tree_use import OwedChecks, TreeUse
from sandrun.errors import ErrorInfo, Failure
from sandrun.events import Notice
from sandrun.execution_id import ExecutionId
from sandrun.git.calls import Git
from sandrun.git.layout import repository_of
from sandrun.git.snapshots import Snapshots
from sandrun.light_dataclasses import light_dataclass, mutable_dataclass
from sandrun.nodes.contexts import PrepareContext
from sandrun.nodes.leaf import Action, LeafNode
from sandrun.process.spawn import Spawner
from sandrun.records.answers import Person
from sandrun.records.recorder import Recorder
from sandrun.records.state import status_if_not_run
from sandrun.records.worktrees import WorktreeRecords
from sandrun.sandbox.confinement import Confinement
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.templates import Renderer
from sandrun.workflow.values import Lazy, Namespace

if TYPE_CHECKING:
    from sandrun.records.memory import Memory


@light_dataclass
class AttemptOptions:
    """The flags that steer an attempt without changing the workflow."""

    keep_going: bool = False
    force: bool = False
    last_attempt: bool = False
    shows_output: bool = False
    shows_results: bool = False
    accepts_changes: bool = False
    heeds_breaker: bool = True
    tells_breaker: bool = True
    """Whether the breaker learns how its calls went."""
    retries_failed: bool = False
    person: Person | None = None
    """Whoever can answer an `ask` there and then."""


@mutable_dataclass
class AttemptContext:
    root_scope: Scope
    number: int
    options: AttemptOptions
    recorder: Recorder
    spawner: Spawner
    git: Git
    snapshots: Snapshots
    confinement: Confinement | None
    """None if the workflow has no sandbox anywhere."""
    worktrees: WorktreeRecords
    history: History
    ledger: Ledger
    slots: asyncio.Semaphore
    ports: Ports
    run_node: Callable[["AttemptContext", GraphNode, Scope], Awaitable[Result]]
    """It is held here to spare an import cycle: a group runs nodes, and a node may be a group."""
    stub_for: Callable[[ExecutionId, LeafNode, PrepareContext], Action | None] = lambda *_: None
    """Under `sandrun test`, what a leaf does in place of its work."""
    memory: "Memory | None" = None
    """None if the workflow has no `once_per`."""
    from_execution: ExecutionId | None = None
    """What `--from` names, parsed from its path."""
    is_rehearsal: bool = False
    """Only finding out what would be reused."""
    first_failure: Failure | None = None
    interruption: ErrorInfo | None = None
    skips_cleanup: bool = False
    cleanups: set[asyncio.Task[None]] = field(default_factory=set)
    tree_use: dict[str, TreeUse] = field(default_factory=lambda: defaultdict(TreeUse))
    owed_checks: OwedChecks = field(default_factory=OwedChecks)
    programs_begun: int = 0
    programs_ended: int = 0
    own_trees: set[str] = field(init=False)
    """Those that its commands and agents have run in, or will."""
    changed_trees: set[str] = field(default_factory=set)
    """Those that were changed from outside since the last attempt."""
    own_branches: set[str | None] = field(init=False)
    """Those that its nodes have committed or switched to."""
    branches: BranchGuard = field(default_factory=BranchGuard)
    repository_checks: set[tuple[str, str]] = field(default_factory=set)
    branch_users: dict[tuple[str, str, GraphNode], str] = field(default_factory=dict)
    """For each branch and node, the path of the item that took it."""
    takeover_locks: dict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    """By the run whose worktree is being taken over."""
    waiters: dict[str, deque[asyncio.Event]] = field(default_factory=lambda: defaultdict(deque))
    """By provider, the calls that wait for `limits`. Each is told when it is the first."""
    probes: dict[tuple[Path, bytes], asyncio.Event] = field(default_factory=dict)
    """By breaker, the probes under way. Each is set when it ends."""

    def __post_init__(self) -> None:
        moves = (each.event.move for tree in self.history.trees.values() for each in tree.moves)
        self.own_trees, self.own_branches = set(self.history.trees), {move.branch for move in moves if move}
        root, folder = self.root_scope, self.recorder.folder
        self.directory, self.loaded, self.definitions = root.cwd, root.file.loaded, root.file.definitions
        roles = path_roles(repository_of(root.cwd) or str(root.cwd), str(folder.path.parent.parent), root.outer_env)
        self.finality = Finality(self.history, self.loaded.graph.nodes, self.worktrees)
        for tree, past in self.history.trees.items():
            self.tree_use[tree].by_products |= past.by_products
            self.tree_use[tree].left_by_nodes |= past.left_by_nodes
            self.tree_use[tree].inherited_changes = past.inherited_changes
            self.tree_use[tree].first_snapshot = past.first_snapshot
        self.premises = Premises(Digests(self.recorder.masker, folder.id, roles), self.recorder, self.number)

    def note_failure(self, failure: Failure) -> None:
        self.first_failure = self.first_failure or failure

    def start_cleanup(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A second signal cancels it."""
        task = asyncio.create_task(work)
        self.cleanups.add(task)
        task.add_done_callback(self.cleanups.discard)
        return task

    def forget_tree(self, folder: str) -> None:
        self.snapshots.forget(folder)
        if self.confinement:
            self.confinement.forget(Path(folder))

    def renderer(self, node: GraphNode, scope: Scope) -> Renderer:
        return scope.renderer(self.views(scope.file.definitions.nodes_read(node), scope.results, scope.file))

    def warn(
        self, message: str, path: str | None = None, level: Literal["info", "warning", "error"] = "warning"
    ) -> None:
        self.recorder.emit(Notice(message=message, level=level, path=path))

    def own_variables(self, node: GraphNode, scope: Scope) -> dict[str, str]:
        """The node's `env`, rendered. The secrets in it are masked from here on."""
        variables = self.renderer(node, scope).variables(node.spec.env)
        owner = f"{ExecutionId(node.id, scope.steps).key}."
        self.recorder.masker.add_variables(variables, self.loaded.graph.secrets, owner)
        return variables

    def views(self, node_ids: frozenset[str], results: Mapping[str, Result], file: FileScope) -> Namespace:
        """Those nodes' results, as the templates of `file` see them."""
        graph = file.loaded.graph

        def view(node_id: str) -> Namespace:
            if (result := results.get(node_id)) is None:
                around = (results.get(each.id) for each in reversed(graph.nodes[node_id].lineage_in_file[1:]))
                result = Result(status_if_not_run(next((each.status for each in around if each), None)))
            return node_view(node_id, result, self.recorder)

        names = (node_id.removeprefix(graph.prefix) for node_id in sorted(node_ids) if node_id.startswith(graph.prefix))
        entries = {name: Lazy(partial(view, graph.prefix + name)) for name in names if name in graph.named}
        return Namespace(entries, lambda node_id: f"there is no node `{node_id}` here")
