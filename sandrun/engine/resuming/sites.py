"""The places where a run's work lies, and what was done to each since the last attempt."""

import os
from collections.abc import Collection
from pathlib import Path

from sandrun.engine.context import AttemptContext
from sandrun.engine.resuming.decision import ChangedFile
from sandrun.errors import GitError
from sandrun.events import FileChange, TreeState, lasting
from sandrun.git.layout import repository_of
from sandrun.git.lines import lines_in_git, lines_on_disk
from sandrun.git.worktrees import is_intact
from sandrun.light_dataclasses import light_dataclass


@light_dataclass
class Site:
    """A tree on disk, or the branch on which a worktree that is gone has left its work."""

    repository: str
    branch: str | None
    """None for a tree on disk."""
    then: TreeState | None
    """None if the last attempt could not note it."""
    now: TreeState
    changes: dict[str, FileChange]
    """From outside the run."""
    builds_on_then: bool
    """Its commit is the one that was noted, or comes after it."""

    @property
    def is_changed(self) -> bool:
        return bool(self.changes or (self.then and self.then.commit != self.now.commit))

    @property
    def uncommitted(self) -> list[str]:
        return [path for path in self.changes if path in self.now.dirty]

    def is_tracked(self, path: str) -> bool:
        return path not in self.now.dirty or self.now.dirty[path][0] is not None


class Sites:
    def __init__(self, attempt: AttemptContext) -> None:
        self._attempt = attempt
        self._known: dict[tuple[str, str | None], Site] = {}
        self._workflow_files = {str(file.resolve()) for file in attempt.loaded.files}

    async def of(self, tree: str) -> Site:
        """Where the work that was done in `tree` lies now."""
        record = self._attempt.worktrees.by_folder.get(tree)
        if record is None or (is_intact(record.worktree) and not record.finished):
            key: tuple[str, str | None] = tree, None
        else:
            key = record.worktree.repository, self._attempt.worktrees.branch_with_work(record)
        if key not in self._known:
            self._known[key] = await self._survey(*key)
        return self._known[key]

    async def _survey(self, repository: str, branch: str | None) -> Site:
        attempt, left = self._attempt, self._attempt.history.left.get(repository)
        if repository_of(Path(repository)) != repository:
            return Site(repository, branch, None, TreeState(repository, None, {}), {}, False)
        if branch is None:
            then, now = left.tree if left else None, await attempt.trees.state(repository)
        else:
            then = TreeState(repository, left.tips[branch], {}) if left and branch in left.tips else None
            now = TreeState(repository, await attempt.git.tip_of(repository, branch), {})
        if then is None:
            return Site(repository, branch, None, now, {}, False)
        try:
            changes = await attempt.trees.changes(then, now)
        except GitError:  # That commit is gone, so any file may differ.
            changes = await attempt.trees.changes(TreeState(repository, None, then.dirty), now)
        own = attempt.history.own_files[repository] | attempt.trees.on_disk.own_files[repository]
        # An edit to the workflow is no change of the tree: the nodes' definitions are compared for that.
        outside = {
            change.path: change
            for change in lasting(changes)
            if change.path not in own and os.path.join(repository, change.path) not in self._workflow_files
        }
        return Site(repository, branch, then, now, outside, await self.holds(repository, now.commit, then.commit))

    async def holds(self, repository: str, commit: str | None, ancestor: str | None) -> bool:
        try:
            return not ancestor or (
                commit is not None and await self._attempt.git.contains(repository, commit, ancestor)
            )
        except GitError:  # The repository does not have the ancestor at all.
            return False

    async def contents(self, site: Site, paths: Collection[str]) -> dict[str, str | None]:
        if site.branch is None:
            return await self._attempt.trees.contents(site.repository, paths)
        return await self._attempt.trees.contents_in(site.repository, site.now.commit, paths)

    async def changed_files(self, site: Site, paths: Collection[str]) -> dict[str, ChangedFile]:
        """Those of `paths` that were changed from outside."""
        changes = [site.changes[path] for path in paths if path in site.changes]
        in_git = await lines_in_git(self._attempt.git, site.repository, [each.after for each in changes if site.branch])
        found = {}
        for change in changes:
            committed_now = site.now.dirty[change.path][0] if change.path in site.now.dirty else change.after
            was_committed = change.before == change.committed
            is_in_place = committed_now in (change.committed, change.before) or (was_committed and site.builds_on_then)
            lines = in_git.get(change.after) if site.branch else lines_on_disk(site.repository, change.path)
            found[change.path] = ChangedFile(lines or frozenset(), is_in_place)
        return found
