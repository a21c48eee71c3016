"""What all the nodes of one attempt share. docs/architecture.md has a table of its parts."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from sandrun.engine.budget import Ledger
from sandrun.engine.definitions import Definitions
from sandrun.engine.digests import Digests
from sandrun.engine.history import History
from sandrun.engine.scope import Rendering, Scope
from sandrun.engine.trees import Trees
from sandrun.errors import BudgetError, ErrorInfo, Failure
from sandrun.events import Notice
from sandrun.execution_id import ExecutionId
from sandrun.nodes.leaf import Action, LeafNode, PrepareContext
from sandrun.process.spawn import Spawner
from sandrun.records.recorder import Recorder
from sandrun.records.side_files import Person
from sandrun.workflow.graph import GraphNode, container_declared_by
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.options import Budget

if TYPE_CHECKING:
    from sandrun.engine.execution import Checks, Reuse
    from sandrun.engine.worktrees.manager import WorktreeManager
    from sandrun.records.memory import Memory
    from sandrun.sandbox.confinement import Confinement


class AttemptOptions(NamedTuple):
    """The flags that steer an attempt without changing the workflow."""

    keep_going: bool = False
    force: bool = False
    last_attempt: bool = False
    """No further attempt will follow, so an `on_error` with `after` applies at once."""
    shows_output: bool = False
    shows_results: bool = False
    accepts_changes: bool = False
    heeds_breaker: bool = True
    """An open breaker refuses the attempt's calls."""
    tells_breaker: bool = True
    """The breaker learns how the attempt's calls went."""
    retries_failed: bool = False
    """The nodes whose failure was handled run again, as `--failed` asks."""
    from_execution: ExecutionId | None = None
    """The execution that `--from` names."""
    person: Person | None = None
    """The person at the terminal, who can answer an `ask` there and then."""
    stub_for: Callable[[ExecutionId, LeafNode, PrepareContext], Action | None] | None = None
    """This returns what a leaf does in place of its work, or None if it is to do that."""


class EarlyEnding:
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


class Admission:
    """What a leaf must get before it starts: a slot and, for an agent's call, budget and its turn at the provider."""

    def __init__(self, slots: int, ledger: Ledger, budget: Budget | None) -> None:
        self.slots = asyncio.Semaphore(slots)
        self.ledger = ledger
        self._budget = budget
        self.waiters: dict[str, deque[asyncio.Event]] = defaultdict(deque)
        """By provider, an event for each call that waits under `limits`. It is set when its call is first in line."""
        self.probes: dict[tuple[Path, bytes], asyncio.Event] = {}
        """This has the probe that is under way for each open breaker. Its event is set when it ends."""

    def budget_error(self) -> BudgetError | None:
        """Returns the reason why no further call may start, if there is one."""
        return self.ledger.error(self._budget)

    def usd_left(self) -> float | None:
        return self.ledger.usd_left(self._budget)


@dataclass(eq=False, repr=False, kw_only=True)
class AttemptContext:
    """The services and the state of one attempt. What differs from node to node is in `Scope`."""

    root_scope: Scope
    number: int
    options: AttemptOptions
    is_rehearsal: bool
    """A rehearsal starts nothing. The planner of a resume uses one to find out what would be reused."""

    recorder: Recorder
    history: History
    digests: Digests
    rendering: Rendering
    spawner: Spawner
    admission: Admission
    trees: Trees
    ending: EarlyEnding = field(default_factory=EarlyEnding)

    # Each of these is None, and its code is not loaded, unless the workflow uses the feature.
    confinement: "Confinement | None"
    worktree_manager: "WorktreeManager | None"
    memory: "Memory | None"

    # These two work on the context, so they are set once it exists.
    checks: "Checks" = field(init=False)
    reuse: "Reuse" = field(init=False)

    @property
    def loaded(self) -> LoadedWorkflow:
        return self.root_scope.file.loaded

    @property
    def definitions(self) -> Definitions:
        return self.root_scope.file.definitions

    @property
    def directory(self) -> Path:
        """Returns the folder that the run was started in."""
        return self.root_scope.workplace.cwd

    def warn(
        self, message: str, path: str | None = None, level: Literal["info", "warning", "error"] = "warning"
    ) -> None:
        self.recorder.emit(Notice(message=message, level=level, path=path))

    def forget_tree(self, folder: str) -> None:
        """Drops what is cached about a git tree whose files sandrun itself has just changed."""
        self.trees.snapshots.forget(folder)
        if self.confinement:
            self.confinement.forget(Path(folder))

    def with_sandbox(self, node: GraphNode, scope: Scope) -> Scope:
        """Returns `scope` under the node's `sandbox`, which replaces one from further out."""
        settings = node.spec.sandbox
        if settings is None:
            return scope
        if not settings:  # `sandbox: false`
            return scope.working_in(sandbox=None)
        assert self.confinement
        render = None if self.is_rehearsal else self.rendering.renderer(node, scope)
        sandbox = self.confinement.declared_sandbox(settings, container_declared_by(node), render, self.directory)
        return scope.working_in(sandbox=sandbox)
