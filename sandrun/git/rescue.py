"""Finds and keeps a user's uncommitted work that an agent made disappear, from their files or from the stash.

Lost files are kept under a ref, which outlasts the run's record. A dropped stash entry is put back.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from sandrun.event_values import FileChange, Snapshot
from sandrun.git.calls import SUBMODULE_MODE, Git, hunks_between, index_entry, nul_separated, object_in, text_of
from sandrun.git.layout import layout_of
from sandrun.git.snapshots import Snapshots

_MOST_FILES_IN_COMMAND = 20
_IDENTITY = {
    "GIT_AUTHOR_NAME": "sandrun",
    "GIT_AUTHOR_EMAIL": "sandrun",
    "GIT_COMMITTER_NAME": "sandrun",
    "GIT_COMMITTER_EMAIL": "sandrun",
}
_LFS_POINTER = r"version \S+\noid sha256:([0-9a-f]{64})\n"


async def make_safe(snapshots: Snapshots, snapshot: Snapshot) -> None:
    """Copies the snapshot's uncommitted objects into the run's record.

    What was once staged or stashed is otherwise only in the repository's objects, where `git gc` may drop it.
    """
    tree = snapshot.repository
    git = snapshots.reader(tree)
    arguments = ["--objects", "--no-object-names", "--missing=allow-any", snapshot.id]
    if snapshot.commit:
        arguments += ["--not", f"{snapshot.commit}^{{tree}}"]
    uncommitted = await git.run(tree, "rev-list", *arguments, access="read")
    borrowed = [each for each in uncommitted.text.split() if not snapshots.has_object(each)]
    if borrowed:
        await _copy_objects(borrowed, git, snapshots.own_objects(), tree)


async def has_disappeared(git: Git, users: FileChange, change: FileChange) -> bool:
    """Returns whether `change` has taken a line that the user had added to the committed file, or their whole file.

    `users` is the user's uncommitted change to a file, and `change` is what a node has done to the same file.
    """
    user_had_deleted_it = users.after is None
    is_as_user_left_it = change.after == users.after
    was_gone_already = change.before == users.before
    if user_had_deleted_it or is_as_user_left_it or was_gone_already:
        return False
    is_deleted_or_reverted = change.after in (None, users.before)
    if is_deleted_or_reverted:
        return True
    if not can_keep(users):  # What it held is not known, and it may well be there still.
        return False
    added = await added_lines(git, users)
    if added is None:
        return change.before == users.after and object_in(change.after) != object_in(users.after)
    before = await _lines_of(git, users.repository, change.before)
    after = await _lines_of(git, users.repository, change.after)
    removed = before - after
    return bool(added & removed)


def can_keep(users: FileChange) -> bool:
    """Returns whether the snapshot has the file's content. For a secret or a large file it has only a stand-in."""
    return users.after is not None and not users.after.startswith(SUBMODULE_MODE)


async def added_lines(git: Git, change: FileChange) -> set[str] | None:
    """Returns the lines that the change adds, stripped and without blank ones; or None if the file is no text."""
    tree = change.repository
    if change.before is None:
        lines = await _lines_of(git, tree, change.after)
        if any("\0" in line for line in lines):
            return None
        return lines
    hunks = await hunks_between(git, tree, change.before, str(change.after))
    if hunks is None:
        return None
    return _stripped(line for hunk in hunks for line in hunk.added)


async def _lines_of(git: Git, tree: str, content: str | None) -> set[str]:
    if not content:
        return set()
    text = await text_of(git, tree, content) or ""
    return _stripped(text.split("\n"))


def _stripped(lines: Iterable[str]) -> set[str]:
    return {line.strip() for line in lines} - {""}


def ref_of_run(run_id: str) -> str:
    return f"refs/sandrun/uncommitted/{run_id}"


async def lost_by_now(snapshots: Snapshots, tree: str, users: Iterable[FileChange]) -> list[FileChange]:
    """Returns those of the user's changes that a snapshot has stored and that the tree's files no longer hold.

    It takes no snapshot and runs no filter, as a sandbox may have written the tree.
    """
    git = snapshots.reader(tree)
    lost = []
    for each in users:
        if not (can_keep(each) and snapshots.has_object(str(object_in(each.after)))):
            continue
        now = await _stored_as_it_is(git, Path(tree, each.path), like=each)
        if await has_disappeared(git, each, replace(each, before=each.after, after=now)):
            lost.append(each)
    return lost


async def _stored_as_it_is(git: Git, file: Path, like: FileChange) -> str | None:
    """Stores a file among the run's objects, and returns it as a content with the mode of `like`."""
    if os.path.islink(file):
        data = os.fsencode(os.readlink(file))
    elif os.path.isfile(file):
        data = file.read_bytes()
    else:
        return None
    stored = await git.run(like.repository, "hash-object", "-w", "--no-filters", "--stdin", stdin=data)
    mode = str(like.after).partition(":")[0]
    return f"{mode}:{stored.text}"


