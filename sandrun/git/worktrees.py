"""A worktree's life: made or entered again, and removed once its branch holds the work."""

import asyncio
import os
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from sandrun.errors import GitError
from sandrun.events import Worktree
from sandrun.git.calls import Git
from sandrun.git.committing import is_work, uncommitted
from sandrun.git.copies import copy_missing
from sandrun.git.layout import follow_pointer, layout_of
from sandrun.git.leftovers import keep_leftovers
from sandrun.git.locks import exclusively
from sandrun.git.python_environments import support_folder
from sandrun.git.step_notes import branch_locks, noted, remove_stale_locks
from sandrun.git.submodules import edits_in_submodules, fill_submodules, filled_submodules, hand_back_commits
from sandrun.text import some


def _filling_mark(worktree: Worktree) -> Path:
    """It exists until all the files are there. Until then no node has run, so the folder holds nobody's work."""
    return Path(f"{worktree.folder}.filling")


def _has_files(worktree: Worktree) -> bool:
    """git writes the index last."""
    return os.path.lexists(layout_of(worktree.folder).own / "index")


def is_intact(worktree: Worktree) -> bool:
    """Whether its folder is there and its repository knows it. After a fresh clone, only the first may hold."""
    try:
        is_known = layout_of(worktree.folder).common == layout_of(worktree.repository).common
    except OSError:
        return False
    return is_known and not _filling_mark(worktree).exists()


async def enter(git: Git, worktree: Worktree, upstream: str | None) -> list[str]:
    """Makes it, unless an earlier attempt has. A new branch tracks `upstream`. Returns warnings."""
    warnings = []
    if not (is_intact(worktree) and _has_files(worktree)):
        folder, checkout = Path(worktree.folder), Path(worktree.repository)
        _filling_mark(worktree).touch()
        await _add(git, worktree, upstream)
        # git-crypt looks for its keys in each tree's own git folder.
        if (keys := layout_of(checkout).own / "git-crypt").is_dir():
            shutil.copytree(keys, layout_of(folder).own / "git-crypt")
        await git.run(folder, "read-tree", "-u", "--reset", "HEAD", access="commit")
        warnings = await fill_submodules(git, folder, checkout)
        _filling_mark(worktree).unlink()
    else:
        remove_stale_locks(worktree)
    if worktree.copies:
        await asyncio.to_thread(copy_missing, worktree)
    return warnings


def set_aside(worktree: Worktree) -> Path | None:
    """Moves a folder that is no worktree any more out of the way. Returns where its files now are."""
    folder = Path(worktree.folder)
    if is_intact(worktree) or _filling_mark(worktree).exists() or all(each.name == ".git" for each in folder.glob("*")):
        return None
    return folder.rename(f"{folder}.orphaned-{time.time_ns()}")


async def _add(git: Git, worktree: Worktree, upstream: str | None) -> None:
    repository, folder, branch = worktree.repository, worktree.folder, worktree.branch
    shutil.rmtree(folder, ignore_errors=True)
    async with exclusively(repository, git.seconds):
        await _unregister(git, worktree)
        if holder := await checkout_of(git, repository, branch):
            fix = "name another branch, or resume the run that works there, or free it with `git worktree remove`"
            raise GitError(f"the branch {branch} is checked out in {holder}; {fix}")
        new = ("--track" if upstream else "--no-track", "-b", branch, "--", folder, upstream or worktree.base)
        what = ("--", folder, branch) if await git.tip_of(repository, branch) else new
        layout = layout_of(repository)
        with noted(git, repository, branch_locks(layout, branch) + [layout.common / "config.lock"] * bool(upstream)):
            # The files come later, outside the lock, so that many worktrees fill at once.
            await git.run(repository, "worktree", "add", "--quiet", "--no-checkout", *what, must_finish=True)


async def _checkouts(git: Git, repository: str) -> dict[str, str | None]:
    """Every tree of the repository, with the ref that it has checked out."""
    entries = (await git.run(repository, "worktree", "list", "--porcelain")).text.split("\n\n")
    trees = (dict(line.partition(" ")[::2] for line in entry.split("\n")) for entry in entries)
    checkouts = {tree["worktree"]: tree.get("branch") for tree in trees}
    # git names a main checkout after its git folder, which `--separate-git-dir` or a superproject has put elsewhere.
    layout = layout_of(repository)
    if layout.own == layout.common:
        checkouts = {repository: checkouts.pop(next(iter(checkouts))), **checkouts}
    return checkouts


