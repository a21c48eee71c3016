"""Merges a worktree's branch: the result is prepared aside, so a checkout only ever sees a fast-forward."""

import asyncio
import os
import shlex
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from sandrun.errors import GitError, MergeError
from sandrun.events import Worktree
from sandrun.git import submodules
from sandrun.git.calls import Git
from sandrun.git.fast_forward import CheckoutBusy, fast_forward
from sandrun.git.layout import layout_of
from sandrun.git.locks import exclusively
from sandrun.git.rewritten_target import note_merge
from sandrun.git.signing import signs_commits
from sandrun.git.step_notes import branch_locks, noted, noted_in_worktree
from sandrun.git.worktrees import checkout_of
from sandrun.process.shield import outlast_cancellation
from sandrun.text import some, to_bytes

_TRIES, _PAUSE_SECONDS = 30, 0.1
_COMMITS_NAMED, _CONFLICTS_NAMED = 20, 50


class Conflict(MergeError):
    """To workflows and scripts it is a MergeError."""

    is_for_the_agent = True

    def __init__(self, message: str, tip: str, tree: str, **facts: Any) -> None:
        """`tip` is the target's, and `tree` has the merged files with their markers."""
        super().__init__(message, retryable=False, **facts)
        self.info = replace(self.info, type=MergeError.__name__)
        self.tip, self.tree = tip, tree


async def tip_of_target(git: Git, worktree: Worktree) -> str:
    tip = await git.tip_of(worktree.repository, str(worktree.target))
    if tip is None:
        raise MergeError(f"{worktree.branch} cannot be merged, as the branch {worktree.target} is gone")
    return tip


async def merge_aside(git: Git, worktree: Worktree, tip: str, head: str, signs: bool | None = None) -> str:
    """Returns a commit that holds both, with `tip` among its first parents. No tree or branch is touched.

    A caller for whom others wait has asked beforehand whether git `signs` commits.
    """
    folder, branch, target = worktree.folder, worktree.branch, str(worktree.target)
    own_line = await _first_parents_since(git, worktree.repository, tip, head)
    if not own_line:
        return tip
    if _goes_straight_on(own_line, tip):
        return head
    options = ("--write-tree", "--name-only", "-z")
    answer = await git.run(folder, "merge-tree", *options, tip, head, access="commit", may_exit=(0, 1))
    if not answer.fields:
        raise GitError(f"git merge-tree failed in {folder}", detail=answer.reason)
    if answer.code:
        raise await _conflict(git, worktree, tip, head, answer.data)
    if signs is None:
        signs = await signs_commits(git, worktree.repository)
    arguments = ["-p", tip, "-p", head, "-S" if signs else "--no-gpg-sign", answer.fields[0]]
    message = to_bytes(f"Merge branch '{branch}' into {target}\n")
    # Outside any sandbox, where the key is: this runs no hook and no filter.
    return (await git.run(worktree.repository, "commit-tree", *arguments, stdin=message)).text


async def _first_parents_since(git: Git, repository: str, tip: str, head: str) -> list[list[str]]:
    """The parents of each commit from `head` back, along first parents, that `tip` lacks."""
    listing = await git.run(repository, "rev-list", "--first-parent", "--parents", head, "--not", tip)
    return [line.split()[1:] for line in listing.text.splitlines()]


def _goes_straight_on(own_line: list[list[str]], tip: str) -> bool:
    """An earlier merge on the branch, which may have failed its check, must stay off the target's first parents."""
    starts_at_tip = own_line[-1][:1] == [tip]
    return starts_at_tip and all(len(parents) == 1 for parents in own_line[1:])


async def _conflict(git: Git, worktree: Worktree, tip: str, head: str, report: bytes) -> Conflict:
    """`report` is merge-tree's: the tree and the paths, and after an empty field what it has to say of them."""
    branch, target = worktree.branch, str(worktree.target)
    listing, _, messages = os.fsdecode(report).partition("\0\0")
    tree, *paths = listing.split("\0")
    # A message ends its line, which the name of its kind does not.
    kinds = [each.strip() for each in messages.split("\0") if each.endswith("\n") and "Auto-merging" not in each]
    lines = [each.replace(tip, target).replace(head, branch) for each in kinds[:_CONFLICTS_NAMED]]
    if landed := await landed_meanwhile(git, worktree, head, tip):
        lines.insert(0, landed)  # Where there is room for one line of an error, its last is shown.
    command = shlex.join(["git", "-C", worktree.folder, "merge", "--no-ff", target])
    return Conflict(
        f"{branch} conflicts with {target} in {some(paths) or 'its layout'}; {target} is unchanged",
        tip,
        tree,
        detail="\n".join(lines),
        hint=f"merge in the worktree, resolve and commit, then resume:\n{command}",
    )


