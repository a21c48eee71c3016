"""`export`: gathers a run's record, artifacts, sessions, commits and uncommitted files, and changes none of them.

The user's own logins and data stay behind, even where they lie among the run's files. The record and the sessions
go masked. The run's work goes as it is, so work that holds a known secret is refused.
"""

import os
import re
import stat
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from sandrun.archive import secret_search
from sandrun.archive.commits import added_text_in, lfs_objects_in, write_bundle
from sandrun.archive.manifest import (
    ListedSnapshot,
    Manifest,
    Tree,
    is_inside,
    lies_in,
    link_stays_inside,
    moves_with_record,
    walk,
)
from sandrun.archive.record import claim_idle_run
from sandrun.archive.trees import Contents, Listing, list_present, list_recorded
from sandrun.archive.zip_file import BUNDLE, LFS, begins_like_an_archive, write_archive
from sandrun.disk import PRIVATE_FILE
from sandrun.engine.history import History
from sandrun.engine.survivors import end_survivors
from sandrun.errors import GitError, RepositoryError, SandboxError, UsageError
from sandrun.event_values import FileChange, HeadMove, Snapshot
from sandrun.events import Event, NodeFinished
from sandrun.git.calls import SUBMODULE_MODE, Git
from sandrun.git.copies import is_copy
from sandrun.git.layout import layout_of, repository_of
from sandrun.git.recovery import recover
from sandrun.git.stand_ins import FileSorter, is_unread, stands_for_secret
from sandrun.git.status import is_cache, is_made_as_needed, uncommitted
from sandrun.git.worktrees import is_intact
from sandrun.maintenance.clean import git_for
from sandrun.masking import Masker
from sandrun.process.spawn import Spawner
from sandrun.records.files import DIFF_FILE
from sandrun.records.side_files import Origin, note_written, read_import_note, written_files
from sandrun.records.store import RunFolder
from sandrun.resume.format_1_trees import last_notes
from sandrun.sandbox.confinement import Confinement
from sandrun.sandbox.sessions import append_masked, is_movable, masked_copy_of

_UNMASKED_PARTS = {
    "trees": "uncommitted files",
    BUNDLE: "commits",
    "artifacts": "artifacts",
}
_ENV_FILE = re.compile(r"(^|/)\.env(\.[^/]*)?$")


@dataclass(eq=False, repr=False)
class Exported:
    """What the user is told about an export."""

    not_masked: list[str] = field(default_factory=list)
    """The parts of the archive in which secrets are not masked."""
    left_out: list[str] = field(default_factory=list)
    """The work that an archive cannot hold, such as a nested repository."""
    private: list[str] = field(default_factory=list)
    """The user's own files, which were left out on purpose."""
    ignored: list[str] = field(default_factory=list)
    """The paths that the run wrote and git ignores."""
    outside_git: str | None = None
    """The run's directory, if it is in no repository. Its files are then not exported."""


async def export_run(folder: RunFolder, target: Path, masker: Masker) -> Exported:
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise UsageError(f"-o: {target} must be a regular file, in a folder that exists")
    if target.exists() and target.stat().st_size and not begins_like_an_archive(target):
        raise UsageError(f"-o: {target} exists and is no export of sandrun's; remove it, or name another file")
    async with AsyncExitStack() as held:
        claim_idle_run(folder, held).await_earlier_processes()
        await end_survivors(folder, has_crashed=False)
        spawner = held.enter_context(closing(Spawner()))
        confinement = Confinement(spawner, folder.home)
        held.push_async_callback(confinement.stop)
        packer = _Packer(folder, target, spawner, confinement, masker)
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory()))
        try:
            manifest = await packer.gather(scratch)
        except (GitError, SandboxError) as error:
            raise RepositoryError(error.info.message.strip()) from None
        # The draft lies beside the target, so that a rename makes the archive appear whole or not at all.
        draft_folder = held.enter_context(tempfile.TemporaryDirectory(dir=target.parent, prefix="."))
        draft = Path(draft_folder, "draft")
        draft.touch(PRIVATE_FILE)
        with draft.open("wb") as opened:
            write_archive(opened, manifest, packer.files)
        draft.replace(target)
        note_written(folder.path, target)
        return packer.exported


