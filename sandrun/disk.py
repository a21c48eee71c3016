"""Whole writes, file locks, and files that only their owner may read."""

import fcntl
import os
import select
import shutil
import stat
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

PRIVATE_FOLDER = 0o700
PRIVATE_FILE = 0o600

_LOCK_POLL_SECONDS = 0.001
_open_private = partial(os.open, mode=PRIVATE_FILE)


def write_all(descriptor: int, data: bytes) -> None:
    left = memoryview(data)
    while left:
        try:
            written = os.write(descriptor, left)
            left = left[written:]
        except BlockingIOError:
            select.select([], [descriptor], [])


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    """Takes the lock if it is free. NFS grants an exclusive lock only on a regular file that is open for writing."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def wait_for_lock(descriptor: int, seconds: float) -> bool:
    """Takes the lock once it is free. Returns False if `seconds` pass first. `await_lock` does so without blocking."""
    deadline = time.monotonic() + seconds
    while not try_lock(descriptor):
        if time.monotonic() > deadline:
            return False
        time.sleep(_LOCK_POLL_SECONDS)
    return True


def append_lines(file: Path, lines: list[str]) -> None:
    """Appends the lines in one write, or not at all.

    Each line starts with its newline, so it is never joined to one that a full disk cut short.
    """
    with suppress(OSError), open(file, "ab", buffering=0, opener=_open_private) as opened:
        opened.write(os.fsencode("".join(f"\n{line}" for line in lines)))


def make_ignored_folder(folder: Path) -> None:
    """Makes a private folder that git ignores, so that its files never count as an agent's changes or get committed."""
    folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
    with suppress(FileExistsError), open(folder / ".gitignore", "xb", buffering=0, opener=_open_private) as ignore:
        write_all(ignore.fileno(), b"*\n")


def remove_tree(folder: Path) -> None:
    """Removes a folder with all that it holds, even the read-only folders that tools such as Go leave."""
    for parent, names, _ in os.walk(folder):
        for name in names:
            inner = os.path.join(parent, name)
            if not (os.path.islink(inner) or os.access(inner, os.R_OK | os.W_OK | os.X_OK)):
                os.chmod(inner, PRIVATE_FOLDER)
    shutil.rmtree(folder)


def has_git_data(folder: str | Path) -> bool:
    """Tells whether the folder has a `.git` that is not empty.

    While codex's sandbox runs, it puts an empty one into each folder that it can write, /tmp too.
    """
    git = f"{folder}/.git"
    with suppress(OSError):
        about = os.stat(git)
        if stat.S_ISDIR(about.st_mode):
            return os.path.lexists(f"{git}/HEAD")
        return about.st_size > 0
    return False
