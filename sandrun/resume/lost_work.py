"""Finds what was done to a tree since the last attempt, and which of the run's work that has taken away.

`OutsideChanges` compares the tree's last snapshot with a new one. `LostWork` then looks for work that is lost: all of
its edits are gone, or its commit or its branch. Work that is partly there, tidied, reformatted, renamed or mended by
hand is not lost, and nor is work in doubt.
"""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sandrun.engine.context import AttemptContext
from sandrun.engine.history import Record, edits_of
from sandrun.errors import GitError
from sandrun.event_values import FileChange, HeadMove, Snapshot, combined
from sandrun.git.calls import Hunk, file_errors, hunks_between, text_of
from sandrun.git.layout import repository_of
from sandrun.git.status import is_cache
from sandrun.git.worktrees import is_intact
from sandrun.records.state import WorktreeRecord
from sandrun.resume.decision import Predecessors
from sandrun.text import some

_MOST_COMPARED_FILES = 50
"""If more files than this were rewritten, the work is in doubt, and so is kept."""


@dataclass(eq=False, repr=False)
class OutsideChange:
    """How a tree differs from what the last attempt left."""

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
    """Finds each tree's `OutsideChange`, and keeps it for later calls."""

    def __init__(self, attempt: AttemptContext) -> None:
        self._attempt = attempt
        self._snapshots = attempt.trees.snapshots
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
        worktree = attempt.trees.worktrees.by_folder.get(tree)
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
        git = self._attempt.trees.git
        repository = record.worktree.repository
        branch = self._attempt.trees.worktrees.branch_with_work(record)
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


# Lost work


def is_edit_there(edit: Sequence[Hunk], since: Sequence[Hunk]) -> bool:
    """Tells whether anything of an edit is left in a file.

    Both arguments are differences from the file as it was before the edit: `edit` leads to the edited file, and `since`
    to the present one. The edit is gone only if the present file has none of its text, and is as it was in the places
    that the edit changed.
    """
    added = _without_layout(line for hunk in since for line in hunk.added)
    removed = _without_layout(line for hunk in since for line in hunk.removed)
    own_lines = _added_lines(edit)
    if any(added.count(line) > removed.count(line) for line in own_lines):
        return True
    return any(_is_in_its_place(hunk, other) for hunk in edit for other in since)


def _is_in_its_place(hunk: Hunk, other: Hunk) -> bool:
    """Tells whether `other` changes a line that `hunk` changed, or adds lines where `hunk` only inserted some."""
    other_end = other.start + len(other.removed)
    if hunk.removed:
        return hunk.start < other_end and other.start < hunk.start + len(hunk.removed)
    return other.start <= hunk.start <= other_end and len(other.added) > len(other.removed)


def has_moved_to(edit: Sequence[Hunk], text: str) -> bool:
    """Tells whether another file has most of the lines that the edit added."""
    lines = _added_lines(edit)
    whole = _without_layout([text])
    return bool(lines) and 2 * sum(line in whole for line in lines) > len(lines)


def _added_lines(edit: Sequence[Hunk]) -> list[str]:
    lines = (_without_layout([line]) for hunk in edit for line in hunk.added)
    return [line for line in lines if line]


def _without_layout(lines: Iterable[str]) -> str:
    """Returns only the letters and digits, which a formatter leaves as they are."""
    return re.sub(r"\W+", "", "".join(lines))


