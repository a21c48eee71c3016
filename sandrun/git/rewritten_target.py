"""A commit that the user drops from the target branch, or amends, must not come back with a worktree's merge."""

import shlex
from contextlib import suppress
from pathlib import Path

from sandrun.errors import GitError, MergeError
from sandrun.events import Worktree
from sandrun.git.calls import Git
from sandrun.git.step_notes import noted_in_worktree


def _fork_file(git: Git, worktree: Worktree) -> Path:
    assert git.notes
    return git.notes / f"{Path(worktree.folder).name}.fork"


def noted_fork(git: Git, worktree: Worktree) -> str | None:
    """Empty if the two share no commit, and None if nothing was noted."""
    file = _fork_file(git, worktree)
    return file.read_text() if file.exists() else None


async def note_fork(git: Git, worktree: Worktree) -> None:
    """Notes the last commit that a new branch shares with its target. Once that is rewritten, git cannot tell."""
    fork = await git.tip_of(worktree.repository, worktree.target or "")
    if fork and fork != worktree.base:
        fork = (await git.run(worktree.repository, "merge-base", fork, worktree.base, may_exit=(0, 1))).text
    file = _fork_file(git, worktree)
    file.parent.mkdir(exist_ok=True)
    file.write_text(fork or "")


def note_merge(git: Git, worktree: Worktree, tip: str) -> None:
    """The target was merged into the branch, so that is the last commit that they share now."""
    _fork_file(git, worktree).write_text(tip)


async def leave_dropped_commits(git: Git, worktree: Worktree, head: str, tip: str) -> str:
    """Moves the branch's own commits onto the target, if that has lost some that they rest on. Returns the new tip."""
    repository, folder, target = worktree.repository, worktree.folder, str(worktree.target)
    fork = noted_fork(git, worktree)
    if fork is None and not worktree.is_named:
        fork = worktree.base
    if not fork or tip == fork:
        return head
    # git exits with 1 if the target lacks it, and with 128 if the repository does too.
    lacks_fork = await git.run(repository, "merge-base", "--is-ancestor", fork, tip, may_exit=(0, 1, 128))
    if lacks_fork.code != 1 or not await git.contains(repository, head, fork):
        return head
    plainly = ("--quiet", "--no-autostash", "--no-autosquash", "--no-update-refs")
    with noted_in_worktree(git, worktree, rebase=True):
        try:
            await git.run(folder, "rebase", *plainly, "--onto", tip, fork, access="commit", must_finish=True)
        except GitError as error:
            with suppress(GitError):  # It may not have begun.
                await git.run(folder, "rebase", "--abort", access="commit", must_finish=True)
            command = shlex.join(["git", "-C", folder, "rebase", "--onto", target, fork])
            raise MergeError(
                f"{worktree.branch} rests on commits that {target} has dropped, and does not apply without them",
                detail="\n".join(each for each in str(error.info.detail).splitlines() if not each.startswith("hint:")),
                hint=f"rebase in the worktree, resolve and continue, then resume:\n{command}",
                retryable=False,
            ) from None
    note_merge(git, worktree, tip)
    return str(await git.tip_of(repository, worktree.branch))
