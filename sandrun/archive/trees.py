"""Brings an imported run's branches, checkout and worktrees to the state that the archive has for them.

Nothing that only this clone has is ever dropped. If a commit or an uncommitted file is in the way, the import is
refused, unless an older copy of the same run left it there.

The snapshots that a resume compares with travel as lists of files.
Their git objects stay behind, as those hold earlier versions of the user's own files. A comparison needs only the
tree object, which an import makes anew from the list. Its id may then differ, since private files are not listed, and
an unread file is known by a time that no copy keeps.
"""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from sandrun import limits
from sandrun.archive.manifest import ListedSnapshot, Manifest, Tree, folders_above, is_inside, refuse, walk
from sandrun.errors import GitError, RepositoryError
from sandrun.event_values import Snapshot
from sandrun.git.calls import SUBMODULE_MODE, Git, nul_separated, tree_entries
from sandrun.git.layout import layout_of
from sandrun.git.snapshots import Snapshots
from sandrun.git.stand_ins import FileSorter, is_stand_in, plain_sorter, unread_stand_in
from sandrun.git.status import StatusReader
from sandrun.git.worktrees import checkout_of
from sandrun.text import some

Contents = dict[str, str | None]
"""The content of each file that differs from a commit, by path. It is None for a file that is deleted."""


@dataclass(eq=False, repr=False)
class Listing:
    """The state of a tree: where its HEAD is, and its uncommitted files."""

    commit: str | None
    branch: str | None
    files: Contents


class Tips(NamedTuple):
    """The commit at which a branch is now, if it exists here, and the one that it is to be moved to."""

    now: str | None
    wanted: str


async def plan_branches(
    git: Git, root: str, scratch: str, manifest: Manifest, older_tips: Mapping[str, str], leaving: Collection[str]
) -> dict[str, Tips]:
    """Decides where each of the run's branches is to be, or raises RepositoryError.

    `scratch` is a repository with the commits of both sides. `older_tips` are the tips that an older copy of the run
    left here, and `leaving` are that copy's worktrees.
    """
    planned = {}
    for branch, wanted in manifest.branches.items():
        now = await git.tip_of(root, branch)
        if now and await git.contains(scratch, now, wanted):
            wanted = now  # The branch has gone on here.
        elif now and now != older_tips.get(branch) and not await git.contains(scratch, wanted, now):
            fix = f"set it aside with `git branch -m {branch} {branch}-here`, import, and merge the two later"
            raise RepositoryError(f"the branch {branch} has commits here that the run's {branch} lacks; {fix}")
        trees = [tree for tree in manifest.trees if tree.branch == branch]
        if now and (trees or now != wanted):
            holder = await checkout_of(git, root, branch)
            needs_worktree = any(tree.worktree for tree in trees)
            is_free = not holder or holder in leaving or (holder == root and not needs_worktree)
            if not is_free:
                raise RepositoryError(f"the run needs the branch {branch}, which is checked out in {holder}")
        planned[branch] = Tips(now, wanted)
    return planned


