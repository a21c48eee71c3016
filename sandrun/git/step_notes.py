"""A note on disk for each git step of sandrun's own, so that the next attempt knows what a kill cut short.

git's lock files do not name their owner. A note lists the locks that its step may take and that were free when it
began, and it is touched for as long as the step runs. A lock is the step's only if it is listed, was written within
the step's life, and no living git process could hold it.
"""

import asyncio
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandrun.errors import Failure, GitError
from sandrun.events import Worktree
from sandrun.git.calls import Git
from sandrun.git.layout import Layout, layout_of

_TOUCH_SECONDS = 0.05
_SLACK_SECONDS = 0.5
"""How long a step may have outlived the last touch of its note."""

_under_way: set[Path] = set()


@dataclass
class StepNote:
    """One step's note: its file, the tree that it works in, when it began, and the locks that it may take."""

    path: Path
    tree: str
    began: float
    locks: list[str]
    details: dict[str, Any]
    needs_repair: bool = False
    """Keeps the note of a step that failed."""

    def was_running_at(self, moment: float) -> bool:
        return self.began <= moment <= self.path.stat().st_mtime + _SLACK_SECONDS

    def remove_locks(self) -> None:
        for lock in map(Path, self.locks):
            with suppress(FileNotFoundError, NotADirectoryError):  # Beside a reftable, `refs/heads` is a file.
                written = lock.stat().st_mtime
                if self.was_running_at(written) and not _has_git_from_before(written, self.tree):
                    lock.unlink()


def branch_locks(layout: Layout, branch: str) -> list[Path]:
    """The locks that git takes to make, move or delete a branch."""
    return [layout.common / f"{name}.lock" for name in (f"refs/heads/{branch}", "packed-refs", "reftable/tables.list")]


def head_locks(layout: Layout, branch: str) -> list[Path]:
    """The locks that git takes to move a tree's HEAD with its branch."""
    names = ("HEAD", "ORIG_HEAD", "AUTO_MERGE", "MERGE_RR", "reftable/tables.list")
    return [*(layout.own / f"{name}.lock" for name in names), *branch_locks(layout, branch)]


def remove_stale_locks(worktree: Worktree) -> None:
    """For a worktree in which no node is running. A power cut leaves the locks that a node's own git held."""
    layout = layout_of(worktree.folder)
    own = (lock for lock in head_locks(layout, worktree.branch) if lock.is_relative_to(layout.own))
    for lock in (layout.own / "index.lock", *own, branch_locks(layout, worktree.branch)[0]):
        with suppress(FileNotFoundError, NotADirectoryError):
            if not _has_git_from_before(lock.stat().st_mtime, worktree.folder):
                lock.unlink()


def noted_in_worktree(git: Git, worktree: Worktree, **details: Any) -> AbstractContextManager[StepNote]:
    layout = layout_of(worktree.folder)
    return noted(git, worktree.folder, [layout.own / "index.lock", *head_locks(layout, worktree.branch)], **details)


@contextmanager
def noted(git: Git, tree: str, locks: Iterable[Path], **details: Any) -> Iterator[StepNote]:
    """The note goes once git has ended by itself, as git then releases its locks."""
    assert git.notes
    git.notes.mkdir(exist_ok=True)
    path = git.notes / f"{os.urandom(8).hex()}.step"
    path.touch()
    # Times are the file system's own: a server's clock may differ from ours.
    note = StepNote(path, tree, path.stat().st_mtime, [str(each) for each in locks if not each.exists()], details)
    path.write_text(json.dumps([tree, note.began, note.locks, details]))

    touching = asyncio.ensure_future(_keep_touching(path))
    _under_way.add(path)
    try:
        yield note
    except Failure as failure:
        was_cut = isinstance(failure, GitError) and not 0 < (failure.info.exit_code or 0) <= 128
        if not (was_cut or note.needs_repair):
            path.unlink()
        raise
    else:
        path.unlink()
    finally:
        touching.cancel()
        _under_way.discard(path)


async def _keep_touching(path: Path) -> None:
    while True:
        await asyncio.sleep(_TOUCH_SECONDS)
        with suppress(OSError):
            os.utime(path)


def unfinished_steps(git: Git) -> Iterator[StepNote]:
    """The run's steps that never ended. The caller removes each note once it has dealt with it."""
    assert git.notes
    for path in git.notes.glob("*.step"):
        if path not in _under_way and path.exists():
            try:
                yield StepNote(path, *json.loads(path.read_text()))
            except json.JSONDecodeError:
                path.unlink()  # Its step never began.


def _has_git_from_before(moment: float, tree: str) -> bool:
    """Such as the user's `git commit`, which keeps its lock while the editor is open."""
    import psutil

    ours = {each.pid for each in psutil.Process().children(recursive=True)}
    # A process's start is known only to about a second.
    return any(
        each.info["name"] == "git" and each.info["cwd"] == tree and each.info["create_time"] <= moment + 1
        for each in psutil.process_iter(["name", "cwd", "create_time"])
        if each.pid not in ours
    )
