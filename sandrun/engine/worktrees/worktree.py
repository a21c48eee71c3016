"""`worktree`: a node, an item or the whole workflow in a git worktree, committed and merged when it succeeds."""

import asyncio
import glob
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from sandrun.engine.agent_calls import AgentCalls
from sandrun.engine.context import AttemptContext
from sandrun.engine.sandboxing import BlockedHosts, git_for
from sandrun.engine.scope import Scope
from sandrun.engine.worktrees.checkout import (
    left_out_changes,
    read_checkout,
    require_ready,
    require_repository,
    worktree_variables,
)
from sandrun.engine.worktrees.claims import WorktreeState, claim_branch, folder_to_take_over
from sandrun.engine.worktrees.landing import Delivery
from sandrun.engine.worktrees.taking_over import inherit, other_owner, taking_over, word_for_the_agent
from sandrun.errors import Failure, GitError
from sandrun.events import Checkout, CheckoutNoted, Worktree, WorktreeFinished, WorktreeOpened
from sandrun.execution_id import ExecutionId, InWorktree
from sandrun.git import worktrees
from sandrun.git.branches import as_name_part, as_slug, checked_branch, why_no_branch_name
from sandrun.git.calls import file_errors
from sandrun.git.catching_up import catch_up
from sandrun.git.copies import find_copies
from sandrun.git.hooks import Hooks, find_hooks
from sandrun.git.locks import exclusively
from sandrun.git.merging import save_fork_point
from sandrun.git.recovery import recover
from sandrun.git.steps import remove_stale_locks
from sandrun.process.loop import outlast_cancellation
from sandrun.records.store import RunFolder
from sandrun.records.worktrees import hand_over, kept_folder, owner_file, owner_of
from sandrun.text import digest, some
from sandrun.workflow.graph import GraphNode