@dataclass(eq=False, repr=False)
class ArrivingTree:
    """The checkout or a worktree during an import.

    `check` and `check_checkout` come first, and change nothing. Then `switch` checks out the commit and `fill` adds the
    uncommitted files. Both add to `undo` the steps that take their changes back.
    """

    tree: Tree
    top: Path
    commit: str | None
    """The commit to check out. It is later than the archive's if the branch has gone on here."""
    unpacked: Path
    paths: list[str]
    """The tree's uncommitted files, which lie in `unpacked`."""
    _tracked: dict[str, str] = field(default_factory=dict)
    """The content of each file in `commit`."""
    _giving_way: list[str] = field(default_factory=list)
    """The uncommitted files here that may be replaced, as no work is lost with them."""

    async def check(self, git: Git, scratch: str) -> None:
        """Checks the commit and the files against the limits and against each other."""
        if self.commit:
            await require_short_list(git, scratch, self.commit)
        self._tracked, size = await _files_of(git, scratch, self.commit)
        if size > limits.ARCHIVE_BYTES:
            refuse(f"one of its commits unpacks to more than {limits.in_mib(limits.ARCHIVE_BYTES)}")
        if not all(map(is_inside, self._tracked)):
            refuse("one of its commits has a path that leaves the tree or reaches into .git")
        staying = self._tracked.keys() - set(self.tree.deleted)
        for path in self.paths:
            if not staying.isdisjoint(folders_above(path)):
                refuse(f"the path {path!a} leads through a link or a file")
        if self.commit and self.tree.commit and self.commit != self.tree.commit:
            newer = {each.path for each in await git.differences(scratch, self.tree.commit, self.commit)}
            both = sorted(newer.intersection([*self.paths, *self.tree.deleted]))
            if both:
                fix = f"import into a checkout at {self.tree.commit[:10]}"
                raise RepositoryError(f"newer commits here changed {some(both)}, as the run did too; {fix}")

    async def check_checkout(self, git: Git, left_by_older_copy: Listing | None) -> None:
        """Refuses if anything in the checkout would be overwritten, except what an older copy of the run left."""
        top = self.top
        layout = layout_of(top)
        now = await list_present(git, str(top), plain_sorter(), left_by_older_copy)
        tracked_now, _ = await _files_of(git, str(top), now.commit)
        differing = {path for path, _ in tracked_now.items() ^ self._tracked.items()}
        written = set(self.paths) | (differing & self._tracked.keys())
        deleted = self._tracked.keys() & set(self.tree.deleted)
        touched = differing | written | deleted
        if (touched or now.branch != self.tree.branch) and (layout.is_merging() or layout.is_rebasing()):
            raise RepositoryError(f"{top} is in the middle of a merge or a rebase; finish or abort it, then import")

        overwritten = touched & now.files.keys()
        for path in written:
            # This finds ignored files too, which git would overwrite without a word.
            for other in self._files_in_place_of(path):
                if other not in tracked_now or other not in touched:
                    overwritten.add(other)
        outdated = unchanged_since(left_by_older_copy, now) - set(self.tree.private)
        in_the_way = sorted(path for path in overwritten - outdated if not self.brings_same(path, now))
        if in_the_way:
            fix = "commit, stash or move them, or import into a fresh clone"
            raise RepositoryError(f"local changes in {top} are in the way: {some(in_the_way)}; {fix}")
        self._giving_way = sorted(overwritten | outdated)

    def _files_in_place_of(self, path: str) -> Iterable[str]:
        """Returns what is on disk where `path` is to be written: a file at or above it, or the files in a folder."""
        for each in (*folders_above(path), path):
            if _is_file_or_link(self.top / each):
                return [each]
        is_submodule = self._tracked.get(path, "").startswith(SUBMODULE_MODE) and path not in self.paths
        if is_submodule:
            return []
        return walk(self.top, path)

    def brings_same(self, path: str, now: Listing) -> bool:
        """Returns whether the import would make a file just what it is now."""
        if path not in self.paths:
            wanted = None if path in self.tree.deleted else self._tracked.get(path)
            return path in now.files and now.files[path] == wanted
        ours = self.top / path
        theirs = self.unpacked / path
        if ours.is_symlink() or theirs.is_symlink():
            return ours.is_symlink() and theirs.is_symlink() and ours.readlink() == theirs.readlink()
        return ours.is_file() and filecmp.cmp(ours, theirs, shallow=False)

    async def switch(self, git: Git, undo: AsyncExitStack) -> None:
        """Resets the files that give way, and checks out the tree's branch and commit."""
        top = str(self.top)
        branch = await git.branch_of(top)
        commit = await git.commit_named(top, "HEAD")
        for path in self._giving_way:
            self._set_aside(path, undo)
        if self._giving_way and commit:
            tracked, _ = await _files_of(git, top, commit)
            await self._set_index(git, tracked, self._giving_way)
            restored = nul_separated(path for path in self._giving_way if path in tracked)
            await git.run(top, "checkout-index", "-u", "-z", "--stdin", access="commit", stdin=restored)
        if self.commit and (branch, commit) != (self.tree.branch, self.commit):
            await _check_out(git, top, self.tree.branch, self.commit)
            if commit:
                undo.push_async_callback(_check_out, git, top, branch, commit)

    async def _set_index(self, git: Git, contents: Mapping[str, str], paths: Iterable[str]) -> None:
        """Sets the index entries of `paths` to what `contents` has, and removes those that it lacks."""
        absent = "0:" + "0" * len(self.commit or "")
        entries = []
        for path in paths:
            mode, blob = contents.get(path, absent).split(":")
            entries.append(f"{mode} {blob}\t{path}")
        await git.run(self.top, "update-index", "-z", "--index-info", access="commit", stdin=nul_separated(entries))

    async def fill(self, git: Git, undo: AsyncExitStack) -> None:
        """Puts the uncommitted changes in place, and stages those that were staged."""
        for path in self.tree.deleted:
            if path in self._tracked and _is_file_or_link(self.top / path):
                self._set_aside(path, undo)
        for path in self.paths:
            self._set_aside(path, undo)
            (self.top / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.unpacked / path, self.top / path)
        staged = set(self.tree.staged).intersection(self.paths)
        for option, paths in (("--force-remove", self.tree.unindexed), ("--add", sorted(staged))):
            if paths:
                words = ("update-index", "--replace", option, "-z", "--stdin")
                await git.run(self.top, *words, access="commit", stdin=nul_separated(paths))
                if self.commit:
                    undo.push_async_callback(self._set_index, git, self._tracked, paths)

    def _set_aside(self, path: str, undo: AsyncExitStack) -> None:
        """Moves a file out of the way. To undo that also removes whatever has been put in its place."""
        file = self.top / path
        if file.parent.resolve() != file.parent:
            refuse(f"the path {path!a} leads through a link")
        if os.path.lexists(file):
            self.unpacked.parent.mkdir(exist_ok=True)
            saved = Path(tempfile.mkdtemp(dir=self.unpacked.parent), "saved")
            shutil.move(file, saved)
            undo.callback(shutil.move, saved, file)
        undo.callback(_remove_file_or_link, file)