class LostWork:
    """Finds the lost work in one tree. Each public method returns the keys of the executions that it finds."""

    def __init__(self, attempt: AttemptContext, tree: str, change: OutsideChange, records: Sequence[Record]) -> None:
        """`records` are those of the commands and agents there that would be reused, oldest first."""
        self._attempt = attempt
        self._tree = tree
        self._change = change
        self._records = records
        self._contents: dict[Snapshot, Mapping[str, str]] = {}
        self._new_texts: dict[str, str] | None = None
        self._added_text: str | None = None
        self._untracked_paths: set[str] | None = None

    async def edits(self) -> list[str]:
        """Finds lost edits. Those that one item's agents, or its commands, made on one commit are judged together."""
        rewritten = self._rewritten_in_passing()
        if not (self._change.has_new_files or rewritten):
            return []
        groups: dict[object, dict[Record, list[FileChange]]] = defaultdict(dict)
        for record in self._records:
            edits = self._edits_of(record)
            if edits:
                groups[record.event.kind, record.id.items, _base_commit(record)][record] = edits
        lost: list[Record] = []
        for group in groups.values():
            edits = combined(change for changes in group.values() for change in changes)
            is_touched = any(self._change.touches(edit.path) or edit.path in rewritten for edit in edits)
            if is_touched and not await self._is_any_there(edits, self._change.now):
                lost += group
        return self._unless_built_upon(lost, [record for group in groups.values() for record in group])

    def _rewritten_in_passing(self) -> set[str]:
        """Returns the files that were rewritten during a check or an unfinished command, as by a person's stash."""
        paths: set[str] = set()
        for record in self._attempt.history.records.latest.values():
            event = record.event
            is_no_work = event.section == "check" or (event.kind == "run" and not record.is_resolved)
            if is_no_work and event.tree == self._tree and not event.move:
                paths.update(each.path for each in event.changes if each.before and each.after)
        return paths

    def _edits_of(self, record: Record) -> list[FileChange]:
        event = record.event
        if event.section == "check" or (event.move and event.move.branch != event.move.old_branch and event.changes):
            return []
        changes = [
            each
            for each in self._attempt.history.effects.changes[event.key]
            if each.committed or not is_cache(each.path)
        ]
        if self._change.is_on_disk and not event.move:
            return edits_of(event.kind, changes)
        # A worktree commits its commands' new files too, and those went with its folder.
        return changes

    def _unless_built_upon(self, lost: list[Record], editors: list[Record]) -> list[str]:
        """Returns the keys of `lost`, but for a command whose rerun would cost a later agent its surviving edits."""
        keys = {record.event.key for record in lost}
        if not self._change.is_on_disk:
            return list(keys)
        nodes = self._attempt.loaded.graph.nodes
        agents = [each.id for each in editors if each.event.kind == "agent" and each.event.key not in keys]
        for record in lost:
            if record.event.kind == "run" and any(map(Predecessors(nodes, [record.id]).precede, agents)):
                keys.discard(record.event.key)
        return list(keys)

    async def commits(self) -> list[str]:
        """Finds the executions whose commit has left its branch, and whose edits went with it."""
        git = self._attempt.trees.git
        history = self._attempt.history.effects.trees[self._tree]
        now = self._change.now
        if now is None or now.commit is None:
            return []
        left: dict[str | None, str | None] = {}
        left.update((history.tips or {}).items())
        then = self._change.then
        if then:
            left[then.branch] = then.commit
        lost: list[Record] = []
        for branch, left_at in left.items():
            tip = await git.tip_of(now.repository, branch) if branch else now.commit
            if tip == left_at:
                continue
            # Each commit builds on those before it, so the search ends at the newest that is there.
            for record in reversed(history.moves):
                move = record.event.move
                if move and move.branch == branch and is_commit(record) and await self._holds(left_at, move.commit):
                    if await self._holds(tip, move.commit) or await self._has_its_edits(tip, move):
                        break
                    lost.append(record)
        return [record.event.key for record in lost if self._attempt.history.records.is_reusable(record)]

    async def branches(self) -> list[str]:
        """Finds the executions that switched to a branch which someone has deleted since."""
        now = self._change.now
        if not (now and now.commit and self._change.is_on_disk):
            return []
        tips = self._attempt.history.effects.trees[self._tree].tips
        lost = []
        for record in self._records:
            move = record.event.move
            if not (move and move.branch and move.branch != move.old_branch):
                continue
            # After a kill, the run may itself have deleted any branch but its last.
            was_there = move.branch in (tips or ()) or (self._change.then and self._change.then.branch == move.branch)
            if was_there and not await self._attempt.trees.git.tip_of(self._tree, move.branch):
                lost.append(record.event.key)
        return lost

    async def _holds(self, tip: str | None, commit: str | None) -> bool:
        """Tells whether `commit` is `tip` or one of its ancestors."""
        assert self._change.now
        git = self._attempt.trees.git
        repository = self._change.now.repository
        try:
            return bool(tip and commit) and await git.contains(repository, str(tip), str(commit))
        except GitError:  # A commit that git has dropped is on no branch. If it is the tip, it held the others.
            return await git.commit_named(repository, str(tip)) is None

    async def _has_its_edits(self, tip: str | None, move: HeadMove) -> bool:
        """Tells whether the tip has the edits of a commit that is gone, as after a rebase, an amend or a squash."""
        assert self._change.now
        git = self._attempt.trees.git
        repository = self._change.now.repository
        if tip is None or not await git.commit_named(repository, str(move.commit)):
            return False
        differences = await git.differences(
            repository, move.old_commit or await git.empty_tree(repository), str(move.commit)
        )
        edits = [FileChange(repository, each.path, each.old, each.old, each.new) for each in differences]
        return await self._is_any_there(edits, await self._attempt.trees.snapshots.of_commit(repository, tip))

    async def _is_any_there(self, edits: list[FileChange], now: Snapshot | None) -> bool:
        """Tells whether anything of these edits is left in `now`, in their own files or in others."""
        if now is None:
            return False
        contents = await self._contents_of(now)
        if now is self._change.now and any(edit.committed for edit in edits):
            # A reset or a stash leaves new files behind, so those keep nothing alive unless someone has added them.
            untracked = await self._untracked(now)
            edits = [edit for edit in edits if edit.committed or edit.path not in untracked]
        if any(contents.get(edit.path) == edit.after for edit in edits):
            return True
        new_files = await self._new_files(now)
        rewritten = [edit for edit in edits if contents.get(edit.path) not in (edit.before, edit.committed, None)]
        if len(rewritten) > _MOST_COMPARED_FILES:
            return True
        # The others are as they were, or deleted, so those can only have moved.
        in_doubt = rewritten + [edit for edit in edits if edit not in rewritten]
        for edit in in_doubt[:_MOST_COMPARED_FILES]:
            if await self._is_there(edit, now, contents.get(edit.path), new_files):
                return True
        return False

    async def _is_there(
        self, edit: FileChange, now: Snapshot, content: str | None, new_files: Mapping[str, str]
    ) -> bool:
        """Tells whether an edit is partly left, or has moved. `content` is the id of what its file holds now."""
        tree = now.repository
        git = self._attempt.trees.snapshots.reader(tree)
        if edit.after in new_files:
            return True
        if edit.after is None:  # Its file is back.
            return False
        if content is None and os.path.isdir(os.path.join(tree, edit.path)):
            return True  # A nested repository has become plain files.
        hunks = await self._hunks(tree, edit.before, edit.after)
        if hunks and any(has_moved_to(hunks, text) for text in new_files.values()):
            return True
        # One line may well be added to an existing file by chance.
        if hunks and len(_added_lines(hunks)) > 1 and has_moved_to(hunks, await self._added_to_other_files(now)):
            return True
        if content in (None, edit.before, edit.committed):
            return False
        since = await hunks_between(git, tree, edit.before, content) if edit.before and content else None
        return not (hunks and since) or is_edit_there(hunks, since)

    async def _hunks(self, tree: str, old: str | None, new: str) -> list[Hunk] | None:
        git = self._attempt.trees.snapshots.reader(tree)
        if old:
            return await hunks_between(git, tree, old, new)
        text = await text_of(git, tree, new)
        return None if text is None else [Hunk(0, [], text.splitlines())]

    async def _new_files(self, now: Snapshot) -> dict[str, str]:
        """Returns, by content id, the text of each new file, which may be the work under another name."""
        then = self._change.then
        if then is None or self._change.files is None or now is not self._change.now:
            return {}
        if self._new_texts is None:
            git = self._attempt.trees.snapshots.reader(now.repository)
            changes = await self._attempt.trees.snapshots.changes(then, now)
            added = [
                each.after for each in changes if each.after and not (each.before or each.path in self._deleted_paths)
            ]
            self._new_texts = dict.fromkeys(added, "")
            for content in added[:_MOST_COMPARED_FILES]:
                self._new_texts[content] = await text_of(git, now.repository, content) or ""
        return self._new_texts

    async def _added_to_other_files(self, now: Snapshot) -> str:
        """Returns the lines that were added from outside to the existing files that the run has not changed."""
        then = self._change.then
        if then is None or self._change.files is None or now is not self._change.now:
            return ""
        if self._added_text is None:
            git = self._attempt.trees.snapshots.reader(now.repository)
            left_by_nodes = self._attempt.history.effects.trees[self._tree].left_by_nodes
            changes = await self._attempt.trees.snapshots.changes(then, now)
            lines: list[str] = []
            for each in changes[:_MOST_COMPARED_FILES]:
                if each.before and each.after and each.path not in left_by_nodes:
                    lines += _added_lines(await hunks_between(git, now.repository, each.before, each.after) or [])
            self._added_text = "".join(lines)
        return self._added_text

    @cached_property
    def _deleted_paths(self) -> set[str]:
        """Returns the paths that the run deleted. One that comes back is no new file."""
        changes = (each for record in self._records for each in self._attempt.history.effects.changes[record.event.key])
        return {each.path for each in changes if each.after is None}

    async def _contents_of(self, snapshot: Snapshot) -> Mapping[str, str]:
        if snapshot not in self._contents:
            self._contents[snapshot] = await self._attempt.trees.snapshots.contents(snapshot)
        return self._contents[snapshot]

    async def _untracked(self, now: Snapshot) -> Collection[str]:
        if self._untracked_paths is None:
            uncommitted = await self._attempt.trees.snapshots.uncommitted(now)
            self._untracked_paths = {each.path for each in uncommitted if each.before is None}
        return self._untracked_paths


