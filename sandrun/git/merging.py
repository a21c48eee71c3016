"""Merges a worktree's branch into its target. The result is prepared aside, so a checkout only sees a fast-forward.

A landing calls `leave_dropped_commits`, `merge_aside`, `bring_worktree_to` and `advance_target`, in that order. After a
conflict, `begin_merge` puts it into the worktree's files for an agent or the user to resolve.

The "fork point" is the last commit that the branch shares with its target. It is saved in the run's record, as git can
no longer tell it once the user has dropped or amended it, and such a commit must not come back with the merge.

`catch_up` brings a kept worktree up to date with its target, with its uncommitted work on top. Otherwise a fault that
has since been mended there would fail its checks for ever. If the two conflict, that is left to the landing.
"""

import asyncio
import os
import shlex
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sandrun.errors import CANNOT_BE_MERGED, GitError, MergeError
from sandrun.event_values import Worktree
from sandrun.git import submodules
from sandrun.git.calls import NOT_SPARSE, Git
from sandrun.git.committing import is_work, signs_commits
from sandrun.git.fast_forward import CheckoutBusy, fast_forward
from sandrun.git.layout import layout_of
from sandrun.git.locks import exclusively
from sandrun.git.status import uncommitted
from sandrun.git.steps import branch_locks, recorded_step, worktree_step
from sandrun.git.worktrees import checkout_of
from sandrun.process.loop import outlast_cancellation
from sandrun.text import some, to_bytes

_TRIES_WHILE_BUSY = 30
_PAUSE_SECONDS = 0.1
_MOST_COMMITS_NAMED = 20
_MOST_CONFLICTS_NAMED = 50


class Conflict(MergeError):
    """The branch conflicts with its target. Workflows and scripts see it as a MergeError."""

    recorded_as = MergeError
    is_for_the_agent = True

    def __init__(self, message: str, tip: str, tree: str, **facts: Any) -> None:
        """`tip` is the target's commit, and `tree` is the id of the merged files with their conflict markers."""
        super().__init__(message, retryable=False, **facts)
        self.tip = tip
        self.tree = tree


async def tip_of_target(git: Git, worktree: Worktree) -> str:
    tip = await git.tip_of(worktree.repository, str(worktree.target))
    if tip is None:
        raise MergeError(f"{worktree.branch} {CANNOT_BE_MERGED}, as the branch {worktree.target} is gone")
    return tip


async def save_fork_point(git: Git, worktree: Worktree) -> None:
    """Finds and saves the fork point of a new branch."""
    fork = await git.tip_of(worktree.repository, worktree.target or "")
    if fork and fork != worktree.base:
        fork = await git.merge_base(worktree.repository, fork, worktree.base)
    file = _fork_file(git, worktree)
    file.parent.mkdir(exist_ok=True)
    file.write_text(fork or "")


def move_fork_point(git: Git, worktree: Worktree, tip: str) -> None:
    """Saves the target's `tip` as the fork point, once the branch has taken it in."""
    _fork_file(git, worktree).write_text(tip)


def saved_fork_point(git: Git, worktree: Worktree) -> str | None:
    """Returns None if none was saved, and an empty text if the branch and its target share no commit."""
    file = _fork_file(git, worktree)
    if not file.exists():
        return None
    return file.read_text()


def _fork_file(git: Git, worktree: Worktree) -> Path:
    assert git.notes
    return git.notes / f"{Path(worktree.folder).name}.fork"


async def start_of_work(git: Git, worktree: Worktree, whole_branch: bool) -> str:
    """Returns the commit from which a worktree's changes count. What it took in from its target is none of them.

    That holds for a merge that is not committed yet too. With `whole_branch`, the commits that the branch had before
    the worktree was made count as well, as they do for a merge.
    """
    if not worktree.target:
        return worktree.base
    repository = worktree.repository
    heads = [f"refs/heads/{worktree.branch}"]
    if layout_of(worktree.folder).is_merging():
        heads.append(await git.commit_named(worktree.folder, "MERGE_HEAD") or heads[0])
    target = f"refs/heads/{worktree.target}"
    shared = (await git.run(repository, "merge-base", target, *heads, may_exit=(0, 1, 128))).text
    if not shared or shared == worktree.base:
        return worktree.base
    if not whole_branch and await git.contains(repository, worktree.base, shared):
        return worktree.base
    return shared


