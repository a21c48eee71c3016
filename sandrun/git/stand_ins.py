"""Sorts the files that differ from a tree's commit: a snapshot stores each, stands in for it, or leaves it out.

A stand-in is for a file that must not be stored, as it holds a secret, or that would take too long. It is made of
the file's time, so it changes whenever anything touches the file. To git it is a submodule's entry, the one kind of
entry that needs no object behind it.
"""

import asyncio
import os
import re
import stat
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sandrun.disk import has_git_data
from sandrun.errors import GitError
from sandrun.events import FileChange
from sandrun.git.calls import SUBMODULE_MODE
from sandrun.git.own_output import files_behind
from sandrun.git.status import Status
from sandrun.limits import MIB
from sandrun.text import from_bytes

STORED = "stored"

_UNREAD = f"{SUBMODULE_MODE}:00000001"
_SECRET = f"{SUBMODULE_MODE}:00000002"
_NESTED = f"{SUBMODULE_MODE}:00000003"

_LARGEST_BYTES = 16 * MIB
_UNTOUCHED_BYTES = 2 * MIB
"""Of the untracked files that nothing has touched since the run began, so that a data set costs no time."""
_UNTRACKED_BYTES = 128 * MIB
"""Of the other untracked files, so that what a node downloads or builds does not fill the record."""
_LEAST_BYTES = 8 * 1024
"""A small file counts as this much, for the time that it takes to open and store it."""
_SETTLING_SECONDS = 0.02
_NAMED_FOR_SECRETS = re.compile(r"(^|/)(\.env(\.(?!example|sample|template)[^/]*)?|\.envrc|\.netrc|[^/]*\.(p12|pfx))$")

NestedRepository = Callable[[str], Awaitable[tuple[str, str | None]]]


class Sorting(NamedTuple):
    content: str | None
    """STORED, a stand-in, a submodule's commit, or None for a file that is deleted."""
    signature: tuple[int, ...] = ()
    """It differs once the file has been written to."""


def is_stand_in(content: str) -> bool:
    return content.startswith((_UNREAD, _SECRET, _NESTED))


def stands_for_secret(content: str | None) -> bool:
    return (content or "").startswith(_SECRET)


def is_named_for_secrets(path: str) -> bool:
    return _NAMED_FOR_SECRETS.search(path) is not None


def is_unread(content: str | None) -> bool:
    return (content or "").startswith(_UNREAD)


def secret_stand_in(mtime_ns: int, id_length: int) -> str:
    """A secret's length stays unknown. Its time is the one that a copy keeps, so that a run can be moved."""
    return _padded(f"{_SECRET}{0:016x}{mtime_ns % 2**64:016x}", id_length)


def unread_stand_in(about: os.stat_result, id_length: int) -> str:
    return _padded(f"{_UNREAD}{about.st_size:016x}{about.st_ctime_ns % 2**64:016x}", id_length)


def may_be_only_touched(change: FileChange) -> bool:
    """Whether its earlier content was never read, and it has the same size now."""
    with suppress(OSError):
        size = os.lstat(f"{change.repository}/{change.path}").st_size
        return (change.before or "").startswith(f"{_UNREAD}{size:016x}")
    return False


