"""What has become of an item's work since its last run: git tells whether it has landed, or a person has edited it."""

import asyncio
import hashlib
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from sandrun.disk import has_git_data
from sandrun.errors import Failure
from sandrun.git.caches import is_cache
from sandrun.git.calls import Git
from sandrun.git.committing import uncommitted
from sandrun.records.memory import FinishedStep
from sandrun.text import digest


async def has_landed(git: Git, step: FinishedStep) -> bool:
    """A person may have merged its branch, or its run was killed just after it did so."""
    if step.landing is None:
        return False
    repository, target = step.landing
    with suppress(Failure):  # Such as for a commit that the repository has dropped.
        tip = await git.tip_of(repository, target)
        return tip is not None and all([await git.contains(repository, tip, each) for each in step.commits])
    return False


async def lost_steps(git: Git, steps: Mapping[str, FinishedStep]) -> list[str]:
    """The keys of those whose branch is gone, as on a new CI runner. An act after one may have pushed it in time."""
    lost = []
    for key, step in reversed(list(steps.items())):
        if not step.is_worktree:
            break
        with suppress(Failure):
            if step.branch and not await git.tip_of(*step.branch):
                lost.append(key)
    return lost


async def digest_of_files(git: Git, folders: Iterable[str]) -> str | None:
    """Of the work in those worktrees; None if one is gone. Unlike a snapshot's id, it is the same in every run."""
    parts: list[object] = []
    try:
        for folder in sorted(folders):
            if not has_git_data(folder):
                return None
            changes = await uncommitted(git, folder)
            paths = sorted(path for state, path in changes if state != "??" or not is_cache(path))
            parts.append(await git.commit_named(folder, "HEAD"))
            parts.append(await asyncio.to_thread(_contents, folder, paths))
    except (Failure, OSError):
        return None
    return digest(parts) if parts else None


def _contents(folder: str, paths: list[str]) -> dict[str, str]:
    """A file that was deleted has none."""
    contents = dict.fromkeys(paths, "")
    for path in paths:
        file = Path(folder, path)
        if file.is_symlink():
            contents[path] = os.readlink(file)
        elif file.is_file():
            with file.open("rb") as opened:
                contents[path] = hashlib.file_digest(opened, "sha256").hexdigest()
    return contents