async def landed_meanwhile(git: Git, worktree: Worktree, head: str, tip: str) -> str | None:
    options = ("--no-merges", "--no-show-signature", f"--max-count={_COMMITS_NAMED}", "--format=  %h %s")
    listing = await git.run(worktree.repository, "log", *options, f"{head}..{tip}", "--", may_exit=(0, 128))
    return f"{worktree.target} has meanwhile got:\n{listing.text}" if listing.text else None


async def bring_worktree_to(git: Git, worktree: Worktree, head: str, merged: str) -> None:
    """So that its checks see the merged files."""
    if merged != head:
        await submodules.move_for_merge(git, worktree, head, merged)
        await outlast_cancellation(
            asyncio.ensure_future(fast_forward(git, worktree.folder, worktree.branch, head, merged))
        )
    await submodules.fill_submodules(git, Path(worktree.folder), Path(worktree.repository))


async def begin_merge(git: Git, worktree: Worktree, conflict: Conflict) -> None:
    """Leaves the conflict in the worktree's files, with its markers. No setting of the user's may resolve it unseen."""
    folder = worktree.folder
    plainly = ("--quiet", "--no-commit", "--no-ff", "--no-squash", "--no-autostash", "--no-overwrite-ignore")
    settings = ("rerere.enabled=false", "pull.twohead=ort", f"branch.{worktree.branch}.mergeOptions=")
    await submodules.move_for_merge(git, worktree, f"refs/heads/{worktree.branch}", conflict.tree)
    with noted_in_worktree(git, worktree):
        merge = replace(git, settings=settings).run
        await merge(folder, "merge", *plainly, conflict.tip, access="commit", may_exit=(0, 1), must_finish=True)
    note_merge(git, worktree, conflict.tip)
    await submodules.fill_submodules(git, Path(folder), Path(worktree.repository), conflict.tree)
    hint = f"resolve the conflict in the worktree and `git add` the files, then resume:\n{shlex.join(['cd', folder])}"
    conflict.info = replace(conflict.info, hint=hint)


async def advance_target(
    git: Git, worktree: Worktree, tip: str, merged: str, warn: Callable[[str], None]
) -> tuple[bool, str | None]:
    """Returns whether it did, which it does not if the target has left `tip`; and the checkout whose files changed."""
    repository, target = worktree.repository, str(worktree.target)
    async with exclusively(repository, git.seconds):
        # The lock keeps other runs out, but not the user, who may commit or switch at any moment.
        for tries_left in reversed(range(_TRIES)):
            if await git.tip_of(repository, target) != tip:
                return False, None
            try:
                advancing = asyncio.ensure_future(_advance(git, worktree, tip, merged, warn))
                return True, await outlast_cancellation(advancing)
            except GitError as error:
                is_busy = isinstance(error, CheckoutBusy) or ".lock'" in str(error)
                if not (tries_left and (is_busy or await git.tip_of(repository, target) != tip)):
                    raise _blocked(worktree, error) from None
            await asyncio.sleep(_PAUSE_SECONDS)
    raise AssertionError


async def refuse_changes_to(obeyed: Collection[Path], git: Git, worktree: Worktree, tip: str, merged: str) -> None:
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
    if not await git.contains(repository, f"refs/heads/{target}", merged):
        raise CheckoutBusy(f"{checkout} has left the branch {target}")
    for warning in await submodules.follow_merge(git, Path(checkout), Path(repository), tip, merged):
        warn(warning)
    return checkout


def _blocked(worktree: Worktree, cause: GitError) -> MergeError:
    return MergeError(
        f"{worktree.branch} cannot be merged into {worktree.target} now",
        detail=cause.info.detail or cause.info.message,
        retryable=cause.info.retryable,
        hint=cause.info.hint or "finish, commit or move aside what is in the way, then resume",
    )
