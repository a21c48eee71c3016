"""Sorts the files that differ from a tree's commit: a snapshot stores each, holds a stand-in for it, or leaves it out.

A stand-in takes the place of a file that must not be stored, as it holds a secret, or that would take too long to read.
It is made of the file's time, so it changes whenever anything touches the file. To git it is a submodule's entry, the
one kind of entry that needs no object behind it.

A snapshot leaves out a worktree's copies, and the files that sandrun's own output goes to.
"""

import asyncio
import os
import re
import stat
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from glob import glob
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from sandrun.disk import has_git_data
from sandrun.errors import GitError
from sandrun.event_values import FileChange
from sandrun.git.calls import SUBMODULE_MODE
from sandrun.git.status import Status
from sandrun.limits import MIB
from sandrun.masking import Masker
from sandrun.text import from_bytes

STORED = "stored"
"""This takes the place of a content for a file that git is to read and store."""

# A stand-in starts with its kind.
_UNREAD = f"{SUBMODULE_MODE}:00000001"
_SECRET = f"{SUBMODULE_MODE}:00000002"
_NESTED = f"{SUBMODULE_MODE}:00000003"
_MODE_LENGTH = len(f"{SUBMODULE_MODE}:")

_LARGEST_BYTES = 16 * MIB
_UNTOUCHED_BYTES = 2 * MIB
"""This limits the untracked files that nothing has touched since the run began, so that a data set costs no time."""
_LARGEST_TYPED_BYTES = 256 * 1024
"""If the untouched files would fit one by one but not together, those above this size are taken for data."""
_UNTRACKED_BYTES = 128 * MIB
"""This limits the other untracked files, so that what a node downloads or builds does not fill the record."""
_LEAST_BYTES = 8 * 1024
"""A small file counts as this much, for the time that it takes to open and store it."""
_LARGEST_SECRETS_FILE_BYTES = 64 * 1024
_MOST_FOUND_SECRETS = 200
"""Each changed file is searched for these, so a data set full of tokens must not add them all."""
# A file system's clock moves in ticks: short ones where it keeps fractions of a second, and long ones elsewhere.
_FINE_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2
_NAMED_FOR_SECRETS = re.compile(r"(?s)\.env(\.(?!example|sample|template).*)?|\.envrc|\.netrc|.*\.(p12|pfx)")

TakeNested = Callable[[str], Awaitable[tuple[str, str | None]]]
"""Such a function snapshots a nested repository. It returns the id, and the commit if nothing is uncommitted."""
Inode = tuple[int, int]


def secret_stand_in(mtime_ns: int, id_length: int) -> str:
    """Returns the stand-in for a file that holds a secret.

    It has no size, which would tell the secret's length. It has the mtime, which a copy keeps, so a run can be moved.
    """
    return _padded(f"{_SECRET}{0:016x}{mtime_ns % 2**64:016x}", id_length)


def unread_stand_in(info: os.stat_result, id_length: int) -> str:
    return _padded(f"{_UNREAD}{info.st_size:016x}{info.st_ctime_ns % 2**64:016x}", id_length)


def _padded(stand_in: str, id_length: int) -> str:
    return stand_in.ljust(_MODE_LENGTH + id_length, "0")


def is_stand_in(content: str) -> bool:
    return content.startswith((_UNREAD, _SECRET, _NESTED))


def stands_for_secret(content: str | None) -> bool:
    return content is not None and content.startswith(_SECRET)


def is_unread(content: str | None) -> bool:
    return content is not None and content.startswith(_UNREAD)


def is_named_for_secrets(path: str) -> bool:
    name = path.rpartition("/")[2]
    return _NAMED_FOR_SECRETS.fullmatch(name) is not None


def may_be_only_touched(change: FileChange) -> bool:
    """Returns whether the file's earlier content was never read, and it has the same size now."""
    info = _lstat(f"{change.repository}/{change.path}")
    if info is None or change.before is None:
        return False
    return change.before.startswith(f"{_UNREAD}{info.st_size:016x}")


class SortedFile(NamedTuple):
    """What a snapshot holds for one file."""

    content: str | None
    """The content is STORED, a stand-in, a submodule's commit, or None for a file that is deleted."""
    signature: tuple[int, ...] = ()
    """This changes when the file is written to."""


_DELETED = SortedFile(None)


