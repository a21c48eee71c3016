"""`import`: unpacks into a scratch folder and checks all there. Only then does it touch the store and the checkout."""

import os
import shutil
import tempfile
import time
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from sandrun.archive.commits import check_lfs_objects, open_bundle, place_lfs_objects
from sandrun.archive.manifest import ListedSnapshot, Tree
from sandrun.archive.paths import refuse
from sandrun.archive.record import Rewriter, claim_idle_run, course_of, relocate_sessions
from sandrun.archive.snapshots import Listing, list_present, list_recorded, plain_sorter, rebuild
from sandrun.archive.trees import ArrivingTree, Tips, plan_branches, require_short_list, unchanged_since
from sandrun.archive.zip_file import BUNDLE, LFS, Archive, open_archive
from sandrun.disk import PRIVATE_FOLDER, make_ignored_folder
from sandrun.engine.resuming.format_1.notes import TreeNote, last_notes
from sandrun.engine.resuming.history import History
from sandrun.engine.resuming.relocation import Relocation
from sandrun.errors import GitError, RecordAccessError, RepositoryError, SandboxError
from sandrun.events import Worktree
from sandrun.git import worktrees
from sandrun.git.calls import Git
from sandrun.git.copies import copy_missing, is_copy
from sandrun.git.layout import repository_of
from sandrun.git.snapshots import Snapshots
from sandrun.maintenance.clean import git_for
from sandrun.process.spawn import Spawner
from sandrun.records.answers import AnswerFiles
from sandrun.records.imports import ImportNote
from sandrun.records.state import RunState
from sandrun.records.store import RunFolder, Store
from sandrun.records.worktrees import KEPT_SUFFIX, kept_folder
from sandrun.records.written_files import note_as_no_change, note_written
from sandrun.sandbox.confinement import Confinement
from sandrun.text import some


@dataclass
class Imported:
    state: RunState
    was_here: bool = False
    notes: list[str] = field(default_factory=list)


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
            raise RepositoryError(f"{error.info.message}\n{error.info.detail or ''}".strip()) from None


