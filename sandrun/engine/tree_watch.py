"""The snapshots before and after one execution: what it changed, and whether that is what it was expected to do."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from sandrun.engine.execution import NodeExecution
from sandrun.engine.guards import Guards
from sandrun.engine.scope import Scope
from sandrun.errors import ExpectationError, GitError
from sandrun.events import FileChange, HeadMove, Snapshot, TreeEntered, combined
from sandrun.git.calls import file_errors
from sandrun.git.layout import repository_of
from sandrun.git.stand_ins import may_be_only_touched
from sandrun.records.files import DIFF_FILE
from sandrun.resume.history import add_by_products, edits_of
from sandrun.text import some

_FILES_IN_A_MESSAGE = 20


class TreeWatch:
    def __init__(self, execution: NodeExecution, scope: Scope) -> None:
        spec = execution.node.spec
        self._execution, self._attempt, self._scope, self._spec = execution, execution.attempt, scope, spec
        self._expects_changes = spec.expect.changes if spec.expect and spec.expect.changes != "any" else None
        self._gives_verdict = self._expects_changes is not None or bool(spec.repeat and spec.repeat.patience)
        self._gives_verdict |= spec.calls_agent and spec.may_edit and bool(execution.node.protectors)
        self._is_check = scope.section == "check"
        self._before: Snapshot | None = None
        self._start: Snapshot | None = None
        """What its changes are counted from. After a kill, that is where the attempt before this one began."""
        self._editors_begun = 0
        self._guards: Guards | None = None
        self._handed_over: Snapshot | None = None
        """The files that the agent which answered has found, if another of its list came before it."""

    @property
    def tool_calls(self) -> list[str] | None:
        return self._guards.tool_calls if self._guards else None

    @property
    def is_watching(self) -> bool:
        return self._before is not None

    async def begin(self) -> None:
        attempt, spec = self._attempt, self._spec
        if attempt.is_rehearsal or not (self._gives_verdict or spec.starts_program):
            return
        tree = repository_of(self._scope.cwd)
        if tree is None:
            if self._gives_verdict:
                keys = "`protect`, `expect.changes` and `patience`"
                raise ExpectationError(f"{keys} need a git repository; {self._scope.cwd} is in none")
            return
        if spec.starts_program:
            self._execution.result.tree = tree
            attempt.trees.own.add(tree)
        use = attempt.trees.use[tree]
        if not self._gives_verdict and (use.is_unreadable or not spec.may_edit):
            attempt.snapshots.expire(tree)
            return
        self._editors_begun = use.editors_begun - use.editors
        try:
            self._before = self._start = self._recent(tree) or await self._take(tree)
        except GitError as error:
            self._cannot_watch(tree, error)
            return
        use.first_snapshot = use.first_snapshot or self._before
        if self._gives_verdict or spec.calls_agent:
            cut_off = attempt.history.effects.cut_off.get(self._execution.key)
            if cut_off and cut_off.repository == tree:
                self._start = cut_off
            is_agent = spec.calls_agent and spec.may_edit
            attempt.recorder.emit(TreeEntered(**self._execution.identity, snapshot=self._start, is_agent=is_agent))
            if is_agent:
                self._guards = Guards(self._execution, self._scope, self._start)
                with suppress(GitError, OSError):  # The guards then go by what is left to see.
                    await self._guards.begin()

    async def judge_from_here(self) -> None:
        """Another agent of its list takes over, and `expect.changes` is to judge that one."""
        if self._before and self._expects_changes:
            self._handed_over = await self._take(self._before.repository)

    def _recent(self, tree: str) -> Snapshot | None:
        """A verdict rests only on a snapshot that no program has run during or after, in whichever folder."""
        attempt = self._attempt
        if self._gives_verdict and attempt.trees.use[tree].programs_before_snapshot != attempt.trees.programs_begun:
            return None
        return attempt.snapshots.recent(tree)

    async def _take(self, tree: str) -> Snapshot:
        programs_ended = self._attempt.trees.programs_ended
        with file_errors():
            snapshot = await self._attempt.snapshots.take(tree)
        self._attempt.trees.use[tree].programs_before_snapshot = programs_ended
        return snapshot

    @contextmanager
    def working(self) -> Iterator[None]:
        """Around its work and the snapshot after it. Raises GitError if the branch was switched from outside."""
        attempt, before = self._attempt, self._before
        with ExitStack() as held:
            if before and self._spec.may_edit:
                use = attempt.trees.use[before.repository]
                held.enter_context(use.checking() if self._is_check else use.editing())
                if before.repository not in attempt.worktrees.by_folder:
                    held.enter_context(attempt.trees.branches.working_in(before, self._scope.always_run))
            yield

    async def end(self) -> None:
        """Notes what it has changed, however it ended. Raises GitError for an agent's accident."""
        before, start = self._before, self._start
        if before is None or start is None:
            return
        snapshots, tree = self._attempt.snapshots, before.repository
        try:
            after = await self._take(tree)
            try:
                changes = await snapshots.changes(start, after)
            except GitError:  # The commit of the attempt that was killed is gone.
                start, changes = before, await snapshots.changes(before, after)
        except GitError as error:
            self._cannot_watch(tree, error)
            return
        self._note_changes(after, changes)
        if self._spec.may_edit:
            self._note_move(before, after)
            await self._write_diff(start, after)
        with file_errors():
            accident = await self._guards.mend() if self._guards else None
        if self._spec.may_edit:
            left_by_nodes = self._attempt.trees.use[tree].left_by_nodes
            left_by_nodes |= {each.path: each.after for each in changes}
        if self._guards and self._expects_changes is not False:
            self._adopt_inherited_changes(tree)
        if accident:
            raise accident

    def _adopt_inherited_changes(self, tree: str) -> None:
        result, use = self._execution.result, self._attempt.trees.use[tree]
        if use.inherited_changes:
            result.changes, use.inherited_changes = tuple(combined([*use.inherited_changes, *result.changes])), ()

    def warn_if_idle(self, answer: object) -> None:
        if self._guards:
            self._guards.warn_if_idle(answer)

    def _note_changes(self, after: Snapshot, changes: tuple[FileChange, ...]) -> None:
        result, use = self._execution.result, self._attempt.trees.use[after.repository]
        own_files = self._attempt.snapshots.sorter.own_files[after.repository]
        result.changes = tuple(each for each in changes if each.path not in own_files)
        result.snapshot = after
        if not self._is_check:
            result.changes = tuple(filter(self._is_its_own, result.changes))
        elif changes and use.editors_begun != self._editors_begun:
            result.snapshot = None  # Another node was editing meanwhile, so the check may not have seen these files.
        else:
            add_by_products(use.by_products, changes)

    def _is_its_own(self, change: FileChange) -> bool:
        """A group's snapshots also span the checks and the questions in it."""
        use = self._attempt.trees.use[change.repository]
        is_a_persons = use.edits_by_a_person.get(change.path) == (change.before, change.after)
        return not (is_a_persons or use.is_by_product(change))

    def _note_move(self, before: Snapshot, after: Snapshot) -> None:
        attempt, result = self._attempt, self._execution.result
        if (before.branch, before.commit) != (after.branch, after.commit):
            result.move = HeadMove(before.branch, after.branch, before.commit, after.commit)
            attempt.trees.own_branches.add(after.branch)
        if result.move or (edits_of(self._execution.kind, result.changes) and not self._is_check):
            attempt.trees.branches.chosen[after.repository] = after.branch

    async def _write_diff(self, start: Snapshot, after: Snapshot) -> None:
        result, recorder = self._execution.result, self._attempt.recorder
        # What a worktree commits in the end is work, whether or not git tracks it now.
        is_all_work = result.move or (self._scope.worktree and not self._is_check)
        shown = result.changes if is_all_work else edits_of(self._execution.kind, result.changes)
        if shown and self._execution.folder:
            from sandrun.git.diffs import unified_diff

            git = self._attempt.snapshots.reader(after.repository)
            diff = await unified_diff(git, start, after, shown, recorder.masker)
            recorder.write_masked(f"{self._execution.folder}/{DIFF_FILE}", [diff])

    def _cannot_watch(self, tree: str, error: GitError) -> None:
        if self._gives_verdict:
            raise ExpectationError(f"the changes cannot be checked: {error}")
        if not self._attempt.trees.use[tree].is_unreadable:
            self._attempt.trees.use[tree].is_unreadable = True
            self._attempt.warn(f"a resume will not notice what changes here: {error}")

    async def require_expected_changes(self) -> None:
        result = self._execution.result
        if self._expects_changes is None or result.snapshot is None:
            return
        changes = result.changes
        if self._handed_over:
            changes = await self._attempt.snapshots.changes(self._handed_over, result.snapshot)
        # A doubt counts against the node, whichever it was expected to do.
        doubtful = {each.path for each in changes if self._expects_changes and may_be_only_touched(each)}
        changed = [each.path for each in changes if each.path not in doubtful]
        changed = changed or await self._earlier_changes(result.snapshot)
        if doubtful and not changed:
            message = f"it was expected to change the git tree, but may only have touched {some(sorted(doubtful))}"
            raise ExpectationError(message, hint="large untracked files are not read; `git add` those that it edits")
        if self._expects_changes and not changed:
            raise ExpectationError("it was expected to change the git tree, but changed nothing")
        if changed and not self._expects_changes:
            shown = changed[:_FILES_IN_A_MESSAGE]
            if len(changed) > len(shown):
                shown.append(f"and {len(changed) - len(shown)} more")
            message = "it was expected to leave the git tree as it was, but changed"
            raise ExpectationError(message, detail="\n".join(shown))

    async def _earlier_changes(self, now: Snapshot) -> list[str]:
        """The files that this node changed in earlier attempts and that still differ."""
        earlier = self._attempt.history.effects.changes.get(self._execution.key, [])
        first = {change.path: change for change in reversed(earlier) if change.repository == now.repository}
        if self._expects_changes:
            first = {path: change for path, change in first.items() if not may_be_only_touched(change)}
        try:
            contents = await self._attempt.snapshots.contents(now) if first else {}
        except GitError as error:
            raise ExpectationError(f"the changes cannot be checked: {error}") from None
        return [path for path, change in first.items() if contents.get(path) not in (change.before, change.committed)]