class _Packer:
    """Chooses the files of an archive, and makes its manifest."""

    def __init__(
        self, folder: RunFolder, target: Path, spawner: Spawner, confinement: Confinement, masker: Masker
    ) -> None:
        self._folder = folder
        self._target = target
        self._spawner = spawner
        self._confinement = confinement
        self._masker = masker
        self._git = Git(spawner, notes=folder.git_recovery)

        self._history = History()
        self._changed_by_node: dict[str, list[str]] = {}
        """The files that each node's diff may show, by the node's folder of logs."""
        self._first_changes: dict[str, dict[str, FileChange]] = defaultdict(dict)
        """The first change that a node made to each file, by tree and path."""
        self._made_by_agents: dict[str, set[str]] = defaultdict(set)
        """The files that agents created, by tree. They count as the run's work even if they look like logins."""
        self._session_ids: set[str] = set()
        """The sessions of the calls that have ended. What a killed call has written is not masked, and not needed."""
        self._state = folder.read(self._apply)
        self._format_1_notes = last_notes(folder.path)
        self._import_note = read_import_note(folder.path)

        self._repository = repository_of(Path(self._state.created.directory))
        self._root = self._repository or self._state.created.directory
        self._worktrees = [each.worktree for each in self._state.worktrees.by_folder.values()]
        self._one_worktree_per_copy_list = list({each.copies: each for each in self._worktrees}.values())
        self._own_files = self._find_own_files()
        self._sorter = FileSorter(masker.holds_secret, self._state.created.time, own_output=())
        self._gathered_trees: dict[str, tuple[Tree, Contents]] = {}
        """The trees whose uncommitted files are exported, by folder."""

        self.files: dict[str, Path] = {}
        """The files to write, by their names in the archive."""
        self.exported = Exported()
        if not self._repository:
            self.exported.outside_git = self._root

    def _apply(self, event: Event) -> None:
        self._history.apply(event)
        if isinstance(event, NodeFinished) and event.session_id:
            self._session_ids.add(event.session_id)
        if isinstance(event, NodeFinished) and event.changes:
            for change in event.changes:
                self._first_changes[change.repository].setdefault(change.path, change)
                if event.kind == "agent" and change.before is None:
                    self._made_by_agents[change.repository].add(change.path)
            if event.folder:
                self._changed_by_node[event.folder] = [change.path for change in event.changes]

    def _find_own_files(self) -> set[tuple[str, str]]:
        """Returns the files that sandrun itself wrote into a tree, such as a report, each as its tree and its path."""
        own_files = set(written_files(self._folder.path))
        for tree, past in self._history.effects.trees.items():
            own_files.update((tree, path) for path in past.own_files)
        for tree, note in self._format_1_notes.items():
            own_files.update((tree, path) for path in note.own_files)
        return own_files

    def _is_copy(self, path: str) -> bool:
        """Returns whether some worktree copies this path from the checkout, which makes it the user's own."""
        return any(is_copy(worktree, path) for worktree in self._one_worktree_per_copy_list)

    async def gather(self, scratch: Path) -> Manifest:
        """Fills `files` and `exported`, and returns the manifest. The files that it has to make go in `scratch`."""
        self._require_one_repository()
        created = self._state.created
        home = str(self._folder.home)
        origin = Origin(created.file, created.directory, self._root, home)
        if self._import_note:
            origin = self._import_note.origin
        manifest = Manifest(
            run_id=self._folder.id, root=self._root, home=home, origin=origin, is_in_git=self._repository is not None
        )
        folders = self._state.worktrees.by_folder
        manifest.taken_over = [each for each in folders if not Path(each).is_relative_to(self._folder.worktrees)]
        if self._repository:
            await recover(self._git, self._root)
            await self._gather_trees(manifest)
            manifest.snapshots = await self._list_snapshots()
            manifest.branches = await self._branch_tips(manifest)
            await self._gather_commits(manifest, scratch / BUNDLE)
        self._gather_store_files()
        self._gather_sessions(scratch / "sessions")
        work = {name: file for name, file in self.files.items() if name.startswith(("trees/", "artifacts/"))}
        secret_search.refuse_secrets_in_files(work, self._masker)
        parts = {name.partition("/")[0] for name in self.files}
        manifest.not_masked = [words for part, words in _UNMASKED_PARTS.items() if part in parts]
        self.exported.not_masked = manifest.not_masked
        return manifest

    def _require_one_repository(self) -> None:
        """Refuses if the run's root is gone, or the run worked outside it. Nested repositories are only left out."""
        folder = self._folder
        worktrees = self._state.worktrees
        repositories = {*worktrees.checkouts, *(each.repository for each in self._worktrees)}
        other_trees = (
            {*self._history.effects.trees, *self._first_changes} - worktrees.by_folder.keys() - {self._repository}
        )
        was_a_repository = self._root in other_trees or self._root in repositories
        if not os.path.isdir(self._root) or (was_a_repository and not self._repository):
            raise RepositoryError(f"run {folder.id} ran in {self._root}, which is gone")
        outside = {tree for tree in other_trees if not lies_in(tree, self._root, folder.worktrees, folder.artifacts)}
        outside |= repositories - {self._root}
        if outside:
            raise RepositoryError(f"run {folder.id} worked in {min(outside)}, and an export holds only {self._root}")
        self.exported.left_out += sorted(other_trees)

    def _gather_store_files(self) -> None:
        """Adds the record and the artifacts."""
        folder = self._folder
        for path in _regular_files_in(folder.path):
            if moves_with_record(path):
                self.files[f"record/{path}"] = folder.path / path
        for node_folder, paths in self._changed_by_node.items():
            if any(self._is_copy(path) for path in paths):  # The node's diff would show the user's own file.
                self.files.pop(f"record/{node_folder}/{DIFF_FILE}", None)
        for path in walk(folder.artifacts):
            self._add("artifacts", folder.artifacts, path)

    def _gather_sessions(self, scratch: Path) -> None:
        """Adds the sessions' masked copies. An imported or older session has none, so one is made in `scratch`."""
        sessions = self._folder.sessions
        for path in _regular_files_in(sessions):
            if is_movable(path) and any(each in path for each in self._session_ids):
                copy = masked_copy_of(sessions, path)
                if not copy.exists():
                    copy = scratch / path
                    append_masked(sessions, path, copy, self._masker)
                self.files[f"sessions/{path}"] = copy

    def _add(self, part: str, top: Path, path: str) -> None:
        """Adds a file of the run's work, or reports it as left out if an import would refuse it."""
        file = top / path
        mode = file.lstat().st_mode
        is_safe_link = stat.S_ISLNK(mode) and link_stays_inside(path, os.readlink(file))
        is_artifact_folder = stat.S_ISDIR(mode) and part == "artifacts"
        if is_inside(path) and (stat.S_ISREG(mode) or is_safe_link or is_artifact_folder):
            if file != self._target:
                self.files[f"{part}/{path}"] = file
        else:
            _add_once(self.exported.left_out, [str(file)])

    # Trees and their uncommitted files

    async def _gather_trees(self, manifest: Manifest) -> None:
        if self._has_worked_in_checkout():
            manifest.trees.append(await self._gather_tree(self._git, self._root, "trees/0"))
        for worktree in self._worktrees:
            if is_intact(worktree):
                git = git_for(self._spawner, self._folder, self._confinement, worktree)
                part = f"trees/{len(manifest.trees)}"
                manifest.trees.append(await self._gather_tree(git, worktree.folder, part))
            elif os.path.isdir(worktree.folder):
                self.exported.left_out.append(worktree.folder)

    def _has_worked_in_checkout(self) -> bool:
        # A run that was killed, or that an earlier release recorded, may have worked there without saying so.
        if self._state.status == "crashed" or not self._worktrees:
            return True
        history = self._history
        if history.effects.trees[self._root].moves or self._first_changes[self._root]:
            return True
        records = history.records.latest | history.records.provisional
        return any(record.event.tree == self._root for record in records.values())

    async def _gather_tree(self, git: Git, top: str, part: str) -> Tree:
        changes = await uncommitted(git, top, ignore_submodules="dirty")
        layout = layout_of(top)
        has_conflict = any("U" in status or status in ("AA", "DD") for status, _ in changes)
        if has_conflict or layout.is_merging() or layout.is_rebasing():
            raise RepositoryError(f"{top} is in the middle of a merge or a rebase; finish or abort it, then export")
        recorded = await self._list(self._history.effects.trees[top].snapshot)
        now = await list_present(git, top, self._sorter, recorded)
        tree = Tree(worktree=self._name_of(top), branch=now.branch, commit=now.commit)
        self._gathered_trees[top] = (tree, now.files)

        users_own = self._users_own_files(top, now.files)
        for status, path in changes:
            is_untracked = status == "??"
            is_new = status[0] in "?A"
            if (is_untracked and path in users_own) or (is_new and self._is_copy(path)):
                tree.private.append(self._masker.mask_text(path))
                continue
            if is_untracked and (is_cache(path) or (top, path) in self._own_files):
                continue
            self._add_change(tree, part, Path(top), status, path)

        tree.ignored = await self._ignored_paths(git, top)
        nested = [f"{top}/{path}" for path, content in now.files.items() if _is_repository(top, path, content)]
        _add_once(self.exported.left_out, nested)
        _add_once(self.exported.private, tree.private)
        _add_once(self.exported.ignored, tree.ignored)
        return tree

    def _users_own_files(self, top: str, files: Contents) -> set[str]:
        """Returns the files that may be the user's logins or data, and so stay behind.

        A data file that a node edited is the run's work. A login-like file is work only if an agent made it.
        """
        edited = self._first_changes[top].keys()
        logins = {path for path, content in files.items() if stands_for_secret(content) or _ENV_FILE.search(path)}
        data = {path for path, content in files.items() if is_unread(content)}
        return (logins - self._made_by_agents[top]) | (data - edited)

    def _add_change(self, tree: Tree, part: str, top: Path, status: str, path: str) -> None:
        """Adds one line of `git status`. The first letter of `status` is that of the index."""
        file = top / path
        is_behind_a_link = file.parent.resolve() != file.parent
        if "D" in status or is_behind_a_link or not os.path.lexists(file):
            tree.deleted.append(path)
            if status[0] == "D":
                tree.unindexed.append(path)
        else:
            self._add(part, top, path)
            if status[0] not in " ?" and f"{part}/{path}" in self.files:
                tree.staged.append(path)

    async def _ignored_paths(self, git: Git, top: str) -> list[str]:
        """Returns what the run wrote and git ignores, including what an earlier export left behind."""
        paths = []
        if self._import_note:
            next_attempt = len(self._state.attempts) + 1
            paths += self._import_note.missing_before(next_attempt).get(top, [])
        options = ("-z", "--others", "--ignored", "--exclude-standard", "--directory")
        for listed in (await git.run(top, "ls-files", *options, access="read")).fields:
            path = listed.rstrip("/")
            if not is_inside(path) or is_made_as_needed(path) or self._is_copy(path):
                continue
            if self._was_written_by_a_node(Path(top, path)):
                paths.append(self._masker.mask_text(path))
        return paths

    def _was_written_by_a_node(self, file: Path) -> bool:
        created = self._state.created
        home = self._folder.home
        if file in (self._target, Path(created.file)):
            return False
        own_folders = [self._folder.worktrees, *map(Path, self._state.worktrees.taken_over)]
        is_in_store = file.is_relative_to(home) and not any(map(file.is_relative_to, own_folders))
        if is_in_store or home.is_relative_to(file):
            return False
        return file.lstat().st_ctime >= created.time

    def _name_of(self, tree: str) -> str | None:
        """Returns a tree's name in the manifest."""
        if tree == self._root:
            return None
        if tree in self._state.worktrees.by_folder:
            return os.path.basename(tree)
        return os.path.relpath(tree, self._folder.worktrees)

    # Snapshots

    async def _list_snapshots(self) -> list[ListedSnapshot]:
        """Lists the last snapshot of each tree in which the run may go on, and those before nodes that were killed."""
        open_worktrees = [folder for folder, each in self._state.worktrees.by_folder.items() if not each.finished]
        trees = [self._root, *open_worktrees]
        snapshots = [self._history.effects.trees[tree].snapshot for tree in trees]
        snapshots += self._history.effects.cut_off.values()
        listed = []
        for snapshot in dict.fromkeys(snapshots):
            if snapshot and snapshot.repository in trees:
                listing = await self._list(snapshot)
                if listing:
                    listed.append(self._for_manifest(snapshot, listing.files))
        return listed

    async def _list(self, snapshot: Snapshot | None) -> Listing | None:
        if snapshot is None:
            return None
        return await list_recorded(self._git, self._root, self._folder.snapshots, snapshot)

    def _for_manifest(self, snapshot: Snapshot, files: Contents) -> ListedSnapshot:
        """Returns a snapshot's entry in the manifest.

        It omits the files that stay behind on purpose, so that a resume does not take their absence for a change.
        """
        top = snapshot.repository
        files = {
            path: content
            for path, content in files.items()
            if is_inside(path) and not secret_search.names_secret(path, self._masker)
        }
        unread = []
        if top in self._gathered_trees:
            tree, present = self._gathered_trees[top]
            private = set(tree.private)
            files = {path: content for path, content in files.items() if path not in private}
            unread = [path for path, content in files.items() if is_unread(content) and content == present.get(path)]
        elif top == self._root:
            files = {}
        name = self._name_of(top)
        return ListedSnapshot(worktree=name, id=snapshot.id, commit=snapshot.commit, files=files, unread=unread)

    # Branches and commits

    async def _branch_tips(self, manifest: Manifest) -> dict[str, str]:
        """Returns the tips of the branches that the run has worked on or merges into."""
        names = {tree.branch for tree in manifest.trees}
        names.update(move.branch for move in self._checkout_moves())
        for worktree in self._worktrees:
            names.update([worktree.branch, worktree.target])
        tips = await self._git.branch_tips(self._root)
        return {name: tip for name, tip in tips.items() if name in names}

    async def _gather_commits(self, manifest: Manifest, bundle: Path) -> None:
        recorded = self._recorded_commits()
        start = await self._first_commit(recorded)
        if not start:
            return
        bases = [worktree.base for worktree in self._worktrees]
        tips = [start, *sorted(manifest.commits), *bases, *recorded]
        bundled = await write_bundle(self._git, self._root, start, tips, bundle)
        added_text = await added_text_in(self._git, self._root, [*bundled.revisions, f"^{start}"])
        secret_search.refuse_secrets_in_commits(added_text, self._masker)
        manifest.anchors = bundled.anchors
        lfs_objects = await lfs_objects_in(self._git, self._root, bundled.revisions)
        secret_search.refuse_secrets_in_lfs_objects(lfs_objects, self._masker)
        for name, file in lfs_objects.items():
            self.files[f"{LFS}/{name}"] = file
        if bundle.exists():
            self.files[BUNDLE] = bundle

    async def _first_commit(self, recorded: list[str]) -> str | None:
        """Returns the commit at which the run began, or the nearest one that the record names and git still has."""
        candidates: list[str | None] = [checkout.commit for checkout in self._state.worktrees.checkouts.values()]
        candidates += [move.old_commit for move in self._checkout_moves()[:1]]
        candidates += [*recorded[:1], "HEAD"]
        for candidate in filter(None, candidates):
            commit = await self._git.commit_named(self._root, candidate)
            if commit:
                return commit
        return None

    def _checkout_moves(self) -> list[HeadMove]:
        return [record.event.move for record in self._history.effects.trees[self._root].moves if record.event.move]

    def _recorded_commits(self) -> list[str]:
        """Returns the commits at which the last attempt left the run's trees and branches, the checkout's first."""
        commits: list[str | None] = []
        for tree in (self._root, *self._state.worktrees.by_folder):
            past = self._history.effects.trees[tree]
            if past.snapshot:
                commits.append(past.snapshot.commit)
            if past.tips:
                commits += past.tips.values()
            note = self._format_1_notes.get(tree)
            if note:
                commits += [note.commit, *note.tips.values()]
        return [commit for commit in commits if commit]


def _regular_files_in(top: Path) -> list[str]:
    return [path for path in walk(top) if is_inside(path) and stat.S_ISREG((top / path).lstat().st_mode)]


def _add_once(paths: list[str], more: Iterable[str]) -> None:
    paths[:] = dict.fromkeys([*paths, *more])


def _is_repository(top: str, path: str, content: str | None) -> bool:
    return (content or "").startswith(SUBMODULE_MODE) and os.path.isdir(f"{top}/{path}")