class FileSorter:
    """For all the trees of one attempt."""

    def __init__(
        self, holds_secret: Callable[[bytes], bool], run_began: float, own_output: Iterable[int | Path]
    ) -> None:
        """A file that `own_output` leads to, as in `2> run.log`, is sandrun's own output."""
        self.holds_secret, self._run_began = holds_secret, run_began
        self._own_inodes = cache(lambda: files_behind(own_output))
        self.own_files: dict[str, set[str]] = defaultdict(set)
        """By tree, the files that sandrun has written."""
        self.copies: dict[str, tuple[str, ...]] = {}
        """By worktree, the files and folders of `worktree.copy`."""
        self._sorted: dict[str, dict[str, Sorting]] = defaultdict(dict)
        self._earlier_stand_ins: dict[str, Mapping[str, str]] = defaultdict(dict)
        self._earlier_stored: dict[str, Collection[str]] = defaultdict(set)
        self._room_for_untouched = _UNTOUCHED_BYTES
        self._room_for_untracked = _UNTRACKED_BYTES

    def remember(self, tree: str, stand_ins: Mapping[str, str], stored: Collection[str]) -> None:
        """Takes over how an earlier attempt sorted the tree's files."""
        self._earlier_stand_ins[tree], self._earlier_stored[tree] = stand_ins, stored

    def is_own_output(self, about: os.stat_result) -> bool:
        return (about.st_ino, about.st_dev) in self._own_inodes()

    async def sort(self, tree: str, status: Status, nested_repository: NestedRepository) -> dict[str, Sorting]:
        """Those that are left out are not in the result."""
        earlier, own_files = self._sorted[tree], self.own_files[tree]
        copies = tuple(f"{copy}/" for copy in self.copies.get(tree, ()))
        self._room_for_untracked = _UNTRACKED_BYTES
        files: dict[str, Sorting] = {}
        for path in status.committed:
            if path in own_files or (copies and f"{path}/".startswith(copies)):
                continue
            about = None if path in status.deleted else _lstat(f"{tree}/{path}")
            if about is None:
                files[path] = Sorting(None)
            elif path in earlier and earlier[path].signature == _signature(about):
                files[path] = earlier[path]
            elif self.is_own_output(about):
                own_files.add(path)
            elif stat.S_ISDIR(about.st_mode):
                files[path] = Sorting(await _of_folder(f"{tree}/{path}", status, nested_repository))
            else:
                signature = _signature(about) if _has_settled(about) else (time.monotonic_ns(),)
                files[path] = Sorting(await self._of_file(tree, path, about, status), signature)
        self._sorted[tree] = files
        return files

    async def _of_file(self, tree: str, path: str, about: os.stat_result, status: Status) -> str:
        secret = secret_stand_in(about.st_mtime_ns, status.id_length)
        unread = unread_stand_in(about, status.id_length)
        earlier = self._earlier_stand_ins[tree].get(path)
        is_untracked = status.committed[path] is None
        is_untouched = is_untracked and about.st_ctime < self._run_began
        if stat.S_ISLNK(about.st_mode):
            return STORED
        if stands_for_secret(earlier):  # This attempt may not know that secret.
            return secret
        if is_untracked and is_named_for_secrets(path):
            return secret
        if earlier == unread or about.st_size > _LARGEST_BYTES or not stat.S_ISREG(about.st_mode):
            return unread
        if is_untracked and path not in self._earlier_stored[tree] and not self._make_room(about, is_untouched):
            return unread
        await asyncio.sleep(0)  # There may be many new files, and the other nodes' clocks are running.
        try:
            content = Path(tree, path).read_bytes()
        except OSError:
            return unread
        if self.holds_secret(content) or (is_untouched and _looks_secret(content)):
            return secret
        return STORED

    def _make_room(self, about: os.stat_result, is_untouched: bool) -> bool:
        size = max(about.st_size, _LEAST_BYTES)
        if is_untouched and size <= self._room_for_untouched:
            self._room_for_untouched -= size
            return True
        if not is_untouched and size <= self._room_for_untracked:
            self._room_for_untracked -= size
            return True
        return False


async def _of_folder(folder: str, status: Status, nested_repository: NestedRepository) -> str | None:
    """git lists a folder only if it is a repository, or has taken the place of a file."""
    if not has_git_data(folder):
        return None
    try:
        files_id, commit = await nested_repository(folder)
    except GitError:
        return _padded(_NESTED, status.id_length)
    if commit and len(commit) == status.id_length:
        return f"{SUBMODULE_MODE}:{commit}"
    return _padded(_NESTED + files_id[:32], status.id_length)


def _looks_secret(content: bytes) -> bool:
    """For a file of the user's own, whose secrets the run has not been told of."""
    from sandrun.masking.free_text import credentials_in_text

    return b"\0" not in content and any(credentials_in_text(from_bytes(content)))


def _padded(stand_in: str, id_length: int) -> str:
    return stand_in.ljust(len(SUBMODULE_MODE) + 1 + id_length, "0")


def _lstat(file: str) -> os.stat_result | None:
    try:
        return os.lstat(file)
    except OSError:
        return None


def _signature(about: os.stat_result) -> tuple[int, ...]:
    return about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns


def _has_settled(about: os.stat_result) -> bool:
    """A file that has only just been written can change again within its timestamp."""
    has_fine_times = about.st_ctime % 1 != 0
    return about.st_ctime < time.time() - (_SETTLING_SECONDS if has_fine_times else 2)
