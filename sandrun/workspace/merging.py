"""Merges a worktree's branch: the result is prepared aside, so a checkout only ever sees a fast-forward."""

import asyncio
import shlex
from pathlib import Path

from sandrun.errors import GitError, MergeError, SandboxError
from sandrun.events import Worktree
from sandrun.process.shield import outlast_cancellation
from sandrun.text import some, to_bytes
from sandrun.workspace.git import Git, layout_of
from sandrun.workspace.locks import exclusively
from sandrun.workspace.worktrees import checkouts

OLDEST_GIT = (2, 38)
"""The first with `merge-tree --write-tree`."""

_TURNS, _PAUSE_SECONDS = 30, 0.1
# Left to its defaults or the user's config, git would overwrite ignored files, stash changes or squash.
_FAST_FORWARD = ("merge", "--quiet", "--ff-only", "--no-overwrite-ignore", "--no-autostash", "--no-squash")


class _Switched(GitError):
    """The user changed branch between two of our steps."""


async def merge(git: Git, worktree: Worktree, head: str) -> str | None:
    """Returns the checkout whose files changed, if the target branch is checked out."""
    repository, target = worktree.repository, worktree.target
    assert target
    async with exclusively(repository, git.seconds):
        # The lock keeps other runs out, but not the user, who may commit or switch at any moment.
        for turns_left in reversed(range(_TURNS)):
            if (tip := await git.tip_of(repository, target)) is None:
                raise MergeError(f"{worktree.branch} cannot be merged, as the branch {target} is gone")
            if await git.contains(repository, tip, head):
                return None
            merged = head if await git.contains(repository, head, tip) else await _merge_aside(git, worktree, tip, head)
            try:
                return await outlast_cancellation(asyncio.ensure_future(_advance(git, worktree, tip, merged)))
            except GitError as error:
                has_moved = isinstance(error, _Switched) or await git.tip_of(repository, target) != tip
                is_contended = has_moved or ".lock'" in str(error)
                if not (is_contended and turns_left):
                    raise _blocked(worktree, error.info.detail or error.info.message, error.info.retryable) from None
            await asyncio.sleep(_PAUSE_SECONDS)
    raise AssertionError


async def _merge_aside(git: Git, worktree: Worktree, tip: str, head: str) -> str:
    folder, branch, target = worktree.folder, worktree.branch, str(worktree.target)
    options = ("--write-tree", "--name-only", "--no-messages", "-z")
    answer = await git.run(folder, "merge-tree", *options, tip, head, access="commit", may_exit=(0, 1))
    if not answer.fields:
        raise GitError(f"git merge-tree failed in {folder}", detail=answer.reason)
    tree, *conflicts = answer.fields
    if answer.code:
        command = shlex.join(["git", "-C", folder, "merge", target])
        raise MergeError(
            f"{branch} conflicts with {target} in {some(conflicts) or 'its layout'}; {target} is unchanged",
            hint=f"merge in the worktree, resolve and commit, then resume:\n{command}",
        )
    signs = await git.run(folder, "config", "--bool", "commit.gpgSign", access="read", may_exit=(0, 1))
    parents = ["-p", tip, "-p", head, *(["-S"] if signs.text == "true" else [])]
    message = to_bytes(f"Merge branch '{branch}' into {target}\n")
    return (await git.run(folder, "commit-tree", *parents, tree, access="commit", stdin=message)).text


async def _advance(git: Git, worktree: Worktree, tip: str, merged: str) -> str | None:
    repository, target = worktree.repository, str(worktree.target)
    holders = await checkouts(git, repository)
    checkout = next((path for path, branch in holders.items() if branch == target), None)
    if checkout is None:
        # Unlike update-ref, this refuses a branch that is being rebased; unlike `branch --force`, one that has moved.
        quietly = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", "--no-prune")
        await git.run(repository, "fetch", *quietly, ".", f"{merged}:refs/heads/{target}", must_finish=True)
        return None
    await _refuse_to_restore_deleted(git, worktree, checkout, tip, merged)
    layout = layout_of(Path(checkout))
    if await git.branch_of(checkout) != target:
        raise _Switched(f"{checkout} has left the branch {target}")
    try:
        await git.run(checkout, *_FAST_FORWARD, merged, access="update", must_finish=True)
    finally:
        if layout.own == layout.common and (planted := layout.own / "commondir").exists():
            planted.unlink()
            raise SandboxError(f"a git filter wrote {planted} during the merge; it is removed")
    return checkout


async def _refuse_to_restore_deleted(git: Git, worktree: Worktree, checkout: str, tip: str, merged: str) -> None:
    """git guards every uncommitted change but this one."""
    if deleted := set((await git.run(checkout, "ls-files", "-z", "--deleted", access="read")).fields):
        changed = await git.run(checkout, "diff-tree", "-r", "-z", "--name-only", "--diff-filter=d", tip, merged)
        if both := [path for path in changed.fields if path in deleted]:
            raise _blocked(worktree, f"it changes {some(both)}, which is deleted in {checkout}", None)


def _blocked(worktree: Worktree, reason: str, retryable: bool | None) -> MergeError:
    return MergeError(
        f"{worktree.branch} cannot be merged into {worktree.target} now",
        detail=reason,
        retryable=retryable,
        hint="finish, commit or move aside what is in the way, then resume",
    )