class FileSorter:
    """Sorts the files of all the trees of one attempt."""

    def __init__(
        self, holds_secret: Callable[[bytes], bool], run_began: float, own_output: Iterable[int | Path]
    ) -> None:
        """`own_output` has the descriptors and files that sandrun writes to, as with `2> run.log`."""
        self._holds_known_secret = holds_secret
        self._found_secrets = Masker()
        """This has the credentials in the user's own files, which a node may copy to another."""
        self.own_files: dict[str, set[str]] = defaultdict(set)
        """This has the files that sandrun has written, by tree."""
        self.copies: dict[str, tuple[str, ...]] = {}
        """This has the files and folders of `worktree.copy`, by worktree."""
        self._run_began = run_began
        self._own_output = own_output
        self._last_sorted: dict[str, dict[str, SortedFile]] = defaultdict(dict)
        self._earlier_stand_ins: dict[str, Mapping[str, str]] = defaultdict(dict)
        self._earlier_stored: dict[str, Collection[str]] = defaultdict(set)
        self._room_for_untouched = _UNTOUCHED_BYTES
        self._room_for_untracked = _UNTRACKED_BYTES
        self._has_data_set = False

    def remember(self, tree: str, stand_ins: Mapping[str, str], stored: Collection[str]) -> None:
        """Takes over how an earlier attempt sorted the tree's files."""
        self._earlier_stand_ins[tree] = stand_ins
        self._earlier_stored[tree] = stored

    def holds_secret(self, content: bytes) -> bool:
        if self._found_secrets.secrets_known and self._found_secrets.holds_secret(content):
            return True
        return self._holds_known_secret(content)

    def _find_secrets(self, content: bytes) -> bool:
        """Returns whether a file of the user's own has credentials, and remembers them to find them in other files."""
        from sandrun.masking.free_text import credentials_in_text

        if b"\0" in content:
            return False
        found = list(islice(credentials_in_text(from_bytes(content)), _MOST_FOUND_SECRETS))
        if self._found_secrets.secrets_known < _MOST_FOUND_SECRETS:
            self._found_secrets.add_found(found)
        return bool(found)

    def _find_secrets_in(self, file: Path) -> None:
        with suppress(OSError):
            if file.is_file() and file.stat().st_size <= _LARGEST_SECRETS_FILE_BYTES:
                self._find_secrets(file.read_bytes())

    def is_own_output(self, info: os.stat_result) -> bool:
        return _inode(info) in self._own_inodes

    @cached_property
    def _own_inodes(self) -> set[Inode]:
        return _files_behind(self._own_output)

    def find_ignored_secrets(self, tree: str) -> None:
        """Reads the files such as `.env` at the top of a tree. git usually ignores those, but not a copy of one."""
        with suppress(OSError):
            for name in filter(is_named_for_secrets, os.listdir(tree)):
                self._find_secrets_in(Path(tree, name))

    def has_sorted_any(self, tree: str) -> bool:
        return bool(self._last_sorted[tree])

    async def find_touched(self, tree: str) -> set[str]:
        """Returns those of the last sorted files that may have changed since. It is async to run beside git."""
        last_sorted = self._last_sorted[tree]
        return {path for path, file in last_sorted.items() if file.signature != _signature(_lstat(f"{tree}/{path}"))}

    async def sort(
        self, tree: str, status: Status, touched: Collection[str], take_nested: TakeNested
    ) -> dict[str, SortedFile]:
        """Returns what the snapshot holds for each changed file. Those that it leaves out are not in the result."""
        last_sorted = self._last_sorted[tree]
        own_files = self.own_files[tree]
        copies = tuple(f"{copy}/" for copy in self.copies.get(tree, ()))
        self._room_for_untracked = _UNTRACKED_BYTES
        files: dict[str, SortedFile] = {}
        unsorted: dict[str, os.stat_result] = {}
        for path in status.committed:
            if path in own_files or (copies and f"{path}/".startswith(copies)):
                continue
            if path in status.deleted:
                files[path] = _DELETED
            elif path in last_sorted and path not in touched:
                files[path] = last_sorted[path]
            elif info := _lstat(f"{tree}/{path}"):
                unsorted[path] = info
            else:
                files[path] = _DELETED

        untouched = [info.st_size for path, info in unsorted.items() if self._is_untouched(path, info, status)]
        if sum(size for size in untouched if size <= _UNTOUCHED_BYTES) > _UNTOUCHED_BYTES:
            self._has_data_set = True
        # Where there is no room for all, the smallest get it, as those are the files that people type.
        for path in sorted(unsorted, key=lambda path: unsorted[path].st_size):
            file = await self._sort_file(tree, path, unsorted[path], status, take_nested)
            if file:
                files[path] = file
        self._last_sorted[tree] = files
        return files

    def _is_untouched(self, path: str, info: os.stat_result, status: Status) -> bool:
        """Returns whether the file is untracked, and nothing has touched it since the run began."""
        return status.committed[path] is None and info.st_ctime < self._run_began

    async def _sort_file(
        self, tree: str, path: str, info: os.stat_result, status: Status, take_nested: TakeNested
    ) -> SortedFile | None:
        if self.is_own_output(info):
            self.own_files[tree].add(path)
            return None
        if stat.S_ISDIR(info.st_mode):
            return SortedFile(await _content_of_folder(f"{tree}/{path}", status, take_nested))
        signature = _signature(info)
        if _was_just_written(info):
            signature = (time.monotonic_ns(),)  # This matches nothing, so the file is read again next time.
        return SortedFile(await self._content_of_file(tree, path, info, status), signature)

    async def _content_of_file(self, tree: str, path: str, info: os.stat_result, status: Status) -> str:
        unread = unread_stand_in(info, status.id_length)
        earlier = self._earlier_stand_ins[tree].get(path)
        is_untracked = status.committed[path] is None
        is_untouched = self._is_untouched(path, info, status)
        if stat.S_ISLNK(info.st_mode):
            return STORED
        # This attempt may not know the secret that an earlier one found.
        if stands_for_secret(earlier) or (is_untracked and is_named_for_secrets(path)):
            self._find_secrets_in(Path(tree, path))
            return secret_stand_in(info.st_mtime_ns, status.id_length)
        if earlier == unread or info.st_size > _LARGEST_BYTES or not stat.S_ISREG(info.st_mode):
            return unread
        if is_untracked and path not in self._earlier_stored[tree] and not self._take_room(info, is_untouched):
            return unread
        await asyncio.sleep(0)  # There may be many new files, and the other nodes' clocks are running.
        try:
            content = Path(tree, path).read_bytes()
        except OSError:
            return unread
        if (is_untouched and self._find_secrets(content)) or self.holds_secret(content):
            return secret_stand_in(info.st_mtime_ns, status.id_length)
        return STORED

    def _take_room(self, info: os.stat_result, is_untouched: bool) -> bool:
        """Counts an untracked file against its limit. Returns False if it does not fit."""
        size = max(info.st_size, _LEAST_BYTES)
        is_data = self._has_data_set and size > _LARGEST_TYPED_BYTES
        if is_untouched and not is_data and size <= self._room_for_untouched:
            self._room_for_untouched -= size
            return True
        if not is_untouched and size <= self._room_for_untracked:
            self._room_for_untracked -= size
            return True
        return False


