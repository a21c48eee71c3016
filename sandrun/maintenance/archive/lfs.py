"""The Git LFS objects of the commits in a bundle. Those commits hold only pointers, and no server has the files yet."""

import hashlib
import re
import shutil
from collections.abc import Iterable
from contextlib import AsyncExitStack
from pathlib import Path

from sandrun.git.calls import Git
from sandrun.git.layout import layout_of
from sandrun.maintenance.archive.paths import refuse

_POINTER = re.compile(rb"^version https://git-lfs\.github\.com/spec/v1\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})$", re.M)
_ONLY_POINTERS = ("--filter=object:type=blob", "--filter=blob:limit=1024")


async def objects_in(git: Git, repository: str, revisions: Iterable[str]) -> dict[str, Path]:
    """By name, those that the repository has. One that it lacks came from a server, and was never fetched."""
    store = await _store_of(git, repository)
    if not store.is_dir():
        return {}
    listing = ("rev-list", "--objects", "--no-object-names", *_ONLY_POINTERS, "--stdin")
    blobs = await git.run(repository, *listing, stdin="".join(f"{each}\n" for each in revisions).encode())
    texts = await git.run(repository, "cat-file", "--batch", stdin=blobs.data)
    files = (_place_in(store, name.decode()) for name in _POINTER.findall(texts.data))
    return {file.name: file for file in files if file.is_file() and not file.is_symlink()}


def check(unpacked: Path) -> None:
    """LFS trusts its store, so a wrong object would stand for its file from then on."""
    for file in unpacked.glob("*"):
        with file.open("rb") as opened:
            if hashlib.file_digest(opened, "sha256").hexdigest() != file.name:
                refuse("one of its LFS objects is damaged")


async def place(git: Git, repository: str, unpacked: Path, undo: AsyncExitStack) -> None:
    store = await _store_of(git, repository)
    for file in unpacked.glob("*"):
        target = _place_in(store, file.name)
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            # From another disk it is copied, and must not be seen until it is whole.
            draft = Path(shutil.move(file, target.with_suffix(".arriving")))
            undo.callback(draft.rename(target).unlink)


async def _store_of(git: Git, repository: str) -> Path:
    chosen = (await git.config(repository, "lfs.storage")).text
    return layout_of(repository).common / (chosen or "lfs") / "objects"


def _place_in(store: Path, name: str) -> Path:
    return store / name[:2] / name[2:4] / name
