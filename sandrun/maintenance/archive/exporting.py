"""`export`: gathers a run's record, artifacts, sessions, commits and uncommitted files. It changes none of them."""

import os
import re
import stat
import tempfile
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from sandrun.disk import PRIVATE_FILE
from sandrun.engine.resuming.history import History
from sandrun.engine.survivors import end_survivors
from sandrun.errors import GitError, RepositoryError, SandboxError, UsageError
from sandrun.events import Event, NodeFinished, Worktree
from sandrun.git.caches import is_cache
from sandrun.git.calls import SUBMODULE_MODE, Git
from sandrun.git.committing import uncommitted
from sandrun.git.contents import WITH_SECRET, Contents, is_named_by_time
from sandrun.git.copies import is_copy
from sandrun.git.layout import layout_of, repository_of
from sandrun.git.recovery import recover
from sandrun.git.trees import Trees
from sandrun.git.worktrees import is_intact
from sandrun.maintenance.archive import sessions
from sandrun.maintenance.archive.bundles import write_bundle
from sandrun.maintenance.archive.claims import claim_idle_run
from sandrun.maintenance.archive.container import BUNDLE, begins_like_an_archive, write_archive
from sandrun.maintenance.archive.folders import walk
from sandrun.maintenance.archive.journal import lies_in
from sandrun.maintenance.archive.manifest import Manifest, Tree
from sandrun.maintenance.archive.paths import is_inside, link_stays_inside, moves_with_record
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
        self._git, self._history = Git(spawner, notes=folder.git_notes), History(folder.path)
        self._edited: dict[str, list[str]] = {}
        """By a node's folder, the files that its diff may show."""
        self._state = folder.read(self._remember)
        self._on_disk = Contents((), masker.holds_secret, self._state.created.time)
        self._on_disk.noted = self._history.noted_contents()
        for tree, path in written_files(folder):
            self._history.own_files[tree].add(path)
        self._worktrees = [each.worktree for each in self._state.worktrees.by_folder.values()]
        self._with_copies = list({each.copies: each for each in self._worktrees}.values())
        self._repository = repository_of(Path(self._state.created.directory))
        self._root = self._repository or self._state.created.directory
        self._note = read_import_note(folder.path)
        self.files: dict[str, Path] = {}
        self.exported = Exported(outside_git=None if self._repository else self._root)

    def _remember(self, event: Event) -> None:
        self._history.apply(event)
        if isinstance(event, NodeFinished) and event.folder and event.changes:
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
            ("sessions", folder.sessions, sessions.is_portable),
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
        trees = self._history.trees - worktrees.by_folder.keys() - {self._repository}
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
        moves = [move for record in history.moves.get(root, []) if (move := record.event.move)]
        names = {name for each in self._worktrees for name in (each.branch, each.target)}
        names |= {each.branch for each in manifest.trees} | {move.branch for move in moves}
        listed = await git.run(root, "for-each-ref", "--format=%(refname:strip=2) %(objectname)", "refs/heads")
        pairs = (line.split(" ") for line in listed.text.split("\n") if line)
        manifest.branches = {name: commit for name, commit in pairs if name in names}
        noted = [commit for left in history.left.values() for commit in (left.tree.commit, *left.tips.values())]
        bases, heads = (each.base for each in self._worktrees), (each.commit for each in manifest.trees)
        tips = list(filter(None, [*manifest.branches.values(), *heads, *bases, *noted]))
        checkouts = (each.commit for each in self._state.worktrees.checkouts.values())
        for candidate in filter(None, [*checkouts, *(move.old_commit for move in moves[:1]), *noted[:1], "HEAD"]):
            if start := await git.commit_named(root, candidate):
                manifest.anchors = await write_bundle(git, root, start, [start, *tips], bundle)
                break
        if bundle.exists():
            self.files[BUNDLE] = bundle

    def _has_worked_in_checkout(self) -> bool:
        """A run that was killed, or that an earlier release recorded, may have done so without a word of it."""
        history, records = self._history, self._history.records.values()
        is_named = any(each.event.tree == self._root for each in records) or history.moves.get(self._root)
        return bool(is_named or self._made_in(self._root) or not self._worktrees or self._state.status == "crashed")

    def _made_in(self, tree: str) -> set[str]:
        return {each.path for changes in self._history.changes.values() for each in changes if each.repository == tree}

    async def _tree(self, worktree: Worktree | None, index: int) -> Tree:
        top = worktree.folder if worktree else self._root
        git = git_for(self._spawner, self._folder, self._confinement, worktree) if worktree else self._git
        changes = await uncommitted(git, top, ignore_submodules="dirty")
        layout, has_conflict = layout_of(top), any("U" in state or state in ("AA", "DD") for state, _ in changes)
        if has_conflict or layout.is_merging() or layout.is_rebasing():
            raise RepositoryError(f"{top} is in the middle of a merge or a rebase; finish or abort it, then export")
        name = os.path.relpath(top, self._folder.worktrees) if worktree else None
        tree = Tree(worktree=name, branch=await git.branch_of(top), commit=await git.commit_named(top, "HEAD"))
        now, made = await Trees(git, self._on_disk).state(top), self._made_in(top)
        contents = {path: content or "" for path, (_, content) in now.dirty.items()}
        for state, path in changes:
            file, has_secret = Path(top, path), contents.get(path, "").startswith(WITH_SECRET)
            is_unread = is_named_by_time(contents.get(path, ""))
            is_users_own = state == "??" and path not in made and (has_secret or is_unread or _ENV_FILE.search(path))
            if is_users_own or (state[0] in "?A" and self._is_copy(path)):
                tree.private.append(path)
            elif state != "??" or not (is_cache(path) or path in self._history.own_files[top]):
                self._add_change(tree, f"trees/{index}", Path(top), state, path)
                self.exported.with_secrets += [str(file)] * has_secret
        submodules = (f"{top}/{path}" for path, content in contents.items() if content.startswith(SUBMODULE_MODE))
        self.exported.left_out += [each for each in submodules if each not in self.exported.left_out]
        self.exported.private += [path for path in tree.private if path not in self.exported.private]
        tree.ignored = await self._ignored(git, top)
        self.exported.ignored += [path for path in tree.ignored if path not in self.exported.ignored]
        return tree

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
