"""Where each of an imported run's branches is to stand. No commit that only this clone has is ever dropped."""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sandrun import limits
from sandrun.archive.manifest import Manifest, Tree
from sandrun.archive.paths import folders_above, is_inside, refuse, walk
from sandrun.archive.snapshots import Listing, list_present, plain_sorter
from sandrun.errors import RepositoryError
from sandrun.git.calls import Git, nul_separated
from sandrun.git.layout import layout_of
from sandrun.git.worktrees import checkout_of
from sandrun.text import some


class Tips(NamedTuple):
    now: str | None
    wanted: str


async def plan_branches(
    git: Git, root: str, scratch: str, manifest: Manifest, superseded: Mapping[str, str], leaving: Collection[str]
) -> dict[str, Tips]:
    """`superseded` are the tips that an older copy of the run left, and `leaving` its worktrees."""
    planned = {}
    for branch, tip in manifest.branches.items():
        now = await git.tip_of(root, branch)
        if now and await git.contains(scratch, now, tip):
            tip = now
        elif now and now != superseded.get(branch) and not await git.contains(scratch, tip, now):
            fix = f"set it aside with `git branch -m {branch} {branch}-here`, import, and merge the two later"
            raise RepositoryError(f"the branch {branch} has commits here that the run's {branch} lacks; {fix}")
        users = [tree for tree in manifest.trees if tree.branch == branch]
        if now and (users or now != tip) and (holder := await checkout_of(git, root, branch)):
            is_free = holder in leaving or (holder == root and not any(tree.worktree for tree in users))
            if not is_free:
                raise RepositoryError(f"the run needs the branch {branch}, which is checked out in {holder}")
        planned[branch] = Tips(now, tip)
    return planned


