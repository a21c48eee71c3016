"""A run goes on in the worktree that another run has kept, so that no work is lost or paid for twice.

The folder stays where it is, as the paths in it would not survive a move, and a link beside it names its new owner.
The earlier agents' edits become those of the next agent there, so `protect` and the landing judge them like any other.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from sandrun.engine.context import AttemptContext
from sandrun.engine.on_error import is_for_a_person_to_accept, is_items_fault
from sandrun.engine.scope import Scope
from sandrun.engine.worktrees.claims import WorktreeState
from sandrun.errors import GitError, Refusal, RepeatLimitError
from sandrun.events import FileChange, NodeFinished, WorkDiscarded, Worktree, WorktreeTakenOver, unmasked
from sandrun.execution_id import ExecutionId, InWorktree, Round
from sandrun.git.calls import Git
from sandrun.git.layout import layout_of
from sandrun.git.merging import move_fork_point, saved_fork_point
from sandrun.git.recovery import recover
from sandrun.light_dataclasses import light_dataclass
from sandrun.masking import MissingSecret
from sandrun.records.files import read_value
from sandrun.records.stop_requests import is_attended
from sandrun.records.store import Claim, RunFolder
from sandrun.records.worktrees import WorktreeRecord, hand_over, owner_of
from sandrun.resume.history import History
from sandrun.resume.survivors import end_survivors
from sandrun.workflow.graph import GraphNode

_CLAIM_SECONDS = 30
_POLL_SECONDS = 0.02
_WORK_IS_THERE = "An earlier try at this task was not finished, and its work is still in the files. Go on from there."
_MERGE_IS_THERE = (
    "Other work has landed meanwhile and is being merged in. Make the two work together: keep what both meant to do, "
    "and leave no conflict marker. You need not commit."
)


@light_dataclass
class KeptWorktree:
    """What the record of its owner says."""

    owner: RunFolder
    record: WorktreeRecord
    history: History


def other_owner(attempt: AttemptContext, folder: str) -> RunFolder | None:
    """The other run in this store whose kept worktree the folder is."""
    ours = attempt.recorder.folder
    owner = RunFolder(ours.path.with_name(owner_of(folder)))
    is_in_the_store = os.path.dirname(os.path.dirname(folder)) == str(ours.worktrees.parent)
    return owner if is_in_the_store and owner != ours and os.path.isdir(folder) and owner.journal.exists() else None


@asynccontextmanager
async def taking_over(
    attempt: AttemptContext, shared: WorktreeState, git: Git, folder: str, owner: RunFolder, holds_the_item: bool
) -> AsyncIterator[KeptWorktree]:
    """The folder is this run's once the body, which records it, has ended. Meanwhile `clean` cannot remove it.

    A run that `holds_the_item` of a backlog need not wait for the owner to end, as that has let go of the item.
    """
    async with shared.takeover_locks[owner.id]:
        with Claim(owner) as claim:
            try:
                kept = await _claim(claim, folder, holds_the_item)
            except Refusal as refusal:
                raise GitError(f"the worktree {folder} cannot be taken over: {refusal}") from None
            worktree, owners_git = kept.record.worktree, replace(git, notes=owner.git_notes)
            if not owner.is_live():
                await recover(owners_git, worktree.repository)
            if (fork := saved_fork_point(owners_git, worktree)) is not None:
                attempt.recorder.folder.git_notes.mkdir(exist_ok=True)
                move_fork_point(git, worktree, fork)
            yield kept
            hand_over(folder, attempt.recorder.folder.id)


async def _claim(claim: Claim, folder: str, holds_the_item: bool) -> KeptWorktree:
    owner, history = claim.folder, History()
    deadline = asyncio.get_running_loop().time() + _CLAIM_SECONDS
    while not (is_claimed := claim.acquire()) and not owner.is_live():
        if asyncio.get_running_loop().time() > deadline:
            raise Refusal(f"somebody is attached to its run, {owner.id}")
        claim.close()
        await asyncio.sleep(_POLL_SECONDS)
    state = owner.read(history.apply)
    if not holds_the_item and (not is_claimed or is_attended(owner) or state.status == "waiting"):
        raise Refusal(f"its run, {owner.id}, has not ended; wait for that, or name another branch")
    record = state.worktrees.by_folder.get(folder)
    if record is None or owner_of(folder) != owner.id or not record.is_kept:
        raise Refusal("another run or `clean` has just taken it")
    if is_claimed:
        await asyncio.to_thread(claim.await_earlier_processes)
        await end_survivors(owner, has_crashed=state.status == "crashed")
    return KeptWorktree(owner, record, history)


async def inherit(
    attempt: AttemptContext, git: Git, node: GraphNode, scope: Scope, kept: KeptWorktree, worktree: Worktree
) -> None:
    """Records what the other run has left in the worktree, as it is now."""
    folder, past = worktree.folder, kept.history.effects.trees[worktree.folder]
    snapshots, recorder = attempt.snapshots, attempt.recorder
    shared = await snapshots.of_commit(folder, await _last_shared_commit(git, worktree))
    changes = await snapshots.changes(shared, await snapshots.take(folder))
    work = [each for each in changes if each.before or each.path not in past.by_products]
    call = _call_to_check(node, scope, kept) if work else None
    try:
        call = call and unmasked(call, recorder.masker)
    except MissingSecret:
        call = None
    if own_work := attempt.history.executions.inside(ExecutionId(node.id, scope.steps).key or None):
        # This run had the worktree before. What it did there has been worked over since, and must be judged anew.
        reason = f"run {kept.owner.id} has worked there since"
        discarded = WorkDiscarded(keys=own_work, message=f"nothing in {folder} is reused, as {reason}", reason=reason)
        recorder.emit(discarded)
        attempt.history.apply(discarded)
    event = WorktreeTakenOver(
        folder=folder,
        run_id=kept.owner.id,
        changes=tuple(_by_agents(work, kept)),
        by_products=past.by_products,
        reused_work=ExecutionId(node.id, (*scope.steps, InWorktree())).key if call else None,
    )
    recorder.emit(event)
    attempt.history.apply(event)
    use = attempt.trees.use[folder]
    use.inherited_changes, use.inherited_call = event.changes, call
    use.by_products |= past.by_products


async def _last_shared_commit(git: Git, worktree: Worktree) -> str:
    """What has come from the target is no part of the work, whether or not its merge is committed."""
    if layout_of(worktree.folder).is_merging() and (merged := await git.commit_named(worktree.folder, "MERGE_HEAD")):
        return merged
    fork = saved_fork_point(git, worktree)
    if not (fork and await git.commit_named(worktree.repository, fork)):
        return worktree.base
    return fork if await git.contains(worktree.repository, fork, worktree.base) else worktree.base


def _by_agents(work: list[FileChange], kept: KeptWorktree) -> list[FileChange]:
    """A file that only a person has edited is not the agents' to answer for. After a kill, that cannot be told."""
    folder, history = kept.record.worktree.folder, kept.history
    if any(snapshot.repository == folder for snapshot in history.effects.cut_off.values()):
        return work
    recorded = (each for changes in history.effects.changes.values() for each in changes if each.repository == folder)
    paths = {each.path for each in (*recorded, *history.effects.trees[folder].inherited_changes)}
    return [each for each in work if each.path in paths]


