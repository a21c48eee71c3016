"""One at a time for what git cannot do side by side in a repository: adding and removing worktrees, and landing."""

import asyncio
import math
import os
import shutil
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path

from sandrun.disk import try_lock
from sandrun.durations import format_duration
from sandrun.errors import GitError
from sandrun.git.layout import layout_of
from sandrun.text import digest

_POLL_SECONDS = 0.01
_QUEUES: dict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)


def exclusively(repository: str, seconds: float) -> AbstractAsyncContextManager[None]:
    """Holds across runs, and dies with its holder."""
    return _locked(repository, "mutex", seconds)


def turn_to_land(repository: str, target: str) -> AbstractAsyncContextManager[None]:
    """The wait has no limit, as each holder's checks and git steps have theirs."""
    if target.startswith("sandrun/"):  # Only this run lands on a branch that it has named.
        return _QUEUES[Path(repository, target)]
    return _locked(repository, f"landing-{digest(target)}", math.inf)


@asynccontextmanager
async def _locked(repository: str, name: str, seconds: float) -> AsyncIterator[None]:
    try:
        common = layout_of(repository).common
    except OSError as error:
        raise GitError(f"the repository {repository} cannot be read: {error.strerror}") from None
    async with _QUEUES[common / name]:
        descriptor = _open_lock_file(common, name)
        try:
            await _lock(descriptor, repository, seconds)
            yield
        finally:
            os.close(descriptor)


def own_folder(common: Path) -> Path:
    """sandrun's folder among git's data. Whoever may write to the repository may write to it."""
    folder = common / "sandrun"
    with suppress(FileExistsError):
        folder.mkdir()
        with suppress(PermissionError):  # Some file systems have no modes.
            shutil.copymode(common, folder)
    return folder


def _open_lock_file(common: Path, name: str) -> int:
    try:
        descriptor = os.open(own_folder(common) / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except OSError as error:
        raise GitError(f"{error.filename} cannot be written: {error.strerror}") from None
    with suppress(PermissionError):  # It is another user's, who has done this.
        os.fchmod(descriptor, common.stat().st_mode & 0o666)
    return descriptor


async def _lock(descriptor: int, repository: str, seconds: float) -> None:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not try_lock(descriptor):
        if loop.time() > deadline:
            raise GitError(f"another run has kept {repository} busy for {format_duration(seconds)}", retryable=True)
        await asyncio.sleep(_POLL_SECONDS)
