"""Delivers a worktree's work: checks it, commits it, and with `merge` lands it on the target branch.

Worktrees take turns to land. Each merges the target in, runs its checks on the result, and fast-forwards the target to
just what passed. So the target only ever points at files that have been checked.
"""

import shlex
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from pathlib import Path

from sandrun.engine.agent_calls import AgentCalls
from sandrun.engine.checks import recheck
from sandrun.engine.concurrency import pausing
from sandrun.engine.context import AttemptContext
from sandrun.engine.scope import Scope
from sandrun.errors import CheckError, Failure, GitError, MergeError
from sandrun.events import FileChange, Worktree, WorktreeCommitted
from sandrun.git import committing, merging, submodules
from sandrun.git.calls import Git
from sandrun.git.committing import sign_new_commits, signs_commits
from sandrun.git.hooks import Hooks, run_pre_commit_hook
from sandrun.git.locks import turn_to_land
from sandrun.git.merging import leave_dropped_commits, move_fork_point
from sandrun.git.stand_ins import is_stand_in
from sandrun.git.steps import worktree_step
from sandrun.text import some
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.settings import settings_paths

_MOST_MERGES = 30
"""A person who commits during each check could otherwise keep it going for ever."""


class Delivery:
    """For one worktree. It may be tried once in each round of a loop, and does nothing twice."""

    def __init__(
        self, attempt: AttemptContext, node: GraphNode, git: Git, worktree: Worktree, hooks: Hooks, agents: AgentCalls
    ) -> None:
        assert node.spec.worktree
        self._attempt, self._node, self._settings = attempt, node, node.spec.worktree
        self._git, self._worktree, self._hooks, self._agents = git, worktree, hooks, agents
        self._record = attempt.worktrees.by_folder[worktree.folder]
        self.head: str | None = None
        """The branch's tip, once it is delivered."""
        self.by_products: set[str] = set()
        self._signs_merges = False

    @property
    def commits(self) -> tuple[str, ...]:
        return self._record.commits

    async def deliver(self, scope: Scope, message: Callable[[], str]) -> None:
        if self.head:
            return
        # Work that has failed to land may hold a target that has been mended since. The landing checks it anew.
        only_has_to_land = self._settings.merge and self.commits and not self._node.spec.repeat
        if not only_has_to_land:
            await self._recheck(scope)
        head = await self._commit(scope, message())
        if not self.commits and (self._settings.merge or self._worktree.is_named):
            self._agents.fail_if_idle(f"{self._worktree.branch} has no new commit")
        await committing.refuse_early_push(self._git, self._worktree, head)
        self.head = await self._land(scope, head, message()) if self._settings.merge else head

    async def _recheck(self, scope: Scope) -> None:
        await recheck(self._attempt, self._attempt.required_checks.of(self._worktree.folder), scope)

    async def _commit(self, scope: Scope, message: str) -> str:
        """Returns the branch's tip."""
        git, worktree = self._git, self._worktree
        if self._settings.merge and (edited := await submodules.edits_in_submodules(git, worktree)):
            fix = "commit or undo them in the submodule, then resume"
            raise MergeError(f"the merge would leave out the changes to {some(edited)}; {fix}")
        await committing.return_to_branch(git, worktree)
        self.by_products = await self._left_by_checks()
        if self._hooks.has("pre-commit", worktree.folder):
            await self._commit_past_hook(scope, message)
        else:
            await self._commit_rest(message)
        for path in await submodules.hand_back_commits(git, worktree):
            self._warn(f"the submodule {path} has new commits; they are under refs/sandrun in your checkout's {path}")
        return await self._sign_and_record(await self._tip())

    async def _commit_rest(self, message: str) -> None:
        """A file that was known by a stand-in is known by its content once it is committed. That undoes no pass."""
        snapshots, folder = self._attempt.snapshots, self._worktree.folder
        checks = self._attempt.required_checks.of(folder)
        before = (snapshots.recent(folder) or await snapshots.take(folder)) if checks else None
        await committing.commit_rest(self._git, self._worktree, message, self.by_products)
        if before is None or not any(is_stand_in(each.after or "") for each in await snapshots.uncommitted(before)):
            return
        after = await snapshots.take(folder)
        if all(is_stand_in(each.before or "") for each in await snapshots.changes(before, after)):
            for check in checks:
                if check.passed_on and check.passed_on.id == before.id:
                    check.passed_on = after

    async def _commit_past_hook(self, scope: Scope, message: str) -> None:
        """If the pre-commit hook rewrites files, those are checked and committed once more."""
        judges_all = await self._have_nodes_committed()
        if await self._try_hook(message, judges_all):
            await self._recheck(scope)
            self.by_products = await self._left_by_checks()
            if rewritten := await self._try_hook(message, judges_all):
                hint = "a hook must leave alone what it has rewritten once; mend it, then resume"
                raise GitError(f"the commit hooks rewrite {some(rewritten)} each time", hint=hint, retryable=False)
        await self._recheck(scope)  # It may have added a file.

    async def _have_nodes_committed(self) -> bool:
        """They may have skipped the hook, also where they finished the merge that an earlier try had left them."""
        tip = await self._tip()
        if set(await self._own_commits(tip)) - set(self.commits):
            return True
        return bool(self.commits and await self._git.commit_named(self._worktree.repository, f"{tip}^2"))

    async def _try_hook(self, message: str, judges_all: bool) -> list[str]:
        """Commits, and returns the files that the hook has rewritten. One that does so often rejects the commit too."""
        git, worktree, snapshots = self._git, self._worktree, self._attempt.snapshots
        before, rejection = await snapshots.take(worktree.folder), None
        try:
            await self._commit_rest(message)
            if judges_all:
                await run_pre_commit_hook(git, worktree, await self._last_shared_commit())
        except GitError as error:
            rejection = error
        changes = await snapshots.changes(before, await snapshots.take(worktree.folder))
        rewritten = [each.path for each in changes if each.before and not is_stand_in(each.before)]
        if rejection and not rewritten:
            raise rejection
        return rewritten

    async def _left_by_checks(self) -> set[str]:
        snapshots, folder = self._attempt.snapshots, self._worktree.folder
        if not self._attempt.trees.use[folder].by_products:
            return set()
        return self._by_products_among(await snapshots.uncommitted(await snapshots.take(folder)))

    def _by_products_among(self, uncommitted: Iterable[FileChange]) -> set[str]:
        """The untracked files that a check made and was the last to write."""
        made = self._attempt.trees.use[self._worktree.folder].by_products
        return {each.path for each in uncommitted if each.before is None and made.get(each.path) == each.after}

    async def _sign_and_record(self, head: str) -> str:
        git, worktree = self._git, self._worktree
        if worktree.is_sandboxed:
            with worktree_step(git, worktree):
                head = await sign_new_commits(git, worktree, head)
        commits = await self._own_commits(head)
        if commits != self.commits:
            self._attempt.recorder.emit(WorktreeCommitted(folder=worktree.folder, commits=commits))
        return head

    async def _own_commits(self, head: str) -> tuple[str, ...]:
        return await committing.own_commits(self._git, self._worktree, head, self.commits)

    async def _last_shared_commit(self) -> str:
        """What the whole change is counted from: the base, or the target as it was last merged in."""
        worktree = self._worktree
        if not self._settings.merge:
            return worktree.base
        branches = (f"refs/heads/{name}" for name in (worktree.branch, worktree.target))
        shared = await self._git.run(worktree.repository, "merge-base", *branches, may_exit=(0, 1, 128))
        return shared.text or worktree.base

    async def _tip(self) -> str:
        tip = await self._git.tip_of(self._worktree.repository, self._worktree.branch)
        if tip is None:
            raise GitError(f"the worktree's branch {self._worktree.branch} has been deleted")
        return tip

    async def _land(self, scope: Scope, head: str, message: str) -> str:
        git, worktree = self._git, self._worktree
        self._signs_merges = await signs_commits(git, worktree.repository)
        try:
            async with AsyncExitStack() as turn:
                with pausing(scope.stopwatches):
                    await turn.enter_async_context(turn_to_land(worktree.repository, str(worktree.target)))
                for _ in range(_MOST_MERGES):
                    if landed := await self._try_to_land(scope, head, message):
                        return landed
                    head = await self._tip()
        except merging.Conflict as conflict:
            if self._node.spec.repeat:  # The next round resolves it, while others take their turns.
                await self._make_room_for(conflict.tree)
                await merging.begin_merge(git, worktree, conflict)
                self._attempt.forget_tree(worktree.folder)
                # Or the next attempt would take the merge for an outside change.
                await self._attempt.snapshots.take(worktree.folder)
            raise
        raise MergeError(f"{worktree.branch} cannot be merged, as {worktree.target} keeps moving")

    async def _try_to_land(self, scope: Scope, head: str, message: str) -> str | None:
        """Returns the branch's tip, or None if the target has moved meanwhile. Others wait, so git is asked little."""
        git, worktree = self._git, self._worktree
        tip = await merging.tip_of_target(git, worktree)
        if (rebased := await leave_dropped_commits(git, worktree, head, tip)) != head:
            head = await self._sign_and_record(rebased)
        merged = await merging.merge_aside(git, worktree, tip, head, self._signs_merges)
        if merged == tip:  # The target has it all.
            return head
        await self._refuse_changes_to_own_files(tip, merged)
        if self._attempt.required_checks.has_any(worktree.folder):
            await self._make_room_for(merged)
            await merging.bring_worktree_to(git, worktree, head, merged)
            move_fork_point(git, worktree, tip)
            self._attempt.forget_tree(worktree.folder)
            merged = head = await self._check_merge(scope, merged, message)
        has_landed, checkout = await merging.advance_target(git, worktree, tip, merged, self._warn)
        if checkout:
            self._attempt.forget_tree(checkout)
        return head if has_landed else None

    async def _make_room_for(self, files: str) -> None:
        """The target may have committed a file that a check has left here, and git would stop at that."""
        if self.by_products:
            in_the_way = self.by_products.intersection(await self._git.files_in(self._worktree.repository, files))
            for path in in_the_way:
                Path(self._worktree.folder, path).unlink(missing_ok=True)
            self.by_products -= in_the_way

    async def _check_merge(self, scope: Scope, merged: str, message: str) -> str:
        """Returns the commit that has passed. It is a later one if a check has rewritten a file."""
        try:
            await self._recheck(scope)
        except Failure as failure:
            if failure.info.type != CheckError.__name__:
                raise
            raise await self._red_merge(failure, merged) from None
        if await self._holds_just(merged):
            return merged
        head = await self._commit(scope, message)
        if head != merged:
            await self._refuse_changes_to_own_files(merged, head)
        return head

    async def _holds_just(self, commit: str) -> bool:
        """Whether the worktree is at `commit`, but for untracked files that its checks or hooks have left."""
        snapshots, folder = self._attempt.snapshots, self._worktree.folder
        now = snapshots.latest(folder) or await snapshots.take(folder)
        uncommitted = await snapshots.uncommitted(now) if snapshots.has_uncommitted_files(folder) else ()
        self.by_products |= self._by_products_among(uncommitted)
        return now.commit == commit and not any(each.before for each in uncommitted)

    async def _red_merge(self, failure: Failure, merged: str) -> MergeError:
        branch, target, folder = self._worktree.branch, self._worktree.target, self._worktree.folder
        landed = await merging.landed_meanwhile(self._git, self._worktree, f"{merged}^2", f"{merged}^1")
        go_there = shlex.join(["cd", folder])
        error = MergeError(
            f"{branch} fails its check with {target} merged in; {target} is unchanged",
            detail="\n".join(filter(None, [landed, failure.info.message])),
            hint=f"the worktree has the merged files; mend them there, then resume:\n{go_there}",
            exit_code=failure.info.exit_code,
            log=failure.info.log,
        )
        error.is_for_the_agent = True
        return error

    async def _refuse_changes_to_own_files(self, old: str, new: str) -> None:
        """The next attempt would act on the workflow and its settings outside any sandbox."""
        if confinement := self._attempt.confinement:
            obeyed: list[Path] = [*confinement.own_files, *settings_paths(self._attempt.loaded.settings_folders)]
            await merging.refuse_changes_to(obeyed, self._git, self._worktree, old, new)

    def _warn(self, message: str) -> None:
        self._attempt.warn(message, self._record.opened.path)