def is_commit(record: Record) -> bool:
    """Tells whether the execution committed, as opposed to switching to a branch that has other files."""
    move = record.event.move
    if move is None or move.commit == move.old_commit:
        return False
    return move.branch == move.old_branch or not record.event.changes


def _base_commit(record: Record) -> str | None:
    """Returns the commit on top of which the execution made its edits."""
    event = record.event
    if event.move:
        return event.move.old_commit if is_commit(record) else event.move.commit
    return event.snapshot.commit if event.snapshot else None


def with_lost_files(attempt: AttemptContext) -> list[str]:
    """Returns the keys of the executions whose `expect.files` are gone, and of all inside them."""
    history = attempt.history
    worktrees = attempt.trees.worktrees.by_folder
    current = [*history.records.latest.values(), *history.records.provisional.values()]
    records = [each for each in current if each.event.expected_files]
    if not records:
        return []
    removed = (folder for folder, each in worktrees.items() if each.finished or not is_intact(each.worktree))
    with_their_worktree = tuple(f"{glob.escape(folder)}/" for folder in removed)
    keys: list[str] = []
    for record in records:
        patterns = [each for each in record.event.expected_files if not each.startswith(with_their_worktree)]
        if not all(next(glob.iglob(each, recursive=True), "") for each in patterns):
            keys += [record.event.key, *history.executions.inside(record.event.key)]
    return keys
