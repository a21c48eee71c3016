"""Delivers a worktree's work: checks it, commits it, and with `merge` lands it on the target branch.

Worktrees take turns to land. Each merges the target in, runs its checks on the result, and fast-forwards the target to
just what passed. So the target only ever points at files that have been checked.
"""

import shlex
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from sandrun.engine.context import AttemptContext
from sandrun.engine.layers.agent_calls import AgentCalls
from sandrun.engine.layers.checks import settle
from sandrun.engine.scope import Scope
from sandrun.engine.slot import Slot
from sandrun.errors import CheckError, Failure, GitError, MergeError
from sandrun.events import Worktree, WorktreeCommitted
from sandrun.git import committing, merging, submodules
from sandrun.git.calls import Git
from sandrun.git.hooks import Hooks, run_pre_commit_hook
from sandrun.git.locks import turn_to_land
from sandrun.git.rewritten_target import leave_dropped_commits, note_merge
from sandrun.git.signing import sign_new_commits
from sandrun.git.stand_ins import is_stand_in
from sandrun.git.step_notes import noted_in_worktree
from sandrun.text import some
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.settings_files import settings_paths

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

    @property
    def commits(self) -> tuple[str, ...]:
        return self._record.commits

    async def deliver(self, scope: Scope, message: Callable[[], str]) -> None:
        if self.head:
            return
        await self._settle(scope)
        head = await self._commit(scope, message())
        if not self.commits and (self._settings.merge or self._worktree.is_named):
            self._agents.fail_if_idle(f"{self._worktree.branch} has no new commit")
        await committing.refuse_early_push(self._git, self._worktree, head, self._attempt.began_at)
        self.head = await self._land(scope, head, message()) if self._settings.merge else head

    async def _settle(self, scope: Scope) -> None:
        await settle(self._attempt, self._attempt.owed_checks.of(self._worktree.folder), scope)

    async def _commit(self, scope: Scope, message: str) -> str:
        """Returns the branch's tip. If a hook rewrites files, those are checked and committed once more."""
        git, worktree = self._git, self._worktree
        if self._settings.merge and (edited := await submodules.edits_in_submodules(git, worktree)):
            fix = "commit or undo them in the submodule, then resume"
            raise MergeError(f"the merge would leave out the changes to {some(edited)}; {fix}")
        await committing.return_to_branch(git, worktree)
        by_nodes = set(await self._own_commits(await self._tip())) - set(self.commits)
        if await self._commit_rest(message, has_commits_of_nodes=bool(by_nodes)):
            await self._settle(scope)
            if rewritten := await self._commit_rest(message, has_commits_of_nodes=False):
                raise GitError(f"the commit hooks rewrite {some(rewritten)} each time that they run", retryable=False)
        for path in await submodules.hand_back_commits(git, worktree):
            self._warn(f"the submodule {path} has new commits; they are under refs/sandrun in your checkout's {path}")
        return await self._sign_and_record(await self._tip())

    async def _commit_rest(self, message: str, has_commits_of_nodes: bool) -> list[str]:
        """Returns the files that a hook has rewritten. A hook that does so often rejects the commit too."""
        git, worktree, snapshots = self._git, self._worktree, self._attempt.snapshots
        self.by_products = await self._left_by_checks()
        if not self._hooks.has("pre-commit", worktree.folder):
            await committing.commit_rest(git, worktree, message, self.by_products)
            return []
        before, rejection = await snapshots.take(worktree.folder), None
        try:
            await committing.commit_rest(git, worktree, message, self.by_products)
            if has_commits_of_nodes:  # They may have skipped the hook.
                await run_pre_commit_hook(git, worktree, await self._last_shared_commit())
        except GitError as error:
            rejection = error
        changes = await snapshots.changes(before, await snapshots.take(worktree.folder))
        rewritten = [each.path for each in changes if each.before and not is_stand_in(each.before)]
        if rejection and not rewritten:
            raise rejection
        return rewritten

    async def _left_by_checks(self) -> set[str]:
        """The untracked files that a check made and was the last to write."""
        snapshots, folder = self._attempt.snapshots, self._worktree.folder
        made = self._attempt.tree_use[folder].by_products
        if not made:
            return set()
        uncommitted = await snapshots.uncommitted(await snapshots.take(folder))
        return {each.path for each in uncommitted if each.before is None and made.get(each.path) == each.after}

    async def _sign_and_record(self, head: str) -> str:
        git, worktree = self._git, self._worktree
        if worktree.is_sandboxed:
            with noted_in_worktree(git, worktree):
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
        if not (self._settings.merge and self.commits):
            return worktree.base
        branches = (f"refs/heads/{name}" for name in (worktree.branch, worktree.target))
        return (await self._git.run(worktree.repository, "merge-base", *branches)).text

    async def _tip(self) -> str:
        tip = await self._git.tip_of(self._worktree.repository, self._worktree.branch)
        if tip is None:
            raise GitError(f"the worktree's branch {self._worktree.branch} has been deleted")
        return tip

    async def _land(self, scope: Scope, head: str, message: str) -> str:
        try:
            async with AsyncExitStack() as turn:
                with Slot(self._attempt, scope, starts_program=False).idling():
                    await turn.enter_async_context(turn_to_land(self._worktree.repository, str(self._worktree.target)))
                for _ in range(_MOST_MERGES):
                    if landed := await self._try_to_land(scope, head, message):
                        return landed
                    head = await self._tip()
        except merging.Conflict as conflict:
            if self._node.spec.repeat:  # The next round resolves it, while others take their turns.
                await merging.begin_merge(self._git, self._worktree, conflict)
                await self._note_own_change()
            raise
        raise MergeError(f"{self._worktree.branch} cannot be merged, as {self._worktree.target} keeps moving")

    async def _try_to_land(self, scope: Scope, head: str, message: str) -> str | None:
        """Returns the branch's tip, or None if the target has moved meanwhile."""
        git, worktree = self._git, self._worktree
        tip = await merging.tip_of_target(git, worktree)
        if await git.contains(worktree.repository, tip, head):
            return head
        checked = head
        if (rebased := await leave_dropped_commits(git, worktree, head, tip)) != head:
            head = await self._sign_and_record(rebased)
        merged = await merging.merge_aside(git, worktree, tip, head)
        await self._refuse_changes_to_own_files(tip, merged)
        if merged != checked and self._attempt.owed_checks.has_any(worktree.folder):
            await merging.bring_worktree_to(git, worktree, head, merged)
            note_merge(git, worktree, tip)
            await self._note_own_change()
            merged = head = await self._check_merge(scope, merged, message)
        has_landed, checkout = await merging.advance_target(git, worktree, tip, merged, self._warn)
        if checkout:
            self._attempt.forget_tree(checkout)
        return head if has_landed else None

    async def _check_merge(self, scope: Scope, merged: str, message: str) -> str:
        """Returns the commit that has passed. It is a later one if a check has rewritten a file."""
        worktree, snapshots = self._worktree, self._attempt.snapshots
        before = snapshots.latest(worktree.folder)
        try:
            await self._settle(scope)
        except Failure as failure:
            if failure.info.type != CheckError.__name__:
                raise
            raise await self._red_merge(failure, merged) from None
        if snapshots.latest(worktree.folder) == before:
            return merged
        head = await self._commit(scope, message)
        if head != merged:
            await self._refuse_changes_to_own_files(merged, head)
        return head

    async def _red_merge(self, failure: Failure, merged: str) -> MergeError:
        worktree = self._worktree
        landed = await merging.landed_meanwhile(self._git, worktree, f"{merged}^2", f"{merged}^1")
        fix = shlex.join(["cd", worktree.folder])
        error = MergeError(
            f"{worktree.branch} passes alone, but not with {worktree.target} merged in; {worktree.target} is unchanged",
            detail="\n".join(filter(None, [failure.info.message, landed])),
            hint=f"the worktree has the merged files; mend them there, then resume:\n{fix}",
        )
        error.info = replace(error.info, exit_code=failure.info.exit_code, log=failure.info.log)
        error.is_for_the_agent = True
        return error

    async def _refuse_changes_to_own_files(self, old: str, new: str) -> None:
        """The next attempt would act on the workflow and its settings outside any sandbox."""
        if confinement := self._attempt.confinement:
            obeyed: list[Path] = [*confinement.own_files, *settings_paths(self._attempt.loaded.settings_folders)]
            await merging.refuse_changes_to(obeyed, self._git, self._worktree, old, new)

    async def _note_own_change(self) -> None:
        """Or the next node would be taken to have made it, or the next attempt would call it an outside change."""
        self._attempt.forget_tree(self._worktree.folder)
        await self._attempt.snapshots.take(self._worktree.folder)

    def _warn(self, message: str) -> None:
        self._attempt.warn(message, self._record.opened.path)
