"""This module finds what was done to a tree since the last attempt, by comparing its last snapshot with a new one."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandrun.engine.context import AttemptContext
from sandrun.errors import GitError
from sandrun.events import Snapshot
from sandrun.git.calls import file_errors
from sandrun.git.layout import repository_of
from sandrun.git.worktrees import is_intact
from sandrun.records.state import WorktreeRecord
from sandrun.text import some


@dataclass(eq=False)
class OutsideChange:
    place: str
    """This names the folder, or the branch that holds the work of a worktree whose folder is gone."""
    then: Snapshot | None
    now: Snapshot | None
    """This is None if there is no repository any more."""
    files: frozenset[str] | None
    """These files differ. It is None if they are unknown, as git has dropped the last snapshot's commit."""
    is_on_disk: bool = True

    @property
    def has_new_files(self) -> bool:
        return self.files != frozenset()

    @property
    def has_new_commit(self) -> bool:
        return bool(self.then and self.now and self.then.commit != self.now.commit)

    def touches(self, path: str) -> bool:
        return self.files is None or path in self.files

    def __str__(self) -> str:
        return f"{self.place} was changed since the last attempt: {some(sorted(self.files or ['its files']))}"


class OutsideChanges:
    def __init__(self, attempt: AttemptContext) -> None:
        self._attempt = attempt
        self._snapshots = attempt.snapshots
        self._known: dict[str, OutsideChange] = {}
        self._workflow_files = {str(file.resolve()) for file in attempt.loaded.files}

    async def of(self, tree: str) -> OutsideChange:
        if tree not in self._known:
            with file_errors():
                self._known[tree] = await self._find(tree)
        return self._known[tree]

    async def differs_from(self, snapshot: Snapshot | None, change: OutsideChange) -> bool:
        """Tells whether the tree's present files are not those of `snapshot`."""
        return snapshot is None or change.now is None or await self._files_between(snapshot, change.now) != frozenset()

    async def _find(self, tree: str) -> OutsideChange:
        attempt = self._attempt
        then = attempt.history.effects.trees[tree].snapshot
        worktree = attempt.worktrees.by_folder.get(tree)
        if worktree and (worktree.finished or not is_intact(worktree.worktree)):
            return await self._on_its_branch(worktree, then)
        if repository_of(Path(tree)) != tree:
            return OutsideChange(tree, then, None, None if then else frozenset())
        if worktree:
            self._snapshots.sorter.copies[tree] = worktree.worktree.copies
        if then:
            with suppress(GitError):
                await self._snapshots.keep_stand_ins(then)
        now = await self._snapshots.take(tree)
        if then is None:
            return OutsideChange(tree, None, now, frozenset())
        return OutsideChange(tree, then, now, await self._files_between(then, now))

    async def _on_its_branch(self, record: WorktreeRecord, then: Snapshot | None) -> OutsideChange:
        """Finds the changes to a worktree whose folder is gone, from the branch that holds its work."""
        git = self._attempt.git
        repository = record.worktree.repository
        branch = self._attempt.worktrees.branch_with_work(record)
        place = f"the branch {branch}"
        if repository_of(Path(repository)) != repository:
            return OutsideChange(place, then, None, None, is_on_disk=False)
        if record.finished:
            left = (self._attempt.history.effects.trees[repository].tips or {}).get(branch)
            then = None
            if left and await git.commit_named(repository, left):
                then = await self._snapshots.of_commit(repository, left)
        tip = await git.tip_of(repository, branch) or await git.commit_named(repository, record.worktree.base)
        now = await self._snapshots.of_commit(repository, tip, branch) if tip else None
        if then and now:
            return OutsideChange(place, then, now, await self._files_between(then, now), is_on_disk=False)
        return OutsideChange(place, then, now, frozenset() if record.finished else None, is_on_disk=False)

    async def _files_between(self, then: Snapshot, now: Snapshot) -> frozenset[str] | None:
        try:
            changes = await self._snapshots.changes(then, now)
        except GitError:
            return None
        use = self._attempt.trees.use[then.repository]
        return self._without_own(now.repository, [each.path for each in changes if not use.is_by_product(each)])

    def _without_own(self, tree: str, paths: list[str]) -> frozenset[str]:
        """Leaves out sandrun's own files, and the workflow's, whose edits show in the nodes' definitions."""
        own_files = self._snapshots.sorter.own_files[tree]
        others = (path for path in paths if os.path.join(tree, path) not in self._workflow_files)
        return frozenset(others) - own_files