def _call_to_check(node: GraphNode, scope: Scope, kept: KeptWorktree) -> NodeFinished | None:
    """The agent's last call, if it answered and its work may be good by now. Then no call is paid for before a check.

    After a failure of the item's own that nobody has touched, only a loop tries that, as it has rounds to follow.
    """
    turn, history = scope.loops.turn, kept.history
    if turn is None or turn.has_new_value or not node.spec.calls_agent:
        return None
    holder = history.records.get(ExecutionId(node.id, scope.steps).key)
    error = holder.event.error if holder else None
    if error and is_items_fault(error) and not turn.was_edited_by_hand:
        is_accepted = is_for_a_person_to_accept(error) and node.protected_by and not node.protected_by.spec.protect
        if not (is_accepted or error.type == RepeatLimitError.__name__):
            return None
    steps = (*scope.steps, InWorktree())
    key, number = ExecutionId(node.id, steps).key, 1
    while history.executions.knows(next_round := ExecutionId(node.id, (*steps, Round(number))).key):
        key, number = next_round, number + 1
    record = history.provisional.get(key) or history.records.get(key)
    if record is None or record.event.status != "succeeded":
        return None
    call = record.event
    if call.output_file:
        return replace(call, output=read_value(kept.owner.path, call.output_file), output_file=None)
    return call


def word_for_the_agent(attempt: AttemptContext, folder: str) -> str | None:
    if not attempt.trees.use[folder].inherited_changes:
        return None
    return f"{_WORK_IS_THERE} {_MERGE_IS_THERE}" if layout_of(folder).is_merging() else _WORK_IS_THERE
