"""Names what the files on disk hold, as git would: `MODE:BLOB`. Each is read once, and some not at all."""

import asyncio
import hashlib
import os
import stat
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from operator import attrgetter
from pathlib import Path

from sandrun.events import FileChange
from sandrun.git.notifications import UntouchedFiles
from sandrun.git.own_output import files_behind
from sandrun.limits import MIB

WITH_SECRET = "secret:"

Differences = dict[str, tuple[str | None, str | None]]
"""By path, the old and the new content."""

_LARGEST_HASHED_BYTES = 64 * MIB
_LARGEST_SEARCHED_BYTES = 64 * 1024
_BYSTANDER_BYTES, _BYTES_PER_OPENING = 8 * MIB, 16 * 1024
_SETTLING_SECONDS = 0.02
_signature = attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


def is_named_by_time(content: str) -> bool:
    return "-" in content


def may_be_only_touched(change: FileChange) -> bool:
    """Its earlier content was never read, and it has the same size now."""
    with suppress(OSError):
        return f":{os.lstat(f'{change.repository}/{change.path}').st_size}-" in (change.before or "")
    return False


class Contents:
    """A file is named by its size and time instead if it is huge, and by its time if it holds a secret.

    A bystander is an untracked file that nothing has touched since the run began. Only the first few megabytes of
    those are read, and the rest are named like huge files, so that a data set in the tree costs no time.
    """

    def __init__(self, own_descriptors: Iterable[int], holds_secret: Callable[[bytes], bool], run_began: float) -> None:
        """A file that `own_descriptors` lead to, as in `2> run.log`, is sandrun's change and not a node's."""
        self._holds_secret, self._run_began = holds_secret, run_began
        self._own_inodes = cache(lambda: files_behind(own_descriptors))
        self.own_files: dict[str, set[str]] = defaultdict(set)
        self.noted: dict[str, str] = {}
        """By file, what an earlier attempt called it. It must be named in the same way, or it would look changed."""
        self._known: dict[str, tuple[tuple[int, ...], tuple[str | None, str]]] = {}
        self.untouched: UntouchedFiles[tuple[str | None, str]] = UntouchedFiles()
        self._bystander_bytes = 0

    def is_own_output(self, about: os.stat_result) -> bool:
        return (about.st_ino, about.st_dev) in self._own_inodes()

    async def beside(
        self,
        repository: str,
        committed: Mapping[str, str | None],
        algorithm: str,
        of_folder: Callable[[str], Awaitable[str]],
    ) -> Differences:
        """Each path's committed content, and beside it what is on disk."""
        found: Differences = {}
        self.untouched.forget_touched()
        untouched = self.untouched.by_tree[repository]
        for path, old in committed.items():  # This runs for each dirty file after each node, so it is kept lean.
            if (pair := untouched.get(path)) and pair[0] == old:
                found[path] = pair
                continue
            file = f"{repository}/{path}"
            try:
                is_watched = (seen := self._known.get(file)) and self.untouched.watch(repository, path)
                about = os.lstat(file)
                if seen and seen[0] == _signature(about) and seen[1][0] == old:
                    found[path] = seen[1]
                    if is_watched and about.st_nlink == 1:  # A write through another link is told to that folder.
                        untouched[path] = seen[1]
                elif self.is_own_output(about):
                    self.own_files[repository].add(path)
                elif stat.S_ISDIR(about.st_mode):
                    found[path] = old, await of_folder(file)
                else:
                    # A file that has only just been written can change again within its timestamp.
                    is_settled = about.st_ctime < time.time() - (_SETTLING_SECONDS if about.st_ctime % 1 else 2)
                    found[path] = pair = old, await self._of_file(file, about, algorithm, old is None)
                    if is_settled:
                        self._known[file] = _signature(about), pair
            except OSError:
                found[path] = old, None
        return found

    async def _of_file(self, file: str, about: os.stat_result, algorithm: str, is_untracked: bool) -> str:
        by_time, noted = f"100644:{about.st_size}-{about.st_mtime_ns}", self.noted.get(file, "")
        if noted.startswith(WITH_SECRET):  # This attempt may not know that secret.
            return f"{WITH_SECRET}{about.st_mtime_ns}"
        is_bystander = is_untracked and about.st_ctime < self._run_began
        if is_bystander and (noted == by_time if noted else not self._affords(about)):
            return by_time
        if stat.S_ISLNK(about.st_mode):
            mode, data = "120000", os.fsencode(os.readlink(file))
        elif stat.S_ISREG(about.st_mode) and about.st_size <= _LARGEST_HASHED_BYTES:
            await asyncio.sleep(0)  # A tree may hold many new files, and the other nodes' clocks are running.
            mode, data = "100755" if about.st_mode & stat.S_IXUSR else "100644", Path(file).read_bytes()
        else:
            return by_time
        if len(data) <= _LARGEST_SEARCHED_BYTES and self._holds_secret(data):
            return f"{WITH_SECRET}{about.st_mtime_ns}"  # Its hash would let anyone test a guess.
        return f"{mode}:{hashlib.new(algorithm, b'blob %d' % len(data) + bytes(1) + data).hexdigest()}"

    def _affords(self, about: os.stat_result) -> bool:
        total = self._bystander_bytes + about.st_size + _BYTES_PER_OPENING
        if total <= _BYSTANDER_BYTES:
            self._bystander_bytes = total
        return total <= _BYSTANDER_BYTES
