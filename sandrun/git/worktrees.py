"""Makes a worktree or enters it again, and removes it once its branch holds the work.

A worktree may have "leftovers": files that are not on its branch, such as those that git ignores. All but caches and
unedited copies are moved aside before it is removed.
"""

import asyncio
import os
import shutil
import stat
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from sandrun.errors import GitError
from sandrun.event_values import Worktree
from sandrun.git.calls import SUBMODULE_MODE, Git
from sandrun.git.committing import is_work
from sandrun.git.copies import copy_missing, is_unedited_copy
from sandrun.git.layout import follow_pointer, layout_of
from sandrun.git.locks import exclusively
from sandrun.git.python_environments import support_folder
from sandrun.git.status import is_cache, uncommitted
from sandrun.git.steps import branch_locks, recorded_step, remove_stale_locks
from sandrun.git.submodules import edits_in_submodules, fill_submodules, filled_submodules, hand_back_commits
from sandrun.text import some

_VENV_PARTS = ("bin", "include", "lib", "lib64", "share", "pyvenv.cfg", ".gitignore")


def is_intact(worktree: Worktree) -> bool:
    """Returns whether a worktree's folder is there, is known to its repository, and is not still being filled."""
    try:
        is_known = layout_of(worktree.folder).common == layout_of(worktree.repository).common
    except OSError:
        return False
    return is_known and not _filling_marker(worktree).exists()


def _filling_marker(worktree: Worktree) -> Path:
    """Returns the file that exists until the checkout is whole. No node runs before then, so there is no work yet."""
    return Path(f"{worktree.folder}.filling")


def _has_files(worktree: Worktree) -> bool:
    """Returns whether the files were checked out. The index shows that, as git writes it after them."""
    return os.path.lexists(layout_of(worktree.folder).own / "index")


async def checkout_of(git: Git, repository: str, branch: str) -> str | None:
    """Returns the tree in which `branch` is checked out."""
    trees = await _refs_by_tree(git, repository)
    for tree, ref in trees.items():
        if ref == f"refs/heads/{branch}":
            return tree
    return None


async def _refs_by_tree(git: Git, repository: str) -> dict[str, str | None]:
    """Returns every tree of the repository with the ref that it has checked out, the main checkout first."""
    listing = await git.run(repository, "worktree", "list", "--porcelain")
    refs = {}
    for paragraph in listing.text.split("\n\n"):
        attributes = {}
        for line in paragraph.split("\n"):
            name, _, value = line.partition(" ")
            attributes[name] = value
        refs[attributes["worktree"]] = attributes.get("branch")
    # git names a main checkout after its git folder, which `--separate-git-dir` or a superproject has put elsewhere.
    layout = layout_of(repository)
    if layout.own == layout.common:
        main_ref = refs.pop(next(iter(refs)))
        return {repository: main_ref, **refs}
    return refs


async def remote_branch(git: Git, repository: str, branch: str) -> str | None:
    """Returns the remote-tracking branch that `git switch` would continue, or else origin's."""
    refs = list(await git.remote_tips(repository, branch))
    if not refs:
        return None
    if len(refs) == 1:
        return refs[0]
    default_remote = await git.config(repository, "checkout.defaultRemote")
    preferred = f"refs/remotes/{default_remote.text or 'origin'}/{branch}"
    if preferred not in refs:
        fix = f"choose one with `git branch {branch} REMOTE/{branch}`"
        raise GitError(f"several remotes have the branch {branch}; {fix}", retryable=False)
    return preferred


def set_aside(worktree: Worktree) -> Path | None:
    """Moves a folder that is no worktree any more out of the way. Returns where its files now are."""
    folder = Path(worktree.folder)
    if is_intact(worktree) or _filling_marker(worktree).exists():
        return None
    if all(entry.name == ".git" for entry in folder.glob("*")):
        return None
    return folder.rename(f"{folder}.orphaned-{time.time_ns()}")


