"""Lets a sandbox move its worktree's branch, and no other.

git writes a branch by renaming a file beside it, so a commit needs the branch's whole folder to be writable. The
sandbox gets a copy of that folder, and only the tip of its own branch is carried back: when a command ends, or after a
crash when the next one starts. The commands that run in the worktree at one time share the copy.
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
from sandrun.process.shield import outlast_cancellation
from sandrun.providers.untrusted_files import read_part
from sandrun.sandbox.git_mounts import RUNNERS_FOLDER
from sandrun.sandbox.spec import Mount, bind_mounts

_LONGEST_REF_BYTES = 4096


class OwnBranch:
    def __init__(self, git: Git, tree: Path, layout: Layout) -> None:
        self._git, self._tree, self._layout = git, tree, layout
        self._heads, self._folder = layout.common / "refs" / "heads", layout.own / RUNNERS_FOLDER
        self._copy = self._folder / "heads"
        self._note = self._folder / "agreed"
        """While the copy is in use: the branch's name, and the last tip that it had on both sides."""
        self._turn = asyncio.Lock()

    def mounts(self, branch: str) -> list[Mount]:
        table, folder = self._layout.common / "reftable", (self._heads / branch).parent
        if any(each.resolve() != each for each in (table, folder, self._copy)):
            return []
        if table.is_dir():  # All its refs lie in the same files.
            return bind_mounts(table, writable=True)
        for each in (folder, self._copy):
            each.mkdir(parents=True, exist_ok=True)
        return [Mount(folder, self._copy, writable=True)]

    @asynccontextmanager
    async def kept_in_step(self, branch: str | None) -> AsyncIterator[None]:
        """Around each command in the worktree. One that has the `mounts` names the branch."""
        if not (self._copy if branch else self._note).exists():
            yield
            return
        with file_errors():
            lock = os.open(self._folder / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            await outlast_cancellation(asyncio.ensure_future(self._settle(lock, branch, fcntl.LOCK_SH)))
            try:
                yield
            finally:
                await outlast_cancellation(asyncio.ensure_future(self._settle(lock, None, fcntl.LOCK_UN)))
        finally:
            os.close(lock)

    async def _settle(self, lock: int, to_copy: str | None, afterwards: int) -> None:
        """Each command shares `lock`, so one that gets it alone knows that no sandbox has the copy."""
        async with self._turn:
            if not (is_alone := try_lock(lock)):
                fcntl.flock(lock, fcntl.LOCK_SH)
            try:
                with file_errors():
                    if self._note.exists():
                        branch, _, agreed = os.fsdecode(self._note.read_bytes()).partition(" ")
                        await self._exchange_tips(branch, agreed)
                        if is_alone:
                            self._detach_from_copy(branch)
                            self._note.unlink()
                    if to_copy and not self._note.exists():
                        await asyncio.to_thread(self._copy_afresh, (self._heads / to_copy).parent)
                        self._agree(to_copy, await self._real_tip(to_copy), inside="")
            finally:
                fcntl.flock(lock, afterwards)

    def _copy_afresh(self, real: Path) -> None:
        shutil.rmtree(self._copy)
        self._copy.mkdir()
        for folder, _, names in os.walk(real):
            (copy := self._copy / os.path.relpath(folder, real)).mkdir(exist_ok=True)
            for name in (each for each in names if not each.endswith(".lock")):
                with suppress(FileNotFoundError):  # It has just been packed or deleted.
                    (copy / name).write_bytes(Path(folder, name).read_bytes())

    async def _exchange_tips(self, branch: str, agreed: str) -> None:
        outside = await self._real_tip(branch)
        inside = _tip_in(self._copy, Path(branch).name) or agreed
        if inside != outside == agreed:
            # Not from the worktree, whose reflog the sandbox could have made a link.
            move = ("--git-dir=.", "update-ref", "-m", "in a sandbox", f"refs/heads/{branch}", inside, agreed)
            answer = await self._git.run(self._layout.common, *move, may_exit=(0, 128), must_finish=True)
            if answer.code:
                raise GitError(f"the branch {branch} cannot take the sandbox's commit {inside}", detail=answer.reason)
            outside = inside
        if outside != agreed:
            self._agree(branch, outside, inside)
        if inside not in (agreed, outside):
            hint = f"its files are in the worktree, so a resume commits them; its own last commit was {inside}"
            raise GitError(f"the branch {branch} was moved from outside while a sandbox committed to it", hint=hint)

    def _agree(self, branch: str, tip: str, inside: str) -> None:
        if tip and tip != inside:
            self._replace(self._copy / Path(branch).name, f"{tip}\n")
        self._replace(self._note, f"{branch} {tip}")

    def _detach_from_copy(self, branch: str) -> None:
        """An agent likes to make a branch of its own. That goes with the copy, and HEAD keeps its commits."""
        head = os.fsdecode(read_part(self._layout.own, Path("HEAD"), _LONGEST_REF_BYTES)).strip()
        own, ref = self._heads / branch, self._layout.common / head.removeprefix("ref: ")
        if ref != own and ref.is_relative_to(own.parent) and ".." not in head:
            name = ref.relative_to(own.parent)
            if (tip := _tip_in(self._copy, name)) and tip != _tip_in(own.parent, name):
                self._replace(self._layout.own / "HEAD", f"{tip}\n")

    async def _real_tip(self, branch: str) -> str:
        """Only a packed branch takes a call of git."""
        return _tip_in(self._heads, branch) or await self._git.tip_of(str(self._tree), branch) or ""

    def _replace(self, file: Path, text: str) -> None:
        """By a rename, which follows no link that a sandbox has put there."""
        (new := self._folder / "new").write_bytes(os.fsencode(text))
        new.replace(file)


def _tip_in(folder: Path, name: str | Path) -> str | None:
    """Only a commit's id counts, not a ref that stands for another."""
    content = read_part(folder, Path(name), _LONGEST_REF_BYTES).strip()
    return content.decode() if re.fullmatch(rb"(?!0+$)(?:[0-9a-f]{40}|[0-9a-f]{64})", content) else None
