"""Brings a kept worktree up to date with the branch that it started from, with its uncommitted work on top.

Otherwise a fault that has since been mended there would fail its checks for ever. Nothing is touched if the two
conflict; the landing then puts that conflict to the agent.
"""

from contextlib import suppress
from dataclasses import replace

from sandrun.errors import GitError
from sandrun.events import Worktree
from sandrun.git import merging
from sandrun.git.calls import Git
from sandrun.git.committing import is_work, uncommitted
from sandrun.git.layout import layout_of
from sandrun.git.rewritten_target import note_fork, note_merge, noted_fork
from sandrun.git.step_notes import noted_in_worktree


async def catch_up(git: Git, worktree: Worktree, start: str, merges: bool) -> Worktree:
    """`start` is the commit that a new worktree would start from. Returns the worktree with its present base."""
    folder, repository = worktree.folder, worktree.repository
    head = await git.commit_named(folder, "HEAD")
    is_at_rest = await git.branch_of(folder) == worktree.branch and not layout_of(folder).operation_in_progress()
    if head is None or not is_at_rest:
        return worktree
    is_ours = worktree.has_new_branch or not worktree.is_named
    with suppress(GitError, merging.Conflict):
        if is_ours and await _has_no_commit_of_its_own(git, worktree, head, start):
            if await _move(git, worktree, head, start):
                worktree = replace(worktree, base=start)
                if worktree.target:
                    await note_fork(git, worktree)
        elif merges and await _has_only_moved_on(git, worktree, head, start):
            is_behind = await git.contains(repository, start, head)
            merged = start if is_behind else await merging.merge_aside(git, worktree, start, head)
            if await _move(git, worktree, head, merged):
                note_merge(git, worktree, start)
    return worktree


async def _has_no_commit_of_its_own(git: Git, worktree: Worktree, head: str, start: str) -> bool:
    if await git.contains(worktree.repository, start, head):
        return True
    # Uncommitted work cannot be carried to a commit that lacks the one under it.
    changes = await uncommitted(git, worktree.folder)
    return head == worktree.base and not any(is_work(worktree, state, path, ()) for state, path in changes)


async def _has_only_moved_on(git: Git, worktree: Worktree, head: str, start: str) -> bool:
    """A target that has dropped commits is left to the landing, which keeps those from coming back."""
    repository = worktree.repository
    shared = (await git.run(repository, "merge-base", start, head, may_exit=(0, 1))).text
    return shared not in ("", start) and shared == noted_fork(git, worktree)


async def _move(git: Git, worktree: Worktree, head: str, new: str) -> bool:
    """Returns whether the branch is at `new`. The files come first, so that a kill in between loses nothing."""
    folder = worktree.folder
    if head == new:
        return True
    if any(each.is_submodule for each in await git.differences(worktree.repository, head, new)):
        return False
    files, moved = head, new
    with noted_in_worktree(git, worktree):
        await git.run(folder, "add", "--update", access="commit")
        if stash := (await git.run(folder, "stash", "create", access="commit")).text:
            options = ("--write-tree", "--no-messages")
            merge = await git.run(folder, "merge-tree", *options, new, stash, access="commit", may_exit=(0, 1))
            if merge.code:
                return False
            files, moved = stash, merge.text
        await git.run(folder, "read-tree", "-m", "-u", files, moved, access="commit", must_finish=True)
        await git.run(folder, "reset", "--quiet", new, "--", access="commit", must_finish=True)
    return True
