"""Puts an attempt's snapshots into its record, so that the next attempt can tell what was changed from outside."""

from contextlib import suppress

from sandrun.disk import has_git_data
from sandrun.engine.context import AttemptContext
from sandrun.errors import Failure
from sandrun.events import BranchesLeft, Snapshot, SnapshotTaken


class SnapshotNotes:
    """From when it is made, each snapshot that differs from its tree's last one is recorded."""

    def __init__(self, attempt: AttemptContext) -> None:
        self._attempt = attempt
        self._last: dict[str, tuple[Snapshot, set[str]]] = {}
        attempt.snapshots.on_taken = self._note
        for snapshot in attempt.snapshots.all_latest():  # Those that the plan of a resume rests on.
            self._note(snapshot)

    def _note(self, snapshot: Snapshot) -> None:
        own_files = set(self._attempt.snapshots.sorter.own_files[snapshot.repository])
        last, noted_files = self._last.get(snapshot.repository, (None, set()))
        if (last, noted_files) != (snapshot, own_files):
            self._last[snapshot.repository] = snapshot, own_files
            new_files = tuple(sorted(own_files - noted_files))
            self._attempt.recorder.emit(SnapshotTaken(snapshot=snapshot, own_files=new_files))

    async def note_ending(self) -> None:
        """A tree stays as its last node left it, so that what a person did since counts as an outside change."""
        attempt = self._attempt
        worktrees = [each.worktree for each in attempt.worktrees.by_folder.values()]
        branches = attempt.own_branches | {name for each in worktrees for name in (each.branch, each.target)}
        for tree in sorted(attempt.own_trees | {each.repository for each in worktrees}):
            if attempt.tree_use[tree].is_unreadable or not has_git_data(tree):
                continue
            with suppress(Failure, OSError):
                if tree in attempt.own_trees and not attempt.snapshots.latest(tree):
                    await attempt.snapshots.take(tree)
                if branches and tree not in attempt.worktrees.by_folder:
                    tips = {
                        name: tip for name, tip in (await attempt.git.branch_tips(tree)).items() if name in branches
                    }
                    attempt.recorder.emit(BranchesLeft(repository=tree, tips=tips))
