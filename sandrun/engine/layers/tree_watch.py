"""Watches the git tree around one execution: for a later resume, and for `expect.changes` and `patience`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import islice

from sandrun.engine.execution import NodeExecution
from sandrun.engine.resuming.history import edits_of
from sandrun.engine.scope import Scope
from sandrun.errors import ExpectationError, GitError
from sandrun.events import FileChange, HeadMove, TreeNoted, TreeState, lasting
from sandrun.git.contents import may_be_only_touched
from sandrun.git.layout import repository_of
from sandrun.git.lines import MOST_FILES, Edit
from sandrun.records.files import DIFF_FILE
from sandrun.text import some


class TreeWatch:
    def __init__(self, execution: NodeExecution, scope: Scope) -> None:
        self._execution, self._attempt, self._scope, spec = execution, execution.attempt, scope, execution.node.spec
        self._expects_changes = spec.expect.changes if spec.expect and spec.expect.changes != "any" else None
        self._tree_decides = self._expects_changes is not None or bool(spec.repeat and spec.repeat.patience)
        self._runs_program = spec.starts_program
        self._may_edit = spec.may_edit
        self._before: TreeState | None = None
        self._start: TreeState | None = None
        """What its changes are counted from, if the tree decides."""

    async def look_before(self) -> None:
        attempt, cwd = self._attempt, self._scope.cwd
        if attempt.is_rehearsal or not (self._tree_decides or self._runs_program):
            return
        if (repository := repository_of(cwd)) is None:
            if self._tree_decides:
                raise ExpectationError(f"`expect.changes` and `patience` need a git repository; {cwd} is in none")
            return
        if self._runs_program:
            self._execution.result.tree = repository
            attempt.own_trees.add(repository)
        if not (self._tree_decides or (self._may_edit and repository not in attempt.unwatchable_trees)):
            return
        try:
            # A verdict rests only on a full look that no program has run during or after.
            may_reuse = not self._tree_decides or attempt.programs_before_look.get(repository) == attempt.programs_begun
            self._before = (may_reuse and attempt.trees.recent_state(repository)) or await self._look(repository)
        except GitError as error:
            self._cannot_watch(repository, error)
        if self._before and self._tree_decides:
            key = self._execution.key
            attempt.tree_judges[repository][key] = self._leave_out
            # An attempt that was cut off never looked at its changes, so they count as this one's.
            self._start = attempt.history.trees_before_cut.get(key, self._before)
            if self._start is not self._before and (left := attempt.history.trees_after_cut.get(key)):
                await self._leave_out(left, self._before)
            else:
                self._note(self._start)

    async def _look(self, repository: str) -> TreeState:
        attempt = self._attempt
        if not self._tree_decides:
            return await attempt.trees.quick_state(repository)
        ended, state = attempt.programs_ended, await attempt.trees.state(repository)
        attempt.programs_before_look[repository] = ended
        return state

    async def _leave_out(self, then: TreeState, now: TreeState) -> None:
        """What happened between those two is not its work. A file that it had changed by then stays its change."""
        assert self._start
        start, trees = self._start, self._attempt.trees
        with suppress(GitError):  # An earlier attempt's commit is gone.
            own = {each.path for each in lasting(await trees.changes(start, then))}
            others = (each for each in lasting(await trees.changes(start, now)) if each.path not in own)
            self._start = replace(start, dirty=start.dirty | {c.path: (c.committed, c.after) for c in others})
        self._note(self._start)

    def _note(self, tree: TreeState) -> None:
        fields = self._attempt.history.tree_notes.fields_for(tree, self._attempt.recorder)
        self._attempt.recorder.emit(TreeNoted(**self._execution.identity, **fields))

    @contextmanager
    def on_its_branch(self) -> Iterator[None]:
        """Raises GitError if the tree has been switched from outside the run."""
        before, guard = self._before, self._attempt.branches
        is_guarded = before and self._may_edit and before.repository not in self._attempt.worktrees.by_folder
        with guard.working_in(before, self._scope.always_run) if before and is_guarded else nullcontext():
            yield

    def give_up(self) -> None:
        """It was cut off, so whatever it did to the tree is not known."""
        if self._before:
            self._attempt.trees.forget(self._before.repository)
            self._attempt.branches.chosen.pop(self._before.repository, None)

    async def look_after(self) -> None:
        if (before := self._before) is None:
            return
        attempt, result = self._attempt, self._execution.result
        attempt.tree_judges[before.repository].pop(self._execution.key, None)
        start = self._start or before
        try:
            after = await self._look(before.repository)
            try:
                result.changes = await attempt.trees.changes(start, after)
            except GitError:
                result.changes = await attempt.trees.changes(before, after)  # That attempt's commit is gone.
            if (
                start is not before
            ):  # What sandrun itself has written since, such as a log or a report, is not its work.
                own = attempt.history.own_files[before.repository]
                result.changes = tuple(each for each in result.changes if each.path not in own)
            if self._may_edit:
                await self._note_work(before, after)
        except GitError as error:
            self._cannot_watch(before.repository, error)

    async def _note_work(self, before: TreeState, after: TreeState) -> None:
        """So that a resume can find it again."""
        attempt, result = self._attempt, self._execution.result
        if before.branch != after.branch:
            attempt.branches.chosen[after.repository] = after.branch
        has_moved = (before.branch, before.commit) != (after.branch, after.commit)
        # What a worktree commits in the end is work, whether or not git tracks it now.
        is_all_work = has_moved or self._scope.worktree
        edits = lasting(result.changes) if is_all_work else edits_of(self._execution.kind, result.changes)
        texts = await attempt.lines.read(edits)
        result.changes = attempt.lines.of_files(result.changes, texts)
        if has_moved:
            between = islice((await attempt.trees.between_commits(before, after)).items(), MOST_FILES)
            files = [FileChange(after.repository, path, old, old, new) for path, (old, new) in between]
            lines = await attempt.lines.of_commits(files)
            result.move = HeadMove(before.branch, after.branch, before.commit, after.commit, lines)
            attempt.own_branches.add(after.branch)
        if texts and self._execution.folder:
            await self._write_diff(texts, len(lasting(result.changes)), self._execution.folder)

    async def _write_diff(self, texts: list[Edit], total: int, folder: str) -> None:
        recorder = self._attempt.recorder
        with recorder.writing():
            diff = await self._attempt.diffs.of(texts, total, recorder.folder.path / folder)
            recorder.write_masked(f"{folder}/{DIFF_FILE}", [diff])

    def _cannot_watch(self, repository: str, error: GitError) -> None:
        if self._tree_decides:
            raise ExpectationError(f"the changes cannot be checked: {error}")
        if repository not in self._attempt.unwatchable_trees:
            self._attempt.unwatchable_trees.add(repository)
            self._attempt.warn(f"a resume will not notice what changes here: {error}")

    async def check_expectation(self) -> None:
        if self._expects_changes is None or self._before is None:
            return
        changes = lasting(self._execution.result.changes)
        # A doubt counts against the node, whichever it was expected to do.
        doubtful = {each.path for each in changes if self._expects_changes and may_be_only_touched(each)}
        changed = [each.path for each in changes if each.path not in doubtful]
        changed = changed or await self._earlier_changes(self._before)
        if doubtful and not changed:
            message = f"it was expected to change the git tree, but may only have touched {some(sorted(doubtful))}"
            raise ExpectationError(message, hint="large untracked files are not read; `git add` those that it edits")
        if self._expects_changes and not changed:
            raise ExpectationError("it was expected to change the git tree, but changed nothing")
        if changed and not self._expects_changes:
            shown = "\n".join(changed[:20] + [f"and {len(changed) - 20} more"] * (len(changed) > 20))
            raise ExpectationError("it was expected to leave the git tree as it was, but changed", detail=shown)

    async def _earlier_changes(self, tree: TreeState) -> list[str]:
        """The files that this node changed in earlier attempts and that still differ."""
        earlier = self._attempt.history.changes.get(self._execution.key, [])
        first = {change.path: change for change in reversed(earlier) if change.repository == tree.repository}
        if self._expects_changes:
            first = {path: change for path, change in first.items() if not may_be_only_touched(change)}
        try:
            now = await self._attempt.trees.contents(tree.repository, first) if first else {}
        except GitError as error:
            raise ExpectationError(f"the changes cannot be checked: {error}") from None
        return [path for path, change in first.items() if now.get(path) not in (change.before, change.committed)]
