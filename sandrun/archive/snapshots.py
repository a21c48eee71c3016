"""Moves the snapshots that a resume compares with, as lists of files.

Their git objects stay behind, as those hold earlier versions of the user's own files. A comparison needs only the
tree, which an import makes anew from the list. Its id may then differ, since private files are not listed and an
unread file is known by a time that no copy keeps.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from sandrun.archive.manifest import ListedSnapshot
from sandrun.errors import GitError
from sandrun.events import Snapshot
from sandrun.git.calls import Git
from sandrun.git.snapshots import Snapshots
from sandrun.git.stand_ins import FileSorter, is_stand_in, unread_stand_in
from sandrun.git.status import StatusReader

Contents = dict[str, str | None]
"""By path, the files that differ from a commit. None is one that is deleted."""


@dataclass
class Listing:
    commit: str | None
    branch: str | None
    files: Contents


def plain_sorter() -> FileSorter:
    """For snapshots that are only compared and then thrown away."""
    return FileSorter(lambda _: False, run_began=0, own_output=())


async def list_recorded(git: Git, root: str, objects: Path, snapshot: Snapshot) -> Listing | None:
    """None if git has dropped its commit. It is read in the checkout, as its own tree may be gone."""
    with TemporaryDirectory() as scratch:
        snapshots = Snapshots(git, objects, Path(scratch, "indexes"), plain_sorter())
        try:
            changes = await snapshots.uncommitted(replace(snapshot, repository=root))
        except GitError:
            return None
    return Listing(snapshot.commit, snapshot.branch, {each.path: each.after for each in changes})


async def list_present(git: Git, tree: str, sorter: FileSorter, earlier: Listing | None) -> Listing:
    """A file that is as in `earlier` gets the content that it has there. One that differs only in the index is in."""
    if earlier:
        stand_ins = {path: content for path, content in earlier.files.items() if content and is_stand_in(content)}
        sorter.remember(tree, stand_ins, earlier.files.keys() - stand_ins.keys())
    with TemporaryDirectory() as scratch:
        snapshots = Snapshots(git, Path(scratch, "objects"), Path(scratch, "indexes"), sorter)
        now = await snapshots.take(tree)
        changed = {each.path: each.after for each in await snapshots.uncommitted(now)}
        status = await StatusReader(git, tree, Path(scratch, "status")).read()
    return Listing(now.commit, now.branch, status.committed | changed)


async def rebuild(snapshots: Snapshots, root: str, listed: ListedSnapshot, top: Path, arrived: Collection[str]) -> str:
    """Returns its id here. `arrived` are the uncommitted files that the import has put into `top`."""
    files = dict(listed.files)
    for path in set(listed.unread).intersection(arrived):
        files[path] = unread_stand_in(os.lstat(top / path), len(listed.id))
    return await snapshots.assemble(root, listed.commit, files)
