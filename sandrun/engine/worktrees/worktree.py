"""Runs a node, an item or the whole workflow in a git worktree, and commits and merges the work when it succeeds."""

import asyncio
import glob
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from sandrun.engine.context import AttemptContext
from sandrun.engine.judging import AgentCalls
from sandrun.engine.sandboxing import BlockedHosts, git_for
from sandrun.engine.scope import Scope
from sandrun.engine.trees import RequiredCheck
from sandrun.engine.worktrees.check_files import clear_up_after_killed_checks
from sandrun.engine.worktrees.checkout import (
    left_out_changes,
    read_checkout,
    require_ready,
    require_repository,
    worktree_variables,
)
from sandrun.engine.worktrees.claims import WorktreeState, branch_and_folder, claim_branch, other_owner
from sandrun.engine.worktrees.landing import Delivery
from sandrun.engine.worktrees.outer_checks import carry_over, outer_checks_of, required_inside
from sandrun.engine.worktrees.taking_over import feedback_on_inherited_work, inherit, taking_over
from sandrun.errors import Failure, GitError
from sandrun.event_values import Worktree
from sandrun.events import CheckoutNoted, WorktreeFinished, WorktreeOpened
from sandrun.git import worktrees
from sandrun.git.branches import why_no_branch_name
from sandrun.git.calls import file_errors
from sandrun.git.copies import find_copies
from sandrun.git.hooks import Hooks, find_hooks
from sandrun.git.locks import exclusively
from sandrun.git.merging import catch_up, save_fork_point, start_of_work
from sandrun.git.recovery import recover
from sandrun.git.steps import remove_stale_locks
from sandrun.process.loop import outlast_cancellation
from sandrun.records.state import hand_over, kept_folder, owner_file, owner_of
from sandrun.records.store import RunFolder
from sandrun.text import some
from sandrun.workflow.graph import GraphNode


