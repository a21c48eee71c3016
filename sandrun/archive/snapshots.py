"""Moves the snapshots that a resume compares with, as lists of files.

Their git objects stay behind, as those hold earlier versions of the user's own files. A comparison needs only the
tree object, which an import makes anew from the list. Its id may then differ, since private files are not listed, and
an unread file is known by a time that no copy keeps.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from sandrun.archive.manifest import ListedSnapshot
from sandrun.errors import GitError
from sandrun.event_values import Snapshot
from sandrun.git.calls import Git
from sandrun.git.snapshots import Snapshots
from sandrun.git.stand_ins import FileSorter, is_stand_in, plain_sorter, unread_stand_in
from sandrun.git.status import StatusReader

Contents = dict[str, str | None]
"""The content of each file that differs from a commit, by path. It is None for a file that is deleted."""


@dataclass
class Listing:
    """The state of a tree: where its HEAD is, and its uncommitted files."""

    commit: str | None
    branch: str | None
    files: Contents


async def list_recorded(git: Git, root: str, objects: Path, snapshot: Snapshot) -> Listing | None:
    """Lists a recorded snapshot, or returns None if git has dropped its commit.

    The snapshot is read in the checkout, as its own worktree may be gone.
    """
    with TemporaryDirectory() as scratch:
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
    with TemporaryDirectory() as scratch:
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
