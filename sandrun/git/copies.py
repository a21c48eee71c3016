"""Carries out `worktree.copy`, which gives a worktree untracked files such as `.env`. They are never committed."""

import filecmp
import os
import shutil
import stat
from pathlib import Path

from sandrun.errors import GitError
from sandrun.event_values import Worktree
from sandrun.git.calls import Git
from sandrun.git.python_environments import rewrite_copied_venv
from sandrun.git.sandbox_writes import may_be_planted


async def find_copies(git: Git, folder: Path, pattern: str) -> list[str]:
    """Returns the untracked files and wholly untracked folders that match, as paths from the top of the checkout."""
    listing = await git.run(folder, "ls-files", "-z", "--others", "--directory", "--full-name", "--", pattern)
    return [path.rstrip("/") for path in listing.fields]


def is_copy(worktree: Worktree, path: str) -> bool:
    return any(path == copy or path.startswith(f"{copy}/") for copy in worktree.copies)


def is_unedited_copy(worktree: Worktree, path: str) -> bool:
    """Returns whether the path is a copy that holds nothing that the checkout's own file does not."""
    if not is_copy(worktree, path):
        return False
    copy = f"{worktree.folder}/{path}"
    original = f"{worktree.repository}/{path}"
    if os.path.islink(copy):
        return os.path.islink(original)
    return os.path.isfile(original) and filecmp.cmp(copy, original)


def copy_missing(worktree: Worktree) -> None:
    """Makes the copies that the worktree lacks. Each arrives whole or not at all, and none replaces what is there."""
    for path in worktree.copies:
        source = Path(worktree.repository, path)
        target = Path(worktree.folder, path)
        is_missing = not os.path.lexists(target) and os.path.lexists(source)
        if is_missing and target.resolve().is_relative_to(worktree.folder):
            try:
                _copy_atomically(worktree, source, target)
            except OSError as error:
                raise GitError(f"`worktree.copy`: {source} cannot be copied: {error.strerror or error}") from None


def _copy_atomically(worktree: Worktree, source: Path, target: Path) -> None:
    scratch = Path(f"{worktree.folder}.copying")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    is_link_to_outside_file = source.is_file() and not source.resolve().is_relative_to(worktree.repository)
    if is_link_to_outside_file:
        if may_be_planted(source, Path(worktree.folder)):
            fault = f"{source} leads out of the project by a link, which a sandbox may have made"
            raise GitError(f"`worktree.copy`: {fault}", hint="check it, and put the file itself in its place")
        # The file itself is copied: a write to a linked `.env` is meant for the worktree's own, wherever it leads.
        source = source.resolve()
    draft = scratch / "copy"
    _copy(worktree, source, draft, target, parents=())
    target.parent.mkdir(parents=True, exist_ok=True)
    draft.rename(target)
    scratch.rmdir()


def _copy(worktree: Worktree, source: Path, draft: Path, target: Path, parents: tuple[Path, ...]) -> None:
    """Copies `source` to `draft`, which will be renamed to `target`. The `parents` are being copied already."""
    if source.is_symlink():
        link = _link_for(worktree, source, target, parents)
        if link is not None:
            draft.symlink_to(link)
            return
        source = Path(os.path.realpath(source))
    if source.is_dir():
        draft.mkdir()
        for entry in list(os.scandir(source)):
            # Nearly all entries are plain files, for which making a `Path` would cost more than the copying.
            if entry.is_file(follow_symlinks=False):
                _copy_file(entry.path, f"{draft}/{entry.name}")
            else:
                _copy(worktree, source / entry.name, draft / entry.name, target / entry.name, (*parents, source))
        if (source / "pyvenv.cfg").is_file():
            rewrite_copied_venv(draft, source, target, worktree)
        shutil.copystat(source, draft)
        draft.chmod(draft.stat().st_mode | stat.S_IRWXU)  # A read-only folder could not be moved or removed.
    elif source.is_file():
        _copy_file(source, draft)


def _copy_file(source: str | Path, target: str | Path) -> None:
    """Copies a file with its mode and times.

    `shutil.copy2` takes twice as long over small files, as it looks each up ten times.
    """
    with open(source, "rb", buffering=0) as old, open(target, "xb") as new:
        info = os.fstat(old.fileno())
        shutil.copyfileobj(old, new)
        new.flush()
        os.chmod(new.fileno(), info.st_mode)
        os.utime(new.fileno(), ns=(info.st_atime_ns, info.st_mtime_ns))


def _link_for(worktree: Worktree, link: Path, target: Path, parents: tuple[Path, ...]) -> str | None:
    """Returns where the copy of a link shall lead, which is never back into the checkout.

    None means that what the link leads to is copied in its place.
    """
    text = os.readlink(link)
    destination = Path(os.path.realpath(link))
    if not destination.is_relative_to(worktree.repository):
        # A link to a neighbour stays one: a venv's `python3` must lead through its own `python`.
        if parents and os.sep not in text:
            return text
        return str(destination)
    path = str(destination.relative_to(worktree.repository))
    in_worktree = Path(worktree.folder, path)
    if os.path.lexists(in_worktree) or is_copy(worktree, path) or not destination.exists() or destination in parents:
        return os.path.relpath(in_worktree, target.parent)
    return None
