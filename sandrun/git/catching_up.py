"""Brings a kept worktree up to date with the branch that it started from, with its uncommitted work on top.

Otherwise a fault that has since been mended there would fail its checks for ever. Nothing is touched if the two
conflict; the landing then puts that conflict to the agent.
"""

from contextlib import suppress
from dataclasses import replace

from sandrun.errors import GitError
from sandrun.events import Worktree
from sandrun.git.calls import Git
from sandrun.git.committing import is_work
from sandrun.git.layout import layout_of
from sandrun.git.merging import Conflict, merge_aside, move_fork_point, save_fork_point, saved_fork_point
from sandrun.git.status import uncommitted
from sandrun.git.steps import worktree_step


async def catch_up(git: Git, worktree: Worktree, start: str, merges: bool) -> Worktree:
    """Returns the worktree with its present base. `start` is the commit that a new worktree would start from.

    A branch without commits of its own is moved there. If the worktree `merges`, any other has `start` merged into it.
    """
    folder = worktree.folder
    head = await git.commit_named(folder, "HEAD")
    is_on_its_branch = await git.branch_of(folder) == worktree.branch
    if head is None or not is_on_its_branch or layout_of(folder).operation_in_progress():
        return worktree
    run_made_the_branch = worktree.has_new_branch or not worktree.is_named
    with suppress(GitError, Conflict):
        if run_made_the_branch and await _has_no_commit_of_its_own(git, worktree, head, start):
            if await _move(git, worktree, head, start):
                worktree = replace(worktree, base=start)
                if worktree.target:
                    await save_fork_point(git, worktree)
        elif merges and await _target_has_only_gained_commits(git, worktree, head, start):
            if await git.contains(worktree.repository, start, head):
                merged = start
            else:
                merged = await merge_aside(git, worktree, start, head)
            if await _move(git, worktree, head, merged):
                move_fork_point(git, worktree, start)
    return worktree


async def _has_no_commit_of_its_own(git: Git, worktree: Worktree, head: str, start: str) -> bool:
    if await git.contains(worktree.repository, start, head):
        return True
    # Uncommitted work cannot be carried to a commit that lacks the one under it.
    changes = await uncommitted(git, worktree.folder)
    has_work = any(is_work(worktree, state, path, by_products=()) for state, path in changes)
    return head == worktree.base and not has_work


async def _target_has_only_gained_commits(git: Git, worktree: Worktree, head: str, start: str) -> bool:
    """A target that has dropped commits is left to the landing, which keeps those from coming back."""
    shared = await git.merge_base(worktree.repository, start, head)
    return shared not in ("", start) and shared == saved_fork_point(git, worktree)


async def _move(git: Git, worktree: Worktree, head: str, new: str) -> bool:
    """Moves the branch from `head` to `new`, and carries the uncommitted work along. Returns whether it could."""
    folder = worktree.folder
    if head == new:
        return True
    if any(each.is_submodule for each in await git.differences(worktree.repository, head, new)):
        return False
    old_files = head
    new_files = new
    with worktree_step(git, worktree):
        await git.run(folder, "add", "--update", access="commit")
        work = (await git.run(folder, "stash", "create", access="commit")).text
        if work:
            options = ("--write-tree", "--no-messages")
            merge = await git.run(folder, "merge-tree", *options, new, work, access="commit", may_exit=(0, 1))
            if merge.code:
                return False
            old_files = work
            new_files = merge.text
        # The files move before the branch does, so that a kill in between loses nothing.
        await git.run(folder, "read-tree", "-m", "-u", old_files, new_files, access="commit", must_finish=True)
        await git.run(folder, "reset", "--quiet", new, "--", access="commit", must_finish=True)
    return True
