"""`worktree.copy`: untracked files, such as `.env`, that a worktree gets from the checkout and never commits."""

import filecmp
import os
import shutil
from pathlib import Path

from sandrun.errors import GitError
from sandrun.events import Worktree
from sandrun.git.calls import Git
from sandrun.git.python_environments import rewrite_copied_venv
from sandrun.git.sandbox_writes import may_be_planted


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
            # A write to a linked `.env` is meant for the worktree's own, wherever the link leads.
            is_outside = source.is_file() and not source.resolve().is_relative_to(worktree.repository)
            if is_outside and may_be_planted(source, folder):
                fault = f"{source} leads out of the project by a link, which a sandbox may have made"
                raise GitError(f"`worktree.copy`: {fault}", hint="check it, and put the file itself in its place")
            _copy(worktree, source.resolve() if is_outside else source, passing / "copy", target, ())
            target.parent.mkdir(parents=True, exist_ok=True)
            (passing / "copy").rename(target)
            passing.rmdir()
        except OSError as error:
            raise GitError(f"`worktree.copy`: {source} cannot be copied: {error.strerror or error}") from None


def _copy(worktree: Worktree, source: Path, draft: Path, target: Path, around: tuple[Path, ...]) -> None:
    """`draft` will be renamed to `target`. `around` are the folders that are being copied already."""
    if source.is_symlink():
        if (link := _link_for(worktree, source, target, around)) is not None:
            draft.symlink_to(link)
            return
        source = Path(os.path.realpath(source))
    if source.is_dir():
        draft.mkdir()
        for entry in list(os.scandir(source)):
            if entry.is_file(follow_symlinks=False):  # Nearly all are, and paths would cost more than the copying.
                _copy_file(entry.path, f"{draft}/{entry.name}")
            else:
                _copy(worktree, source / entry.name, draft / entry.name, target / entry.name, (*around, source))
        if (source / "pyvenv.cfg").is_file():
            rewrite_copied_venv(draft, source, target, worktree)
        shutil.copystat(source, draft)
    elif source.is_file():
        _copy_file(source, draft)


def _copy_file(source: str | Path, target: str | Path) -> None:
    """With its mode and times. `shutil.copy2` takes twice as long over small files, as it looks each up ten times."""
    with open(source, "rb", buffering=0) as old, open(target, "xb") as new:
        about = os.fstat(old.fileno())
        shutil.copyfileobj(old, new)
        new.flush()
        os.chmod(new.fileno(), about.st_mode)
        os.utime(new.fileno(), ns=(about.st_atime_ns, about.st_mtime_ns))


def _link_for(worktree: Worktree, link: Path, target: Path, around: tuple[Path, ...]) -> str | None:
    """No link may lead back into the checkout. None means that what it leads to is copied in its place."""
    spelled, real = os.readlink(link), Path(os.path.realpath(link))
    if not real.is_relative_to(worktree.repository):
        # A neighbour's name stays: a venv's `python3` must lead through its own `python`.
        return spelled if around and os.sep not in spelled else str(real)
    path = str(real.relative_to(worktree.repository))
    there = Path(worktree.folder, path)
    if os.path.lexists(there) or is_copy(worktree, path) or not real.exists() or real in around:
        return os.path.relpath(there, target.parent)
    return None


def is_unedited_copy(worktree: Worktree, path: str) -> bool:
    """Whether it holds nothing that the checkout's own file does not."""
    ours, theirs = f"{worktree.folder}/{path}", f"{worktree.repository}/{path}"
    if not is_copy(worktree, path):
        return False
    return os.path.islink(theirs) if os.path.islink(ours) else os.path.isfile(theirs) and filecmp.cmp(ours, theirs)
