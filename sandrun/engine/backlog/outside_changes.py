"""Asks git what has become of an item's work since a run left it: a person may have edited, merged or deleted it."""

import asyncio
import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandrun.disk import has_git_data
from sandrun.errors import Failure
from sandrun.git.calls import Git
from sandrun.git.status import is_cache, uncommitted
from sandrun.records.memory import Entry, FinishedStep
from sandrun.text import digest


@dataclass(eq=False)
class OutsideChanges:
    """What git says of one item's work."""

    run: str | None
    """This run had taken the item last. Once another has, the findings no longer hold."""
    landed_steps: list[str]
    lost_steps: list[str]
    has_new_files: bool


async def find_outside_changes(git: Git, entry: Entry, this_run: str) -> OutsideChanges:
    progress = entry.progress
    steps = progress.steps
    if entry.run == this_run and entry.state != "parked":
        steps = {}  # A resume finishes its own landing.
    landed = [key for key, step in steps.items() if await _has_landed(git, step)]
    has_new_files = False
    if progress.files:
        has_new_files = await digest_of_work(git, entry) not in (None, progress.files)
    return OutsideChanges(entry.run, landed, await _lost_steps(git, steps), has_new_files)


async def _has_landed(git: Git, step: FinishedStep) -> bool:
    """A person may have merged the step's branch, or its run was killed just after it did so."""
    if step.landing is None:
        return False
    repository, target = step.landing
    with suppress(Failure):  # The repository may have dropped a commit, for one.
        tip = await git.tip_of(repository, target)
        return tip is not None and all([await git.contains(repository, tip, commit) for commit in step.commits])
    return False


async def _lost_steps(git: Git, steps: Mapping[str, FinishedStep]) -> list[str]:
    """Returns the keys of the worktrees whose branch is gone, as on a new CI runner."""
    lost = []
    for key, step in reversed(list(steps.items())):
        if not step.is_worktree:
            break  # This act may have pushed the branches before it in time.
        with suppress(Failure):
            if step.branch and not await git.tip_of(*step.branch):
                lost.append(key)
    return lost


async def digest_of_work(git: Git, entry: Entry) -> str | None:
    """Returns a digest of the work in the item's kept worktrees, or None if it has none or one is gone.

    Unlike a snapshot's id, it is the same in every run.
    """
    folders = sorted(folder for folder, _ in entry.progress.worktrees.values())
    if not folders:
        return None
    parts: list[object] = []
    try:
        for folder in folders:
            if not has_git_data(folder):
                return None
            changes = await uncommitted(git, folder)
            paths = sorted(path for state, path in changes if state != "??" or not is_cache(path))
            parts.append(await git.commit_named(folder, "HEAD"))
            parts.append(await asyncio.to_thread(_checksums, folder, paths))
    except (Failure, OSError):
        return None
    return digest(parts)


def _checksums(folder: str, paths: list[str]) -> dict[str, str]:
    """For a link this gives where it leads, and for a deleted file an empty text."""
    checksums = dict.fromkeys(paths, "")
    for path in paths:
        file = Path(folder, path)
        if file.is_symlink():
            checksums[path] = os.readlink(file)
        elif file.is_file():
            with file.open("rb") as opened:
                checksums[path] = hashlib.file_digest(opened, "sha256").hexdigest()
    return checksums