class ManagedWorktree:
    """One execution's worktree. `inside` opens it, and afterwards delivers its work and removes it."""

    def __init__(self, attempt: AttemptContext, node: GraphNode, scope: Scope, shared: WorktreeState) -> None:
        assert node.spec.worktree
        self._attempt = attempt
        self._node = node
        self._settings = node.spec.worktree
        self._scope = scope
        self._shared = shared
        self._render = attempt.rendering.renderer(node, scope)
        self._id = scope.id_of(node)
        # The root has neither a path nor a key.
        self._path = self._id.path or None
        self._key = self._id.key or None

        # A worktree is made from the checkout, or from the worktree around it.
        self._outer = scope.workplace.worktree_around_cwd
        if self._outer:
            self._repository = self._outer.repository
            self._source = self._outer.folder
        else:
            self._repository = require_repository(scope.workplace.cwd)
            self._source = self._repository
        self._subfolder = scope.workplace.cwd.relative_to(self._source)

        self.branch, self._folder = branch_and_folder(attempt, node, scope, self._repository)
        self.commits: tuple[str, ...] = ()
        self.is_finished = False
        self._blocked = BlockedHosts(attempt.recorder, f"git on {self.branch}")
        self._git = git_for(attempt, scope, self.branch, self._settings.timeout, self._blocked)
        self._earlier = attempt.trees.worktrees.by_folder.get(self._folder)
        """This is the run's record of the folder, if it has been opened before."""
        self._delivery: Delivery | None = None
        self._passed_checks: tuple[str, ...] = ()
        self._awaited_checks: tuple[str, ...] = ()

    @asynccontextmanager
    async def inside(self) -> AsyncIterator[Scope]:
        """Yields the scope in which the work runs. Whatever ends the work early leaves the worktree as it is."""
        if self._attempt.is_rehearsal:
            if self._earlier:
                yield self._scope_in(self._earlier.worktree)
            else:
                yield self._scope_in(Worktree(self._repository, self._folder, self.branch, base=""))
            self.is_finished = True
            return
        with file_errors():
            worktree, hooks = await self._open()
            variables = await worktree_variables(self._attempt, self._git, self._scope, worktree, hooks)
        agents = AgentCalls(self._attempt, self._node, self._scope)
        try:
            with ExitStack() as held:
                with file_errors():
                    port = held.enter_context(self._shared.ports.claim())
                    variables["SANDRUN_PORT"] = str(port)
                    self._git = self._git.with_variables({**variables, **self._scope.env.declared})
                    self._delivery = Delivery(self._attempt, self._node, self._git, worktree, hooks, agents)
                    feedback = feedback_on_inherited_work(self._attempt, self._folder) or self._scope.feedback
                    scope = self._scope_in(worktree).working_in(worktree_variables=variables)
                    scope = replace(scope, feedback=feedback)
                    scope.workplace.worktree_names["base"] = await self._base_for_templates(worktree)
                    scope.workplace.cwd.mkdir(parents=True, exist_ok=True)
                with agents.collecting():
                    yield scope
                await self.deliver(scope)
            await self._finish(worktree, self._delivery)
        except Failure as failure:
            failure.fill_in(worktree=worktree.folder)
            raise

    def _scope_in(self, worktree: Worktree) -> Scope:
        names = {"path": worktree.folder, "branch": worktree.branch, "base": worktree.base}
        cwd = Path(worktree.folder, self._subfolder)
        return self._scope.working_in(cwd=cwd, worktree=worktree, worktree_names=names)

    async def _base_for_templates(self, worktree: Worktree) -> str:
        """Returns the commit that templates get as `worktree.base`, from which the worktree's own changes count.

        A worktree of an earlier attempt or run may have merged its target in, and those changes must not count.
        """
        was_taken_over = self._folder in self._attempt.trees.worktrees.taken_over
        if not (self._earlier or was_taken_over):
            return worktree.base
        start = await start_of_work(self._git, worktree, whole_branch=False)
        commits = self._attempt.trees.worktrees.by_folder[self._folder].commits
        has_landed = commits and await self._git.contains(self._repository, start, commits[-1])
        if has_landed:
            return worktree.base
        return start

    async def _open(self) -> tuple[Worktree, Hooks]:
        """Makes the worktree, enters it again, or takes it over from another run."""
        attempt = self._attempt
        git = self._git
        if self._path and self._settings.branch:
            claim_branch(attempt, self._shared, self._node, self._path, self._repository, self.branch, self._folder)
        await recover(git, self._repository)
        target, start = await self._branch_and_commit_of_source()
        if isinstance(self._settings.merge, str):
            target = await self._named_target(self._settings.merge)
        await self._require_ready(target)

        tip = await git.tip_of(self._repository, self.branch)
        hooks = await find_hooks(git, self._repository)
        upstream = None
        if self._settings.branch and not tip:
            upstream = await worktrees.remote_branch(git, self._repository, self.branch)
        elif self._settings.branch and not os.path.isdir(self._folder):
            holder = await worktrees.checkout_of(git, self._repository, self.branch)
            if holder and other_owner(attempt, holder):
                self._folder = holder
        worktree = await self._describe(tip or upstream, target, start, hooks)

        run_folder = attempt.recorder.folder
        run_folder.make_side_folder(run_folder.worktrees)
        owner = other_owner(attempt, self._folder)
        if owner and worktrees.is_intact(worktree):
            return await self._take_over(worktree, owner, start), hooks
        if owner_of(self._folder) != run_folder.id:  # Another run has taken it over and removed it.
            run_folder.make_side_folder(Path(self._folder).parent)
            hand_over(self._folder, run_folder.id)
        orphan = worktrees.set_aside(worktree)
        if orphan:
            self._warn(f"the repository no longer knows its worktree, so it gets a new one; the files are in {orphan}")

        is_reopened = tip and self._earlier
        if not is_reopened:
            await self._warn_of_left_out_changes(worktree)
            if worktree.target:
                await save_fork_point(git, worktree)
        elif self._may_be_behind() and worktrees.is_intact(worktree):
            worktree = await self._catch_up(worktree, start)
        await self._enter(worktree, upstream)
        return worktree, hooks

    async def _branch_and_commit_of_source(self) -> tuple[str | None, str]:
        """Returns the branch and commit of the outer worktree or the checkout that this worktree is made from.

        The checkout's are read once in a run, so that all its worktrees start alike.
        """
        if self._outer:
            return self._outer.branch, self._outer.base
        checkout = self._attempt.trees.worktrees.checkouts.get(self._repository)
        if checkout is None:
            checkout = await read_checkout(self._git, self._repository)
            self._attempt.recorder.emit(CheckoutNoted(checkout=checkout))
        return checkout.branch, checkout.commit

    async def _named_target(self, template: str) -> str:
        """Renders `worktree.merge`. A branch that only a remote has, as in a CI job's clone, is made here from that."""
        git = self._git
        repository = self._repository
        target = self._render.text(template, "worktree.merge").strip()
        fault = why_no_branch_name(target)
        if not fault and target == self.branch:
            fault = "it is the worktree's own branch"
        if fault:
            raise GitError(f"`worktree.merge`: {fault}", retryable=False)
        async with exclusively(repository, git.seconds):
            if not await git.tip_of(repository, target):
                upstream = await worktrees.remote_branch(git, repository, target)
                if upstream is None:
                    raise GitError(f"`worktree.merge`: there is no branch `{target}` in {repository}", retryable=False)
                await git.run(repository, "branch", "--quiet", "--track", target, upstream, must_finish=True)
        return target

    async def _require_ready(self, target: str | None) -> None:
        merges = bool(self._settings.merge)
        need = f"can merge into {target}" if merges else "can commit"
        if (self._repository, need) not in self._shared.ready_repositories:
            await require_ready(self._git, self._repository, merges, target)
            self._shared.ready_repositories.add((self._repository, need))

    async def _describe(self, existing: str | None, target: str | None, start: str, hooks: Hooks) -> Worktree:
        """Returns the `Worktree` to open. `existing` names its branch's commit, here or at a remote, if it has one."""
        if existing:
            base = await self._base_of_existing_branch(existing)
            has_new_branch = self._earlier is not None and self._earlier.worktree.has_new_branch
        else:
            base = await self._base_of_new_branch(target, start)
            has_new_branch = True
        return Worktree(
            repository=self._repository,
            folder=self._folder,
            branch=self.branch,
            base=base,
            target=target,
            copies=await self._find_copies(hooks),
            is_named=self._settings.branch is not None,
            is_sandboxed=self._attempt.confinement is not None,
            has_new_branch=has_new_branch,
        )

    async def _base_of_existing_branch(self, existing: str) -> str:
        if self._earlier:
            earlier_base = await self._git.commit_named(self._repository, self._earlier.worktree.base)
            if earlier_base:
                return earlier_base
        return await self._git.commit_named(self._repository, existing) or existing

    async def _base_of_new_branch(self, target: str | None, start: str) -> str:
        repository = self._repository
        # Work that was merged and is reused must be in the new worktree, whatever `base` says.
        was_merged = self._earlier and self._earlier.is_merged
        if self._settings.base and not was_merged:
            base = self._render.text(self._settings.base, "worktree.base").strip()
            commit = await self._git.commit_named(self._source, base)
            if commit:
                return commit
            raise GitError(f"`worktree.base`: there is no branch or commit `{base}` in {repository}", retryable=False)
        if target:
            return await self._git.tip_of(repository, target) or start
        return start

    async def _find_copies(self, hooks: Hooks) -> tuple[str, ...]:
        """Returns the paths that the worktree gets from the checkout: its earlier ones, `copy`'s and the hooks'."""
        copies: list[str] = []
        if self._earlier:
            copies += self._earlier.worktree.copies
        folder = Path(self._repository, self._subfolder)
        for template in self._settings.copy_:
            pattern = self._render.text(template, "worktree.copy", lambda value, _: glob.escape(value))
            found = []
            if pattern:
                found = await find_copies(self._git, folder, f":(glob){pattern}")
            if not found:
                self._warn(f"`worktree.copy` finds no untracked file `{pattern}` in {folder}")
            copies += found
        return tuple(dict.fromkeys([*copies, *hooks.copies]))

    async def _warn_of_left_out_changes(self, worktree: Worktree) -> None:
        """Warns once of the source's uncommitted changes, which the worktree lacks. git is asked once for each node."""
        attempt = self._attempt
        if attempt.recorder.is_first_time("left-out changes", self._source, self._node.id):
            message = await left_out_changes(attempt, self._git, worktree, self._source)
            if message and attempt.recorder.is_first_time(message):
                self._warn(message)

    async def _take_over(self, worktree: Worktree, owner: RunFolder, start: str) -> Worktree:
        attempt = self._attempt
        holds_the_item = self._scope.loops.backlog_turn is not None
        async with taking_over(attempt, self._shared, self._git, self._folder, owner, holds_the_item) as kept:
            old = kept.record.worktree
            worktree = replace(worktree, copies=tuple(dict.fromkeys([*old.copies, *worktree.copies])))
            if not kept.record.finished:
                worktree = replace(worktree, base=old.base, has_new_branch=old.has_new_branch)
            remove_stale_locks(worktree)
            worktree = await self._catch_up(worktree, start)
            await self._enter(worktree, upstream=None)
            attempt.warn(f"it goes on in the worktree that run {owner.id} kept, {self._folder}", self._path, "info")
            await inherit(attempt, self._git, self._node, self._scope, kept, worktree)
        return worktree

    def _may_be_behind(self) -> bool:
        """Returns whether to catch up with the target, which may have a fix for a reopened item or a failed landing."""
        turn = self._scope.loops.backlog_turn
        if turn and turn.was_reopened:
            return True
        has_tried_to_land = self._settings.merge and self._earlier and self._earlier.commits
        return bool(has_tried_to_land) and self._attempt.history.last_status == "failed"

    async def _catch_up(self, worktree: Worktree, start: str) -> Worktree:
        new_base = await self._base_of_new_branch(worktree.target, start)
        return await catch_up(self._git, worktree, new_base, merges=bool(self._settings.merge))

    async def _enter(self, worktree: Worktree, upstream: str | None) -> None:
        """Records the worktree, and only then makes it."""
        attempt = self._attempt
        attempt.recorder.emit(WorktreeOpened(path=self._path, key=self._key, worktree=worktree, labels=self._id.labels))
        if attempt.recorder.failure and not self._scope.mode.is_cleanup:
            raise attempt.recorder.failure
        for warning in await worktrees.enter(self._git, worktree, upstream):
            self._warn(warning)
        attempt.forget_tree(worktree.folder)
        attempt.trees.snapshots.sorter.copies[worktree.folder] = worktree.copies
        await clear_up_after_killed_checks(attempt, worktree)

    async def deliver(self, scope: Scope) -> None:
        """Commits and lands the work, unless that is done. A `repeat` on the same node calls this within a round."""
        assert self._delivery
        if self._delivery.head:
            return
        required = self._attempt.trees.required_checks
        with self._blocked.explaining(), file_errors():
            outer_checks = await self._require_outer_checks(scope)
            try:
                await self._delivery.deliver(scope, partial(self._commit_message, scope))
            finally:
                required.release(outer_checks)

    async def _require_outer_checks(self, scope: Scope) -> list[RequiredCheck]:
        """Makes the outer checks that would not see this work required in the worktree. Returns those that it added."""
        assert scope.workplace.worktree
        self._passed_checks = ()
        self._awaited_checks = ()
        check_ids = tuple(check.id for check in outer_checks_of(self._node))
        if not check_ids or not await self._has_work(scope.workplace.worktree):
            return []
        if self._settings.merge and scope.workplace.worktree.target == await self._git.branch_of(self._source):
            if self._outer is None:
                self._awaited_checks = check_ids
            return []
        required = self._attempt.trees.required_checks
        checks = required_inside(self._attempt, self._node, scope, self._key)
        self._passed_checks = tuple(check.node.id for check in checks)
        own = {check.signature for check in required.of(self._folder)}
        added = [check for check in checks if check.signature not in own]
        for check in added:
            required.add(check)
        return added

    async def _has_work(self, worktree: Worktree) -> bool:
        snapshots = self._attempt.trees.snapshots
        now = await snapshots.take(worktree.folder)
        return now.commit != worktree.base or bool(snapshots.uncommitted_paths(worktree.folder))

    def _commit_message(self, scope: Scope) -> str:
        attempt = self._attempt
        message = ""
        if self._settings.message:
            render = attempt.rendering.renderer(self._node, scope)
            message = render.text(self._settings.message, "worktree.message").strip()
        if not message:
            title = attempt.loaded.name
            if self._path:
                title += f": {self._path}"
            message = f"{title}\n\nsandrun run {attempt.recorder.folder.id}"
        return attempt.recorder.masker.mask_text(message) + "\n"

    async def _finish(self, worktree: Worktree, delivery: Delivery) -> None:
        attempt = self._attempt
        self.commits = delivery.commits
        merged = bool(self._settings.merge)
        event = WorktreeFinished(
            path=self._path,
            folder=self._folder,
            commits=self.commits,
            merged=merged,
            passed_checks=self._passed_checks,
            awaited_checks=self._awaited_checks,
        )
        attempt.recorder.emit(event)
        self.is_finished = True
        checks = attempt.trees.required_checks.of(worktree.folder)
        attempt.trees.required_checks.release(checks)
        if attempt.trees.has_landed_in_worktree(self._node, self._scope):
            for check in checks:
                carry_over(attempt, check, self._scope)
        await outlast_cancellation(asyncio.ensure_future(self._tidy(worktree, delivery)))

    async def _tidy(self, worktree: Worktree, delivery: Delivery) -> None:
        """Removes the worktree unless it holds more work. What it delivered is safe, so nothing here fails the node."""
        try:
            with file_errors():
                reason_to_keep = await worktrees.why_keep(self._git, worktree, delivery.by_products)
                if not reason_to_keep:
                    await self._remove(worktree, delivery)
        except GitError as error:
            reason_to_keep = error.info.message
        self._attempt.forget_tree(worktree.folder)
        self._attempt.trees.snapshots.remove(worktree.folder)
        if reason_to_keep:
            self._warn(f"the worktree {worktree.folder} is kept, as {reason_to_keep}")

    async def _remove(self, worktree: Worktree, delivery: Delivery) -> None:
        kept = kept_folder(worktree)
        leftovers = await worktrees.remove(self._git, worktree, kept)
        if leftovers:
            self._warn(f"not committed, and kept in {kept}: {some(leftovers)}")
        owner_file(worktree.folder).unlink(missing_ok=True)
        if self._settings.merge and not worktree.is_named:
            await worktrees.delete_branch(self._git, worktree, str(delivery.head))

    def _warn(self, message: str) -> None:
        self._attempt.warn(message, self._path)
