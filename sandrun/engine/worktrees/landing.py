"""Delivers a worktree's work: checks it, commits it, and with `merge` lands it on the target branch.

Worktrees take turns to land. Each merges the target in, runs its checks on the result, and fast-forwards the target to
just what passed. So the target only ever points at files that have been checked.
"""

import shlex
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from pathlib import Path

from sandrun.engine.concurrency import pausing
from sandrun.engine.context import AttemptContext
from sandrun.engine.definitions import pushes_its_branch
from sandrun.engine.judging import AgentCalls
from sandrun.engine.scope import Scope
from sandrun.errors import CANNOT_BE_MERGED, CheckError, Failure, GitError, MergeError
from sandrun.event_values import FileChange, Worktree
from sandrun.events import WorktreeCommitted
from sandrun.git import committing, merging, submodules
from sandrun.git.calls import Git
from sandrun.git.hooks import Hooks, run_pre_commit_hook
from sandrun.git.locks import turn_to_land
from sandrun.git.stand_ins import is_stand_in
from sandrun.git.steps import worktree_step
from sandrun.text import some
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.settings import settings_paths

_MOST_MERGES = 30
"""Without a limit, a person who commits during each check could keep a landing going for ever."""


class Delivery:
    """The delivery of one worktree. It may be tried once in each round of a loop, until it succeeds."""

    def __init__(
        self, attempt: AttemptContext, node: GraphNode, git: Git, worktree: Worktree, hooks: Hooks, agents: AgentCalls
    ) -> None:
        assert node.spec.worktree
        self.head: str | None = None
        """This is the branch's tip, once it is delivered."""
        self.by_products: set[str] = set()
        """These are the untracked files that checks have made. They are not committed."""
        self._attempt = attempt
        self._node = node
        self._settings = node.spec.worktree
        self._git = git
        self._worktree = worktree
        self._folder = worktree.folder
        self._hooks = hooks
        self._agents = agents
        self._record = attempt.trees.worktrees.by_folder[worktree.folder]
        self._signs_merges = False

    @property
    def commits(self) -> tuple[str, ...]:
        return self._record.commits

    async def deliver(self, scope: Scope, message: Callable[[], str]) -> None:
        """Checks, commits and lands the work. `message` renders the commit message."""
        # Work that has failed to land may hold a target that has been mended since. The landing checks it anew.
        only_has_to_land = self._settings.merge and self.commits and not self._node.spec.repeat
        if not only_has_to_land:
            await self._recheck(scope)
        head = await self._commit(scope, message())
        if not self.commits and (self._settings.merge or self._worktree.is_named):
            self._agents.fail_if_idle(f"{self._worktree.branch} has no new commit")
        await committing.refuse_early_push(self._git, self._worktree, head, self._ran_a_push(scope))
        if self._settings.merge:
            head = await self._land(scope, head, message())
        self.head = head

    def _ran_a_push(self, scope: Scope) -> bool:
        for node in self._node.walk():
            if node.spec.script and pushes_its_branch(node.spec.script):
                result = scope.results.get(node.id)
                if node is self._node or (result and result.status == "succeeded"):
                    return True
        return False

    async def _recheck(self, scope: Scope) -> None:
        await self._attempt.checks.recheck(self._attempt.trees.required_checks.of(self._folder), scope)

    async def _commit(self, scope: Scope, message: str) -> str:
        """Commits what is left in the worktree. Returns the branch's tip."""
        if self._settings.merge:
            edited = await submodules.edits_in_submodules(self._git, self._worktree)
            if edited:
                fix = "commit or undo them in the submodule, then resume"
                raise MergeError(f"the merge would leave out the changes to {some(edited)}; {fix}")
        await committing.return_to_branch(self._git, self._worktree)
        self.by_products = await self._find_by_products()
        is_scratch = not (self._settings.merge or self._worktree.is_named)
        await committing.refuse_work_that_git_leaves_out(
            self._git, self._worktree, self.by_products, allows_repositories=is_scratch
        )
        try:
            if self._hooks.has("pre-commit", self._folder):
                await self._commit_with_hook(scope, message)
            else:
                await self._commit_rest(message)
        except committing.MessageRejected as error:
            # A message that is made from a node's answer may be another one in the next round.
            reads = scope.file.loaded.templates.reads(self._settings.message or "")
            inner_nodes = {node.name for node in self._node.walk()}
            error.is_for_the_agent = any(read[0] == "nodes" and read[1] in inner_nodes for read in reads)
            raise
        for path in await submodules.hand_back_commits(self._git, self._worktree):
            self._warn(f"the submodule {path} has new commits; they are under refs/sandrun in your checkout's {path}")
        return await self._sign_and_record(await self._tip())

    async def _commit_rest(self, message: str) -> None:
        """Commits the uncommitted work, and keeps the checks' passes valid if that changes only stand-ins."""
        checks = self._attempt.trees.required_checks.of(self._folder)
        snapshots = self._attempt.trees.snapshots
        before = None
        if checks:
            before = snapshots.recent(self._folder) or await snapshots.take(self._folder)
        await committing.commit_rest(self._git, self._worktree, message, self.by_products)
        if before is None:
            return
        # Once a file with a stand-in is committed, snapshots have its content. That must not undo a check's pass.
        had_stand_ins = any(is_stand_in(each.after or "") for each in await snapshots.uncommitted(before))
        if not had_stand_ins:
            return
        after = await snapshots.take(self._folder)
        only_stand_ins_changed = all(is_stand_in(each.before or "") for each in await snapshots.changes(before, after))
        if only_stand_ins_changed:
            for check in checks:
                if check.passed_on and check.passed_on.id == before.id:
                    check.passed_on = after

    async def _commit_with_hook(self, scope: Scope, message: str) -> None:
        """Commits with the pre-commit hook. If that rewrites files, they are checked and committed once more."""
        over_whole_branch = await self._nodes_have_committed()
        rewritten = await self._try_commit_with_hook(message, over_whole_branch)
        if rewritten:
            await self._recheck(scope)
            self.by_products = await self._find_by_products()
            rewritten = await self._try_commit_with_hook(message, over_whole_branch)
        if rewritten:
            hint = "a hook must leave alone what it has rewritten once; mend it, then resume"
            raise GitError(f"the commit hooks rewrite {some(rewritten)} each time", hint=hint, retryable=False)
        await self._recheck(scope)  # The hook may have added a file.

    async def _nodes_have_committed(self) -> bool:
        """Returns whether the branch has commits for which a node may have skipped the hook.

        That includes a merge that an earlier round had left for the nodes to finish.
        """
        tip = await self._tip()
        new_commits = set(await self._own_commits(tip)) - set(self.commits)
        if new_commits:
            return True
        if not self.commits:
            return False
        second_parent = await self._git.commit_named(self._worktree.repository, f"{tip}^2")
        return second_parent is not None

    async def _try_commit_with_hook(self, message: str, over_whole_branch: bool) -> list[str]:
        """Commits, and returns the files that the hook has rewritten. Such a hook often rejects the commit too."""
        snapshots = self._attempt.trees.snapshots
        before = await snapshots.take(self._folder)
        rejection = None
        try:
            await self._commit_rest(message)
            if over_whole_branch:
                start = await merging.start_of_work(self._git, self._worktree, whole_branch=bool(self._settings.merge))
                await run_pre_commit_hook(self._git, self._worktree, start)
        except GitError as error:
            rejection = error
        changes = await snapshots.changes(before, await snapshots.take(self._folder))
        rewritten = [each.path for each in changes if each.before and not is_stand_in(each.before)]
        if rejection and not rewritten:
            raise rejection
        return rewritten

    async def _find_by_products(self) -> set[str]:
        if not self._attempt.trees.use[self._folder].by_products:
            return set()
        snapshots = self._attempt.trees.snapshots
        now = await snapshots.take(self._folder)
        return self._by_products_among(await snapshots.uncommitted(now))

    def _by_products_among(self, uncommitted: Iterable[FileChange]) -> set[str]:
        """Returns the untracked files that a check made and was the last to write."""
        made = self._attempt.trees.use[self._folder].by_products
        return {each.path for each in uncommitted if each.before is None and made.get(each.path) == each.after}

    async def _sign_and_record(self, head: str) -> str:
        """Signs what a sandbox has committed, and records the worktree's commits. Returns the branch's new tip."""
        if self._worktree.is_sandboxed:
            with worktree_step(self._git, self._worktree):
                head = await committing.sign_new_commits(self._git, self._worktree, head)
        commits = await self._own_commits(head)
        if commits != self.commits:
            self._attempt.recorder.emit(WorktreeCommitted(folder=self._folder, commits=commits))
        return head

    async def _own_commits(self, head: str) -> tuple[str, ...]:
        return await committing.own_commits(self._git, self._worktree, head, self.commits)

    async def _tip(self) -> str:
        tip = await self._git.tip_of(self._worktree.repository, self._worktree.branch)
        if tip is None:
            raise GitError(f"the worktree's branch {self._worktree.branch} has been deleted")
        return tip

    async def _land(self, scope: Scope, head: str, message: str) -> str:
        """Waits for its turn, and lands the branch on the target. Returns the branch's tip."""
        worktree = self._worktree
        self._signs_merges = await committing.signs_commits(self._git, worktree.repository)
        try:
            async with AsyncExitStack() as turn:
                with pausing(scope.stopwatches):
                    await turn.enter_async_context(turn_to_land(worktree.repository, str(worktree.target)))
                for _ in range(_MOST_MERGES):
                    landed = await self._try_to_land(scope, head, message)
                    if landed:
                        return landed
                    head = await self._tip()
        except merging.Conflict as conflict:
            if self._node.spec.repeat:
                await self._leave_for_next_round(scope, conflict)
            raise
        raise MergeError(f"{worktree.branch} {CANNOT_BE_MERGED}, as {worktree.target} keeps moving")

    async def _leave_for_next_round(self, scope: Scope, conflict: merging.Conflict) -> None:
        """Puts the conflict into the worktree's files. The next round resolves it, while others take their turns."""
        await self._remove_by_products_in(conflict.tree)
        await merging.begin_merge(self._git, self._worktree, conflict)
        scope.workplace.worktree_names["base"] = conflict.tip
        self._attempt.forget_tree(self._folder)
        # Without this snapshot, the next attempt would take the merge for an outside change.
        await self._attempt.trees.snapshots.take(self._folder)

    async def _try_to_land(self, scope: Scope, head: str, message: str) -> str | None:
        """Merges, checks and moves the target once. Returns the branch's tip, or None if the target has moved first.

        Other worktrees wait for their turn meanwhile, so this makes few calls to git.
        """
        git = self._git
        worktree = self._worktree
        tip = await merging.tip_of_target(git, worktree)
        rebased = await merging.leave_dropped_commits(git, worktree, head, tip)
        has_rebased = rebased != head
        if has_rebased:
            head = await self._sign_and_record(rebased)
        merged = await merging.merge_aside(git, worktree, tip, head, self._signs_merges)
        if merged == tip:  # The target has all the work already.
            return head
        await self._refuse_changes_to_own_files(tip, merged)
        if self._attempt.trees.required_checks.has_any(self._folder):
            await self._remove_by_products_in(merged)
            await merging.bring_worktree_to(git, worktree, head, merged)
            merging.move_fork_point(git, worktree, tip)
            if merged != head or has_rebased:
                scope.workplace.worktree_names["base"] = tip
            self._attempt.forget_tree(self._folder)
            merged = await self._check_merge(scope, merged, message)
            head = merged
        has_landed, checkout = await merging.advance_target(git, worktree, tip, merged, self._warn)
        if checkout:
            self._attempt.forget_tree(checkout)
        if not has_landed:
            return None
        return head

    async def _remove_by_products_in(self, revision: str) -> None:
        """Deletes the checks' by-products at paths that `revision` has too, as git would refuse to overwrite them."""
        if self.by_products:
            in_the_way = self.by_products.intersection(await self._git.files_in(self._worktree.repository, revision))
            for path in in_the_way:
                Path(self._folder, path).unlink(missing_ok=True)
            self.by_products -= in_the_way

    async def _check_merge(self, scope: Scope, merged: str, message: str) -> str:
        """Runs the checks on the merge. Returns the commit that has passed: a later one if a check rewrote a file."""
        try:
            await self._recheck(scope)
        except Failure as failure:
            if failure.info.type != CheckError.__name__:
                raise
            raise await self._error_for_failed_check(failure, merged) from None
        if await self._is_unchanged_since(merged):
            return merged
        head = await self._commit(scope, message)
        if head != merged:
            await self._refuse_changes_to_own_files(merged, head)
        return head

    async def _is_unchanged_since(self, commit: str) -> bool:
        """Returns whether the worktree is at `commit`, but for untracked files that its checks or hooks have left."""
        snapshots = self._attempt.trees.snapshots
        now = snapshots.latest(self._folder) or await snapshots.take(self._folder)
        uncommitted: tuple[FileChange, ...] = ()
        if snapshots.uncommitted_paths(self._folder):
            uncommitted = await snapshots.uncommitted(now)
        self.by_products |= self._by_products_among(uncommitted)
        return now.commit == commit and not any(each.before for each in uncommitted)

    async def _error_for_failed_check(self, failure: Failure, merged: str) -> MergeError:
        branch = self._worktree.branch
        target = self._worktree.target
        landed = await merging.landed_meanwhile(self._git, self._worktree, head=f"{merged}^2", tip=f"{merged}^1")
        command = shlex.join(["cd", self._folder])
        error = MergeError(
            f"{branch} fails its check with {target} merged in; {target} is unchanged",
            detail="\n".join(filter(None, [landed, failure.info.message])),
            hint=f"the worktree has the merged files; mend them there, then resume:\n{command}",
            exit_code=failure.info.exit_code,
            log=failure.info.log,
        )
        error.is_for_the_agent = True
        return error

    async def _refuse_changes_to_own_files(self, old: str, new: str) -> None:
        """In a run with a sandbox, raises MergeError if the workflow or its settings differ between the commits.

        The next attempt would act on such a change outside the sandbox.
        """
        confinement = self._attempt.confinement
        if confinement:
            protected: list[Path] = [*confinement.own_files, *settings_paths(self._attempt.loaded.settings_folders)]
            await merging.refuse_changes_to(protected, self._git, self._worktree, old, new)

    def _warn(self, message: str) -> None:
        self._attempt.warn(message, self._record.opened.path)
