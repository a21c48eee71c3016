"""`export`: gathers a run's record, artifacts, sessions, commits and uncommitted files. It changes none of them."""

import os
import re
import stat
import tempfile
from collections import defaultdict
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from sandrun.archive.commits import lfs_objects_in, write_bundle
from sandrun.archive.manifest import ListedSnapshot, Manifest, Tree
from sandrun.archive.paths import is_inside, link_stays_inside, moves_with_record, walk
from sandrun.archive.record import claim_idle_run, is_portable_session, lies_in
from sandrun.archive.snapshots import Contents, Listing, list_present, list_recorded
from sandrun.archive.zip_file import BUNDLE, LFS, begins_like_an_archive, write_archive
from sandrun.disk import PRIVATE_FILE
from sandrun.engine.resuming.format_1.notes import last_notes
from sandrun.engine.resuming.history import History
from sandrun.engine.survivors import end_survivors
from sandrun.errors import GitError, RepositoryError, SandboxError, UsageError
from sandrun.events import Event, FileChange, NodeFinished, Snapshot, Worktree
from sandrun.git.caches import is_cache
from sandrun.git.calls import SUBMODULE_MODE, Git
from sandrun.git.committing import uncommitted
from sandrun.git.copies import is_copy
from sandrun.git.layout import layout_of, repository_of
from sandrun.git.recovery import recover
from sandrun.git.stand_ins import FileSorter, is_unread, stands_for_secret
from sandrun.git.worktrees import is_intact
from sandrun.maintenance.clean import git_for
from sandrun.masking import Masker
from sandrun.process.spawn import Spawner
from sandrun.records.files import DIFF_FILE
from sandrun.records.imports import Origin, read_import_note
from sandrun.records.store import RunFolder
from sandrun.records.written_files import note_written, written_files
from sandrun.sandbox.confinement import Confinement

_PARTS = {"trees": "uncommitted files", BUNDLE: "commits", "artifacts": "artifacts", "sessions": "agents' sessions"}
_ENV_FILE = re.compile(r"(^|/)\.env(\.[^/]*)?$")
_MADE_AS_NEEDED = re.compile(r"(^|/)(__pycache__|\.\w+_cache|\.coverage|\.hypothesis|\.DS_Store|[^/]*\.pyc)(/|$)")


@dataclass
class Exported:
    not_masked: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """Work that an archive cannot hold, such as a nested repository."""
    private: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    with_secrets: list[str] = field(default_factory=list)
    outside_git: str | None = None


async def export_run(folder: RunFolder, target: Path, masker: Masker) -> Exported:
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise UsageError(f"-o: {target} must be a regular file, in a folder that exists")
    if target.exists() and target.stat().st_size and not begins_like_an_archive(target):
        raise UsageError(f"-o: {target} exists and is no export of sandrun's; remove it, or name another file")
    async with AsyncExitStack() as held:
        claim_idle_run(folder, held).await_earlier_processes()
        await end_survivors(folder, has_crashed=False)
        spawner = held.enter_context(closing(Spawner()))
        held.push_async_callback((confinement := Confinement(spawner, folder.home)).stop)
        packer = _Packer(folder, target, spawner, confinement, masker)
        try:
            manifest = await packer.gather(Path(held.enter_context(tempfile.TemporaryDirectory()), BUNDLE))
        except (GitError, SandboxError) as error:
            raise RepositoryError(f"{error.info.message}\n{error.info.detail or ''}".strip()) from None
        # Beside the target, so that it appears whole or not at all.
        draft = Path(held.enter_context(tempfile.TemporaryDirectory(dir=target.parent, prefix=".")), "draft")
        draft.touch(PRIVATE_FILE)
        with draft.open("wb") as opened:
            write_archive(opened, manifest, packer.files)
        draft.replace(target)
        note_written(folder, target)
        return packer.exported


