"""`import`: puts an exported run into this store and this checkout.

The archive is unpacked into a scratch folder and checked there. Only then are the store and the checkout changed, and
each change is undone if a later one fails. If the store has an older copy of the run, the archive replaces it.
"""

import os
import shutil
import tempfile
import time
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from sandrun.archive.commits import check_lfs_objects, open_bundle, place_lfs_objects
from sandrun.archive.manifest import ListedSnapshot, Tree, refuse
from sandrun.archive.record import Rewriter, claim_idle_run, journal_digest, relocate_sessions
from sandrun.archive.trees import (
    ArrivingTree,
    Listing,
    Tips,
    list_present,
    list_recorded,
    plan_branches,
    rebuild_snapshot,
    require_short_list,
    unchanged_since,
)
from sandrun.archive.zip_file import BUNDLE, LFS, Archive, open_archive
from sandrun.disk import PRIVATE_FOLDER, make_ignored_folder
from sandrun.engine.history import History
from sandrun.errors import GitError, RecordAccessError, RepositoryError, SandboxError
from sandrun.event_values import Worktree
from sandrun.git import worktrees
from sandrun.git.calls import Git
from sandrun.git.copies import copy_missing, is_copy
from sandrun.git.layout import repository_of
from sandrun.git.snapshots import Snapshots
from sandrun.git.stand_ins import plain_sorter
from sandrun.maintenance.clean import git_for
from sandrun.process.spawn import Spawner
from sandrun.records.side_files import AnswerFiles, ImportNote, note_as_no_change, note_written
from sandrun.records.state import KEPT_SUFFIX, RunState, kept_folder
from sandrun.records.store import RunFolder, Store
from sandrun.resume.format_1_trees import TreeNote, last_notes
from sandrun.resume.relocation import Relocation
from sandrun.sandbox.confinement import Confinement
from sandrun.text import some


@dataclass(eq=False, repr=False)
class Imported:
    """What the user is told about an import."""

    state: RunState
    was_here: bool = False
    """The store had the run already, with the same attempts."""
    notes: list[str] = field(default_factory=list)
    """Sentences for the user."""


async def import_run(store: Store, file: Path, directory: Path, workflow: Path | None) -> Imported:
    async with AsyncExitStack() as held:
        archive = held.enter_context(open_archive(file))
        scratch = Path(held.enter_context(store.scratch_folder()))
        archive.unpack(scratch)
        make_ignored_folder(scratch)
        importer = _Importer(store, archive, scratch, directory, held)
        try:
            return await importer.run(file, workflow)
        except (GitError, SandboxError) as error:
            raise RepositoryError(error.info.message.strip()) from None


