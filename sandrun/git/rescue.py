"""Keeps a user's uncommitted work that an agent made disappear, under a ref that outlasts the run's record."""

import re
import shlex
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from sandrun.events import FileChange, Snapshot
from sandrun.git.calls import SUBMODULE_MODE, Git, nul_separated, object_in
from sandrun.git.diffs import hunks_between, text_of
from sandrun.git.layout import layout_of
from sandrun.git.snapshots import Snapshots

_MOST_NAMED = 20
"""Of the files in a command that is printed."""

_IDENTITY = {f"GIT_{role}_{part}": "sandrun" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
_LFS_POINTER = re.compile(r"version \S+\noid sha256:([0-9a-f]{64})\n")


async def make_safe(snapshots: Snapshots, snapshot: Snapshot) -> None:
    """What was once staged or stashed is only in the repository's objects, where `git gc` may drop it."""
    tree, git = snapshot.repository, snapshots.reader(snapshot.repository)
    committed = ("--not", f"{snapshot.commit}^{{tree}}") if snapshot.commit else ()
    options = ("--objects", "--no-object-names", "--missing=allow-any")
    uncommitted = (await git.run(tree, "rev-list", *options, snapshot.id, *committed, access="read")).text.split()
    if borrowed := [each for each in uncommitted if not snapshots.has_object(each)]:
        await _copy(borrowed, git, snapshots.own_objects(), tree)


def can_keep(users: FileChange) -> bool:
    """A stand-in, for a secret or a large file, has no content."""
    return users.after is not None and not users.after.startswith(SUBMODULE_MODE)


async def added_lines(git: Git, change: FileChange) -> set[str] | None:
    """None if its contents are no text."""
    tree = change.repository
    if change.before is None:
        lines = await lines_of(git, tree, change.after)
        return None if any("\0" in line for line in lines) else lines
    hunks = await hunks_between(git, tree, change.before, str(change.after))
    if hunks is None:
        return None
    return {line.strip() for hunk in hunks for line in hunk.added} - {""}


async def lines_of(git: Git, tree: str, content: str | None) -> set[str]:
    text = await text_of(git, tree, content) if content else None
    return set(map(str.strip, (text or "").split("\n"))) - {""}


async def has_disappeared(git: Git, users: FileChange, change: FileChange) -> bool:
    """Whether `change` has taken a line that the user had added to the committed file, or their whole file."""
    if users.after in (None, change.after) or change.before == users.before:
        return False
    if change.after in (None, users.before):
        return True
    if not can_keep(users):  # What it held is not known, and it may well be there still.
        return False
    added = await added_lines(git, users)
    if added is None:
        return change.before == users.after and object_in(change.after) != object_in(users.after)
    before, after = [await lines_of(git, users.repository, each) for each in (change.before, change.after)]
    return bool(added & before - after)


async def keep(git: Git, snapshots: Snapshots, tree: str, lost: Sequence[FileChange], ref: str) -> str:
    """Adds the files to those that `ref` holds. Returns the command that brings them back."""
    files = {each.path: str(each.after) for each in lost}
    await _copy([str(object_in(each)) for each in files.values()], snapshots.reader(tree), git, tree)
    await _keep_lfs_contents(git, snapshots.lfs_storage(tree), tree, files.values())
    earlier = await git.commit_named(tree, ref)
    with TemporaryDirectory() as folder:
        private = replace(git, index=Path(folder, "index"), settings=("core.splitIndex=false",))
        await private.run(tree, "read-tree", earlier or "--empty")
        entries = nul_separated(f"{content.replace(':', ' ')}\t{path}" for path, content in files.items())
        await private.run(tree, "update-index", "--replace", "-z", "--index-info", stdin=entries)
        files_id = (await private.run(tree, "write-tree")).text
    parents = ("-p", earlier) if earlier else ()
    message = ("-m", "Uncommitted work that an agent overwrote")
    commit = await git.with_variables(_IDENTITY).run(tree, "commit-tree", "--no-gpg-sign", *parents, *message, files_id)
    await git.run(tree, "update-ref", ref, commit.text, must_finish=True)
    paths = list(files) if len(files) <= _MOST_NAMED else ["."]
    # Without `--overlay`, git would delete all the files that `ref` lacks.
    restore = ["git", "-C", tree, "--literal-pathspecs", "restore", "--overlay", f"--source={ref}"]
    return shlex.join([*restore, "--", *paths])


async def _keep_lfs_contents(git: Git, storage: Path, tree: str, contents: Iterable[str]) -> None:
    """What git holds of such a file only points at its content."""
    if not (storage / "objects").is_dir():
        return
    common = layout_of(tree).common
    users_storage = common / ((await git.config(tree, "lfs.storage")).text or "lfs")
    for content in contents:
        if pointer := _LFS_POINTER.match(await text_of(git, tree, content) or ""):
            path = Path("objects", pointer[1][:2], pointer[1][2:4], pointer[1])
            # A sandbox may have left a link there.
            if (storage / path).is_file() and (storage / path).resolve() == storage / path:
                (users_storage / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(storage / path, users_storage / path)


async def _copy(objects: list[str], source: Git, target: Git, tree: str) -> None:
    listing = "".join(f"{each}\n" for each in objects).encode()
    pack = await source.run(tree, "pack-objects", "--quiet", "--stdout", "--window=0", access="read", stdin=listing)
    await target.run(tree, "unpack-objects", "-q", stdin=pack.data)