@dataclass
class ArrivingTree:
    """The checks change nothing. Each later step adds to `undo` how it is taken back."""

    tree: Tree
    top: Path
    commit: str | None
    """Later than the tree's own if its branch has gone on here."""
    unpacked: Path
    paths: list[str]
    """Its uncommitted files, which lie in `unpacked`."""
    _tracked: dict[str, str] = field(default_factory=dict)
    _giving_way: list[str] = field(default_factory=list)

    async def check(self, git: Git, scratch: str) -> None:
        if self.commit:
            await require_short_list(git, scratch, self.commit)
        self._tracked, size = await _files_of(git, scratch, self.commit)
        if size > limits.ARCHIVE_BYTES:
            refuse(f"one of its commits unpacks to more than {limits.in_mib(limits.ARCHIVE_BYTES)}")
        if not all(map(is_inside, self._tracked)):
            refuse("one of its commits has a path that leaves the tree or reaches into .git")
        staying = self._tracked.keys() - set(self.tree.deleted)
        if through := next((path for path in self.paths if not staying.isdisjoint(folders_above(path))), None):
            refuse(f"the path {through!a} leads through a link or a file")
        if self.commit and self.tree.commit and self.commit != self.tree.commit:
            newer = {each.path for each in await git.differences(scratch, self.tree.commit, self.commit)}
            if both := sorted(newer.intersection([*self.paths, *self.tree.deleted])):
                fix = f"import into a checkout at {self.tree.commit[:10]}"
                raise RepositoryError(f"newer commits here changed {some(both)}, as the run did too; {fix}")

    async def check_checkout(self, git: Git, superseded: Listing | None) -> None:
        """Refuses if anything would be overwritten but what an older copy of the run left."""
        top, layout = self.top, layout_of(self.top)
        now = await list_present(git, str(top), plain_sorter(), superseded)
        here, _ = await _files_of(git, str(top), now.commit)
        moving = {path for path, _ in here.items() ^ self._tracked.items()}
        written = {*self.paths, *(moving & self._tracked.keys())}
        touched = {*moving, *written, *(self._tracked.keys() & set(self.tree.deleted))}
        if (touched or now.branch != self.tree.branch) and (layout.is_merging() or layout.is_rebasing()):
            raise RepositoryError(f"{top} is in the middle of a merge or a rebase; finish or abort it, then import")
        local = touched & now.files.keys()
        for path in written:
            # Ignored files too, which git would overwrite without a word.
            blocking = [each for each in (*folders_above(path), path) if _is_file_or_link(top / each)]
            is_submodule = self._tracked.get(path, "").startswith("160000") and path not in self.paths
            inside = () if blocking or is_submodule else walk(top, path)
            local.update(each for each in (*blocking[:1], *inside) if each not in here or each not in touched)
        old = unchanged_since(superseded, now) - set(self.tree.private)
        if in_the_way := sorted(path for path in local - old if not self.brings(path, now)):
            fix = "commit, stash or move them, or import into a fresh clone"
            raise RepositoryError(f"local changes in {top} are in the way: {some(in_the_way)}; {fix}")
        self._giving_way = sorted(local | old)

    def brings(self, path: str, now: Listing) -> bool:
        """Whether the file is to become just what it is now."""
        ours, theirs = self.top / path, self.unpacked / path
        if path not in self.paths:
            wanted = None if path in self.tree.deleted else self._tracked.get(path)
            return path in now.files and now.files[path] == wanted
        if ours.is_symlink() or theirs.is_symlink():
            return ours.is_symlink() and theirs.is_symlink() and ours.readlink() == theirs.readlink()
        return ours.is_file() and filecmp.cmp(ours, theirs, shallow=False)

    async def switch(self, git: Git, undo: AsyncExitStack) -> None:
        top = str(self.top)
        branch, commit = await git.branch_of(top), await git.commit_named(top, "HEAD")
        for path in self._giving_way:
            self._displace(path, undo)
        if self._giving_way and commit:
            tracked, _ = await _files_of(git, top, commit)
            await self._index_as(git, tracked, self._giving_way)
            restored = nul_separated(path for path in self._giving_way if path in tracked)
            await git.run(top, "checkout-index", "-u", "-z", "--stdin", access="commit", stdin=restored)
        if self.commit and (branch, commit) != (self.tree.branch, self.commit):
            await _check_out(git, top, self.tree.branch, self.commit)
            if commit:
                undo.push_async_callback(_check_out, git, top, branch, commit)

    async def _index_as(self, git: Git, contents: Mapping[str, str], paths: Iterable[str]) -> None:
        absent = f"0:{'0' * len(self.commit or '')}"
        entries = nul_separated(f"{contents.get(path, absent).replace(':', ' ')}\t{path}" for path in paths)
        await git.run(self.top, "update-index", "-z", "--index-info", access="commit", stdin=entries)

    async def fill(self, git: Git, undo: AsyncExitStack) -> None:
        for path in self.tree.deleted:
            if path in self._tracked and _is_file_or_link(self.top / path):
                self._displace(path, undo)
        for path in self.paths:
            self._displace(path, undo)
            (self.top / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.unpacked / path, self.top / path)
        staged = set(self.tree.staged).intersection(self.paths)
        for option, paths in (("--force-remove", self.tree.unindexed), ("--add", sorted(staged))):
            if paths:
                words = ("update-index", "--replace", option, "-z", "--stdin")
                await git.run(self.top, *words, access="commit", stdin=nul_separated(paths))
                if self.commit:
                    undo.push_async_callback(self._index_as, git, self._tracked, paths)

    def _displace(self, path: str, undo: AsyncExitStack) -> None:
        file = self.top / path
        if file.parent.resolve() != file.parent:
            refuse(f"the path {path!a} leads through a link")
        if os.path.lexists(file):
            self.unpacked.parent.mkdir(exist_ok=True)
            saved = Path(tempfile.mkdtemp(dir=self.unpacked.parent), "saved")
            shutil.move(file, saved)
            undo.callback(shutil.move, saved, file)
        undo.callback(lambda: file.unlink() if _is_file_or_link(file) else None)


def unchanged_since(left: Listing | None, now: Listing) -> set[str]:
    """The uncommitted files that are as an attempt left them."""
    return {path for path, _ in left.files.items() & now.files.items()} if left else set()


def _is_file_or_link(file: Path) -> bool:
    return file.is_symlink() or (file.exists() and not file.is_dir())


async def _check_out(git: Git, top: str, branch: str | None, commit: str) -> None:
    where = ("-B", branch) if branch else ("--detach",)
    await git.run(top, "checkout", "--quiet", *where, commit, "--", access="commit", must_finish=True)


async def require_short_list(git: Git, repository: str, commit: str) -> None:
    """A few trees that each name the next many times make a list without end, so `head` stops git."""
    script = f'!f() {{ git ls-tree -r -t -z "$1" | head -c {limits.COMMIT_LIST_BYTES + 1} | wc -c; }}; f'
    if int((await git.run(repository, commit, alias=("ls-tree", script))).text) > limits.COMMIT_LIST_BYTES:
        refuse(f"the list of files in one of its commits is larger than {limits.in_mib(limits.COMMIT_LIST_BYTES)}")


async def _files_of(git: Git, repository: str, commit: str | None) -> tuple[dict[str, str], int]:
    """Each path's content, and the size of them all."""
    entries = (await git.run(repository, "ls-tree", "-r", "-l", "-z", commit)).fields if commit else []
    listed = [(path, *about.split()) for about, _, path in (entry.partition("\t") for entry in entries)]
    size = sum(int(size) for *_, size in listed if size.isdecimal())
    return {path: f"{mode}:{blob}" for path, mode, _, blob, _ in listed}, size
