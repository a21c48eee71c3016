"""Locks for what git cannot do side by side in one repository: adding and removing worktrees, and landing.

A lock is a file among the repository's git data. It therefore holds across runs, and is released when its holder dies.
"""

import asyncio
import math
import os
import shutil
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path

from sandrun.durations import format_duration
from sandrun.errors import GitError
from sandrun.git.branches import OWN_PREFIX
from sandrun.git.layout import layout_of
from sandrun.process.loop import await_lock
from sandrun.text import digest

# The nodes of this run queue here, so that only the first of them polls the file.
_QUEUES: dict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)


def exclusively(repository: str, seconds: float) -> AbstractAsyncContextManager[None]:
    """Holds the lock for changing the repository's worktrees and branches. It waits for at most `seconds`."""
    return _locked(repository, "mutex", seconds)


def turn_to_land(repository: str, target: str) -> AbstractAsyncContextManager[None]:
    """Holds the lock for landing on `target`. The wait has no limit, as each holder's checks and steps have theirs."""
    if target.startswith(OWN_PREFIX):  # Only this run lands on a branch that it has named.
        return _QUEUES[Path(repository, target)]
    return _locked(repository, f"landing-{digest(target)}", math.inf)


def own_folder(common: Path) -> Path:
    """Makes and returns sandrun's folder among git's data. Whoever may write to the repository may write to it."""
    folder = common / "sandrun"
    with suppress(FileExistsError):
        folder.mkdir()
        with suppress(PermissionError):  # Some file systems have no modes.
            shutil.copymode(common, folder)
    return folder


@asynccontextmanager
async def _locked(repository: str, name: str, seconds: float) -> AsyncIterator[None]:
    try:
        common = layout_of(repository).common
    except OSError as error:
        raise GitError(f"the repository {repository} cannot be read: {error.strerror}") from None
    async with _QUEUES[common / name]:
        descriptor = _open_lock_file(common, name)
        try:
            if not await await_lock(descriptor, seconds):
                raise GitError(f"another run has kept {repository} busy for {format_duration(seconds)}", retryable=True)
            yield
        finally:
            os.close(descriptor)


def _open_lock_file(common: Path, name: str) -> int:
    try:
        descriptor = os.open(own_folder(common) / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except OSError as error:
        raise GitError(f"{error.filename} cannot be written: {error.strerror}") from None
    with suppress(PermissionError):  # The file is another user's, who has set its mode already.
        os.fchmod(descriptor, common.stat().st_mode & 0o666)
    return descriptor
