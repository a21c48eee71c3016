"""Takes snapshots. A snapshot is a tree's files as git would commit them, under one id; two say what has changed.

`git status` names the files that differ from the commit. If they are as they were last time, so is the snapshot, and
that one call is the whole cost. Otherwise they go into a private index, through the repository's own filters, and
`git write-tree` gives the id. New objects belong to the run: the user's index, objects and refs are only read.
"""

import asyncio
import math
import os
import shutil
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from sandrun.disk import PRIVATE_FOLDER
from sandrun.event_values import FileChange, Snapshot
from sandrun.git.calls import NOT_SPARSE, Git, PrivateStore, index_entry, nul_separated
from sandrun.git.layout import Layout, layout_of
from sandrun.git.stand_ins import STORED, FileSorter, SortedFile, is_stand_in
from sandrun.git.status import Status, StatusReader
from sandrun.text import digest

_RECENT_SECONDS = 1
# The private index is a plain one, whatever the user's is, and a doubtful line ending is no reason to fail.
# It lasts for one attempt only, so it can do without a checksum.
_INDEX_SETTINGS = ("core.splitIndex=false", NOT_SPARSE, "core.safecrlf=false", "index.skipHash=true")


class Snapshots:
    """Takes and compares the snapshots of one run. In each tree, they are taken one at a time."""

    def __init__(self, git: Git, objects: Path, scratch: Path, sorter: FileSorter) -> None:
        """The folder `objects` lasts as long as the run's record. `scratch` is needed only until `close`."""
        self.sorter = sorter
        self.on_taken: Callable[[Snapshot], None] = lambda _: None
        self._git = git
        self._objects = objects
        self._scratch = scratch
        # All of these are by tree.
        self._indexes: dict[str, _PrivateIndex] = {}
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._latest: dict[str, Snapshot] = {}
        self._began_at: dict[str, float] = {}
        self._ended_at: dict[str, float] = {}
        # An attempt that was killed has left its scratch folder. Its LFS files may be the only copy of the user's work.
        for stale in scratch.glob("*/*"):
            if stale.is_file():
                stale.unlink()
            elif stale.name != "lfs":
                shutil.rmtree(stale, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    async def take(self, tree: str) -> Snapshot:
        """Returns a snapshot that was begun no earlier than this call. Nodes that ask at the same time share one."""
        asked_at = time.monotonic()
        async with self._locks[tree]:
            if tree not in self._latest or self._began_at[tree] <= asked_at:
                began_at = time.monotonic()
                try:
                    self._latest[tree] = await self._take(tree)
                except BaseException:
                    self.forget(tree)  # The last one must not pass for the present.
                    raise
                self._began_at[tree] = began_at
                self._ended_at[tree] = time.monotonic()
                self.on_taken(self._latest[tree])
            return self._latest[tree]

    async def _take(self, tree: str) -> Snapshot:
        if tree not in self._indexes:
            self._indexes[tree] = _PrivateIndex(self._git, tree, self._scratch / digest(tree), self._objects)
            self.sorter.find_ignored_secrets(tree)
        index = self._indexes[tree]
        touched: Collection[str] = ()
        if self.sorter.has_sorted_any(tree):
            # git says which files differ from the commit, but not which of those have changed again.
            status, touched = await asyncio.gather(index.status_reader.read(), self.sorter.find_touched(tree))
        else:
            status = await index.status_reader.read()
        files = await self.sorter.sort(tree, status, touched, self._take_nested)
        if not index.holds(status, files):
            await index.update(status, files)
            self._adopt_objects(index.folder)
        index.status = status
        return Snapshot(tree, index.tree_id, status.commit, status.branch)

    async def _take_nested(self, folder: str) -> tuple[str, str | None]:
        """Returns the id of a nested repository's files, and its commit if it has no uncommitted changes."""
        snapshot = await self._take(folder)
        if self._indexes[folder].files:
            return snapshot.id, None
        return snapshot.id, snapshot.commit

    def _adopt_objects(self, folder: Path) -> None:
        """Moves the objects that git has just written into the run's record.

        A file may have been given a secret since it was sorted, so each object is checked again.
        """
        for parent, _, names in os.walk(folder):
            # git names the folder of a loose object after the first two digits of its id.
            digits = parent.removeprefix(f"{folder}/")
            if len(digits) != 2:
                continue
            for name in names:
                written = Path(parent, name)
                if written.is_symlink() or self._holds_secret(written):
                    written.unlink()
                else:
                    os.renames(written, self._objects / digits / name)

    def drop_secrets(self) -> None:
        """Deletes the files that were stored before the run learnt of a secret in them."""
        for stored in self._objects.glob("??/*"):
            if self._holds_secret(stored):
                stored.unlink()

    def _holds_secret(self, loose_object: Path) -> bool:
        content = zlib.decompressobj().decompress(loose_object.read_bytes())
        return content.startswith(b"blob") and self.sorter.holds_secret(content)

    def latest(self, tree: str) -> Snapshot | None:
        """Returns the tree as the run last saw it, unless sandrun itself has changed it since."""
        return self._latest.get(tree)

    def all_latest(self) -> list[Snapshot]:
        return list(self._latest.values())

    def recent(self, tree: str) -> Snapshot | None:
        """Returns the latest snapshot if it has only just been taken.

        The snapshot after one node then serves as the one before the next, which saves every second snapshot.
        """
        if tree in self._latest and time.monotonic() - self._ended_at[tree] < _RECENT_SECONDS:
            return self._latest[tree]
        return None

    def expire(self, tree: str) -> None:
        """Makes the next node take a snapshot of its own, as a program runs in the tree with no snapshot after it."""
        self._ended_at[tree] = -math.inf

    def forget(self, tree: str) -> None:
        """Drops the latest snapshot of a tree that sandrun itself has changed."""
        self._latest.pop(tree, None)

    def remove(self, tree: str) -> None:
        """Deletes the private index of a worktree that is gone, so that a long run does not pile them up."""
        self.forget(tree)
        index = self._indexes.pop(tree, None)
        if index:
            shutil.rmtree(index.folder, ignore_errors=True)

    def uncommitted_paths(self, tree: str) -> Collection[str]:
        """Returns the files that differed from the tree's commit at its latest snapshot."""
        if tree not in self._indexes:
            return ()
        return self._indexes[tree].files.keys()

    def has_stored_changes(self, tree: str) -> bool:
        """Returns whether its latest snapshot differs from the tree's commit by more than stand-ins."""
        if tree not in self._indexes:
            return False
        return not all(each.content and is_stand_in(each.content) for each in self._indexes[tree].files.values())

    def conflicts(self, tree: str) -> tuple[str, ...]:
        """Returns the files that were unmerged at the tree's latest snapshot."""
        status = self._last_status(tree)
        if status is None:
            return ()
        return status.conflicts

    def _last_status(self, tree: str) -> Status | None:
        if tree not in self._indexes:
            return None
        return self._indexes[tree].status

    def layout(self, tree: str) -> Layout:
        """Returns where the tree's git data is. That is looked up only once for a tree that has snapshots."""
        if tree in self._indexes:
            return self._indexes[tree].layout
        return layout_of(tree)

    def reader(self, tree: str) -> Git:
        """Returns a git that sees the run's objects as well as the repository's."""
        self._objects.mkdir(PRIVATE_FOLDER, exist_ok=True)
        return replace(self._git, store=PrivateStore(self._objects, (self.layout(tree).objects,)))

    def own_objects(self) -> Git:
        """Returns a git that sees the run's objects alone."""
        return replace(self._git, store=PrivateStore(self._objects))

    def has_object(self, object_id: str) -> bool:
        return (self._objects / object_id[:2] / object_id[2:]).exists()

    def lfs_storage(self, tree: str) -> Path:
        """Returns the folder where LFS keeps the contents of the tree's uncommitted files, until `close`."""
        return self._scratch / digest(tree) / "lfs"

    async def of_commit(self, repository: str, commit: str, branch: str | None = None) -> Snapshot:
        """Returns the snapshot that a clean checkout of the commit would give."""
        answer = await self._git.run(repository, "rev-parse", "--verify", f"{commit}^{{tree}}")
        return Snapshot(repository, answer.text, commit, branch)

    async def assemble(self, tree: str, commit: str | None, contents: Mapping[str, str | None]) -> str:
        """Returns the id of the files of `commit` with `contents` on top. It needs neither files nor their objects."""
        index = _PrivateIndex(self._git, tree, self._scratch / "assembled", self._objects)
        tree_id = await index.assemble(commit, contents)
        self._adopt_objects(index.folder)
        return tree_id

    async def changes(self, before: Snapshot, after: Snapshot) -> tuple[FileChange, ...]:
        """Compares two snapshots. Raises GitError if the repository has dropped a commit that one of them rests on."""
        if before.id == after.id:
            return ()
        tree = after.repository
        status = self._last_status(tree)
        committed = status.committed if status else {}
        differences = await self.reader(tree).differences(tree, before.id, after.id, access="read")
        return tuple(
            FileChange(tree, each.path, committed.get(each.path, each.old), each.old, each.new) for each in differences
        )

    async def uncommitted(self, snapshot: Snapshot) -> tuple[FileChange, ...]:
        """Compares a snapshot with its commit."""
        tree = snapshot.repository
        git = self.reader(tree)
        base = snapshot.commit or await git.empty_tree(tree)
        differences = await git.differences(tree, base, snapshot.id, access="read")
        return tuple(FileChange(tree, each.path, each.old, each.old, each.new) for each in differences)

    async def contents(self, snapshot: Snapshot) -> dict[str, str]:
        """Returns the content of each file in a snapshot, by path."""
        return await self.reader(snapshot.repository).files_in(snapshot.repository, snapshot.id, access="read")

    async def keep_stand_ins(self, earlier: Snapshot) -> None:
        """Makes each file get the stand-in that an earlier attempt gave it. Otherwise it would seem changed."""
        changes = await self.uncommitted(earlier)
        stand_ins = {each.path: each.after for each in changes if each.after and is_stand_in(each.after)}
        stored = {each.path for each in changes} - stand_ins.keys()
        self.sorter.remember(earlier.repository, stand_ins, stored)


class _PrivateIndex:
    """A git index of the run's own. It holds one tree's commit, and on top of that the files that differ from it."""

    def __init__(self, git: Git, tree: str, folder: Path, objects: Path) -> None:
        """git writes the files' objects into `folder`, from which they are moved to the run's `objects`."""
        self.folder = folder
        self._objects = objects
        self.status_reader = StatusReader(git, tree, folder)
        self.status: Status | None = None
        self.files: Mapping[str, SortedFile] = {}
        self.tree_id = ""
        self._git = git
        self._tree = tree
        self._is_filled = False

    @cached_property
    def layout(self) -> Layout:
        return layout_of(self._tree)

    def holds(self, status: Status, files: Mapping[str, SortedFile]) -> bool:
        """Returns whether the index is up to date already: it has this commit, and just these files on top."""
        return self.status is not None and self.status.commit == status.commit and self.files == files

    async def update(self, status: Status, files: Mapping[str, SortedFile]) -> None:
        """Brings the index and `tree_id` up to date. The new objects are left in `folder`."""
        earlier = self.status if self._is_filled else None
        # If a step fails, the next update starts afresh.
        self.status = None
        self._is_filled = False
        if status.commit and not files:
            answer = await self._git.run(self._tree, "rev-parse", f"{status.commit}^{{tree}}")
            self.tree_id = answer.text
        else:
            self.folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            (self.folder / "index.lock").unlink(missing_ok=True)  # A step that was cancelled leaves it.
            if earlier and earlier.commit == status.commit:
                await self._apply_since(earlier, files)
            else:
                await self._run("read-tree", status.commit or "--empty")
                await self._apply({path: each.content for path, each in files.items()})
            self.tree_id = await self._write_tree()
            self._is_filled = True
        self.status = status
        self.files = files

    async def assemble(self, commit: str | None, contents: Mapping[str, str | None]) -> str:
        self.folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        await self._run("read-tree", commit or "--empty")
        await self._apply(contents)
        return await self._write_tree()

    async def _apply_since(self, earlier: Status, files: Mapping[str, SortedFile]) -> None:
        """Applies only what has changed since the last update, which was on the same commit."""
        restored = {path: earlier.committed[path] for path in self.files.keys() - files.keys()}
        changed = {path: each.content for path, each in files.items() if self.files.get(path) != each}
        await self._apply(restored | changed)

    async def _apply(self, contents: Mapping[str, str | None]) -> None:
        removed = []
        known = []
        to_store = []
        for path, content in contents.items():
            if content is None:
                removed.append(path)
            elif content == STORED:
                to_store.append(path)
            elif content:
                known.append(index_entry(path, content))
        # Removals come first, as a file may have become a folder.
        if removed:
            await self._update_index("--force-remove", "-z", "--stdin", entries=removed)
        if known:
            await self._update_index("-z", "--index-info", entries=known)
        if to_store:
            await self._update_index("--add", "--remove", "-z", "--stdin", entries=to_store)

    async def _update_index(self, *options: str, entries: Iterable[str]) -> None:
        uncompressed = ("core.looseCompression=0",)  # Compressing the files would take most of a snapshot's time.
        await self._run("update-index", "--replace", *options, stdin=nul_separated(entries), settings=uncompressed)

    async def _write_tree(self) -> str:
        if self._git.is_confined:  # A sandbox must not see the files of the run's other trees.
            return await self._run("write-tree", "--missing-ok")
        # A tree object has no file's text, so it need not be searched for secrets on its way to the record.
        self._objects.mkdir(PRIVATE_FOLDER, exist_ok=True)
        return await self._run("write-tree", "--missing-ok", objects=self._objects)

    async def _run(
        self, *arguments: str, stdin: bytes = b"", settings: tuple[str, ...] = (), objects: Path | None = None
    ) -> str:
        # LFS would otherwise copy each file into the user's own store.
        settings = (*_INDEX_SETTINGS, *settings, f"lfs.storage={self.folder}/lfs")
        store = PrivateStore(objects or self.folder, (self.layout.objects,))
        git = replace(self._git, store=store, index=self.folder / "index", settings=settings)
        answer = await git.run(self._tree, *arguments, access="read", stdin=stdin)
        return answer.text
