"""Keeps a file for each git step of sandrun's own while it runs, so that the next attempt knows what a kill cut short.

git's lock files do not name their owner. A step's record therefore lists the locks that the step may take and that were
free when it began, and the record is touched for as long as the step runs. A lock is the step's only if it is listed,
was written within the step's life, and no living git process could hold it.

`recovery.py` clears up after the steps whose records are left.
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
from sandrun.event_values import Worktree
from sandrun.git.calls import Git
from sandrun.git.layout import Layout, layout_of

_TOUCH_SECONDS = 0.05
_SLACK_SECONDS = 0.5
"""A step may have outlived the last touch of its record by this much."""

# These are the records of the steps that this process is running now.
_under_way: set[Path] = set()


@dataclass
class StepRecord:
    """The record of one step: its file, the tree that it works in, when it began, and the locks that it may take."""

    path: Path
    tree: str
    began: float
    locks: list[str]
    details: dict[str, Any]
    """This says what to repair besides the locks, under the key `fast_forward`, `detached_from` or `rebase`."""
    needs_repair: bool = False
    """If this is set, the record stays even after an ordinary failure."""

    def was_running_at(self, moment: float) -> bool:
        return self.began <= moment <= self.path.stat().st_mtime + _SLACK_SECONDS

    def remove_locks(self) -> None:
        """Removes the locks that the step left, and nobody else's."""
        for lock in map(Path, self.locks):
            with suppress(FileNotFoundError, NotADirectoryError):  # Beside a reftable, `refs/heads` is a file.
                written = lock.stat().st_mtime
                if self.was_running_at(written) and not _has_git_running_since(written, self.tree):
                    lock.unlink()


@contextmanager
def recorded_step(git: Git, tree: str, locks: Iterable[Path], **details: Any) -> Iterator[StepRecord]:
    """Keeps a record while the block runs. It is removed once git has ended by itself, as git then frees its locks."""
    assert git.notes
    git.notes.mkdir(exist_ok=True)
    path = git.notes / f"{os.urandom(8).hex()}.step"
    path.touch()
    began = path.stat().st_mtime  # This is the file system's time, as a server's clock may differ from ours.
    free_locks = [str(lock) for lock in locks if not lock.exists()]
    step = StepRecord(path, tree, began, free_locks, details)
    path.write_text(json.dumps([tree, began, free_locks, details]))

    touching = asyncio.ensure_future(_keep_touching(path))
    _under_way.add(path)
    try:
        yield step
    except Failure as failure:
        if not (_was_cut_short(failure) or step.needs_repair):
            path.unlink()
        raise
    else:
        path.unlink()
    finally:
        touching.cancel()
        _under_way.discard(path)


def worktree_step(git: Git, worktree: Worktree, **details: Any) -> AbstractContextManager[StepRecord]:
    """Records a step that may change a worktree's index, HEAD and branch."""
    layout = layout_of(worktree.folder)
    locks = [layout.own / "index.lock", *head_locks(layout, worktree.branch)]
    return recorded_step(git, worktree.folder, locks, **details)


def _was_cut_short(failure: Failure) -> bool:
    """Returns whether a signal or a timeout ended git. Its own exit codes for a failure go up to 128."""
    if not isinstance(failure, GitError):
        return False
    code = failure.info.exit_code
    return code is None or not 0 < code <= 128


async def _keep_touching(path: Path) -> None:
    while True:
        await asyncio.sleep(_TOUCH_SECONDS)
        with suppress(OSError):
            os.utime(path)


def unfinished_steps(git: Git) -> Iterator[StepRecord]:
    """Yields the run's steps that never ended. The caller removes each record once it has dealt with it."""
    assert git.notes
    for path in git.notes.glob("*.step"):
        if path not in _under_way and path.exists():
            try:
                yield StepRecord(path, *json.loads(path.read_text()))
            except json.JSONDecodeError:
                path.unlink()  # Its step never began.


def branch_locks(layout: Layout, branch: str) -> list[Path]:
    """Returns the locks that git takes to make, move or delete a branch."""
    return [_ref_lock(layout, branch), layout.common / "packed-refs.lock", layout.common / "reftable/tables.list.lock"]


def head_locks(layout: Layout, branch: str) -> list[Path]:
    """Returns the locks that git takes to move a tree's HEAD with its branch."""
    names = ("HEAD", "ORIG_HEAD", "AUTO_MERGE", "MERGE_RR", "reftable/tables.list")
    return [layout.own / f"{name}.lock" for name in names] + branch_locks(layout, branch)


def _ref_lock(layout: Layout, branch: str) -> Path:
    return layout.common / f"refs/heads/{branch}.lock"


def remove_stale_locks(worktree: Worktree) -> None:
    """Removes the locks that a node's own git held when the power was cut. No node may be running in the worktree."""
    layout = layout_of(worktree.folder)
    own_locks = [lock for lock in head_locks(layout, worktree.branch) if lock.is_relative_to(layout.own)]
    for lock in (layout.own / "index.lock", *own_locks, _ref_lock(layout, worktree.branch)):
        with suppress(FileNotFoundError, NotADirectoryError):
            if not _has_git_running_since(lock.stat().st_mtime, worktree.folder):
                lock.unlink()


def _has_git_running_since(moment: float, tree: str) -> bool:
    """Returns whether somebody else's git has been running in the tree since `moment`, and so may hold a lock.

    The user's `git commit`, for one, keeps its lock while the editor is open.
    """
    import psutil

    ours = {child.pid for child in psutil.Process().children(recursive=True)}
    for process in psutil.process_iter(["name", "cwd", "create_time"]):
        is_git_in_tree = process.info["name"] == "git" and process.info["cwd"] == tree
        # A process's start is known only to about a second.
        if is_git_in_tree and process.pid not in ours and process.info["create_time"] <= moment + 1:
            return True
    return False
