"""Keeps a user's uncommitted work that an agent made disappear, under a ref that outlasts the run's record."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from sandrun.events import FileChange, Snapshot
from sandrun.git.calls import SUBMODULE_MODE, Git, nul_separated, object_in
from sandrun.git.diffs import hunks_between, text_of
from sandrun.git.snapshots import Snapshots

MOST_NAMED = 20
"""Of the files in a command that is printed."""

_IDENTITY = {f"GIT_{role}_{part}": "sandrun" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}


async def make_safe(snapshots: Snapshots, snapshot: Snapshot) -> None:
    """A file that was once staged or stashed is only in the repository's objects, where `git gc` may drop it."""
    tree = snapshot.repository
    if not snapshots.has_uncommitted_files(tree):
        return
    blobs = _blobs_of(await snapshots.uncommitted(snapshot))
    if borrowed := [each for each in blobs if not snapshots.has_object(each)]:
        await _copy(borrowed, snapshots.reader(tree), snapshots.own_objects(), tree)


async def has_disappeared(snapshots: Snapshots, users: FileChange, now: str | None) -> bool:
    """Whether a line that the user added to the committed file, or the whole file, is gone."""
    if now == users.after or users.after is None:
        return False
    if now in (None, users.before):
        return True
    if users.after.startswith(SUBMODULE_MODE):  # What it held is not known, and it may well be there still.
        return False
    git, tree = snapshots.reader(users.repository), users.repository
    if users.before:
        added = [
            line for hunk in await hunks_between(git, tree, users.before, users.after) or () for line in hunk.added
        ]
    else:
        added = (await text_of(git, tree, users.after) or "").split("\n")
    present = set(map(str.strip, (await text_of(git, tree, str(now)) or "").split("\n")))
    return any(line.strip() not in present for line in added if line.strip())


async def keep(git: Git, snapshots: Snapshots, tree: str, lost: Sequence[FileChange], ref: str) -> list[str]:
    """Adds the files to those that `ref` holds. Returns the paths of those that could be kept."""
    files = {each.path: each.after for each in lost if each.after and not each.after.startswith(SUBMODULE_MODE)}
    if not files:
        return []
    await _copy(_blobs_of(lost), snapshots.reader(tree), git, tree)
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
    return list(files)


def _blobs_of(changes: Collection[FileChange]) -> list[str]:
    return [str(object_in(each.after)) for each in changes if each.after and not each.after.startswith(SUBMODULE_MODE)]


async def _copy(objects: list[str], source: Git, target: Git, tree: str) -> None:
    listing = "".join(f"{each}\n" for each in objects).encode()
    pack = await source.run(tree, "pack-objects", "--quiet", "--stdout", "--window=0", access="read", stdin=listing)
    await target.run(tree, "unpack-objects", "-q", stdin=pack.data)