async def leave_dropped_commits(git: Git, worktree: Worktree, head: str, tip: str) -> str:
    """Rebases the branch's own commits onto the target, if that has lost the fork point. Returns the branch's tip."""
    repository = worktree.repository
    fork = saved_fork_point(git, worktree)
    if fork is None and not worktree.is_named:
        fork = worktree.base
    if not fork or tip == fork:
        return head
    # git exits with 1 if the target lacks the commit, and with 128 if the repository does too.
    answer = await git.run(repository, "merge-base", "--is-ancestor", fork, tip, may_exit=(0, 1, 128))
    target_has_dropped_it = answer.code == 1
    if not (target_has_dropped_it and await git.contains(repository, head, fork)):
        return head
    with worktree_step(git, worktree, rebase=True):
        await _rebase(git, worktree, fork, tip)
    move_fork_point(git, worktree, tip)
    return str(await git.tip_of(repository, worktree.branch))


async def _rebase(git: Git, worktree: Worktree, fork: str, tip: str) -> None:
    folder = worktree.folder
    target = str(worktree.target)
    options = ("--quiet", "--no-autostash", "--no-autosquash", "--no-update-refs")
    try:
        await git.run(folder, "rebase", *options, "--onto", tip, fork, access="commit", must_finish=True)
    except GitError as error:
        with suppress(GitError):  # The rebase may not have begun.
            await git.run(folder, "rebase", "--abort", access="commit", must_finish=True)
        command = shlex.join(["git", "-C", folder, "rebase", "--onto", target, fork])
        raise MergeError(
            f"{worktree.branch} rests on commits that {target} has dropped, and does not apply without them",
            detail="\n".join(line for line in str(error.info.detail).splitlines() if not line.startswith("hint:")),
            hint=f"rebase in the worktree, resolve and continue, then resume:\n{command}",
            retryable=False,
        ) from None


async def merge_aside(git: Git, worktree: Worktree, tip: str, head: str, signs: bool | None = None) -> str:
    """Returns a commit that holds the target's `tip` and the branch's `head`, with `tip` among its first parents.

    No tree or branch is touched. `signs` says whether to sign a merge commit; if it is None, git's config is asked.
    """
    folder = worktree.folder
    parents = await _parents_of_new_commits(git, worktree.repository, tip, head)
    if not parents:
        return tip
    if _can_fast_forward(parents, tip):
        return head
    options = ("--write-tree", "--name-only", "-z")
    answer = await git.run(folder, "merge-tree", *options, tip, head, access="commit", may_exit=(0, 1))
    if not answer.fields:
        raise GitError(f"git merge-tree failed in {folder}", detail=answer.reason)
    if answer.code:
        raise await _conflict(git, worktree, tip, head, answer.data)
    if signs is None:
        signs = await signs_commits(git, worktree.repository)
    signing = "-S" if signs else "--no-gpg-sign"
    arguments = ("-p", tip, "-p", head, signing, answer.fields[0])
    message = to_bytes(f"Merge branch '{worktree.branch}' into {worktree.target}\n")
    # This runs outside any sandbox, where the key is. It runs no hook and no filter.
    commit = await git.run(worktree.repository, "commit-tree", *arguments, stdin=message)
    return commit.text


async def _parents_of_new_commits(git: Git, repository: str, tip: str, head: str) -> list[list[str]]:
    """Goes back from `head` along first parents, and returns the parents of each commit that `tip` lacks."""
    listing = await git.run(repository, "rev-list", "--first-parent", "--parents", head, "--not", tip)
    return [line.split()[1:] for line in listing.text.splitlines()]