async def enter(git: Git, worktree: Worktree, upstream: str | None) -> list[str]:
    """Makes the worktree, unless an earlier attempt has. A new branch tracks `upstream`. Returns warnings."""
    warnings = []
    if is_intact(worktree) and _has_files(worktree):
        remove_stale_locks(worktree)
    else:
        _filling_marker(worktree).touch()
        await _register(git, worktree, upstream)
        warnings = await _fill(git, worktree)
        _filling_marker(worktree).unlink()
    if worktree.copies:
        await asyncio.to_thread(copy_missing, worktree)
    return warnings


async def _register(git: Git, worktree: Worktree, upstream: str | None) -> None:
    """Adds an empty worktree. Its files come later, outside the lock, so that many worktrees fill at once."""
    repository = worktree.repository
    folder = worktree.folder
    branch = worktree.branch
    shutil.rmtree(folder, ignore_errors=True)
    async with exclusively(repository, git.seconds):
        await _unregister(git, worktree)
        holder = await checkout_of(git, repository, branch)
        if holder:
            fix = "name another branch, or resume the run that works there, or free it with `git worktree remove`"
            raise GitError(f"the branch {branch} is checked out in {holder}; {fix}")
        if await git.tip_of(repository, branch):
            arguments = ["--", folder, branch]
        elif upstream:
            arguments = ["--track", "-b", branch, "--", folder, upstream]
        else:
            arguments = ["--no-track", "-b", branch, "--", folder, worktree.base]
        layout = layout_of(repository)
        locks = branch_locks(layout, branch)
        if upstream:
            locks.append(layout.common / "config.lock")
        with recorded_step(git, repository, locks):
            await git.run(repository, "worktree", "add", "--quiet", "--no-checkout", *arguments, must_finish=True)


async def _fill(git: Git, worktree: Worktree) -> list[str]:
    """Checks out the files and submodules. Returns warnings."""
    folder = Path(worktree.folder)
    checkout = Path(worktree.repository)
    # git-crypt looks for its keys in each tree's own git folder.
    keys = layout_of(checkout).own / "git-crypt"
    if keys.is_dir():
        shutil.copytree(keys, layout_of(folder).own / "git-crypt")
    await git.run(folder, "read-tree", "-u", "--reset", "HEAD", access="commit")
    return await fill_submodules(git, folder, checkout)


async def why_keep(git: Git, worktree: Worktree, by_products: Collection[str] = ()) -> str | None:
    """Returns why the worktree must not be removed. Files that git ignores are no reason, as `remove` saves them."""
    if _filling_marker(worktree).exists():
        return None
    if not is_intact(worktree):
        return "its repository no longer knows it"
    current = await git.branch_of(worktree.folder)
    if current != worktree.branch:
        return f"it is on {current or 'a detached HEAD'}"
    if not _has_files(worktree):
        return None
    submodules = [path async for path in filled_submodules(git, worktree)]
    changes = await uncommitted(git, worktree.folder)
    work = [path for state, path in changes if is_work(worktree, state, path, by_products) and path not in submodules]
    if not work:
        work = await edits_in_submodules(git, worktree)
    if work:
        return f"it has uncommitted changes to {some(work)}"
    for change in await git.differences(worktree.repository, worktree.base, f"refs/heads/{worktree.branch}"):
        is_repository = change.is_submodule and os.path.lexists(Path(worktree.folder, change.path, ".git"))
        if is_repository and change.path not in submodules:
            return f"{change.path} is a repository of its own, whose commits are only there"
    return None


async def remove(git: Git, worktree: Worktree, kept: Path) -> list[str]:
    """Moves the worktree's leftovers to the folder `kept`, and removes it. Returns the leftovers' paths."""
    leftovers = []
    if is_intact(worktree) and _has_files(worktree):
        await hand_back_commits(git, worktree)
        untracked = await _untracked(git, Path(worktree.folder), submodule="")
        if untracked:
            leftovers = await asyncio.to_thread(move_leftovers, worktree, untracked, kept)
    # It is renamed first, or a resume could take a half-removed folder for the nodes' deletions.
    trash = Path(f"{worktree.folder}.removed")
    await asyncio.to_thread(shutil.rmtree, trash, ignore_errors=True)
    with suppress(FileNotFoundError):
        Path(worktree.folder).rename(trash)
    async with exclusively(worktree.repository, git.seconds):
        await _unregister(git, worktree)
    _filling_marker(worktree).unlink(missing_ok=True)
    for folder in (trash, support_folder(worktree.folder)):
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
    return leftovers


