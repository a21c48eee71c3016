"""Whole writes, file locks, and files that only their owner may read."""

import fcntl
import os
import select
import shutil
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path

PRIVATE_FOLDER, PRIVATE_FILE = 0o700, 0o600

_open_private = partial(os.open, mode=PRIVATE_FILE)


def write_all(descriptor: int, data: bytes) -> None:
    left = memoryview(data)
    while left:
        try:
            left = left[os.write(descriptor, left) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    """The file must be a regular one that is open for writing, as NFS grants an exclusive lock on nothing else."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def append_lines(file: Path, lines: list[str]) -> None:
    """In one write, or not at all. Each starts with its newline, so it is never joined to one that a full disk tore."""
    with suppress(OSError), open(file, "ab", buffering=0, opener=_open_private) as opened:
        opened.write(os.fsencode("".join(f"\n{line}" for line in lines)))


def make_ignored_folder(folder: Path) -> None:
    """A private folder that git passes over: in a repository, its files are no agent's changes, nor its to commit."""
    folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
    with suppress(FileExistsError), open(folder / ".gitignore", "xb", buffering=0, opener=_open_private) as ignore:
        write_all(ignore.fileno(), b"*\n")


def remove_tree(folder: Path) -> None:
    """Also through the read-only folders that tools such as Go leave."""
    for parent, names, _ in os.walk(folder):
        for inner in (os.path.join(parent, name) for name in names):
            if not (os.path.islink(inner) or os.access(inner, os.R_OK | os.W_OK | os.X_OK)):
                os.chmod(inner, PRIVATE_FOLDER)
    shutil.rmtree(folder)


def has_git_data(folder: str | Path) -> bool:
    """An empty `.git` is none. codex's sandbox puts one into each folder that it can write, /tmp too, while it runs."""
    git = f"{folder}/.git"
    with suppress(OSError):
        about = os.stat(git)
        return os.path.lexists(f"{git}/HEAD") if stat.S_ISDIR(about.st_mode) else about.st_size > 0
    return False