def _can_fast_forward(parents: list[list[str]], tip: str) -> bool:
    """Returns whether the new commits, given by their `parents`, start at `tip` and only the newest may be a merge.

    An earlier merge on the branch, which may have failed its check, must stay off the target's first parents.
    """
    starts_at_tip = parents[-1][:1] == [tip]
    has_earlier_merge = any(len(each) != 1 for each in parents[1:])
    return starts_at_tip and not has_earlier_merge


async def _conflict(git: Git, worktree: Worktree, tip: str, head: str, report: bytes) -> Conflict:
    """Reads the output of `git merge-tree`: the tree's id and the paths, an empty field, and then git's messages."""
    branch = worktree.branch
    target = str(worktree.target)
    listing, _, rest = os.fsdecode(report).partition("\0\0")
    tree, *paths = listing.split("\0")
    # Of the fields that follow, only the messages end with a newline.
    messages = [each.strip() for each in rest.split("\0") if each.endswith("\n") and "Auto-merging" not in each]
    lines = [each.replace(tip, target).replace(head, branch) for each in messages[:_MOST_CONFLICTS_NAMED]]
    landed = await landed_meanwhile(git, worktree, head, tip)
    if landed:
        lines.insert(0, landed)  # Where there is room for only one line of an error, its last is shown.
    command = shlex.join(["git", "-C", worktree.folder, "merge", "--no-ff", target])
    return Conflict(
        f"{branch} conflicts with {target} in {some(paths) or 'its layout'}; {target} is unchanged",
        tip,
        tree,
        detail="\n".join(lines),
        hint=f"merge in the worktree, resolve and commit, then resume:\n{command}",
    )


async def landed_meanwhile(git: Git, worktree: Worktree, head: str, tip: str) -> str | None:
    """Returns a text that lists the target's commits that the branch lacks, if there are any."""
    options = ("--no-merges", "--no-show-signature", f"--max-count={_MOST_COMMITS_NAMED}", "--format=  %h %s")
    listing = await git.run(worktree.repository, "log", *options, f"{head}..{tip}", "--", may_exit=(0, 128))
    if not listing.text:
        return None
    return f"{worktree.target} has meanwhile got:\n{listing.text}"


async def begin_merge(git: Git, worktree: Worktree, conflict: Conflict) -> None:
    """Leaves the conflict in the worktree's files, with its markers. No setting of the user's may resolve it unseen."""
    folder = worktree.folder
    options = ("--quiet", "--no-commit", "--no-ff", "--no-squash", "--no-autostash", "--no-overwrite-ignore")
    settings = ("rerere.enabled=false", "pull.twohead=ort", f"branch.{worktree.branch}.mergeOptions=")
    plain_git = replace(git, settings=(*settings, NOT_SPARSE))
    await submodules.move_for_merge(git, worktree, f"refs/heads/{worktree.branch}", conflict.tree)
    with worktree_step(git, worktree):
        await plain_git.run(folder, "merge", *options, conflict.tip, access="commit", may_exit=(0, 1), must_finish=True)
    move_fork_point(git, worktree, conflict.tip)
    await submodules.fill_submodules(git, Path(folder), Path(worktree.repository), conflict.tree)
    hint = f"resolve the conflict in the worktree and `git add` the files, then resume:\n{shlex.join(['cd', folder])}"
    conflict.info = replace(conflict.info, hint=hint)


async def bring_worktree_to(git: Git, worktree: Worktree, head: str, merged: str) -> None:
    """Moves the worktree from `head` to the commit `merged`, so that its checks see the merged files."""
    if merged != head:
        await submodules.move_for_merge(git, worktree, head, merged)
        # git would otherwise take the work's files outside a sparse checkout off the disk, where the checks need them.
        plain_git = replace(git, settings=(NOT_SPARSE,))
        moving = asyncio.ensure_future(fast_forward(plain_git, worktree.folder, worktree.branch, head, merged))
        await outlast_cancellation(moving)
    await submodules.fill_submodules(git, Path(worktree.folder), Path(worktree.repository))


