"""Makes a check in a worktree see the files that will be committed, and keeps its own files out of the commit.

A check may ask git for the files, as `git grep` and `pre-commit` do. So while it runs, the work's new files are in the
index, as by `git add --intent-to-add`.

The untracked files that a check makes, its by-products, are not delivered, so no pass may rest on them. Before a check
runs again, those that it made are moved aside.

A kill keeps the runner from recording what a check has made. So each check has a mark: a file beside the worktree that
lists what was uncommitted before it, and on which its keeper leaves the time of its end. Whoever enters the worktree
next moves aside the files that are new since that list and no later than that time. A later one is a person's.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution
from sandrun.engine.sandboxing import BlockedHosts, git_for
from sandrun.errors import GitError
from sandrun.event_values import Worktree
from sandrun.execution_id import node_of
from sandrun.git.calls import NOT_SPARSE, Git, file_errors, nul_separated
from sandrun.git.python_environments import support_folder
from sandrun.git.steps import worktree_step
from sandrun.git.worktrees import move_leftovers
from sandrun.process.end_mark import ENDED
from sandrun.process.loop import outlast_cancellation
from sandrun.records.state import kept_folder
from sandrun.text import digest


@dataclass(eq=False, repr=False)
class _Announced:
    """The new files that are in one worktree's index for the sake of the checks that are running there."""

    paths: set[str] = field(default_factory=set)
    checks: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class CheckFiles:
    """Prepares the run's worktrees for each check, and knows which check has written which files."""

    def __init__(self, attempt: AttemptContext) -> None:
        self._attempt = attempt
        self._announced: dict[str, _Announced] = defaultdict(_Announced)
        self._written: dict[tuple[str, str], set[str]] = defaultdict(set)
        """The paths, by the worktree's folder and the node's id."""
        for key, changes in attempt.history.effects.changes.items():
            for change in changes:
                self._written[change.repository, node_of(key)].add(change.path)

    @asynccontextmanager
    async def around(self, check: NodeExecution, worktree: Worktree) -> AsyncIterator[Path | None]:
        """Surrounds one run of a check, and yields its mark if it has one."""
        async with self._minding_by_products(check, worktree) as mark, self._announcing_new_files(check, worktree):
            yield mark

    @asynccontextmanager
    async def _announcing_new_files(self, check: NodeExecution, worktree: Worktree) -> AsyncIterator[None]:
        """Has the work's new files in the index during the block, as by `git add --intent-to-add`.

        The entries are removed afterwards, as `git stash` and `git merge` refuse an index that has them.
        """
        attempt = self._attempt
        blocked = BlockedHosts(attempt.recorder, f"git on {worktree.branch}")
        git = git_for(attempt, check.scope, worktree.branch, None, blocked)
        announced = self._announced[worktree.folder]
        announced.checks += 1
        try:
            async with announced.lock:
                paths = await self._untracked_work(git, worktree)
                announced.paths.update(paths)
                await _change_index(git, worktree, paths, "add", "--intent-to-add")
            yield
        finally:
            announced.checks -= 1
            await outlast_cancellation(asyncio.ensure_future(_withdraw(git, worktree, announced)))

    async def _untracked_work(self, git: Git, worktree: Worktree) -> list[str]:
        made = self._attempt.trees.use[worktree.folder].by_products
        with file_errors():
            new_files = await _new_files(self._attempt, worktree)
        work = {path for path, content in new_files.items() if made.get(path) != content}
        if not work:
            return []
        untracked = await git.run(worktree.folder, "ls-files", "-z", "--others", "--exclude-standard", access="read")
        return [path for path in untracked.fields if path in work]

    @asynccontextmanager
    async def _minding_by_products(self, check: NodeExecution, worktree: Worktree) -> AsyncIterator[Path | None]:
        """Moves aside the check's earlier by-products and writes its mark. Yields None if another node is editing."""
        use = self._attempt.trees.use[worktree.folder]
        written = self._written[worktree.folder, check.node.id]
        mark = _marks_folder(worktree) / digest(check.key)
        is_alone = not use.editors  # Otherwise nobody can tell whose a file is.
        if is_alone:
            with file_errors():
                if not use.checks and not written.isdisjoint(use.by_products):
                    await self._move_aside_earlier(worktree, written)
                await self._write_mark(mark, worktree)
            use.end_marks.add(mark)
        try:
            yield mark if is_alone else None
        finally:
            written.update(change.path for change in check.result.changes)
            use.end_marks.discard(mark)
            mark.unlink(missing_ok=True)
            mark.with_suffix(ENDED).unlink(missing_ok=True)

    async def _move_aside_earlier(self, worktree: Worktree, written: set[str]) -> None:
        made = self._attempt.trees.use[worktree.folder].by_products
        self._attempt.trees.snapshots.expire(worktree.folder)
        new_files = await _new_files(self._attempt, worktree)
        paths = [path for path, content in new_files.items() if path in written and made.get(path) == content]
        _move_aside(self._attempt, worktree, paths)

    async def _write_mark(self, mark: Path, worktree: Worktree) -> None:
        snapshots = self._attempt.trees.snapshots
        if not snapshots.recent(worktree.folder):
            await snapshots.take(worktree.folder)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.write_bytes(nul_separated(snapshots.uncommitted_paths(worktree.folder)))


