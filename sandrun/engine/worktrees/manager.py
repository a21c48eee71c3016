"""The one way into this package. An attempt has a `WorktreeManager` only if its workflow has a `worktree`."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution, kind_of_work
from sandrun.engine.scope import Scope
from sandrun.engine.worktrees.check_files import CheckFiles
from sandrun.engine.worktrees.checkout import check_start
from sandrun.engine.worktrees.claims import WorktreeState
from sandrun.engine.worktrees.worktree import ManagedWorktree
from sandrun.event_values import Worktree
from sandrun.workflow.graph import GraphNode


class WorktreeManager:
    """Puts nodes, files and checks in worktrees, and holds what the attempt's worktrees share."""

    def __init__(self, ports_file: Path) -> None:
        self._shared = WorktreeState(ports_file)
        self._check_files: CheckFiles | None = None

    def close(self) -> None:
        self._shared.ports.close()

    check_start = staticmethod(check_start)

    def around_file(self, attempt: AttemptContext, root: GraphNode, scope: Scope) -> AbstractAsyncContextManager[Scope]:
        """Puts a whole workflow file in a worktree. The body gets the scope inside it."""
        return ManagedWorktree(attempt, root, scope, self._shared).inside()

    def around_check(self, check: NodeExecution, worktree: Worktree) -> AbstractAsyncContextManager[Path | None]:
        """Surrounds a check that runs in a worktree. Yields the check's mark (see `check_files.py`), if it has one."""
        if self._check_files is None:
            self._check_files = CheckFiles(check.attempt)
        return self._check_files.around(check, worktree)

    @asynccontextmanager
    async def around_node(
        self, execution: NodeExecution, scope: Scope
    ) -> AsyncIterator[tuple[NodeExecution, ManagedWorktree]]:
        """Puts a node or an item in a worktree, and yields the work to run there.

        The work has a record of its own, so that a failed commit or merge does not cost it again.
        """
        attempt = execution.attempt
        node = execution.node
        result = execution.result
        execution.start()
        worktree = ManagedWorktree(attempt, node, scope, self._shared)
        try:
            async with worktree.inside() as inner:
                work_scope = execution.inner(inner).in_worktree_step()
                work = NodeExecution(attempt, node, work_scope, "work", kind_of_work(node))
                try:
                    yield work, worktree
                finally:
                    result.facts = replace(work.result.facts, branch=worktree.branch)
                    execution.folder = work.folder
                    execution.has_acted = work.has_acted
                work.result.raise_unless_ended_well()
        finally:
            scope.results[node.id] = result  # Until here, its id stood for the work, which the commit message may read.
            if worktree.is_finished:  # Its work has landed, even if a cancellation came while it tidied up.
                result.status = "succeeded"
                result.output = work.result.output
                result.changes = work.result.changes
                result.facts.commits = worktree.commits