async def checkout_of(git: Git, repository: str, branch: str) -> str | None:
    """The tree in which `branch` is checked out."""
    trees = await _checkouts(git, repository)
    return next((path for path, ref in trees.items() if ref == f"refs/heads/{branch}"), None)


async def remote_branch(git: Git, repository: str, branch: str) -> str | None:
    """The remote-tracking branch that `git switch` would continue, or else origin's."""
    found = (await git.run(repository, "for-each-ref", "--format=%(refname)", f"refs/remotes/*/{branch}")).text.split()
    if len(found) < 2:
        return next(iter(found), None)
    remote = (await git.config(repository, "checkout.defaultRemote")).text or "origin"
    if (preferred := f"refs/remotes/{remote}/{branch}") not in found:
        fix = f"choose one with `git branch {branch} REMOTE/{branch}`"
        raise GitError(f"several remotes have the branch {branch}; {fix}", retryable=False)
    return preferred


async def why_keep(git: Git, worktree: Worktree, by_products: Collection[str] = ()) -> str | None:
    """What keeps it a worktree. Untracked files that git ignores do not: `remove` saves those."""
    if _filling_mark(worktree).exists():
        return None
    if not is_intact(worktree):
        return "its repository no longer knows it"
    if (now_on := await git.branch_of(worktree.folder)) != worktree.branch:
        return f"it is on {now_on or 'a detached HEAD'}"
    if not _has_files(worktree):
        return None
    submodules = [path async for path in filled_submodules(git, worktree)]
    changes = await uncommitted(git, worktree.folder)
    own = [path for state, path in changes if is_work(worktree, state, path, by_products) and path not in submodules]
    if paths := own or await edits_in_submodules(git, worktree):
        return f"it has uncommitted changes to {some(paths)}"
    for change in await git.differences(worktree.repository, worktree.base, f"refs/heads/{worktree.branch}"):
        is_repository = change.is_submodule and os.path.lexists(Path(worktree.folder, change.path, ".git"))
        if is_repository and change.path not in submodules:
            return f"{change.path} is a repository of its own, whose commits are only there"
    return None


async def remove(git: Git, worktree: Worktree, kept: Path) -> list[str]:
    """Returns the files that it moved to `kept` first. Only this worktree: `git worktree prune` would take others."""
    saved = []
    if is_intact(worktree) and _has_files(worktree):
        await hand_back_commits(git, worktree)
        saved = await keep_leftovers(git, worktree, kept)
    # Renamed first, or a resume could take a half-removed folder for the nodes' deletions.
    doomed = Path(f"{worktree.folder}.removed")
    await asyncio.to_thread(shutil.rmtree, doomed, ignore_errors=True)
    with suppress(FileNotFoundError):
        Path(worktree.folder).rename(doomed)
    async with exclusively(worktree.repository, git.seconds):
        await _unregister(git, worktree)
    _filling_mark(worktree).unlink(missing_ok=True)
    for folder in (doomed, support_folder(worktree.folder)):
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
    return saved


async def _unregister(git: Git, worktree: Worktree) -> None:
    """Its folder is gone already."""
    folder, repository = worktree.folder, worktree.repository
    if _filling_mark(worktree).exists():
        # git cannot list or remove an entry that it left half made.
        for pointer in layout_of(repository).common.glob("worktrees/*/gitdir"):
            if follow_pointer(pointer).resolve() == Path(folder, ".git"):
                shutil.rmtree(pointer.parent)
    elif folder in await _checkouts(git, repository):
        await git.run(repository, "worktree", "remove", "--force", "--force", "--", folder, must_finish=True)


async def delete_branch(git: Git, worktree: Worktree, tip: str) -> None:
    """For a branch that sandrun named, once it is merged. Somebody who has checked it out since keeps it."""
    repository = worktree.repository
    async with exclusively(repository, git.seconds):
        if not await checkout_of(git, repository, worktree.branch):
            with noted(git, repository, branch_locks(layout_of(repository), worktree.branch)):
                await git.run(repository, "update-ref", "-d", f"refs/heads/{worktree.branch}", tip, must_finish=True)