class _Importer:
    def __init__(self, store: Store, archive: Archive, scratch: Path, directory: Path, held: AsyncExitStack) -> None:
        self._store, self._archive, self._scratch, self._held = store, archive, scratch, held
        self._manifest, self._folder = archive.manifest, store.folder(archive.manifest.run_id)
        self._root = _root_for(archive, directory)
        self._moves = {self._manifest.home: str(store.home), self._manifest.root: self._root}
        self._spawner = held.enter_context(closing(Spawner()))
        self._git = Git(self._spawner, notes=scratch / "steps")
        self._confinement = Confinement(self._spawner, store.home)
        held.push_async_callback(self._confinement.stop)
        self._older, self._leaving = History(), list[Worktree]()
        """What the store's own copy of the run says, and its worktrees."""
        self._older_notes: dict[str, TreeNote] = {}
        """What it says in place of snapshots, if it is of format 1."""
        self._branches: dict[str, Tips] = {}
        self._trees: list[tuple[ArrivingTree, Worktree | None]] = []

    async def run(self, file: Path, workflow: Path | None) -> Imported:
        manifest, local = self._manifest, self._claim_local_copy()
        both = await open_bundle(self._git, self._root, manifest, self._scratch / BUNDLE) if manifest.is_in_git else ""
        rewriter = await self._rewriter(workflow, local)
        imported = Imported(state := rewriter.rewrite())
        if local and not self._is_newer_than(local, state):
            self._take_answers(state)
            return Imported(self._folder.read(), was_here=True)
        relocate_sessions(self._scratch / "sessions", self._moves, self._archive.grow)
        if both:
            check_lfs_objects(self._scratch / LFS)
            await self._check_git(both, state)
        missing = {str(self._top_of(tree)): self._missing(tree) for tree in manifest.trees if self._missing(tree)}
        ImportNote(manifest.origin, len(state.attempts) + 1, missing).write(self._scratch / "record")
        async with AsyncExitStack() as undo:
            await self._place(imported, local is not None, undo)
            rewriter.check_links()
            rewriter.rename_snapshots(await self._rebuild_snapshots())
            for worktree in filter(None, (worktree for _, worktree in self._trees)):
                copy_missing(worktree)
            if local:
                undo.callback(self._folder.path.rename(self._scratch / "older").rename, self._folder.path)
            self._store.adopt(self._scratch / "record", self._folder)
            undo.pop_all()
        note_written(self._folder, file)
        for tree in manifest.trees:
            note_as_no_change(self._folder, str(self._top_of(tree)), tree.private)
        if rewriter.lost_sessions:
            fix = "if a later node carries one on, resume with --from the node that began it"
            imported.notes.append(f"the sessions of {some(list(rewriter.lost_sessions))} stayed behind; {fix}")
        return imported

    def _claim_local_copy(self) -> RunState | None:
        if not self._folder.path.exists():
            return None
        claim_idle_run(self._folder, self._held)
        local = self._folder.read(self._older.apply)
        self._older_notes = last_notes(self._folder.path)
        self._leaving = [each.worktree for each in local.worktrees.by_folder.values() if each.is_kept]
        return local

    async def _rewriter(self, workflow: Path | None, local: RunState | None) -> Rewriter:
        trees = {str(self._top_of(tree)) for tree in self._manifest.trees}
        if len(trees) < len(self._manifest.trees):
            refuse("its manifest has a tree twice")
        here = await self._git.branch_tips(self._root) if self._manifest.is_in_git else {}
        own = {each.worktree.branch for each in local.worktrees.by_folder.values()} if local else set()
        return Rewriter(
            record=self._scratch / "record",
            folder=self._folder,
            root=self._root,
            relocation=Relocation(self._moves),
            grow=self._archive.grow,
            workflow_file=str(workflow) if workflow else None,
            trees=trees,
            sessions="\n".join(self._archive.paths_in("sessions")),
            foreign_branches=set(here) - own,
        )

    def _is_newer_than(self, local: RunState, arriving: RunState) -> bool:
        run_id, journal = self._folder.id, self._scratch / "record/events.jsonl"
        if local.created.directory != arriving.created.directory:
            fix = "import it there, or with another SANDRUN_HOME"
            raise RecordAccessError(f"run {run_id} is in this store already, for {local.created.directory}; {fix}")
        ours = course_of(self._folder.journal)
        if course_of(journal, ours[0]) != ours:
            raise RecordAccessError(f"run {run_id} is here already, and has attempts that the archive lacks")
        return course_of(journal) != ours

    def _take_answers(self, arriving: RunState) -> None:
        """An answer that was given here first stays."""
        for question in arriving.choices_given:
            if answer := AnswerFiles(self._scratch / "record").read(question):
                AnswerFiles(self._folder.path).add(question, answer)

    def _top_of(self, tree: Tree | ListedSnapshot) -> Path:
        return self._folder.worktrees / tree.worktree if tree.worktree else Path(self._root)

    def _missing(self, tree: Tree) -> list[str]:
        return [path for path in tree.ignored if tree.worktree or not Path(self._root, path).exists()]

    def _git_for(self, worktree: Worktree | None) -> Git:
        git = git_for(self._spawner, self._folder, self._confinement, worktree) if worktree else self._git
        return replace(git, notes=self._git.notes)

    async def _git_to_fill(self, worktree: Worktree) -> Git:
        """In a new worktree, only a filter could run what a sandbox wrote. With none but LFS, git needs no sandbox."""
        settings = await self._git.config(self._root, "--name-only", "--get-regexp", r"^filter\.")
        if all(name.startswith("filter.lfs.") for name in settings.text.splitlines()):
            return self._git
        return self._git_for(worktree)

    async def _check_git(self, both: str, state: RunState) -> None:
        git, root, manifest = self._git, self._root, self._manifest
        leaving = [each.folder for each in self._leaving]
        self._branches = await plan_branches(git, root, both, manifest, self._older_tips(), leaving)
        trees = list(manifest.trees)
        branch, head = await git.branch_of(root), await git.commit_named(root, "HEAD")
        if all(tree.worktree for tree in trees) and (tips := self._branches.get(branch or "")) and tips.wanted != head:
            trees.append(Tree(worktree=None, branch=branch, commit=tips.wanted))
        for index, tree in enumerate(trees):
            top, part, tips = self._top_of(tree), f"trees/{index}", self._branches.get(tree.branch or "")
            record = state.worktrees.by_folder.get(str(top))
            if bool(tree.worktree) != bool(record) or (tree.branch and tree.commit and not tips):
                refuse("its manifest does not fit its record")
            commit = tips.wanted if tips else tree.commit
            arriving = ArrivingTree(tree, top, commit, self._scratch / part, self._archive.paths_in(part))
            await arriving.check(git, both)
            if not record:
                await arriving.check_checkout(git, await self._as_left(root) if index < len(manifest.trees) else None)
                if head and commit and not branch and not await git.contains(both, commit, head):
                    await self._require_on_a_ref(root, head)
            self._trees.append((arriving, record.worktree if record else None))
        for commit in {each.commit for each in manifest.snapshots if each.commit} - {each.commit for each in trees}:
            await require_short_list(git, both, commit)
        for worktree in self._leaving:
            await self._require_untouched(worktree)

    async def _as_left(self, tree: str) -> Listing | None:
        """By the last attempt of the store's older copy."""
        if snapshot := self._older.trees[tree].snapshot:
            return await list_recorded(self._git, self._root, self._folder.snapshots, snapshot)
        if note := self._older_notes.get(tree):
            files = {path: content for path, content in note.files.items() if path not in note.own_files}
            return Listing(note.commit, note.branch, files)
        return None

    def _older_tips(self) -> dict[str, str]:
        past, note = self._older.trees[self._root], self._older_notes.get(self._root)
        if past.snapshot is None and past.tips is None:
            return note.tips if note else {}
        tips = dict(past.tips or {})
        if past.snapshot and past.snapshot.branch and past.snapshot.commit:
            tips.setdefault(past.snapshot.branch, past.snapshot.commit)
        return tips

    async def _require_on_a_ref(self, top: str, head: str) -> None:
        if not (await self._git.run(self._root, "for-each-ref", "--count=1", "--contains", head)).text:
            raise RepositoryError(f"{top} is at {head[:10]}, which is on no branch; give it one, then import")

    async def _require_untouched(self, worktree: Worktree) -> None:
        """For a worktree of the older copy, which is to go."""
        if not worktrees.is_intact(worktree):
            raise RepositoryError(f"{worktree.folder} is in the way; move it, then import")
        noted = await self._as_left(worktree.folder)
        now = await list_present(self._git_for(worktree), worktree.folder, plain_sorter(), noted)
        if now.commit and not now.branch and not (noted and noted.commit == now.commit):
            await self._require_on_a_ref(worktree.folder, now.commit)
        successors = [each for each, _ in self._trees if str(each.top) == worktree.folder]
        edited = (path for path in now.files.keys() - unchanged_since(noted, now) if not is_copy(worktree, path))
        if paths := sorted(path for path in edited if not any(each.brings(path, now) for each in successors)):
            fix = "move them away or undo them, then import"
            raise RepositoryError(f"local changes in {worktree.folder} are in the way: {some(paths)}; {fix}")

    async def _place(self, imported: Imported, has_older: bool, undo: AsyncExitStack) -> None:
        folder, scratch = self._folder, self._scratch
        folder.home.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        if has_older:
            await self._retire_older(imported, undo)
        for part, place in (("artifacts", folder.artifacts), ("sessions", folder.sessions)):
            if part == "artifacts" or (scratch / part).exists():
                make_ignored_folder(place.parent)
                try:
                    place.mkdir(PRIVATE_FOLDER)  # Of two imports at once, only one gets past this.
                except FileExistsError:
                    fix = "unless another import is under way, move it, then import"
                    raise RecordAccessError(f"{place} is in the way; {fix}") from None
                undo.callback(shutil.rmtree, place)
                for each in scratch.glob(f"{part}/*"):
                    shutil.move(each, place)
        if self._manifest.is_in_git:
            await self._place_in_git(imported, undo)

    async def _rebuild_snapshots(self) -> dict[tuple[str, str], str]:
        """Returns the id that each has here, by its tree and its id in the record."""
        objects = RunFolder(self._scratch / "record").snapshots
        snapshots = Snapshots(self._git, objects, self._scratch / "indexes", plain_sorter())
        arrived = {each.top: each.paths for each, _ in self._trees}
        ids = {}
        for listed in self._manifest.snapshots:
            top = self._top_of(listed)
            ids[str(top), listed.id] = await rebuild(snapshots, self._root, listed, top, arrived.get(top, ()))
        return ids

    async def _retire_older(self, imported: Imported, undo: AsyncExitStack) -> None:
        """What git does not hold is kept, as when a worktree is removed."""
        folder = self._folder
        folder.make_private(folder.worktrees)
        kept = Path(tempfile.mkdtemp(KEPT_SUFFIX, f"before-import-{time.strftime('%F')}-", folder.worktrees))
        undo.callback(kept.rmdir)
        for place in filter(Path.exists, (folder.artifacts, folder.sessions)):
            undo.callback(place.rename(kept / place.parent.name).rename, place)
        imported.notes.append(f"it replaces an older copy, whose artifacts are kept in {kept}")
        for worktree in reversed(self._leaving):
            await worktrees.remove(self._git_for(worktree), worktree, kept_folder(worktree))

    async def _place_in_git(self, imported: Imported, undo: AsyncExitStack) -> None:
        git, root = self._git, self._root
        if (bundle := self._scratch / BUNDLE).exists():
            await git.run(root, "bundle", "unbundle", str(bundle), must_finish=True)
            await place_lfs_objects(git, root, self._scratch / LFS, undo)
        current = await git.branch_of(root)
        for branch, tips in self._branches.items():
            if branch != current:
                await self._move_branch(branch, tips, undo)
        for arriving, worktree in sorted(self._trees, key=lambda each: each[1] is not None):
            if worktree:
                imported.notes += await self._make_worktree(arriving, worktree, undo)
                continue
            await arriving.switch(git, undo)
            await arriving.fill(git, undo)
            if arriving.tree.branch != current:
                imported.notes.append(f"{root} is now on {arriving.tree.branch or 'a detached HEAD'}, as the run was")
                if current in self._branches:
                    await self._move_branch(current, self._branches[current], undo)

    async def _move_branch(self, branch: str, tips: Tips, undo: AsyncExitStack) -> None:
        if tips.now != tips.wanted:
            ref = f"refs/heads/{branch}"
            await self._git.run(self._root, "update-ref", "-m", "sandrun import", ref, tips.wanted, tips.now or "")
            back = (ref, tips.now) if tips.now else ("-d", ref)
            undo.push_async_callback(self._git.run, self._root, "update-ref", *back)

    async def _make_worktree(self, arriving: ArrivingTree, worktree: Worktree, undo: AsyncExitStack) -> list[str]:
        git = await self._git_to_fill(worktree)
        if os.path.lexists(worktree.folder):
            raise RepositoryError(f"{worktree.folder} is in the way; move it, then import")
        self._folder.make_private(self._folder.worktrees)
        undo.callback(_remove_if_empty, self._folder.worktrees)
        arriving.top.parent.mkdir(parents=True, exist_ok=True)
        undo.push_async_callback(worktrees.remove, git, worktree, self._scratch / "undone")
        warnings = await worktrees.enter(git, replace(worktree, copies=()), None)
        # Its folder goes as a whole, so the steps inside it need no undoing.
        await arriving.switch(git, AsyncExitStack())
        await arriving.fill(git, AsyncExitStack())
        return warnings


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _root_for(archive: Archive, directory: Path) -> str:
    repository = repository_of(directory)
    if archive.manifest.is_in_git and repository is None:
        raise RepositoryError(f"the run is of a git repository, and {directory} is in none; import it in a clone")
    if not archive.manifest.is_in_git and repository:
        raise RepositoryError(f"the run was in no git repository, and {directory} is in one; import it elsewhere")
    return repository or str(directory)