async def _unregister(git: Git, worktree: Worktree) -> None:
    """Makes git forget this one worktree, whose folder is gone already. `git worktree prune` would take others too."""
    folder = worktree.folder
    repository = worktree.repository
    if _filling_marker(worktree).exists():
        # git cannot list or remove an entry that it left half made.
        for pointer in layout_of(repository).common.glob("worktrees/*/gitdir"):
            if follow_pointer(pointer).resolve() == Path(folder, ".git"):
                shutil.rmtree(pointer.parent)
    elif folder in await _refs_by_tree(git, repository):
        await git.run(repository, "worktree", "remove", "--force", "--force", "--", folder, must_finish=True)


async def delete_branch(git: Git, worktree: Worktree, tip: str) -> None:
    """Deletes a branch that sandrun named, once it is merged. Somebody who has checked it out since keeps it."""
    repository = worktree.repository
    async with exclusively(repository, git.seconds):
        if not await checkout_of(git, repository, worktree.branch):
            with recorded_step(git, repository, branch_locks(layout_of(repository), worktree.branch)):
                await git.run(repository, "update-ref", "-d", f"refs/heads/{worktree.branch}", tip, must_finish=True)


async def _untracked(git: Git, top: Path, submodule: str) -> list[str]:
    """Returns the untracked files and whole folders, ignored or not, as paths from `top`.

    git lists none in a submodule, not even in one that is left empty, so this goes into each.
    """
    others = await git.run(top / submodule, "ls-files", "-z", "--others", "--directory", access="read")
    paths = [os.path.join(submodule, path.rstrip("/")) for path in others.fields]
    tracked = await git.run(top / submodule, "ls-files", "-z", "--stage", access="read")
    for entry in tracked.fields:
        if not entry.startswith(SUBMODULE_MODE):
            continue
        inner = os.path.join(submodule, entry.partition("\t")[2])
        if (top / inner / ".git").exists():
            paths += await _untracked(git, top, inner)
        else:
            paths.append(inner)
    return paths


def move_leftovers(worktree: Worktree, untracked: list[str], kept: Path) -> list[str]:
    """Moves the `untracked` files that are worth keeping to the folder `kept`, and returns their paths."""
    paths = []
    for path in untracked:
        paths += _worth_keeping(worktree, path)
    if not paths:
        return []
    # What an earlier attempt or round left stays as it is.
    if kept.exists():
        number = 2
        while os.path.lexists(kept / f"again-{number}"):
            number += 1
        kept = kept / f"again-{number}"
    for path in paths:
        (kept / path).parent.mkdir(parents=True, exist_ok=True)
        Path(worktree.folder, path).rename(kept / path)
    return paths


def _worth_keeping(worktree: Worktree, path: str) -> list[str]:
    """Returns what is at or under an untracked path, but for caches, a venv's own parts and unedited copies."""
    file = f"{worktree.folder}/{path}"
    if is_cache(os.path.basename(path)):
        return []
    try:
        mode = os.lstat(file).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return []
    if not stat.S_ISDIR(mode):
        is_file_or_link = stat.S_ISREG(mode) or stat.S_ISLNK(mode)
        if is_file_or_link and not is_unedited_copy(worktree, path):
            return [path]
        return []
    names = sorted(os.listdir(file))
    if "CACHEDIR.TAG" in names:
        return []
    if "pyvenv.cfg" in names:
        names = [name for name in names if name not in _VENV_PARTS]
    inside = []
    for name in names:
        inside += _worth_keeping(worktree, f"{path}/{name}")
    if inside and ".git" in names:
        return [path]  # A repository is of use only whole.
    return inside
