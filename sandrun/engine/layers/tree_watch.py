"""Watches the git tree around one execution: for a later resume, and for `expect.changes` and `patience`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice

from sandrun.engine.resuming.history import edits_of
from sandrun.engine.scope import Scope
from sandrun.engine.unit import Unit
from sandrun.errors import ExpectationError, GitError
from sandrun.events import FileChange, HeadMove, Notice, TreeNoted, TreeState, lasting
from sandrun.git.layout import repository_of
from sandrun.git.lines import MOST_FILES
from sandrun.workflow.models import AgentNode, RunNode


class TreeWatch:
    def __init__(self, unit: Unit, scope: Scope) -> None:
        self._unit, self._run, self._scope, node = unit, unit.run, scope, unit.place.node
        self._expects_changes = node.expect.changes if node.expect and node.expect.changes != "any" else None
        self._tree_decides = self._expects_changes is not None or bool(node.repeat and node.repeat.patience)
        self._runs_program = isinstance(node, RunNode | AgentNode)
        self._may_edit = node.may_edit
        self._before: TreeState | None = None

    async def look_before(self) -> None:
        run, cwd = self._run, self._scope.cwd
        if run.is_rehearsal or not (self._tree_decides or self._runs_program):
            return
        if (repository := repository_of(cwd)) is None:
            if self._tree_decides:
                raise ExpectationError(f"`expect.changes` and `patience` need a git repository; {cwd} is in none")
            return
        if self._runs_program:
            self._unit.result.tree = repository
            run.own_trees.add(repository)
        if not (self._tree_decides or (self._may_edit and repository not in run.unwatchable_trees)):
            return
        try:
            self._before = await (run.trees.state if self._tree_decides else run.trees.recent_state)(repository)
        except GitError as error:
            self._cannot_watch(repository, error)
        if self._before and self._expects_changes is not None:
            noted = run.history.trees_before_cut.get(self._unit.key, self._before)
            run.recorder.emit(TreeNoted(**self._unit.identity, tree=noted))

    @contextmanager
    def on_its_branch(self) -> Iterator[None]:
        """Raises GitError if the tree has been switched from outside the run."""
        before, guard = self._before, self._run.branches
        is_guarded = before and self._may_edit and before.repository not in self._run.worktrees.by_folder
        with guard.working_in(before, self._scope.always_run) if before and is_guarded else nullcontext():
            yield

    def give_up(self) -> None:
        """It was cut off, so whatever it did to the tree is not known."""
        if self._before:
            self._run.trees.forget(self._before.repository)
            self._run.branches.chosen.pop(self._before.repository, None)

    async def look_after(self) -> None:
        if (before := self._before) is None:
            return
        run, result = self._run, self._unit.result
        # An attempt that was cut off never looked at its changes, so they count as this one's.
        start = run.history.trees_before_cut.get(self._unit.key, before)
        try:
            after = await run.trees.state(before.repository)
            try:
                result.changes = await run.trees.changes(start, after)
            except GitError:
                result.changes = await run.trees.changes(before, after)  # That attempt's commit is gone.
            if self._may_edit:
                await self._note_work(before, after)
        except GitError as error:
            self._cannot_watch(before.repository, error)

    async def _note_work(self, before: TreeState, after: TreeState) -> None:
        """So that a resume can find it again."""
        run, result = self._run, self._unit.result
        if before.branch != after.branch:
            run.branches.chosen[after.repository] = after.branch
        has_moved = (before.branch, before.commit) != (after.branch, after.commit)
        # What a worktree commits in the end is work, whether or not git tracks it now.
        is_all_work = has_moved or self._scope.worktree
        edits = lasting(result.changes) if is_all_work else edits_of(self._unit.kind, result.changes)
        result.changes = await run.lines.of_files(result.changes, edits)
        if has_moved:
            between = islice((await run.trees.between_commits(before, after)).items(), MOST_FILES)
            files = [FileChange(after.repository, path, old, old, new) for path, (old, new) in between]
            result.move = HeadMove(
                before.branch, after.branch, before.commit, after.commit, await run.lines.of_commits(files)
            )
            run.own_branches.add(after.branch)

    def _cannot_watch(self, repository: str, error: GitError) -> None:
        if self._tree_decides:
            raise ExpectationError(f"the changes cannot be checked: {error}")
        if repository not in self._run.unwatchable_trees:
            self._run.unwatchable_trees.add(repository)
            self._run.recorder.emit(Notice(message=f"a resume will not notice what changes here: {error}"))

    async def check_expectation(self) -> None:
        if self._expects_changes is None or self._before is None:
            return
        changed = [each.path for each in lasting(self._unit.result.changes)] or await self._earlier_changes(
            self._before
        )
        if self._expects_changes and not changed:
            raise ExpectationError("it was expected to change the git tree, but changed nothing")
        if changed and not self._expects_changes:
            shown = "\n".join(changed[:20] + [f"and {len(changed) - 20} more"] * (len(changed) > 20))
            raise ExpectationError("it was expected to leave the git tree as it was, but changed", detail=shown)

    async def _earlier_changes(self, tree: TreeState) -> list[str]:
        """The files that this node changed in earlier attempts and that still differ."""
        earlier = self._run.history.changes.get(self._unit.key, [])
        first = {change.path: change for change in reversed(earlier) if change.repository == tree.repository}
        try:
            now = await self._run.trees.contents(tree.repository, first) if first else {}
        except GitError as error:
            raise ExpectationError(f"the changes cannot be checked: {error}") from None
        return [path for path, change in first.items() if now.get(path) not in (change.before, change.committed)]
