"""`worktree.copy`: untracked files, such as `.env`, that a worktree gets from the checkout and never commits."""

import filecmp
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from sandrun.errors import GitError
from sandrun.events import Worktree
from sandrun.workspace.git import Git


async def find_copies(git: Git, folder: Path, pattern: str) -> list[str]:
    """The untracked files and wholly untracked folders that match, from the top of the checkout."""
    listing = await git.run(folder, "ls-files", "-z", "--others", "--directory", "--full-name", "--", pattern)
    return [path.rstrip("/") for path in listing.fields]


def is_copy(worktree: Worktree, path: str) -> bool:
    return any(path == copy or path.startswith(f"{copy}/") for copy in worktree.copies)


def copy_missing(worktree: Worktree) -> None:
    """Each arrives whole or not at all, and none replaces what is there."""
    folder, passing = Path(worktree.folder), Path(f"{worktree.folder}.copying")
    for path in worktree.copies:
        source, target = Path(worktree.repository, path), folder / path
        if os.path.lexists(target) or not os.path.lexists(source) or not target.resolve().is_relative_to(folder):
            continue
        try:
            shutil.rmtree(passing, ignore_errors=True)
            passing.mkdir()
            if source.is_symlink():
                (passing / "copy").symlink_to(source.resolve())
            elif source.is_dir():
                shutil.copytree(source, passing / "copy", symlinks=True)
            else:
                shutil.copy2(source, passing / "copy")
            target.parent.mkdir(parents=True, exist_ok=True)
            (passing / "copy").rename(target)
            passing.rmdir()
        except OSError as error:
            raise GitError(f"`worktree.copy`: {source} cannot be copied: {error.strerror or error}") from None


def edited_copies(worktree: Worktree, paths: Iterable[str]) -> list[str]:
    """Those of `paths` that hold something which the checkout's own file does not."""

    def is_edited(path: str) -> bool:
        ours, theirs = Path(worktree.folder, path), Path(worktree.repository, path)
        if ours.is_symlink() or not ours.is_file():
            return False
        return not (theirs.is_file() and filecmp.cmp(ours, theirs))

    return [path for path in dict.fromkeys(paths) if is_edited(path)]