async def _withdraw(git: Git, worktree: Worktree, announced: _Announced) -> None:
    """Takes the announced files out of the index again, unless another check is still running."""
    async with announced.lock:
        if announced.checks == 0:
            with suppress(GitError):  # The commit does not mind the entries, and the check's own result must stand.
                await _change_index(git, worktree, announced.paths, "reset", "--quiet")
            announced.paths.clear()


async def _change_index(git: Git, worktree: Worktree, paths: Collection[str], *command: str) -> None:
    if not paths:
        return
    # Without these, git would refuse a file outside a sparse checkout, and read a name as a pattern.
    git = replace(git, settings=(NOT_SPARSE,)).with_variables({"GIT_LITERAL_PATHSPECS": "1"})
    options = ("--pathspec-from-file=-", "--pathspec-file-nul")
    with file_errors(), worktree_step(git, worktree):
        await git.run(worktree.folder, *command, *options, access="commit", stdin=nul_separated(paths))


async def clear_up_after_killed_checks(attempt: AttemptContext, worktree: Worktree) -> None:
    """Moves aside the files that checks made before the runner was killed, and removes those checks' marks.

    A mark without an end time means that the keeper was killed too. Any file may then be a person's, so all stay.
    """
    for mark in _marks_folder(worktree).glob("*"):
        if mark.suffix == ENDED:
            there_before = set(os.fsdecode(mark.read_bytes()).split("\0"))
            ended_at = mark.stat().st_mtime_ns
            paths = []
            for path in await _new_files(attempt, worktree):
                if path not in there_before and Path(worktree.folder, path).lstat().st_ctime_ns <= ended_at:
                    paths.append(path)
            _move_aside(attempt, worktree, paths)
        mark.unlink()


def _marks_folder(worktree: Worktree) -> Path:
    return support_folder(worktree.folder) / "checks"


async def _new_files(attempt: AttemptContext, worktree: Worktree) -> dict[str, str | None]:
    """Returns the content of each file that the worktree's commit lacks."""
    now = attempt.trees.snapshots.recent(worktree.folder) or await attempt.trees.snapshots.take(worktree.folder)
    if not attempt.trees.snapshots.uncommitted_paths(worktree.folder):
        return {}
    return {each.path: each.after for each in await attempt.trees.snapshots.uncommitted(now) if each.before is None}


def _move_aside(attempt: AttemptContext, worktree: Worktree, paths: list[str]) -> None:
    """Moves the files out to the worktree's kept folder. They are not deleted, as one may be a person's."""
    for path in move_leftovers(worktree, paths, kept_folder(worktree)):
        with suppress(OSError):  # A check may take an empty folder for a finished build.
            os.removedirs(Path(worktree.folder, path).parent)
    attempt.forget_tree(worktree.folder)
