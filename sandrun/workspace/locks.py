"""One at a time for what git cannot do side by side in a repository: adding and removing worktrees, and merging."""

import asyncio
import fcntl
import os
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from sandrun.durations import format_duration
from sandrun.errors import GitError
from sandrun.workspace.git import layout_of

_POLL_SECONDS = 0.01
_QUEUES: dict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)


@asynccontextmanager
async def exclusively(repository: str, seconds: float) -> AsyncIterator[None]:
    """Holds across runs. The lock is on git's folder itself, so it leaves no file and dies with its holder."""
    try:
        common = layout_of(Path(repository)).common
    except OSError as error:
        raise GitError(f"the repository {repository} cannot be read: {error.strerror}") from None
    async with _QUEUES[common]:
        descriptor = os.open(common, os.O_RDONLY)
        try:
            await _lock(descriptor, repository, seconds)
            yield
        finally:
            os.close(descriptor)


async def _lock(descriptor: int, repository: str, seconds: float) -> None:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if loop.time() > deadline:
                message = f"another run has kept {repository} busy for {format_duration(seconds)}"
                raise GitError(message, retryable=True) from None
        await asyncio.sleep(_POLL_SECONDS)