async def refuse_changes_to(protected: Collection[Path], git: Git, worktree: Worktree, tip: str, merged: str) -> None:
    """Raises MergeError if the merge would change one of the files that define the run.

    Even where a sandbox cannot write such a file, it can make a commit that holds it, or a link above it.
    """
    repository = worktree.repository
    files = set()
    for file in protected:
        files.add(Path(os.path.normpath(file)))
        files.add(Path(os.path.realpath(file)))
    # A file system may ignore case.
    files_and_parents = {str(each).casefold() for file in files for each in (file, *file.parents)}
    folders = tuple(f"{file}/".casefold() for file in files)  # A Containerfile may copy a whole folder.
    changed = []
    for difference in await git.differences(repository, tip, merged):
        place = str(Path(repository, difference.path)).casefold()
        if place in files_and_parents or place.startswith(folders):
            changed.append(difference.path)
    if changed:
        command = shlex.join(["git", "-C", repository, "merge", worktree.branch])
        raise MergeError(
            f"{worktree.branch} changes {some(changed)}, and a run with a sandbox merges no change to its own files",
            hint=f"undo that in the worktree, or read it and merge it yourself; then resume:\n{command}",
            retryable=False,
        )


async def advance_target(
    git: Git, worktree: Worktree, tip: str, merged: str, warn: Callable[[str], None]
) -> tuple[bool, str | None]:
    """Moves the target from `tip` to `merged`, unless it has left `tip` meanwhile.

    Returns whether it did, and the checkout whose files changed with it.
    """
    repository = worktree.repository
    target = str(worktree.target)
    tries_left = _TRIES_WHILE_BUSY
    async with exclusively(repository, git.seconds):
        # The lock keeps other runs out, but not the user, who may commit or switch at any moment.
        while await git.tip_of(repository, target) == tip:
            tries_left -= 1
            try:
                advancing = asyncio.ensure_future(_advance(git, worktree, tip, merged, warn))
                return True, await outlast_cancellation(advancing)
            except GitError as error:
                if not tries_left:
                    raise _blocked(worktree, error) from None
                is_busy = isinstance(error, CheckoutBusy) or ".lock'" in str(error)
                if not is_busy and await git.tip_of(repository, target) == tip:
                    raise _blocked(worktree, error) from None
            await asyncio.sleep(_PAUSE_SECONDS)
    return False, None


async def _advance(git: Git, worktree: Worktree, tip: str, merged: str, warn: Callable[[str], None]) -> str | None:
    """Moves the target, and the files of the tree that has it checked out. Returns that tree, if there is one."""
    repository = worktree.repository
    target = str(worktree.target)
    checkout = await checkout_of(git, repository, target)
    if checkout is None:
        # A fetch refuses a branch that is being rebased, unlike update-ref, and one that has moved, unlike `branch -f`.
        with recorded_step(git, repository, branch_locks(layout_of(repository), target)):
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
        f"{worktree.branch} {CANNOT_BE_MERGED} into {worktree.target} now",
        detail=cause.info.detail or cause.info.message,
        retryable=cause.info.retryable,
        hint=cause.info.hint or "finish, commit or move aside what is in the way, then resume",
    )


async def catch_up(git: Git, worktree: Worktree, start: str, merges: bool) -> Worktree:
    """Brings a kept worktree up to `start`, where a new one would begin. Returns the worktree with its present base.

    A branch without commits of its own is moved to `start`. Any other has `start` merged in, if the worktree `merges`.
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
    """Returns whether the target, now at `start`, has new commits and still has the fork point.

    A target that has dropped commits is left to the landing, which keeps those from coming back.
    """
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