def unchanged_since(left: Listing | None, now: Listing) -> set[str]:
    """Returns the uncommitted files that are still as an attempt left them."""
    if left is None:
        return set()
    return {path for path, _ in left.files.items() & now.files.items()}


def _remove_file_or_link(file: Path) -> None:
    if _is_file_or_link(file):
        file.unlink()


def _is_file_or_link(file: Path) -> bool:
    return file.is_symlink() or (file.exists() and not file.is_dir())


async def _check_out(git: Git, top: str, branch: str | None, commit: str) -> None:
    where = ("-B", branch) if branch else ("--detach",)
    await git.run(top, "checkout", "--quiet", *where, commit, "--", access="commit", must_finish=True)


async def require_short_list(git: Git, repository: str, commit: str) -> None:
    """Refuses a commit whose list of files is huge.

    A few tree objects that each name the next one many times make a list without end, so `head` has to stop git.
    """
    script = f'!f() {{ git ls-tree -r -t -z "$1" | head -c {limits.COMMIT_LIST_BYTES + 1} | wc -c; }}; f'
    size = await git.run(repository, commit, alias=("ls-tree", script))
    if int(size.text) > limits.COMMIT_LIST_BYTES:
        refuse(f"the list of files in one of its commits is larger than {limits.in_mib(limits.COMMIT_LIST_BYTES)}")


async def _files_of(git: Git, repository: str, commit: str | None) -> tuple[dict[str, str], int]:
    """Returns the content of each path in a commit, and the size of all its files."""
    if not commit:
        return {}, 0
    listing = await git.run(repository, "ls-tree", "-r", "-l", "-z", commit)
    contents = {}
    total = 0
    for entry in tree_entries(listing):
        contents[entry.path] = entry.content
        total += entry.size
    return contents, total


# Listing the files of a snapshot


async def list_recorded(git: Git, root: str, objects: Path, snapshot: Snapshot) -> Listing | None:
    """Lists a recorded snapshot, or returns None if git has dropped its commit.

    The snapshot is read in the checkout, as its own worktree may be gone.
    """
    with tempfile.TemporaryDirectory() as scratch:
        snapshots = Snapshots(git, objects, Path(scratch, "indexes"), plain_sorter())
        try:
            changes = await snapshots.uncommitted(replace(snapshot, repository=root))
        except GitError:
            return None
    return Listing(snapshot.commit, snapshot.branch, {each.path: each.after for each in changes})


async def list_present(git: Git, tree: str, sorter: FileSorter, earlier: Listing | None) -> Listing:
    """Lists a tree as it is now, including the files that differ from its commit only in the index.

    A file that has not changed since `earlier` gets the same content as there, so that the two can be compared.
    """
    if earlier:
        stand_ins = {path: content for path, content in earlier.files.items() if content and is_stand_in(content)}
        sorter.remember(tree, stand_ins, earlier.files.keys() - stand_ins.keys())
    with tempfile.TemporaryDirectory() as scratch:
        snapshots = Snapshots(git, Path(scratch, "objects"), Path(scratch, "indexes"), sorter)
        now = await snapshots.take(tree)
        changed = {each.path: each.after for each in await snapshots.uncommitted(now)}
        status = await StatusReader(git, tree, Path(scratch, "status")).read()
    return Listing(now.commit, now.branch, status.committed | changed)


async def rebuild_snapshot(
    snapshots: Snapshots, root: str, listed: ListedSnapshot, top: Path, arrived: Collection[str]
) -> str:
    """Makes a snapshot from its list and returns its new id. `arrived` are the files that were imported into `top`."""
    files = dict(listed.files)
    for path in set(listed.unread).intersection(arrived):
        files[path] = unread_stand_in(os.lstat(top / path), len(listed.id))
    return await snapshots.assemble(root, listed.commit, files)