async def _content_of_folder(folder: str, status: Status, take_nested: TakeNested) -> str | None:
    """Returns the content for a folder that git lists: a nested repository's commit, or else a stand-in for it.

    Any other folder is listed only as it has taken the place of a file, so it gets None, like a deleted file.
    """
    if not has_git_data(folder):
        return None
    try:
        files_id, commit = await take_nested(folder)
    except GitError:
        return _padded(_NESTED, status.id_length)
    if commit and len(commit) == status.id_length:
        return f"{SUBMODULE_MODE}:{commit}"
    return _padded(_NESTED + files_id[:32], status.id_length)


def _lstat(file: str) -> os.stat_result | None:
    try:
        return os.lstat(file)
    except OSError:
        return None


def _signature(info: os.stat_result | None) -> tuple[int, ...]:
    if info is None:
        return ()
    return info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns


def _was_just_written(info: os.stat_result) -> bool:
    """Returns whether the file could still change without getting a new time."""
    has_fine_times = info.st_ctime % 1 != 0
    tick = _FINE_TICK_SECONDS if has_fine_times else _COARSE_TICK_SECONDS
    return info.st_ctime >= time.time() - tick


def _inode(info: os.stat_result) -> Inode:
    return info.st_ino, info.st_dev


def _files_behind(outputs: Iterable[int | Path]) -> set[Inode]:
    """Finds the files that the outputs go to. Where there is a /proc, it follows pipes to programs such as `tee`."""
    files: set[Inode] = set()
    pipes: list[Inode] = []

    def add(output: int | str | Path) -> None:
        with suppress(OSError):
            info = os.stat(output)
            if stat.S_ISREG(info.st_mode):
                files.add(_inode(info))
            elif stat.S_ISFIFO(info.st_mode) and _inode(info) not in pipes:
                pipes.append(_inode(info))

    for output in outputs:
        add(output)
    if not pipes:
        return files
    readers = _descriptor_folders_by_standard_input()
    for pipe in pipes:  # The list grows as one pipe leads to the next.
        if pipe not in readers:
            continue
        for link in glob(f"{readers[pipe]}/*"):
            with suppress(OSError):
                is_open_for_writing = os.lstat(link).st_mode & stat.S_IWUSR
                if is_open_for_writing:
                    add(link)
    return files


def _descriptor_folders_by_standard_input() -> dict[Inode, str]:
    """Returns the folder /proc/PID/fd of each process that this user may inspect."""
    folders = {}
    with suppress(OSError):
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with suppress(OSError):
                standard_input = os.stat(f"/proc/{pid}/fd/0")
                folders[_inode(standard_input)] = f"/proc/{pid}/fd"
    return folders


def plain_sorter() -> FileSorter:
    """Returns a sorter that knows no secrets, for snapshots that are only compared and then thrown away."""
    return FileSorter(lambda _: False, run_began=0, own_output=())
