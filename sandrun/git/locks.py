"""One at a time for what git cannot do side by side in a repository: adding and removing worktrees, and merging."""

import asyncio
import os
import shutil
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from sandrun.disk import try_lock
from sandrun.durations import format_duration
from sandrun.errors import GitError
from sandrun.git.layout import layout_of

_POLL_SECONDS = 0.01
_QUEUES: dict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)


@asynccontextmanager
async def exclusively(repository: str, seconds: float) -> AsyncIterator[None]:
    """Holds across runs, and dies with its holder."""
    try:
        common = layout_of(repository).common
    except OSError as error:
        raise GitError(f"the repository {repository} cannot be read: {error.strerror}") from None
    async with _QUEUES[common]:
        descriptor = _open_lock_file(common)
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


def _open_lock_file(common: Path) -> int:
    try:
        descriptor = os.open(own_folder(common) / "mutex", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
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
