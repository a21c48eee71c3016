"""Files in a worktree that are not on its branch. All but caches and unedited copies outlast the worktree."""

import asyncio
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from sandrun.events import Worktree
from sandrun.git.caches import is_cache
from sandrun.git.calls import SUBMODULE_MODE, Git
from sandrun.git.copies import is_unedited_copy

_VENV_PARTS = ("bin", "include", "lib", "lib64", "share", "pyvenv.cfg", ".gitignore")


async def keep_leftovers(git: Git, worktree: Worktree, kept: Path) -> list[str]:
    """Moves them to the folder `kept`, and returns their paths."""
    roots = await _untracked(git, Path(worktree.folder), "")
    return await asyncio.to_thread(_move, worktree, roots, kept) if roots else []


async def _untracked(git: Git, top: Path, tree: str) -> list[str]:
    """Files and whole folders, ignored or not. git lists none in a submodule, not even in one that is left empty."""
    others = await git.run(top / tree, "ls-files", "-z", "--others", "--directory", access="read")
    paths = [os.path.join(tree, path.rstrip("/")) for path in others.fields]
    for entry in (await git.run(top / tree, "ls-files", "-z", "--stage", access="read")).fields:
        if entry.startswith(SUBMODULE_MODE):
            path = os.path.join(tree, entry.partition("\t")[2])
            paths += await _untracked(git, top, path) if (top / path / ".git").exists() else [path]
    return paths


def _move(worktree: Worktree, roots: list[str], kept: Path) -> list[str]:
    paths = [path for root in roots for path in _worth_keeping(worktree, root)]
    if not paths:
        return []
    # What an earlier attempt or round left stays as it is.
    if kept.exists():
        kept = next(each for number in itertools.count(2) if not os.path.lexists(each := kept / f"again-{number}"))
    for path in paths:
        (kept / path).parent.mkdir(parents=True, exist_ok=True)
        Path(worktree.folder, path).rename(kept / path)
    return paths


def _worth_keeping(worktree: Worktree, path: str) -> Iterator[str]:
    file = f"{worktree.folder}/{path}"
    if is_cache(os.path.basename(path)):
        return
    try:
        mode = os.lstat(file).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return
    if not stat.S_ISDIR(mode):
        if (stat.S_ISLNK(mode) or stat.S_ISREG(mode)) and not is_unedited_copy(worktree, path):
            yield path
        return
    names = sorted(os.listdir(file))
    if "CACHEDIR.TAG" in names:
        return
    if "pyvenv.cfg" in names:
        names = [name for name in names if name not in _VENV_PARTS]
    inside = [each for name in names for each in _worth_keeping(worktree, f"{path}/{name}")]
    # A repository is of use only whole.
    yield from [path] if inside and ".git" in names else inside
