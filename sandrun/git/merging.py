"""Merges a worktree's branch: the result is prepared aside, so a checkout only ever sees a fast-forward."""

import asyncio
import os
import shlex
from collections.abc import Callable, Collection
from pathlib import Path

from sandrun.errors import GitError, MergeError
from sandrun.events import Worktree
from sandrun.git.calls import Git
from sandrun.git.fast_forward import CheckoutBusy, fast_forward
from sandrun.git.layout import layout_of
from sandrun.git.locks import exclusively
from sandrun.git.signing import signs_commits
from sandrun.git.step_notes import branch_locks, noted
from sandrun.git.submodules import follow_merge
from sandrun.git.worktrees import checkout_of
from sandrun.process.shield import outlast_cancellation
from sandrun.text import some, to_bytes

_TURNS, _PAUSE_SECONDS = 30, 0.1


async def merge(
    git: Git, worktree: Worktree, head: str, obeyed: Collection[Path], warn: Callable[[str], None]
) -> str | None:
    """Returns the checkout whose files changed, if the target branch is checked out.

    `obeyed` are the files that the merge may not change, as the next attempt would act on them outside any sandbox.
    """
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
            if obeyed:
                await _refuse_changes_to(obeyed, git, worktree, tip, merged)
            try:
                return await outlast_cancellation(asyncio.ensure_future(_advance(git, worktree, tip, merged, warn)))
            except GitError as error:
                is_busy = isinstance(error, CheckoutBusy) or ".lock'" in str(error)
                if not (turns_left and (is_busy or await git.tip_of(repository, target) != tip)):
                    raise _blocked(worktree, error) from None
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
    parents = ["-p", tip, "-p", head, *(["-S"] if await signs_commits(git, worktree.repository) else [])]
    message = to_bytes(f"Merge branch '{branch}' into {target}\n")
    # Outside any sandbox, where the key is: this runs no hook and no filter.
    return (await git.run(worktree.repository, "commit-tree", *parents, tree, stdin=message)).text


async def _refuse_changes_to(obeyed: Collection[Path], git: Git, worktree: Worktree, tip: str, merged: str) -> None:
    """Even where a sandbox cannot write such a file, it can make a commit that holds it, or a link above it."""
    repository = worktree.repository
    files = {Path(name(file)) for file in obeyed for name in (os.path.normpath, os.path.realpath)}
    # A file system may ignore case.
    guarded = {str(each).casefold() for file in files for each in (file, *file.parents)}
    inside = tuple(f"{file}/".casefold() for file in files)  # A Containerfile may copy a whole folder.
    paths = (each.path for each in await git.differences(repository, tip, merged))
    places = {path: str(Path(repository, path)).casefold() for path in paths}
    if changed := [path for path, place in places.items() if place in guarded or place.startswith(inside)]:
        command = shlex.join(["git", "-C", repository, "merge", worktree.branch])
        raise MergeError(
            f"{worktree.branch} changes {some(changed)}, and a run with a sandbox merges no change to its own files",
            hint=f"undo that in the worktree, or read it and merge it yourself; then resume:\n{command}",
            retryable=False,
        )


async def _advance(git: Git, worktree: Worktree, tip: str, merged: str, warn: Callable[[str], None]) -> str | None:
    repository, target = worktree.repository, str(worktree.target)
    if (checkout := await checkout_of(git, repository, target)) is None:
        # Unlike update-ref, this refuses a branch that is being rebased; unlike `branch --force`, one that has moved.
        with noted(git, repository, branch_locks(layout_of(repository), target)):
            await git.fetch_locally(repository, ".", f"{merged}:refs/heads/{target}")
        return None
    await fast_forward(git, checkout, target, tip, merged)
    # `git switch -c` takes no lock, so a new branch may have got the commits in the target's place.
    if not await git.contains(repository, await git.tip_of(repository, target) or tip, merged):
        raise CheckoutBusy(f"{checkout} has left the branch {target}")
    for warning in await follow_merge(git, Path(checkout), Path(repository), tip, merged):
        warn(warning)
    return checkout


def _blocked(worktree: Worktree, cause: GitError) -> MergeError:
    return MergeError(
        f"{worktree.branch} cannot be merged into {worktree.target} now",
        detail=cause.info.detail or cause.info.message,
        retryable=cause.info.retryable,
        hint=cause.info.hint or "finish, commit or move aside what is in the way, then resume",
    )