class _Packer:
    def __init__(
        self, folder: RunFolder, target: Path, spawner: Spawner, confinement: Confinement, masker: Masker
    ) -> None:
        self._folder, self._target, self._spawner, self._confinement = folder, target, spawner, confinement
        self._git, self._history = Git(spawner, notes=folder.git_notes), History()
        self._edited: dict[str, list[str]] = {}
        """By a node's folder, the files that its diff may show."""
        self._first_changes: dict[str, dict[str, FileChange]] = defaultdict(dict)
        """By tree and path."""
        self._state = folder.read(self._remember)
        self._sorter = FileSorter(masker.holds_secret, self._state.created.time, own_output=())
        self._format_1_notes = last_notes(folder.path)
        self._own_files = set(written_files(folder))
        """Each as its tree and its path there."""
        for tree, past in self._history.trees.items():
            self._own_files.update((tree, path) for path in past.own_files)
        for tree, note in self._format_1_notes.items():
            self._own_files.update((tree, path) for path in note.own_files)
        self._present: dict[str, tuple[Tree, Contents]] = {}
        """The trees whose files come along, by folder."""
        self._worktrees = [each.worktree for each in self._state.worktrees.by_folder.values()]
        self._with_copies = list({each.copies: each for each in self._worktrees}.values())
        self._repository = repository_of(Path(self._state.created.directory))
        self._root = self._repository or self._state.created.directory
        self._note = read_import_note(folder.path)
        self.files: dict[str, Path] = {}
        self.exported = Exported(outside_git=None if self._repository else self._root)

    def _remember(self, event: Event) -> None:
        self._history.apply(event)
        if isinstance(event, NodeFinished) and event.changes:
            for change in event.changes:
                self._first_changes[change.repository].setdefault(change.path, change)
            if event.folder:
                self._edited[event.folder] = [change.path for change in event.changes]

    def _is_copy(self, path: str) -> bool:
        return any(is_copy(worktree, path) for worktree in self._with_copies)

    async def gather(self, bundle: Path) -> Manifest:
        folder, created, home = self._folder, self._state.created, str(self._folder.home)
        self._require_one_repository()
        origin = self._note.origin if self._note else Origin(created.file, created.directory, self._root, home)
        manifest = Manifest(
            run_id=folder.id, root=self._root, home=home, origin=origin, is_in_git=self._repository is not None
        )
        if self._repository:
            await self._gather_git(manifest, bundle)
        for part, top, is_wanted in (
            ("record", folder.path, moves_with_record),
            ("sessions", folder.sessions, is_portable_session),
        ):
            regular = (path for path in walk(top) if is_inside(path) and stat.S_ISREG((top / path).lstat().st_mode))
            self.files |= {f"{part}/{path}": top / path for path in regular if is_wanted(path)}
        for node_folder, paths in self._edited.items():
            if any(map(self._is_copy, paths)):
                self.files.pop(f"record/{node_folder}/{DIFF_FILE}", None)
        for path in walk(folder.artifacts):
            self._add("artifacts", folder.artifacts, path)
        parts = {name.partition("/")[0] for name in self.files}
        manifest.not_masked = self.exported.not_masked = [words for part, words in _PARTS.items() if part in parts]
        return manifest

    def _require_one_repository(self) -> None:
        folder, worktrees = self._folder, self._state.worktrees
        repositories = {*worktrees.checkouts, *(each.repository for each in self._worktrees)}
        trees = {*self._history.trees, *self._first_changes} - worktrees.by_folder.keys() - {self._repository}
        if not os.path.isdir(self._root) or (self._root in trees | repositories and not self._repository):
            raise RepositoryError(f"run {folder.id} ran in {self._root}, which is gone")
        others = {tree for tree in trees if not lies_in(tree, self._root, folder.worktrees, folder.artifacts)}
        if others := others | repositories - {self._root}:
            raise RepositoryError(f"run {folder.id} worked in {min(others)}, and an export holds only {self._root}")
        self.exported.left_out += sorted(trees)

    def _add(self, part: str, top: Path, path: str) -> None:
        file, mode = top / path, (top / path).lstat().st_mode
        is_link = stat.S_ISLNK(mode) and link_stays_inside(path, os.readlink(file))
        if is_inside(path) and (is_link or stat.S_ISREG(mode) or (stat.S_ISDIR(mode) and part == "artifacts")):
            if file != self._target:
                self.files[f"{part}/{path}"] = file
        elif str(file) not in self.exported.left_out:
            self.exported.left_out.append(str(file))

    async def _gather_git(self, manifest: Manifest, bundle: Path) -> None:
        git, root, history = self._git, self._root, self._history
        await recover(git, root)
        if self._has_worked_in_checkout():
            manifest.trees.append(await self._tree(None, 0))
        for worktree in self._worktrees:
            if is_intact(worktree):
                manifest.trees.append(await self._tree(worktree, len(manifest.trees)))
            elif os.path.isdir(worktree.folder):
                self.exported.left_out.append(worktree.folder)
        manifest.snapshots = await self._list_snapshots()
        moves = [record.event.move for record in history.trees[root].moves if record.event.move]
        names = {name for each in self._worktrees for name in (each.branch, each.target)}
        names |= {each.branch for each in manifest.trees} | {move.branch for move in moves}
        manifest.branches = {name: tip for name, tip in (await git.branch_tips(root)).items() if name in names}
        noted = self._noted_commits()
        tips = [*sorted(manifest.commits), *(each.base for each in self._worktrees), *noted]
        checkouts = (each.commit for each in self._state.worktrees.checkouts.values())
        for candidate in filter(None, [*checkouts, *(move.old_commit for move in moves[:1]), *noted[:1], "HEAD"]):
            if start := await git.commit_named(root, candidate):
                manifest.anchors, revisions = await write_bundle(git, root, start, [start, *tips], bundle)
                for name, file in (await lfs_objects_in(git, root, revisions)).items():
                    self.files[f"{LFS}/{name}"] = file
                break
        if bundle.exists():
            self.files[BUNDLE] = bundle

    def _noted_commits(self) -> list[str]:
        """Where the last attempt left the run's trees and branches. The checkout comes first."""
        commits: list[str | None] = []
        for tree in (self._root, *self._state.worktrees.by_folder):
            past = self._history.trees[tree]
            if past.snapshot:
                commits.append(past.snapshot.commit)
            commits += (past.tips or {}).values()
            if note := self._format_1_notes.get(tree):
                commits += [note.commit, *note.tips.values()]
        return list(filter(None, commits))

    def _has_worked_in_checkout(self) -> bool:
        """A run that was killed, or that an earlier release recorded, may have done so without a word of it."""
        history = self._history
        is_named = any(each.event.tree == self._root for each in (history.records | history.provisional).values())
        has_changed_it = history.trees[self._root].moves or self._first_changes[self._root]
        return bool(is_named or has_changed_it or not self._worktrees or self._state.status == "crashed")

    def _name_of(self, tree: str) -> str | None:
        return None if tree == self._root else os.path.relpath(tree, self._folder.worktrees)

    async def _list(self, snapshot: Snapshot | None) -> Listing | None:
        if snapshot is None:
            return None
        return await list_recorded(self._git, self._root, self._folder.snapshots, snapshot)

    async def _list_snapshots(self) -> list[ListedSnapshot]:
        """The last of each tree in which the run may go on, and those before the nodes that a kill cut off."""
        history, worktrees = self._history, self._state.worktrees.by_folder
        trees = [self._root, *(folder for folder, each in worktrees.items() if not each.finished)]
        snapshots = [*(history.trees[tree].snapshot for tree in trees), *history.cut_off.values()]
        listed = []
        for snapshot in dict.fromkeys(each for each in snapshots if each and each.repository in trees):
            if listing := await self._list(snapshot):
                listed.append(self._as_it_moves(snapshot, listing.files))
        return listed

    def _as_it_moves(self, snapshot: Snapshot, files: Contents) -> ListedSnapshot:
        """Without the files that stay behind on purpose, as their absence is no change."""
        top, unread = snapshot.repository, []
        if top in self._present:
            tree, present = self._present[top]
            private = set(tree.private)
            files = {path: content for path, content in files.items() if path not in private}
            unread = [path for path, content in files.items() if is_unread(content) and content == present.get(path)]
        elif top == self._root:
            files = {}
        files = {path: content for path, content in files.items() if is_inside(path)}
        name = self._name_of(top)
        return ListedSnapshot(worktree=name, id=snapshot.id, commit=snapshot.commit, files=files, unread=unread)

    async def _tree(self, worktree: Worktree | None, index: int) -> Tree:
        top = worktree.folder if worktree else self._root
        git = git_for(self._spawner, self._folder, self._confinement, worktree) if worktree else self._git
        changes = await uncommitted(git, top, ignore_submodules="dirty")
        layout, has_conflict = layout_of(top), any("U" in state or state in ("AA", "DD") for state, _ in changes)
        if has_conflict or layout.is_merging() or layout.is_rebasing():
            raise RepositoryError(f"{top} is in the middle of a merge or a rebase; finish or abort it, then export")
        now = await list_present(git, top, self._sorter, await self._list(self._history.trees[top].snapshot))
        tree = Tree(worktree=self._name_of(top), branch=now.branch, commit=now.commit)
        self._present[top] = tree, now.files
        users_own = self._users_own(top, now.files)
        for state, path in changes:
            is_untracked = state == "??"
            if (is_untracked and path in users_own) or (state[0] in "?A" and self._is_copy(path)):
                tree.private.append(path)
            elif not (is_untracked and (is_cache(path) or (top, path) in self._own_files)):
                self._add_change(tree, f"trees/{index}", Path(top), state, path)
                if stands_for_secret(now.files.get(path)):
                    self.exported.with_secrets.append(f"{top}/{path}")
        repositories = (f"{top}/{path}" for path, content in now.files.items() if _is_repository(top, path, content))
        self.exported.left_out += [each for each in repositories if each not in self.exported.left_out]
        self.exported.private = list(dict.fromkeys([*self.exported.private, *tree.private]))
        tree.ignored = await self._ignored(git, top)
        self.exported.ignored += [path for path in tree.ignored if path not in self.exported.ignored]
        return tree

    def _users_own(self, top: str, files: Contents) -> set[str]:
        """Those that may be the user's logins or data. A node's edit makes data its work, but never a login."""
        edited = self._first_changes[top].keys()
        made = {path for path, change in self._first_changes[top].items() if change.before is None}
        logins = {path for path, content in files.items() if stands_for_secret(content) or _ENV_FILE.search(path)}
        data = {path for path, content in files.items() if is_unread(content)}
        return (logins - made) | (data - edited)

    def _add_change(self, tree: Tree, part: str, top: Path, state: str, path: str) -> None:
        file = top / path
        if "D" in state or file.parent.resolve() != file.parent or not os.path.lexists(file):
            tree.deleted.append(path)
            tree.unindexed += [path] * (state[0] == "D")
        else:
            self._add(part, top, path)
            tree.staged += [path] * (state[0] not in " ?" and f"{part}/{path}" in self.files)

    async def _ignored(self, git: Git, top: str) -> list[str]:
        options = ("-z", "--others", "--ignored", "--exclude-standard", "--directory")
        paths = [path.rstrip("/") for path in (await git.run(top, "ls-files", *options, access="read")).fields]
        earlier = self._note.missing_before(len(self._state.attempts) + 1).get(top, []) if self._note else []
        created = self._state.created
        return earlier + [
            path
            for path in filter(is_inside, paths)
            if not (_MADE_AS_NEEDED.search(path) or self._is_copy(path))
            if (file := Path(top, path)) not in (self._target, Path(created.file)) and self._is_of_run(file)
        ]

    def _is_of_run(self, file: Path) -> bool:
        in_store = file.is_relative_to(self._folder.home) and not file.is_relative_to(self._folder.worktrees)
        is_ours = in_store or self._folder.home.is_relative_to(file)
        return not is_ours and file.lstat().st_ctime >= self._state.created.time


def _is_repository(top: str, path: str, content: str | None) -> bool:
    return (content or "").startswith(SUBMODULE_MODE) and os.path.isdir(f"{top}/{path}")