class _Importer:
    def __init__(self, store: Store, archive: Archive, scratch: Path, directory: Path, held: AsyncExitStack) -> None:
        self._store = store
        self._archive = archive
        self._manifest = archive.manifest
        self._scratch = scratch
        self._held = held
        self._folder = store.folder(archive.manifest.run_id)
        self._root = _root_for(archive, directory)
        self._moves = {self._manifest.home: str(store.home), self._manifest.root: self._root}
        """The path on this machine of each of the run's folders, by its path on the machine that exported it."""
        for folder in self._manifest.taken_over:
            self._moves[folder] = str(self._folder.worktrees / Path(folder).name)
        self._spawner = held.enter_context(closing(Spawner()))
        self._git = Git(self._spawner, notes=scratch / "steps")
        self._confinement = Confinement(self._spawner, store.home)
        held.push_async_callback(self._confinement.stop)

        # These describe the store's older copy of the run, if it has one.
        self._older_history = History()
        self._older_worktrees: list[Worktree] = []
        self._older_notes: dict[str, TreeNote] = {}
        """The last state of each tree, which a record of format 1 has in place of snapshots."""

        # The checks fill these in, and the later steps carry them out.
        self._branches: dict[str, Tips] = {}
        self._trees: list[tuple[ArrivingTree, Worktree | None]] = []

    async def run(self, file: Path, workflow: Path | None) -> Imported:
        manifest = self._manifest
        older = self._claim_older_copy()
        scratch_repository = None
        if manifest.is_in_git:
            scratch_repository = await open_bundle(self._git, self._root, manifest, self._scratch / BUNDLE)
        rewriter = await self._make_rewriter(workflow, older)
        state = rewriter.rewrite()
        if older and not self._has_new_events(older, state):
            self._take_answers(state)
            return Imported(self._folder.read(), was_here=True)
        relocate_sessions(self._scratch / "sessions", self._moves, self._archive.grow)
        if scratch_repository:
            check_lfs_objects(self._scratch / LFS)
            await self._check_git(scratch_repository, state)
        ImportNote(manifest.origin, len(state.attempts) + 1, self._missing_paths()).write(self._scratch / "record")

        imported = Imported(state)
        async with AsyncExitStack() as undo:
            await self._place(imported, rewriter, older is not None, undo)
            undo.pop_all()
        note_written(self._folder.path, file)
        for tree in manifest.trees:
            note_as_no_change(self._folder.path, str(self._top_of(tree)), tree.private)
        if rewriter.lost_sessions:
            fix = "if a later node carries one on, resume with --from the node that began it"
            imported.notes.append(f"the sessions of {some(list(rewriter.lost_sessions))} stayed behind; {fix}")
        return imported

    def _claim_older_copy(self) -> RunState | None:
        if not self._folder.path.exists():
            return None
        claim_idle_run(self._folder, self._held)
        older = self._folder.read(self._older_history.apply)
        self._older_notes = last_notes(self._folder.path)
        self._older_worktrees = [
            each.worktree for each in older.worktrees.by_folder.values() if each.is_kept and not each.new_owner
        ]
        return older

    async def _make_rewriter(self, workflow: Path | None, older: RunState | None) -> Rewriter:
        trees = {str(self._top_of(tree)) for tree in self._manifest.trees}
        if len(trees) < len(self._manifest.trees):
            refuse("its manifest has a tree twice")
        foreign_branches: set[str] = set()
        if self._manifest.is_in_git:
            foreign_branches.update(await self._git.branch_tips(self._root))
        if older:
            foreign_branches -= {each.worktree.branch for each in older.worktrees.by_folder.values()}
        return Rewriter(
            record=self._scratch / "record",
            folder=self._folder,
            root=self._root,
            relocation=Relocation(self._moves),
            grow=self._archive.grow,
            workflow_file=str(workflow) if workflow else None,
            trees=trees,
            sessions="\n".join(self._archive.paths_in("sessions")),
            foreign_branches=foreign_branches,
        )

    def _has_new_events(self, older: RunState, arriving: RunState) -> bool:
        """Returns whether the archive goes further than the store's copy. It raises if the two have parted ways."""
        run_id = self._folder.id
        if older.created.directory != arriving.created.directory:
            fix = "import it there, or with another SANDRUN_HOME"
            raise RecordAccessError(f"run {run_id} is in this store already, for {older.created.directory}; {fix}")
        journal = self._scratch / "record/events.jsonl"
        ours = journal_digest(self._folder.journal)
        if journal_digest(journal, ours.events) != ours:
            raise RecordAccessError(f"run {run_id} is here already, and has attempts that the archive lacks")
        return journal_digest(journal) != ours

    def _take_answers(self, arriving: RunState) -> None:
        """Adds the archive's answers to the store's copy. An answer that was given here first stays."""
        for question in arriving.choices_given:
            answer = AnswerFiles(self._scratch / "record").read(question)
            if answer:
                AnswerFiles(self._folder.path).add(question, answer)

    def _top_of(self, tree: Tree | ListedSnapshot) -> Path:
        if tree.worktree:
            return self._folder.worktrees / tree.worktree
        return Path(self._root)

    def _missing_paths(self) -> dict[str, list[str]]:
        """Returns, by tree, the ignored paths that the run wrote and that this machine lacks."""
        missing = {}
        for tree in self._manifest.trees:
            paths = [path for path in tree.ignored if tree.worktree or not Path(self._root, path).exists()]
            if paths:
                missing[str(self._top_of(tree))] = paths
        return missing

    def _git_for(self, worktree: Worktree) -> Git:
        git = git_for(self._spawner, self._folder, self._confinement, worktree)
        return replace(git, notes=self._git.notes)

    async def _git_to_fill(self, worktree: Worktree) -> Git:
        """Returns the git that fills a new worktree.

        Only a filter could run what a sandbox wrote there. So with no filter but LFS, git needs no sandbox.
        """
        settings = await self._git.config(self._root, "--name-only", "--get-regexp", r"^filter\.")
        if all(name.startswith("filter.lfs.") for name in settings.text.splitlines()):
            return self._git
        return self._git_for(worktree)

    # Checks, which change nothing

    async def _check_git(self, scratch: str, state: RunState) -> None:
        """Plans the branches and the trees. `scratch` is a repository with the commits of both sides."""
        git = self._git
        manifest = self._manifest
        leaving = [worktree.folder for worktree in self._older_worktrees]
        self._branches = await plan_branches(git, self._root, scratch, manifest, self._older_tips(), leaving)
        branch = await git.branch_of(self._root)
        head = await git.commit_named(self._root, "HEAD")

        trees = list(manifest.trees)
        has_checkout = any(not tree.worktree for tree in trees)
        tips = self._branches.get(branch or "")
        if not has_checkout and tips and tips.wanted != head:
            # The run only merged into the branch that is checked out here, so the checkout has to follow it.
            trees.append(Tree(worktree=None, branch=branch, commit=tips.wanted))

        for index, tree in enumerate(trees):
            record = state.worktrees.by_folder.get(str(self._top_of(tree)))
            arriving = self._arriving_tree(tree, f"trees/{index}", is_worktree=record is not None)
            await arriving.check(git, scratch)
            if record:
                self._trees.append((arriving, record.worktree))
                continue
            left = await self._left_by_older_copy(self._root) if has_checkout else None
            await arriving.check_checkout(git, left)
            if head and arriving.commit and not branch and not await git.contains(scratch, arriving.commit, head):
                await self._require_on_a_ref(self._root, head)
            self._trees.append((arriving, None))

        snapshot_commits = {snapshot.commit for snapshot in manifest.snapshots if snapshot.commit}
        for commit in snapshot_commits - {tree.commit for tree in trees}:
            await require_short_list(git, scratch, commit)
        for worktree in self._older_worktrees:
            await self._require_untouched(worktree)

    def _arriving_tree(self, tree: Tree, part: str, is_worktree: bool) -> ArrivingTree:
        tips = self._branches.get(tree.branch or "")
        lacks_branch = tree.branch and tree.commit and not tips
        if bool(tree.worktree) != is_worktree or lacks_branch:
            refuse("its manifest does not fit its record")
        commit = tips.wanted if tips else tree.commit
        return ArrivingTree(tree, self._top_of(tree), commit, self._scratch / part, self._archive.paths_in(part))

    async def _left_by_older_copy(self, tree: str) -> Listing | None:
        """Returns a tree's state at the end of the older copy's last attempt."""
        snapshot = self._older_history.effects.trees[tree].snapshot
        if snapshot:
            return await list_recorded(self._git, self._root, self._folder.snapshots, snapshot)
        note = self._older_notes.get(tree)
        if note:
            files = {path: content for path, content in note.files.items() if path not in note.own_files}
            return Listing(note.commit, note.branch, files)
        return None

    def _older_tips(self) -> dict[str, str]:
        """Returns the tips at which the older copy's last attempt left its branches."""
        past = self._older_history.effects.trees[self._root]
        note = self._older_notes.get(self._root)
        if past.snapshot is None and past.tips is None:
            return note.tips if note else {}
        tips = dict(past.tips or {})
        if past.snapshot and past.snapshot.branch and past.snapshot.commit:
            tips.setdefault(past.snapshot.branch, past.snapshot.commit)
        return tips

    async def _require_on_a_ref(self, top: str, head: str) -> None:
        """Refuses to leave a detached HEAD whose commits would then be lost."""
        refs = await self._git.run(self._root, "for-each-ref", "--count=1", "--contains", head)
        if not refs.text:
            raise RepositoryError(f"{top} is at {head[:10]}, which is on no branch; give it one, then import")

    async def _require_untouched(self, worktree: Worktree) -> None:
        """Refuses if a worktree of the older copy, which is about to be removed, has work that would be lost."""
        if not worktrees.is_intact(worktree):
            raise RepositoryError(f"{worktree.folder} is in the way; move it, then import")
        left = await self._left_by_older_copy(worktree.folder)
        now = await list_present(self._git_for(worktree), worktree.folder, plain_sorter(), left)
        is_at_same_commit = left is not None and left.commit == now.commit
        if now.commit and not now.branch and not is_at_same_commit:
            await self._require_on_a_ref(worktree.folder, now.commit)
        successors = [arriving for arriving, _ in self._trees if str(arriving.top) == worktree.folder]
        lost = []
        for path in sorted(now.files.keys() - unchanged_since(left, now)):
            if not is_copy(worktree, path) and not any(each.brings_same(path, now) for each in successors):
                lost.append(path)
        if lost:
            fix = "move them away or undo them, then import"
            raise RepositoryError(f"local changes in {worktree.folder} are in the way: {some(lost)}; {fix}")

    # Changes, each of which adds to `undo` how it is taken back

    async def _place(self, imported: Imported, rewriter: Rewriter, has_older: bool, undo: AsyncExitStack) -> None:
        """Puts everything in place. The record comes last, so no other command sees half a run."""
        folder = self._folder
        folder.home.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        if has_older:
            await self._retire_older(imported, undo)
        self._place_part("artifacts", folder.artifacts, undo)
        if (self._scratch / "sessions").exists():
            self._place_part("sessions", folder.sessions, undo)
        if self._manifest.is_in_git:
            await self._place_in_git(imported, undo)
        rewriter.check_links()
        rewriter.rename_snapshots(await self._rebuild_snapshots())
        for _, worktree in self._trees:
            if worktree:
                copy_missing(worktree)
        if has_older:
            _rename(folder.path, self._scratch / "older", undo)
        self._store.adopt(self._scratch / "record", folder)

    def _place_part(self, part: str, place: Path, undo: AsyncExitStack) -> None:
        make_ignored_folder(place.parent)
        try:
            place.mkdir(PRIVATE_FOLDER)  # Of two imports at once, only one gets past this.
        except FileExistsError:
            fix = "unless another import is under way, move it, then import"
            raise RecordAccessError(f"{place} is in the way; {fix}") from None
        undo.callback(shutil.rmtree, place)
        for each in self._scratch.glob(f"{part}/*"):
            shutil.move(each, place)

    async def _rebuild_snapshots(self) -> dict[tuple[str, str], str]:
        """Returns the new id of each snapshot, by its tree and its id in the record."""
        objects = RunFolder(self._scratch / "record").snapshots
        snapshots = Snapshots(self._git, objects, self._scratch / "indexes", plain_sorter())
        arrived = {each.top: each.paths for each, _ in self._trees}
        ids = {}
        for listed in self._manifest.snapshots:
            top = self._top_of(listed)
            ids[str(top), listed.id] = await rebuild_snapshot(snapshots, self._root, listed, top, arrived.get(top, ()))
        return ids

    async def _retire_older(self, imported: Imported, undo: AsyncExitStack) -> None:
        """Removes the older copy's worktrees. Whatever git does not hold is kept, as it is when `clean` removes one."""
        folder = self._folder
        folder.make_side_folder(folder.worktrees)
        kept = Path(tempfile.mkdtemp(KEPT_SUFFIX, f"before-import-{time.strftime('%F')}-", folder.worktrees))
        undo.callback(kept.rmdir)
        for place in (folder.artifacts, folder.sessions):
            if place.exists():
                _rename(place, kept / place.parent.name, undo)
        imported.notes.append(f"it replaces an older copy, whose artifacts are kept in {kept}")
        for worktree in reversed(self._older_worktrees):
            await worktrees.remove(self._git_for(worktree), worktree, kept_folder(worktree))

    async def _place_in_git(self, imported: Imported, undo: AsyncExitStack) -> None:
        git = self._git
        root = self._root
        bundle = self._scratch / BUNDLE
        if bundle.exists():
            await git.run(root, "bundle", "unbundle", str(bundle), must_finish=True)
            await place_lfs_objects(git, root, self._scratch / LFS, undo)
        current = await git.branch_of(root)
        for branch, tips in self._branches.items():
            if branch != current:
                await self._move_branch(branch, tips, undo)
        # The checkout goes first, as it may be on a branch that a worktree needs.
        checkouts = [arriving for arriving, worktree in self._trees if worktree is None]
        for arriving in checkouts:
            await arriving.switch(git, undo)
            await arriving.fill(git, undo)
            if arriving.tree.branch != current:
                imported.notes.append(f"{root} is now on {arriving.tree.branch or 'a detached HEAD'}, as the run was")
                if current in self._branches:
                    await self._move_branch(current, self._branches[current], undo)
        for arriving, worktree in self._trees:
            if worktree:
                imported.notes += await self._make_worktree(arriving, worktree, undo)

    async def _move_branch(self, branch: str, tips: Tips, undo: AsyncExitStack) -> None:
        if tips.now != tips.wanted:
            ref = f"refs/heads/{branch}"
            await self._git.run(self._root, "update-ref", "-m", "sandrun import", ref, tips.wanted, tips.now or "")
            back = (ref, tips.now) if tips.now else ("-d", ref)
            undo.push_async_callback(self._git.run, self._root, "update-ref", *back)

    async def _make_worktree(self, arriving: ArrivingTree, worktree: Worktree, undo: AsyncExitStack) -> list[str]:
        """Makes and fills a worktree, and returns any warnings."""
        git = await self._git_to_fill(worktree)
        if os.path.lexists(worktree.folder):
            raise RepositoryError(f"{worktree.folder} is in the way; move it, then import")
        self._folder.make_side_folder(self._folder.worktrees)
        undo.callback(_remove_if_empty, self._folder.worktrees)
        arriving.top.parent.mkdir(parents=True, exist_ok=True)
        undo.push_async_callback(worktrees.remove, git, worktree, self._scratch / "undone")
        warnings = await worktrees.enter(git, replace(worktree, copies=()), None)
        # Its folder goes as a whole, so the steps inside it need no undoing.
        await arriving.switch(git, AsyncExitStack())
        await arriving.fill(git, AsyncExitStack())
        return warnings


def _rename(old: Path, new: Path, undo: AsyncExitStack) -> None:
    old.rename(new)
    undo.callback(new.rename, old)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _root_for(archive: Archive, directory: Path) -> str:
    """Returns the run's new root: the top of the checkout around `directory`, or outside git `directory` itself."""
    repository = repository_of(directory)
    if archive.manifest.is_in_git and repository is None:
        raise RepositoryError(f"the run is of a git repository, and {directory} is in none; import it in a clone")
    if not archive.manifest.is_in_git and repository:
        raise RepositoryError(f"the run was in no git repository, and {directory} is in one; import it elsewhere")
    return repository or str(directory)
