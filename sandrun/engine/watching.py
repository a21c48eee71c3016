"""Watches the work of one leaf or group, and judges it by what its node expects: `output_schema` and `expect`.

`WatchedWork` surrounds the work. Its `TreeWatch` compares snapshots from before and after, to learn what has changed.
Most nodes are watched only for the record, and go on if git cannot be asked. A node whose success depends on its
changes, through `expect.changes`, `patience` or `protect`, fails in that case.
"""

import asyncio
import glob
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any

from sandrun.engine.execution import NodeExecution
from sandrun.engine.guards import Guards
from sandrun.engine.history import add_by_products, edits_of
from sandrun.engine.results import NO_OUTPUT
from sandrun.engine.scope import Scope
from sandrun.errors import ExpectationError, Failure, GitError, OutputError
from sandrun.event_values import FileChange, HeadMove, Snapshot, combined
from sandrun.events import TreeEntered
from sandrun.git.calls import file_errors
from sandrun.git.layout import repository_of
from sandrun.git.stand_ins import may_be_only_touched
from sandrun.nodes.leaf import Waiting
from sandrun.process.loop import outlast_cancellation
from sandrun.records.files import DIFF_FILE
from sandrun.text import some

_FILES_IN_A_MESSAGE = 20


class WatchedWork:
    """Surrounds the work of a leaf or a group. Its `scope` and `render` have the node's own `env` and `cwd`."""

    def __init__(self, execution: NodeExecution, outer: Scope) -> None:
        self._execution = execution
        self._attempt = execution.attempt
        self._spec = execution.node.spec
        self.scope = self._attempt.rendering.own_scope(execution.node, outer)
        self.render = self._attempt.rendering.renderer(execution.node, self.scope)
        self.output: Any = NO_OUTPUT
        self.tree = TreeWatch(execution, self.scope)
        self._expected_files: list[tuple[str, str]] = []
        if self._spec.expect:
            self._expected_files = [self._file_pattern(source) for source in self._spec.expect.files]

    def _file_pattern(self, source: str) -> tuple[str, str]:
        """Renders an entry of `expect.files` as a plain name, and as a glob in which inserted values are escaped."""
        as_glob = self.render.text(source, "expect.files", lambda value, _: glob.escape(value))
        return self.render.text(source, "expect.files"), as_glob

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Surrounds the block that does the work and sets `output`. Then judges the work, and records its success."""
        await self.tree.begin()
        with self.tree.working():
            try:
                yield
            except Failure as failure:
                # The others stop now, not once git has answered.
                self.scope.failure_scope.abort(self._execution.fail(failure))
                await self._record_changes()
                raise
            except (asyncio.CancelledError, Waiting):
                await self._record_changes()
                raise
            # The work is done: a cancellation now must not make it look undone.
            await outlast_cancellation(asyncio.ensure_future(self._judge()))

    async def _record_changes(self) -> None:
        """Records the changes of work that failed, was cancelled or waits. An error here is at most a warning."""

        async def end_watch() -> None:
            try:
                await self.tree.end()
            except ExpectationError:
                pass  # There is no verdict to give any more.
            except Failure as second:
                self._attempt.warn(second.info.message, self._execution.path)

        if self.tree.is_watching:
            await outlast_cancellation(self._attempt.ending.start_cleanup(end_watch()))

    async def _judge(self) -> None:
        await self.tree.end()
        output = self._as_checked_data(self.output)
        self._check_files()
        await self.tree.require_expected_changes()
        self.tree.warn_if_idle(self.output)
        self._execution.succeed(output)

    def _as_checked_data(self, output: Any) -> Any:
        """Returns the output as data that fits `output_schema`, if the node has one. Raises OutputError otherwise."""
        spec = self._spec
        if spec.output_schema is None:
            return output
        from sandrun.workflow.schemas import checked, parse_output  # Only a node with a schema loads this.

        if output is NO_OUTPUT:
            raise OutputError("there is no output to check against `output_schema`, as the last node failed")
        value = self._attempt.recorder.load(output)
        try:
            if not isinstance(value, str) or (spec.output_form == "data" and _takes_text(spec.output_schema)):
                return checked(value, spec.output_schema)
            return parse_output(value, spec.output_schema, in_prose=spec.output_form != "text")
        except OutputError as error:
            if self._execution.folder and isinstance(value, str):
                recorder = self._attempt.recorder
                recorder.write_masked(f"{self._execution.folder}/answer.txt", [recorder.masker.mask_text(value)])
                error.fill_in(reported=recorder.masker.clip(value, 500), hint="the raw answer is the log's answer.txt")
            raise

    def _check_files(self) -> None:
        cwd = self.scope.workplace.cwd
        found = []
        missing = []
        for name, pattern in self._expected_files:
            if name and os.path.exists(cwd / name):
                found.append(glob.escape(str(cwd / name)))
            elif name and next(glob.iglob(pattern, root_dir=cwd, recursive=True), ""):
                found.append(os.path.join(glob.escape(str(cwd)), pattern))
            else:
                missing.append(name)
        if missing:
            raise ExpectationError(f"`expect.files` did not find {', '.join(map(repr, missing))} in {cwd}")
        self._execution.result.expected_files = tuple(found)


def _takes_text(schema: dict[str, Any]) -> bool:
    return "string" in schema.get("type", "string")


class TreeWatch:
    """Learns what one execution changes in its git tree, from a snapshot before its work and one after.

    Call `begin`, do the work inside `working`, and call `end` before leaving `working`.
    """

    def __init__(self, execution: NodeExecution, scope: Scope) -> None:
        spec = execution.node.spec
        self._execution = execution
        self._attempt = execution.attempt
        self._scope = scope
        self._spec = spec
        self._is_check = scope.section == "check"
        self._expects_changes: bool | None = None
        if spec.expect and spec.expect.changes != "any":
            self._expects_changes = spec.expect.changes
        has_patience = bool(spec.repeat and spec.repeat.patience)
        is_under_protect = self._spec.is_editing_agent and bool(execution.node.protectors)
        self._decides_success = self._expects_changes is not None or has_patience or is_under_protect

        self._before: Snapshot | None = None
        self._start: Snapshot | None = None
        """The node's changes are counted from here. After a kill, that is where the killed attempt began."""
        self._handed_over: Snapshot | None = None
        """If a backup agent took over, this shows the files as it found them."""
        self._editors_ended_before = 0
        self._guards: Guards | None = None

    @property
    def tool_calls(self) -> list[str] | None:
        """The list in which an agent's tool calls are collected for its guards, or None if they need none."""
        return self._guards.tool_calls if self._guards else None

    @property
    def is_watching(self) -> bool:
        return self._before is not None

    async def begin(self) -> None:
        attempt = self._attempt
        if attempt.is_rehearsal or not (self._decides_success or self._spec.starts_program):
            return
        tree = repository_of(self._scope.workplace.cwd)
        if tree is None:
            if self._decides_success:
                keys = "`protect`, `expect.changes` and `patience`"
                raise ExpectationError(f"{keys} need a git repository; {self._scope.workplace.cwd} is in none")
            return
        if self._spec.starts_program:
            self._execution.result.tree = tree
            attempt.trees.own.add(tree)
        use = attempt.trees.use[tree]
        if not self._decides_success and (use.is_unwatched or not self._spec.may_edit):
            attempt.trees.snapshots.expire(tree)
            return
        self._editors_ended_before = use.editors_ended
        try:
            before = self._recent_snapshot(tree) or await self._take_snapshot(tree)
        except GitError as error:
            self._cannot_watch(tree, error)
            return
        self._before = before
        self._start = before
        use.first_snapshot = use.first_snapshot or before
        if self._decides_success or self._spec.calls_agent:
            await self._enter(before)

    async def _enter(self, before: Snapshot) -> None:
        """Records the snapshot that the node's changes count from, in case of a kill, and puts up an agent's guards."""
        start = before
        cut_off = self._attempt.history.effects.cut_off.get(self._execution.key)
        if cut_off and cut_off.repository == before.repository:
            start = cut_off
        self._start = start
        event = TreeEntered(**self._execution.identity, snapshot=start, is_agent=self._spec.is_editing_agent)
        self._attempt.recorder.emit(event)
        if self._spec.is_editing_agent:
            self._guards = Guards(self._execution, self._scope, start)
            with suppress(GitError, OSError):  # The guards then go by what is left to see.
                await self._guards.begin()

    async def judge_from_here(self) -> None:
        """Makes `expect.changes` count only the changes from now on, as a backup agent is taking over."""
        if self._before and self._expects_changes:
            self._handed_over = await self._take_snapshot(self._before.repository)

    def _recent_snapshot(self, tree: str) -> Snapshot | None:
        """Returns the tree's last snapshot if it can serve as the one before this node.

        If the node's success depends on it, no program may have run during or after it, in any folder.
        """
        trees = self._attempt.trees
        if self._decides_success and trees.use[tree].programs_before_snapshot != trees.programs_begun:
            return None
        return self._attempt.trees.snapshots.recent(tree)

    async def _take_snapshot(self, tree: str) -> Snapshot:
        programs_ended = self._attempt.trees.programs_ended
        with file_errors():
            snapshot = await self._attempt.trees.snapshots.take(tree)
        self._attempt.trees.use[tree].programs_before_snapshot = programs_ended
        return snapshot

    def _cannot_watch(self, tree: str, error: GitError) -> None:
        if self._decides_success:
            raise ExpectationError(f"the changes cannot be checked: {error}")
        use = self._attempt.trees.use[tree]
        if not use.is_unwatched:
            use.is_unwatched = True
            self._attempt.warn(f"a resume will not notice what changes here: {error}")

    @contextmanager
    def working(self) -> Iterator[None]:
        """Counts the node as at work in its tree. Raises GitError if the branch was switched from outside."""
        attempt = self._attempt
        before = self._before
        with ExitStack() as held:
            if before and self._spec.may_edit:
                use = attempt.trees.use[before.repository]
                held.enter_context(use.checking() if self._is_check else use.editing())
                if before.repository not in attempt.trees.worktrees.by_folder:
                    held.enter_context(attempt.trees.branches.working_in(before, self._scope.mode.always_run))
            yield

    async def end(self) -> None:
        """Puts the changes into the node's result, however the work ended.

        Raises GitError if the guards find that an agent had an accident, such as an edit outside its worktree.
        """
        before = self._before
        start = self._start
        if before is None or start is None:
            return
        snapshots = self._attempt.trees.snapshots
        tree = before.repository
        try:
            after = await self._take_snapshot(tree)
            try:
                changes = await snapshots.changes(start, after)
            except GitError:  # The commit of the attempt that was killed is gone.
                start = before
                changes = await snapshots.changes(before, after)
        except GitError as error:
            self._cannot_watch(tree, error)
            return
        own_files = snapshots.sorter.own_files[tree]
        changes = tuple(change for change in changes if change.path not in own_files)
        self._record_changes(start, after, changes)
        if not self._spec.may_edit:
            return
        self._record_move(before, after)
        await self._write_diff(start, after)
        accident = None
        if self._guards:
            with file_errors():
                accident = await self._guards.end(changes)
        self._attempt.trees.use[tree].add_changes(changes, self._execution.kind)
        if self._guards and self._expects_changes is not False:
            self._adopt_inherited_changes(tree)
        if accident:
            raise accident

    def _record_changes(self, start: Snapshot, after: Snapshot, changes: tuple[FileChange, ...]) -> None:
        result = self._execution.result
        use = self._attempt.trees.use[after.repository]
        result.changes = changes
        result.snapshot = after
        has_overlapped_an_editor = use.editors_begun != self._editors_ended_before
        if not self._is_check:
            result.changes = tuple(filter(self._is_its_own, result.changes))
        elif changes and has_overlapped_an_editor:
            result.snapshot = None  # Another node was editing meanwhile, so the check may not have seen these files.
        else:
            add_by_products(use.by_products, changes)
            if not self._confirm_rewrites(start, after):
                result.snapshot = start

    def _confirm_rewrites(self, start: Snapshot, after: Snapshot) -> bool:
        """Returns whether the files that changed during a check, if any, are known to be the check's own doing.

        A change may be a person's edit, which the check has not seen. So it is noted, and the check runs once more on
        the files that it left. If only the same ones change again, the check itself rewrites them.
        """
        use = self._attempt.trees.use[after.repository]
        rewritten = {change.path for change in self._execution.result.changes if not use.is_by_product(change)}
        left, rewritten_before = use.unconfirmed_rewrites.pop(self._execution.key, (None, set()))
        if not rewritten or (left == start.id and rewritten <= rewritten_before):
            return True
        use.unconfirmed_rewrites[self._execution.key] = (after.id, rewritten)
        return False

    def _is_its_own(self, change: FileChange) -> bool:
        """Returns whether a change is the node's work, and not a check's by-product or an edit during a question."""
        use = self._attempt.trees.use[change.repository]
        is_a_persons = use.edits_by_a_person.get(change.path) == (change.before, change.after)
        return not (is_a_persons or use.is_by_product(change))

    def _record_move(self, before: Snapshot, after: Snapshot) -> None:
        trees = self._attempt.trees
        result = self._execution.result
        if before.branch != after.branch or before.commit != after.commit:
            result.move = HeadMove(before.branch, after.branch, before.commit, after.commit)
            trees.own_branches.add(after.branch)
        has_edited = not self._is_check and edits_of(self._execution.kind, result.changes)
        if result.move or has_edited:
            trees.branches.chosen[after.repository] = after.branch

    async def _write_diff(self, start: Snapshot, after: Snapshot) -> None:
        result = self._execution.result
        # What a worktree commits in the end is work, whether or not git tracks it now.
        is_all_work = result.move or (self._scope.workplace.worktree and not self._is_check)
        shown = result.changes if is_all_work else edits_of(self._execution.kind, result.changes)
        if not (shown and self._execution.folder):
            return
        from sandrun.git.diffs import unified_diff  # A run that changes nothing does not load this.

        recorder = self._attempt.recorder
        git = self._attempt.trees.snapshots.reader(after.repository)
        diff = await unified_diff(git, start, after, shown, recorder.masker)
        recorder.write_masked(f"{self._execution.folder}/{DIFF_FILE}", [diff])

    def _adopt_inherited_changes(self, tree: str) -> None:
        """Adds the other run's edits to the changes of the first agent in a worktree that was taken over."""
        result = self._execution.result
        use = self._attempt.trees.use[tree]
        if use.inherited_changes:
            result.changes = tuple(combined([*use.inherited_changes, *result.changes]))
            use.inherited_changes = ()

    def warn_if_idle(self, answer: object) -> None:
        if self._guards:
            self._guards.warn_if_idle(answer)

    async def require_expected_changes(self) -> None:
        """Applies `expect.changes`. A file that may only have been touched counts against the node either way."""
        result = self._execution.result
        if self._expects_changes is None or result.snapshot is None:
            return
        changes = result.changes
        if self._handed_over:
            changes = await self._attempt.trees.snapshots.changes(self._handed_over, result.snapshot)
        if self._expects_changes:
            await self._require_a_change(changes, result.snapshot)
        else:
            await self._require_no_change(changes, result.snapshot)

    async def _require_a_change(self, changes: tuple[FileChange, ...], now: Snapshot) -> None:
        if not all(map(may_be_only_touched, changes)) or await self._earlier_changes(now):
            return
        if not changes:
            raise ExpectationError("it was expected to change the git tree, but changed nothing")
        touched = sorted({change.path for change in changes})
        message = f"it was expected to change the git tree, but may only have touched {some(touched)}"
        raise ExpectationError(message, hint="large untracked files are not read; `git add` those that it edits")

    async def _require_no_change(self, changes: tuple[FileChange, ...], now: Snapshot) -> None:
        changed = [change.path for change in changes] or await self._earlier_changes(now)
        if not changed:
            return
        shown = changed[:_FILES_IN_A_MESSAGE]
        if len(changed) > len(shown):
            shown.append(f"and {len(changed) - len(shown)} more")
        raise ExpectationError("it was expected to leave the git tree as it was, but changed", detail="\n".join(shown))

    async def _earlier_changes(self, now: Snapshot) -> list[str]:
        """Returns the files that this node changed in earlier attempts and that still differ."""
        earlier = self._execution.earlier_changes
        first = {change.path: change for change in reversed(earlier) if change.repository == now.repository}
        if self._expects_changes:
            first = {path: change for path, change in first.items() if not may_be_only_touched(change)}
        if not first:
            return []
        try:
            contents = await self._attempt.trees.snapshots.contents(now)
        except GitError as error:
            raise ExpectationError(f"the changes cannot be checked: {error}") from None
        return [path for path, change in first.items() if contents.get(path) not in (change.before, change.committed)]