async def keep(git: Git, snapshots: Snapshots, tree: str, lost: Sequence[FileChange], ref: str) -> str:
    """Adds the lost files to those that `ref` holds. Returns the command that brings them back."""
    files = {each.path: str(each.after) for each in lost}
    objects = [str(object_in(content)) for content in files.values()]
    await _copy_objects(objects, snapshots.reader(tree), git, tree)
    await _keep_lfs_contents(git, snapshots.lfs_storage(tree), tree, files.values())
    await _commit_to_ref(git, tree, files, ref)
    paths = list(files)
    if len(paths) > _MOST_FILES_IN_COMMAND:
        paths = ["."]
    # Without `--overlay`, git would delete all the files that `ref` lacks.
    restore = ["git", "-C", tree, "--literal-pathspecs", "restore", "--overlay", f"--source={ref}"]
    return shlex.join([*restore, "--", *paths])


async def _commit_to_ref(git: Git, tree: str, files: dict[str, str], ref: str) -> None:
    earlier = await git.commit_named(tree, ref)
    with TemporaryDirectory() as folder:
        private = replace(git, index=Path(folder, "index"), settings=("core.splitIndex=false",))
        await private.run(tree, "read-tree", earlier or "--empty")
        entries = nul_separated(index_entry(path, content) for path, content in files.items())
        await private.run(tree, "update-index", "--replace", "-z", "--index-info", stdin=entries)
        files_id = (await private.run(tree, "write-tree")).text
    options = ["--no-gpg-sign"]
    if earlier:
        options += ["-p", earlier]
    options += ["-m", "Uncommitted work that an agent overwrote"]
    commit = await git.with_variables(_IDENTITY).run(tree, "commit-tree", *options, files_id)
    await git.run(tree, "update-ref", ref, commit.text, must_finish=True)


async def _keep_lfs_contents(git: Git, storage: Path, tree: str, contents: Iterable[str]) -> None:
    """Copies LFS files into the user's own LFS store, as what git holds of such a file only points at its content."""
    if not (storage / "objects").is_dir():
        return
    common = layout_of(tree).common
    configured = await git.config(tree, "lfs.storage")
    users_storage = common / (configured.text or "lfs")
    for content in contents:
        pointer = re.match(_LFS_POINTER, await text_of(git, tree, content) or "")
        if pointer is None:
            continue
        checksum = pointer[1]
        path = Path("objects", checksum[:2], checksum[2:4], checksum)
        source = storage / path
        target = users_storage / path
        if source.is_file() and source.resolve() == source:  # A sandbox may have left a link there.
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)


async def _copy_objects(objects: list[str], source: Git, target: Git, tree: str) -> None:
    listing = "".join(f"{each}\n" for each in objects).encode()
    pack = await source.run(tree, "pack-objects", "--quiet", "--stdout", "--window=0", access="read", stdin=listing)
    await target.run(tree, "unpack-objects", "-q", stdin=pack.data)


class StashEntry(NamedTuple):
    """One entry of the stash, which all the trees of a repository share."""

    commit: str
    subject: str

    def was_made_on(self, start_of_branch: str) -> bool:
        """Returns whether the entry's branch starts with this text. End the text with `:` to match a whole name."""
        return self.subject.startswith((f"WIP on {start_of_branch}", f"On {start_of_branch}"))


async def stash_entries(git: Git, repository: str) -> list[StashEntry]:
    """Returns the entries, the newest first."""
    common = layout_of(repository).common
    may_have_stash = (common / "logs/refs/stash").exists() or (common / "reftable").exists()
    if not may_have_stash:
        return []
    options = ("--walk-reflogs", "--ignore-missing", "--no-show-signature", "-z", "--format=%H %gs")
    listing = await git.run(repository, "log", *options, "refs/stash", "--")
    entries = []
    for line in listing.fields:
        commit, _, subject = line.partition(" ")
        entries.append(StashEntry(commit, subject))
    return entries


async def stashed_changes(git: Git, repository: str, entry: StashEntry) -> list[FileChange]:
    tracked = await git.differences(repository, f"{entry.commit}^", entry.commit)
    changes = [FileChange(repository, each.path, each.old, each.old, each.new) for each in tracked]
    # If the entry has untracked files, they are in a third parent.
    untracked = await git.commit_named(repository, f"{entry.commit}^3")
    if untracked:
        files = await git.files_in(repository, untracked)
        changes += [FileChange(repository, path, None, None, content) for path, content in files.items()]
    return changes


async def put_back_in_stash(git: Git, repository: str, entry: StashEntry) -> None:
    await git.run(repository, "stash", "store", "--quiet", f"--message={entry.subject}", entry.commit, must_finish=True)
