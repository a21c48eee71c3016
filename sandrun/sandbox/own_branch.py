"""Lets a sandbox move its worktree's branch, and no other.

A commit needs more refs to be writable than its own branch. The sandbox gets a copy of those, and only the tip of its
own branch is carried back: when a command ends, or after a crash when the next one starts. The commands that run in
the worktree at one time share the copy.

`OwnBranch` keeps the copy and the repository in step. git has two formats for refs, and there is a kind of copy for
each, with the same methods.
"""

import asyncio
import fcntl
import os
import re
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from sandrun.disk import try_lock
from sandrun.errors import GitError
from sandrun.git.calls import Git, file_errors
from sandrun.git.layout import Layout
from sandrun.process.loop import outlast_cancellation
from sandrun.providers.cli_home import read_part
from sandrun.sandbox.git_mounts import RUNNERS_FOLDER
from sandrun.sandbox.spec import Mount

_LONGEST_REF_BYTES = 4096
_LIST_OF_TABLES = "tables.list"
_COMMIT_ID = r"(?!0+$)(?:[0-9a-f]{40}|[0-9a-f]{64})"


class OwnBranch:
    def __init__(self, git: Git, inside: Git, tree: Path, layout: Layout) -> None:
        """`git` runs on the host, and `inside` in a sandbox that has the `mounts`."""
        self._git = git
        self._layout = layout
        self._folder = layout.own / RUNNERS_FOLDER
        self._copy: _FilesCopy | _ReftableCopy
        if (layout.common / "reftable").is_dir():
            self._copy = _ReftableCopy(git, inside, tree, layout)
        else:
            self._copy = _FilesCopy(git, tree, layout)
        self._agreed_file = self._folder / "agreed"
        """While the copy is in use, this holds the branch's name and the last tip that it had on both sides."""
        self._syncing = asyncio.Lock()

    def mounts(self, branch: str) -> list[Mount]:
        """Puts the copy in the place of the original. If a link leads to either, the sandbox gets no copy."""
        original = self._copy.original(branch)
        copy = self._copy.folder
        if original.resolve() != original or copy.resolve() != copy:
            return []
        original.mkdir(parents=True, exist_ok=True)
        copy.mkdir(parents=True, exist_ok=True)
        return [Mount(original, copy, writable=True)]

    @asynccontextmanager
    async def kept_in_step(self, branch: str | None) -> AsyncIterator[None]:
        """Syncs the copy and the repository before and after a command in the worktree.

        Pass `branch` if the command has the `mounts`. With None, no copy is made, and only one in use is synced.
        """
        needed_file = self._copy.folder if branch else self._agreed_file
        if not needed_file.exists():
            yield
            return
        with file_errors():
            lock = os.open(self._folder / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            await outlast_cancellation(asyncio.ensure_future(self._sync(lock, branch, fcntl.LOCK_SH)))
            try:
                yield
            finally:
                await outlast_cancellation(asyncio.ensure_future(self._sync(lock, None, fcntl.LOCK_UN)))
        finally:
            os.close(lock)

    async def _sync(self, lock: int, branch_to_copy: str | None, lock_afterwards: int) -> None:
        """Syncs the copy if it is in use, and makes a fresh one for `branch_to_copy` if it is not.

        Each running command holds `lock` shared, so a caller that gets it alone knows that no sandbox has the copy.
        `lock_afterwards` is the `flock` operation to end with.
        """
        async with self._syncing:
            is_alone = try_lock(lock)
            if not is_alone:
                fcntl.flock(lock, fcntl.LOCK_SH)
            try:
                with file_errors():
                    if self._agreed_file.exists():
                        await self._sync_existing_copy(is_alone)
                    if branch_to_copy and not self._agreed_file.exists():
                        await self._copy_afresh(branch_to_copy)
            finally:
                fcntl.flock(lock, lock_afterwards)

    async def _sync_existing_copy(self, is_last_user: bool) -> None:
        branch, _, agreed = os.fsdecode(self._agreed_file.read_bytes()).partition(" ")
        await self._exchange_tips(branch, agreed)
        if is_last_user:
            # An agent likes to make a branch. That goes with the copy, and HEAD keeps its commits.
            await self._copy.detach_head(branch)
            self._agreed_file.unlink()

    async def _copy_afresh(self, branch: str) -> None:
        await asyncio.to_thread(shutil.rmtree, self._copy.folder)
        self._copy.folder.mkdir()
        await self._copy.fill(branch)
        await self._agree(branch, await self._copy.real_tip(branch) or "", inside="")

    async def _exchange_tips(self, branch: str, agreed: str) -> None:
        """Carries the tip from the side that has moved to the other. If both have moved, the outside wins."""
        outside = await self._copy.real_tip(branch) or ""
        inside = await self._copy.tip(branch) or agreed
        if outside == agreed and inside != agreed:
            # git is not run in the worktree, whose reflog the sandbox could have made a link.
            move = ("--git-dir=.", "update-ref", "-m", "in a sandbox", f"refs/heads/{branch}", inside, agreed)
            answer = await self._git.run(self._layout.common, *move, may_exit=(0, 128), must_finish=True)
            if answer.code:
                raise GitError(f"the branch {branch} cannot take the sandbox's commit {inside}", detail=answer.reason)
            outside = inside
        if outside != agreed:
            await self._agree(branch, outside, inside)
        if inside not in (agreed, outside):
            hint = f"its files are in the worktree, so a resume commits them; its own last commit was {inside}"
            raise GitError(f"the branch {branch} was moved from outside while a sandbox committed to it", hint=hint)

    async def _agree(self, branch: str, tip: str, inside: str) -> None:
        """Records `tip` as that of both sides, and moves the copy to it from `inside`."""
        if tip and tip != inside:
            await self._copy.move(branch, tip)
        _replace_file(self._layout, self._agreed_file, f"{branch} {tip}")


class _FilesCopy:
    """A copy of the folder that holds the branch's file. git writes a branch by renaming a file beside it."""

    def __init__(self, git: Git, tree: Path, layout: Layout) -> None:
        self._git = git
        self._tree = str(tree)
        self._layout = layout
        self._heads = layout.common / "refs" / "heads"
        self.folder = layout.own / RUNNERS_FOLDER / "heads"

    def original(self, branch: str) -> Path:
        return (self._heads / branch).parent

    async def fill(self, branch: str) -> None:
        await asyncio.to_thread(self._copy_folder, self.original(branch))

    def _copy_folder(self, original: Path) -> None:
        for folder, _, names in os.walk(original):
            copy = self.folder / os.path.relpath(folder, original)
            copy.mkdir(exist_ok=True)
            for name in names:
                if not name.endswith(".lock"):
                    with suppress(FileNotFoundError):  # It has just been packed or deleted.
                        (copy / name).write_bytes(Path(folder, name).read_bytes())

    async def real_tip(self, branch: str) -> str | None:
        """Returns the tip in the repository itself. Only a packed branch takes a call of git."""
        return _tip_in(self._heads, branch) or await self._git.tip_of(self._tree, branch)

    async def tip(self, branch: str) -> str | None:
        """Returns the tip in the copy."""
        return _tip_in(self.folder, Path(branch).name)

    async def move(self, branch: str, tip: str) -> None:
        _replace_file(self._layout, self.folder / Path(branch).name, f"{tip}\n")

    async def detach_head(self, branch: str) -> None:
        """Detaches HEAD if it is on another branch, whose tip only the copy has."""
        head = os.fsdecode(read_part(self._layout.own, Path("HEAD"), _LONGEST_REF_BYTES)).strip()
        own_ref = self._heads / branch
        head_ref = self._layout.common / head.removeprefix("ref: ")
        if head_ref == own_ref or not head_ref.is_relative_to(own_ref.parent) or ".." in head:
            return
        name = head_ref.relative_to(own_ref.parent)
        tip = _tip_in(self.folder, name)
        if tip and tip != _tip_in(own_ref.parent, name):
            _replace_file(self._layout, self._layout.own / "HEAD", f"{tip}\n")


class _ReftableCopy:
    """A copy of all refs, as a reftable keeps them in the same files. Only the sandboxed git, `inside`, opens it."""

    def __init__(self, git: Git, inside: Git, tree: Path, layout: Layout) -> None:
        self._git = git
        self._inside = inside
        self._tree = str(tree)
        self._original = layout.common / "reftable"
        self.folder = layout.own / RUNNERS_FOLDER / "reftable"

    def original(self, branch: str) -> Path:
        return self._original

    async def fill(self, branch: str) -> None:
        await asyncio.to_thread(self._copy_tables)
        # A stash would be lost with the copy. With a ref below its name, git refuses to make one.
        await self._inside.run(self._tree, "update-ref", "-d", "refs/stash", may_exit=(0, 128))
        blocker = "refs/stash/not-in-a-sandbox"
        await self._inside.run(self._tree, "update-ref", blocker, f"refs/heads/{branch}", may_exit=(0, 128))

    def _copy_tables(self) -> None:
        list_file = self._original / _LIST_OF_TABLES
        while True:
            listing = list_file.read_text()
            try:
                for name in listing.split():
                    shutil.copyfile(self._original / name, self.folder / name)
                break
            except FileNotFoundError:
                if list_file.read_text() == listing:  # Otherwise git has just merged some tables.
                    raise
        (self.folder / _LIST_OF_TABLES).write_text(listing)

    async def real_tip(self, branch: str) -> str | None:
        return await self._git.tip_of(self._tree, branch)

    async def tip(self, branch: str) -> str | None:
        ref = f"refs/heads/{branch}"
        question = ("for-each-ref", "--format=%(refname) %(symref)%(objectname)", ref)
        answer = await self._inside.run(self._tree, *question, may_exit=(0, 128))
        name, _, tip = answer.text.partition(" ")
        if name != ref:
            return None
        return _commit_id(tip)

    async def move(self, branch: str, tip: str) -> None:
        await self._inside.run(self._tree, "update-ref", "--no-deref", f"refs/heads/{branch}", tip)

    async def detach_head(self, branch: str) -> None:
        """Detaches HEAD if it is on another branch, whose tip only the copy has."""
        other = await self._git.branch_of(self._tree)
        if not other or other == branch:
            return
        tip = await self.tip(other)
        if tip and tip != await self.real_tip(other):
            await self._inside.run(self._tree, "update-ref", "--no-deref", "HEAD", tip)


def _replace_file(layout: Layout, file: Path, text: str) -> None:
    """Writes by a rename, which follows no link that a sandbox has put there."""
    new = layout.own / RUNNERS_FOLDER / "new"
    new.write_bytes(os.fsencode(text))
    new.replace(file)


def _tip_in(folder: Path, name: str | Path) -> str | None:
    content = read_part(folder, Path(name), _LONGEST_REF_BYTES)
    return _commit_id(os.fsdecode(content.strip()))


def _commit_id(text: str) -> str | None:
    """Returns `text` if it is a commit's id, and None for anything else, such as a symbolic ref."""
    if re.fullmatch(_COMMIT_ID, text):
        return text
    return None
