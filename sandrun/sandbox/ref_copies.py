"""A sandbox's own copy of the refs that git must write for a commit, in each of git's two formats."""

import asyncio
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from sandrun.git.calls import Git
from sandrun.git.layout import Layout
from sandrun.providers.untrusted_files import read_part
from sandrun.sandbox.git_mounts import RUNNERS_FOLDER

_LONGEST_REF_BYTES = 4096
_TABLES = "tables.list"


class FilesCopy:
    """git writes a branch by renaming a file beside it, so this is a copy of the branch's whole folder."""

    def __init__(self, git: Git, tree: Path, layout: Layout) -> None:
        self._git, self._tree, self._layout = git, str(tree), layout
        self._heads = layout.common / "refs" / "heads"
        self.folder = layout.own / RUNNERS_FOLDER / "heads"

    def original(self, branch: str) -> Path:
        return (self._heads / branch).parent

    async def fill(self, branch: str) -> None:
        await asyncio.to_thread(self._copy_folder, self.original(branch))

    def _copy_folder(self, real: Path) -> None:
        for folder, _, names in os.walk(real):
            (copy := self.folder / os.path.relpath(folder, real)).mkdir(exist_ok=True)
            for name in (each for each in names if not each.endswith(".lock")):
                with suppress(FileNotFoundError):  # It has just been packed or deleted.
                    (copy / name).write_bytes(Path(folder, name).read_bytes())

    async def real_tip(self, branch: str) -> str | None:
        """Only a packed branch takes a call of git."""
        return _tip_in(self._heads, branch) or await self._git.tip_of(self._tree, branch)

    async def tip(self, branch: str) -> str | None:
        return _tip_in(self.folder, Path(branch).name)

    async def move(self, branch: str, tip: str) -> None:
        replace_file(self._layout, self.folder / Path(branch).name, f"{tip}\n")

    async def detach_head(self, branch: str) -> None:
        """If it is on another branch whose tip only the copy has."""
        head = os.fsdecode(read_part(self._layout.own, Path("HEAD"), _LONGEST_REF_BYTES)).strip()
        own, ref = self._heads / branch, self._layout.common / head.removeprefix("ref: ")
        if ref != own and ref.is_relative_to(own.parent) and ".." not in head:
            name = ref.relative_to(own.parent)
            if (tip := _tip_in(self.folder, name)) and tip != _tip_in(own.parent, name):
                replace_file(self._layout, self._layout.own / "HEAD", f"{tip}\n")


class ReftableCopy:
    """All refs lie in the same files, so this is a copy of them all. Only a git in a sandbox, `inside`, opens it."""

    def __init__(self, git: Git, inside: Git, tree: Path, layout: Layout) -> None:
        self._git, self._inside, self._tree, self._real = git, inside, str(tree), layout.common / "reftable"
        self.folder = layout.own / RUNNERS_FOLDER / "reftable"

    def original(self, branch: str) -> Path:
        return self._real

    async def fill(self, branch: str) -> None:
        """A stash would be lost with the copy. With a ref below its name, git refuses to make one."""
        await asyncio.to_thread(self._copy_tables)
        for change in (("-d", "refs/stash"), ("refs/stash/not-in-a-sandbox", f"refs/heads/{branch}")):
            await self._inside.run(self._tree, "update-ref", *change, may_exit=(0, 128))

    def _copy_tables(self) -> None:
        while True:
            listing = (self._real / _TABLES).read_text()
            try:
                for name in listing.split():
                    shutil.copyfile(self._real / name, self.folder / name)
                break
            except FileNotFoundError:
                if (self._real / _TABLES).read_text() == listing:  # Otherwise git has just merged some tables.
                    raise
        (self.folder / _TABLES).write_text(listing)

    async def real_tip(self, branch: str) -> str | None:
        return await self._git.tip_of(self._tree, branch)

    async def tip(self, branch: str) -> str | None:
        """Only a commit's id counts, not a ref that stands for another."""
        ref = f"refs/heads/{branch}"
        asked = ("for-each-ref", "--format=%(refname) %(symref)%(objectname)", ref)
        name, _, tip = (await self._inside.run(self._tree, *asked, may_exit=(0, 128))).text.partition(" ")
        return _commit_id(tip) if name == ref else None

    async def move(self, branch: str, tip: str) -> None:
        await self._inside.run(self._tree, "update-ref", "--no-deref", f"refs/heads/{branch}", tip)

    async def detach_head(self, branch: str) -> None:
        """If it is on another branch whose tip only the copy has."""
        other = await self._git.branch_of(self._tree)
        if other and other != branch and (tip := await self.tip(other)) and tip != await self.real_tip(other):
            await self._inside.run(self._tree, "update-ref", "--no-deref", "HEAD", tip)


def replace_file(layout: Layout, file: Path, text: str) -> None:
    """By a rename, which follows no link that a sandbox has put there."""
    (new := layout.own / RUNNERS_FOLDER / "new").write_bytes(os.fsencode(text))
    new.replace(file)


def _tip_in(folder: Path, name: str | Path) -> str | None:
    """Only a commit's id counts, not a ref that stands for another."""
    return _commit_id(os.fsdecode(read_part(folder, Path(name), _LONGEST_REF_BYTES).strip()))


def _commit_id(text: str) -> str | None:
    return text if re.fullmatch(r"(?!0+$)(?:[0-9a-f]{40}|[0-9a-f]{64})", text) else None