class ManagedWorktree:
    """One execution's worktree: opened or reopened, then committed, merged and removed."""

    def __init__(self, attempt: AttemptContext, node: GraphNode, scope: Scope, shared: WorktreeState) -> None:
        self._shared = shared
        self._delivery: Delivery | None = None
        settings = node.spec.worktree
        assert settings
        self._attempt, self._node, self._settings, self._scope = attempt, node, settings, scope
        self._id = ExecutionId(node.id, scope.steps)
        self._path, self._key = self._id.path or None, self._id.key or None  # The root has neither.
        self._render = attempt.renderer(node, scope)
        self._outer = scope.worktree if scope.worktree and scope.cwd.is_relative_to(scope.worktree.folder) else None
        self._repository = self._outer.repository if self._outer else require_repository(scope.cwd)
        self._subfolder = scope.cwd.relative_to(self._outer.folder if self._outer else self._repository)
        self.branch, self._folder = self._names()
        self._blocked = BlockedHosts(attempt.recorder, f"git on {self.branch}")
        self._git = git_for(attempt, scope, self.branch, settings.timeout, self._blocked)
        self._earlier = attempt.worktrees.by_folder.get(self._folder)
        self.commits: tuple[str, ...] = ()
        self.is_finished = False

    def _names(self) -> tuple[str, str]:
        """The same in every attempt, so that a resume goes on where the work is."""
        attempt, source = self._attempt, self._settings.branch
        named = source and checked_branch(self._render.text(source, "worktree.branch", as_name_part).strip())
        if named and attempt.recorder.masker.mask_text(named) != named:
            raise GitError("`worktree.branch` holds a secret", retryable=False)
        node, path = self._node, self._path
        if kept := self._kept_by_any_run(named):
            return kept
        if named and path and (folder := folder_to_take_over(attempt, node, path, self._repository, named)):
            return named, folder
        name = node.id.rpartition("/")[2] or "all.nodes"
        if named or "/" in node.id or any(not isinstance(step, InWorktree) for step in self._scope.steps):
            name = self._name_ending_in(name, f".{digest(self._key, named)[:8]}")
        return named or f"sandrun/{attempt.recorder.folder.id}/{name}", str(attempt.recorder.folder.worktrees / name)

    def _kept_by_any_run(self, named: str | None) -> tuple[str, str] | None:
        """The branch and folder in which an item was left unfinished, or which this run has taken over before."""
        attempt, turn = self._attempt, self._scope.loops.turn
        remembered = turn and turn.kept_worktree(self._key)
        places = []
        if remembered and (other_owner(attempt, remembered[0]) or remembered[0] in attempt.worktrees.by_folder):
            places.append(remembered)
        for folder in attempt.worktrees.folders_by_key.get(self._key, ()):
            if folder in attempt.worktrees.taken_over or Path(folder).parent != attempt.recorder.folder.worktrees:
                places.append((folder, attempt.worktrees.by_folder[folder].worktree.branch))
        for folder, branch in places:
            is_its_branch = branch == named if named else branch.startswith("sandrun/")
            is_ours = folder in attempt.worktrees.by_folder
            if is_its_branch and (is_ours or worktrees.is_intact(Worktree(self._repository, folder, branch, ""))):
                return branch, folder
        return None

    def _name_ending_in(self, node: str, ending: str) -> str:
        """The ending alone tells worktrees apart, so one that is recorded keeps its name whatever its label is now."""
        for folder in self._attempt.worktrees.folders_by_key.get(self._key, ()):
            if folder.endswith(ending):
                return Path(folder).name
        slug = as_slug(" ".join(f"{item.key or ''} {item.label}" for item in self._id.items))
        is_fit = slug and self._attempt.recorder.masker.mask_text(slug) == slug
        return f"{node}.{slug}{ending}" if is_fit else node + ending

    @asynccontextmanager
    async def inside(self) -> AsyncIterator[Scope]:
        """Whatever ends the work early leaves the worktree as it is."""
        if self._attempt.is_rehearsal:
            unmade = Worktree(self._repository, self._folder, self.branch, "")
            yield self._scope_in(self._earlier.worktree if self._earlier else unmade)
            self.is_finished = True
            return
        with file_errors():
            worktree, hooks = await self._open()
            variables = await worktree_variables(self._attempt, self._git, self._scope, worktree, hooks)
        agents = AgentCalls(self._attempt, self._node, self._scope)
        try:
            with ExitStack() as held:
                with file_errors():
                    variables["SANDRUN_PORT"] = str(held.enter_context(self._shared.ports.claim()))
                    self._git = self._git.with_variables({**variables, **self._scope.env.declared})
                    self._delivery = Delivery(self._attempt, self._node, self._git, worktree, hooks, agents)
                    scope = replace(self._scope_in(worktree), env=replace(self._scope.env, of_worktree=variables))
                    scope = replace(scope, feedback=word_for_the_agent(self._attempt, self._folder) or scope.feedback)
                    scope.cwd.mkdir(parents=True, exist_ok=True)
                with agents.collecting():
                    yield scope
                await self.deliver(scope)
            await self._finish(worktree, self._delivery)
        except Failure as failure:
            failure.note(worktree=worktree.folder)
            raise

    async def deliver(self, scope: Scope) -> None:
        """Commits and lands the work, if that is not done yet. A loop beside the `worktree` calls it in a round."""
        assert self._delivery
        with self._blocked.explaining(), file_errors():
            await self._delivery.deliver(scope, partial(self._message, scope))

    def _scope_in(self, worktree: Worktree) -> Scope:
        return replace(self._scope, cwd=Path(worktree.folder, self._subfolder), worktree=worktree)

    async def _open(self) -> tuple[Worktree, Hooks]:
        attempt, git = self._attempt, self._git
        if self._path and self._settings.branch:
            claim_branch(attempt, self._shared, self._node, self._path, self._repository, self.branch, self._folder)
        await recover(git, self._repository)
        target, start = (self._outer.branch, self._outer.base) if self._outer else await self._start_of_checkout()
        if isinstance(self._settings.merge, str):
            target = await self._named_target(self._settings.merge)
        check = self._repository, f"can merge into {target}" if self._settings.merge else "can commit"
        if check not in self._shared.ready_repositories:
            await require_ready(git, self._repository, bool(self._settings.merge), target)
            self._shared.ready_repositories.add(check)
        tip, hooks = await git.tip_of(self._repository, self.branch), await find_hooks(git, self._repository)
        if tip and self._settings.branch and not os.path.isdir(self._folder):
            holder = await worktrees.checkout_of(git, self._repository, self.branch)
            self._folder = holder if holder and other_owner(attempt, holder) else self._folder
        may_be_remote = self._settings.branch and not tip
        upstream = await worktrees.remote_branch(git, self._repository, self.branch) if may_be_remote else None
        worktree = Worktree(
            repository=self._repository,
            folder=self._folder,
            branch=self.branch,
            base=await self._base(tip or upstream, target, start),
            target=target,
            copies=await self._copies(hooks.copies),
            is_named=self._settings.branch is not None,
            is_sandboxed=attempt.confinement is not None,
            has_new_branch=not (tip or upstream) or bool(self._earlier and self._earlier.worktree.has_new_branch),
        )
        run_folder = attempt.recorder.folder
        run_folder.make_private(run_folder.worktrees)
        if (owner := other_owner(attempt, self._folder)) and worktrees.is_intact(worktree):
            return await self._take_over(worktree, owner, start), hooks
        if owner_of(self._folder) != run_folder.id:  # Another run has taken it over and removed it.
            run_folder.make_private(Path(self._folder).parent)
            hand_over(self._folder, run_folder.id)
        if orphan := worktrees.set_aside(worktree):
            self._warn(f"the repository no longer knows its worktree, so it gets a new one; the files are in {orphan}")
        if not (tip and self._earlier):
            await self._say_what_is_left_out(worktree)
            if worktree.target:
                await save_fork_point(git, worktree)
        elif self._may_be_behind() and worktrees.is_intact(worktree):
            worktree = await self._catch_up(worktree, start)
        await self._enter(worktree, upstream)
        return worktree, hooks

    def _may_be_behind(self) -> bool:
        """An item that was reopened, or work that has failed to land. The fault may since be mended on the target."""
        if self._scope.loops.turn and self._scope.loops.turn.was_reopened:
            return True
        has_tried_to_land = self._settings.merge and self._earlier and self._earlier.commits
        return bool(has_tried_to_land) and self._attempt.history.last_status == "failed"

    async def _take_over(self, worktree: Worktree, owner: RunFolder, start: str) -> Worktree:
        attempt, git, scope = self._attempt, self._git, self._scope
        holds_the_item = scope.loops.turn is not None
        async with taking_over(attempt, self._shared, git, self._folder, owner, holds_the_item) as kept:
            old = kept.record.worktree
            worktree = replace(worktree, copies=tuple(dict.fromkeys([*old.copies, *worktree.copies])))
            if not kept.record.finished:
                worktree = replace(worktree, base=old.base, has_new_branch=old.has_new_branch)
            remove_stale_locks(worktree)
            worktree = await self._catch_up(worktree, start)
            await self._enter(worktree, None)
            attempt.warn(f"it goes on in the worktree that run {owner.id} kept, {self._folder}", self._path, "info")
            await inherit(attempt, git, self._node, scope, kept, worktree)
        return worktree

    async def _catch_up(self, worktree: Worktree, start: str) -> Worktree:
        merges = bool(self._settings.merge)
        return await catch_up(self._git, worktree, await self._base(None, worktree.target, start), merges)

    async def _enter(self, worktree: Worktree, upstream: str | None) -> None:
        attempt, git = self._attempt, self._git
        attempt.recorder.emit(WorktreeOpened(path=self._path, key=self._key, worktree=worktree, labels=self._id.labels))
        if attempt.recorder.failure and not self._scope.is_cleanup:
            raise attempt.recorder.failure
        for warning in await worktrees.enter(git, worktree, upstream):
            self._warn(warning)
        attempt.forget_tree(worktree.folder)
        attempt.snapshots.sorter.copies[worktree.folder] = worktree.copies

    async def _named_target(self, source: str) -> str:
        """A branch that only a remote has, as in a CI job's clone, is made here from that."""
        git, repository = self._git, self._repository
        target = self._render.text(source, "worktree.merge").strip()
        if fault := why_no_branch_name(target) or (target == self.branch and "it is the worktree's own branch"):
            raise GitError(f"`worktree.merge`: {fault}", retryable=False)
        async with exclusively(repository, git.seconds):
            if not await git.tip_of(repository, target):
                upstream = await worktrees.remote_branch(git, repository, target)
                if upstream is None:
                    raise GitError(f"`worktree.merge`: there is no branch `{target}` in {repository}", retryable=False)
                await git.run(repository, "branch", "--quiet", "--track", target, upstream, must_finish=True)
        return target

    async def _say_what_is_left_out(self, worktree: Worktree) -> None:
        """Looks once for each node, however many items it has, and says the same thing once."""
        attempt = self._attempt
        source = self._outer.folder if self._outer else self._repository
        if attempt.is_first_time("left-out changes", source, self._node.id):
            message = await left_out_changes(attempt, self._git, worktree, source)
            if message and attempt.is_first_time(message):
                self._warn(message)

    async def _start_of_checkout(self) -> tuple[str | None, str]:
        checkout: Checkout | None = self._attempt.worktrees.checkouts.get(self._repository)
        if checkout is None:
            checkout = await read_checkout(self._git, self._repository)
            self._attempt.recorder.emit(CheckoutNoted(checkout=checkout))
        return checkout.branch, checkout.commit

    async def _base(self, continued: str | None, target: str | None, start: str) -> str:
        """`continued` is where the branch stands, here or at a remote, if it exists."""
        git, repository, earlier = self._git, self._repository, self._earlier
        if continued:
            holds_earlier = earlier and await git.commit_named(repository, earlier.worktree.base)
            return holds_earlier or await git.commit_named(repository, continued) or continued
        # Work that was merged and is reused must be in the new worktree, whatever `base` says.
        if self._settings.base and not (earlier and earlier.is_merged):
            base = self._render.text(self._settings.base, "worktree.base").strip()
            if commit := await git.commit_named(self._outer.folder if self._outer else repository, base):
                return commit
            raise GitError(f"`worktree.base`: there is no branch or commit `{base}` in {repository}", retryable=False)
        return (target and await git.tip_of(repository, target)) or start

    async def _copies(self, hooks: tuple[str, ...]) -> tuple[str, ...]:
        copies = list(self._earlier.worktree.copies) if self._earlier else []
        for source in self._settings.copy_:
            pattern = self._render.text(source, "worktree.copy", lambda value, _: glob.escape(value))
            start = Path(self._repository, self._subfolder)
            found = await find_copies(self._git, start, f":(glob){pattern}") if pattern else []
            if not found:
                self._warn(f"`worktree.copy` finds no untracked file `{pattern}` in {start}")
            copies += found
        return tuple(dict.fromkeys([*copies, *hooks]))

    async def _finish(self, worktree: Worktree, delivery: Delivery) -> None:
        attempt, merged = self._attempt, bool(self._settings.merge)
        self.commits = delivery.commits
        attempt.recorder.emit(
            WorktreeFinished(path=self._path, folder=self._folder, commits=self.commits, merged=merged)
        )
        self.is_finished = True
        attempt.required_checks.release(attempt.required_checks.of(worktree.folder))
        await outlast_cancellation(asyncio.ensure_future(self._tidy(worktree, delivery)))

    def _message(self, scope: Scope) -> str:
        attempt, source = self._attempt, self._settings.message
        own = source and attempt.renderer(self._node, scope).text(source, "worktree.message").strip()
        title = f"{attempt.loaded.name}: {self._path}" if self._path else attempt.loaded.name
        usual = f"{title}\n\nsandrun run {attempt.recorder.folder.id}"
        return attempt.recorder.masker.mask_text(own or usual) + "\n"

    async def _tidy(self, worktree: Worktree, delivery: Delivery) -> None:
        """The work is safe by now, so nothing here fails the node."""
        try:
            with file_errors():
                if not (reason := await worktrees.why_keep(self._git, worktree, delivery.by_products)):
                    if saved := await worktrees.remove(self._git, worktree, kept := kept_folder(worktree)):
                        self._warn(f"not committed, and kept in {kept}: {some(saved)}")
                    owner_file(worktree.folder).unlink(missing_ok=True)
                    if self._settings.merge and not worktree.is_named:
                        await worktrees.delete_branch(self._git, worktree, str(delivery.head))
        except GitError as error:
            reason = error.info.message
        self._attempt.forget_tree(worktree.folder)
        self._attempt.snapshots.remove(worktree.folder)
        if reason:
            self._warn(f"the worktree {worktree.folder} is kept, as {reason}")

    def _warn(self, message: str) -> None:
        self._attempt.warn(message, self._path)
