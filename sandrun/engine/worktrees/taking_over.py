"""Lets a run go on in the worktree that another run has kept, so that no work is lost or paid for twice.

The folder stays where it is, as the paths in it would not survive a move, and a link beside it names its new owner.
The earlier agents' edits become those of the next agent there, so `protect` and the landing judge them like any other.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from sandrun.engine.context import AttemptContext
from sandrun.engine.history import History
from sandrun.engine.scope import Scope
from sandrun.engine.survivors import end_survivors
from sandrun.engine.worktrees.claims import WorktreeState
from sandrun.errors import GitError, Refusal
from sandrun.event_values import FileChange, Worktree
from sandrun.events import WorkDiscarded, WorktreeTakenOver
from sandrun.git.calls import Git
from sandrun.git.layout import layout_of
from sandrun.git.merging import move_fork_point, saved_fork_point
from sandrun.git.recovery import recover
from sandrun.records.side_files import is_attended
from sandrun.records.state import WorktreeRecord, hand_over, owner_of
from sandrun.records.store import Claim, RunFolder
from sandrun.workflow.graph import GraphNode

_CLAIM_SECONDS = 30
_POLL_SECONDS = 0.02
_WORK_IS_THERE = "An earlier try at this task was not finished, and its work is still in the files. Go on from there."
_MERGE_IS_THERE = (
    "Other work has landed meanwhile and is being merged in. Make the two work together: keep what both meant to do, "
    "and leave no conflict marker. You need not commit."
)


@dataclass(eq=False, repr=False)
class KeptWorktree:
    """Another run's worktree, with what that run's record says."""

    owner: RunFolder
    record: WorktreeRecord
    history: History


@asynccontextmanager
async def taking_over(
    attempt: AttemptContext, shared: WorktreeState, git: Git, folder: str, owner: RunFolder, holds_the_item: bool
) -> AsyncIterator[KeptWorktree]:
    """Claims the `owner`'s worktree for the block, which records the takeover, and then makes the folder this run's.

    Meanwhile `clean` cannot remove it. A run that `holds_the_item` of a backlog need not wait for the owner to end, as
    the owner has let go of the item.
    """
    async with shared.takeover_locks[owner.id]:
        with Claim(owner) as claim:
            try:
                kept = await _claim(claim, folder, holds_the_item)
            except Refusal as refusal:
                raise GitError(f"the worktree {folder} cannot be taken over: {refusal}") from None
            worktree = kept.record.worktree
            owners_git = replace(git, notes=owner.git_recovery)
            if not owner.is_live():
                await recover(owners_git, worktree.repository)
            fork = saved_fork_point(owners_git, worktree)
            if fork is not None:
                attempt.recorder.folder.git_recovery.mkdir(exist_ok=True)
                move_fork_point(git, worktree, fork)
            yield kept
            hand_over(folder, attempt.recorder.folder.id)


async def _claim(claim: Claim, folder: str, holds_the_item: bool) -> KeptWorktree:
    """Reads the owner's record, and ends what it has left running. Raises Refusal if the worktree is not free."""
    owner = claim.folder
    is_claimed = await _acquire_unless_live(claim)
    history = History()
    state = owner.read(history.apply)
    if not holds_the_item and (not is_claimed or is_attended(owner.path) or state.status == "waiting"):
        raise Refusal(f"its run, {owner.id}, has not ended; wait for that, or name another branch")
    record = state.worktrees.by_folder.get(folder)
    if record is None or owner_of(folder) != owner.id or not record.is_kept:
        raise Refusal("another run or `clean` has just taken it")
    if is_claimed:
        await asyncio.to_thread(claim.await_earlier_processes)
        await end_survivors(owner, has_crashed=state.status == "crashed")
    return KeptWorktree(owner, record, history)


async def _acquire_unless_live(claim: Claim) -> bool:
    """Acquires the claim, or returns False if a runner has it. Any other holder, such as `clean`, is waited for."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + _CLAIM_SECONDS
    while not claim.acquire():
        if claim.folder.is_live():
            return False
        if loop.time() > deadline:
            raise Refusal(f"somebody is attached to its run, {claim.folder.id}")
        claim.close()
        await asyncio.sleep(_POLL_SECONDS)
    return True


async def inherit(
    attempt: AttemptContext, git: Git, node: GraphNode, scope: Scope, kept: KeptWorktree, worktree: Worktree
) -> None:
    """Records what the other run has left in the worktree, as it is now."""
    folder = worktree.folder
    snapshots = attempt.trees.snapshots
    by_products = kept.history.effects.trees[folder].by_products
    start = await snapshots.of_commit(folder, await _last_shared_commit(git, worktree))
    changes = await snapshots.changes(start, await snapshots.take(folder))
    work = [each for each in changes if each.before or each.path not in by_products]

    if scope.loops.backlog_turn:
        scope.loops.backlog_turn.kept_work.take_over(folder, has_work=bool(work))

    _discard_own_work(attempt, node, scope, kept)
    event = WorktreeTakenOver(
        folder=folder,
        run_id=kept.owner.id,
        changes=tuple(_made_by_agents(work, kept)),
        by_products=by_products,
    )
    attempt.recorder.emit(event)
    attempt.history.apply(event)
    use = attempt.trees.use[folder]
    use.inherited_changes = event.changes
    use.by_products |= by_products


def _discard_own_work(attempt: AttemptContext, node: GraphNode, scope: Scope, kept: KeptWorktree) -> None:
    """Discards this run's earlier results in the worktree, if it has any, as the other run has worked there since."""
    keys = attempt.history.executions.inside(scope.id_of(node).key or None)
    if not keys:
        return
    reason = f"run {kept.owner.id} has worked there since"
    message = f"nothing in {kept.record.worktree.folder} is reused, as {reason}"
    event = WorkDiscarded(keys=keys, message=message, reason=reason)
    attempt.recorder.emit(event)
    attempt.history.apply(event)


async def _last_shared_commit(git: Git, worktree: Worktree) -> str:
    """Returns where the work starts. What came from the target is no part of it, even if its merge is uncommitted."""
    if layout_of(worktree.folder).is_merging():
        being_merged = await git.commit_named(worktree.folder, "MERGE_HEAD")
        if being_merged:
            return being_merged
    repository = worktree.repository
    fork = saved_fork_point(git, worktree)
    if fork and await git.commit_named(repository, fork) and await git.contains(repository, fork, worktree.base):
        return fork
    return worktree.base


def _made_by_agents(work: list[FileChange], kept: KeptWorktree) -> list[FileChange]:
    """Leaves out the files that only a person has edited, as the agents need not answer for those."""
    folder = kept.record.worktree.folder
    effects = kept.history.effects
    if any(snapshot.repository == folder for snapshot in effects.cut_off.values()):
        return work  # After a kill, nobody can tell who made an edit.
    paths = {each.path for each in effects.trees[folder].inherited_changes}
    for changes in effects.changes.values():
        paths.update(each.path for each in changes if each.repository == folder)
    return [each for each in work if each.path in paths]


def feedback_on_inherited_work(attempt: AttemptContext, folder: str) -> str | None:
    """Returns what the agent is told about the work that it finds in the worktree."""
    if not attempt.trees.use[folder].inherited_changes:
        return None
    if layout_of(folder).is_merging():
        return f"{_WORK_IS_THERE} {_MERGE_IS_THERE}"
    return _WORK_IS_THERE
