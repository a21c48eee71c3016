"""Lets a sandbox move its worktree's branch, and no other.

A commit needs more refs to be writable than its own branch. The sandbox gets a copy of those, and only the tip of its
own branch is carried back: when a command ends, or after a crash when the next one starts. The commands that run in
the worktree at one time share the copy.
"""

import asyncio
import fcntl
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from sandrun.disk import try_lock
from sandrun.errors import GitError
from sandrun.git.calls import Git, file_errors
from sandrun.git.layout import Layout
from sandrun.process.shield import outlast_cancellation
from sandrun.sandbox.git_mounts import RUNNERS_FOLDER
from sandrun.sandbox.ref_copies import FilesCopy, ReftableCopy, replace_file
from sandrun.sandbox.spec import Mount


class OwnBranch:
    def __init__(self, git: Git, inside: Git, tree: Path, layout: Layout) -> None:
        """`inside` runs in a sandbox that has the `mounts`."""
        self._git, self._layout, self._folder = git, layout, layout.own / RUNNERS_FOLDER
        self._copy: FilesCopy | ReftableCopy = FilesCopy(git, tree, layout)
        if (layout.common / "reftable").is_dir():
            self._copy = ReftableCopy(git, inside, tree, layout)
        self._note = self._folder / "agreed"
        """While the copy is in use: the branch's name, and the last tip that it had on both sides."""
        self._turn = asyncio.Lock()

    def mounts(self, branch: str) -> list[Mount]:
        original, copy = self._copy.original(branch), self._copy.folder
        if any(each.resolve() != each for each in (original, copy)):
            return []
        for each in (original, copy):
            each.mkdir(parents=True, exist_ok=True)
        return [Mount(original, copy, writable=True)]

    @asynccontextmanager
    async def kept_in_step(self, branch: str | None) -> AsyncIterator[None]:
        """Around each command in the worktree. One that has the `mounts` names the branch."""
        if not (self._copy.folder if branch else self._note).exists():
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
                            # An agent likes to make a branch. That goes with the copy, and HEAD keeps its commits.
                            await self._copy.detach_head(branch)
                            self._note.unlink()
                    if to_copy and not self._note.exists():
                        await self._copy_afresh(to_copy)
                        await self._agree(to_copy, await self._copy.real_tip(to_copy) or "", inside="")
            finally:
                fcntl.flock(lock, afterwards)

    async def _copy_afresh(self, branch: str) -> None:
        await asyncio.to_thread(shutil.rmtree, self._copy.folder)
        self._copy.folder.mkdir()
        await self._copy.fill(branch)

    async def _exchange_tips(self, branch: str, agreed: str) -> None:
        outside = await self._copy.real_tip(branch) or ""
        inside = await self._copy.tip(branch) or agreed
        if inside != outside == agreed:
            # Not from the worktree, whose reflog the sandbox could have made a link.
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
        if tip and tip != inside:
            await self._copy.move(branch, tip)
        replace_file(self._layout, self._note, f"{branch} {tip}")
