"""Asks git which of a tree's files differ from its commit, and tells caches and conflicts from ordinary changes.

Nothing here writes to the repository.
"""

import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sandrun.disk import PRIVATE_FOLDER
from sandrun.errors import GitError
from sandrun.git.calls import Git, content_name
from sandrun.git.layout import layout_of

CONFLICT_MARKER = "^(<<<<<<<|>>>>>>>) "

# These are the names of caches. Tools make the first kind again as they run; the others take an install or a build.
_MADE_AS_NEEDED = (
    r"__pycache__|[^/]*\.py[co]|\.(?:pytest|mypy|ruff)_cache|\.coverage(?:\.[^/]*\.\d+\.[^/]*)?"
    r"|\.hypothesis|\.DS_Store|\.[^/]*\.swp"
)
_INSTALLED_OR_BUILT = (
    r"node_modules|[^/]*\.(?:egg-info|tsbuildinfo)"
    r"|\.(?:tox|nox|eggs|gradle|next|nuxt|turbo|svelte-kit|parcel-cache|sass-cache|eslintcache)"
)
_CACHE = rf"/(?:{_MADE_AS_NEEDED}|{_INSTALLED_OR_BUILT})/"
_OPTIONS = ("--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames", "--untracked-files=all")
# An entry starts with its kind: changed, unmerged or untracked. Its path comes last, and may have spaces of its own.
_COLUMNS_BEFORE_PATH = {"1": 8, "u": 10, "?": 1}
_QUICK_SECONDS = 0.03
_TOLERATED_SECONDS = 0.15
"""Slow calls in a row may take this much longer than usual before the index is copied, which has its own cost."""


def is_cache(path: str) -> bool:
    """Returns whether an untracked path is one that tools make again by themselves, and so is nobody's work."""
    return re.search(_CACHE, f"/{path}/") is not None


def is_made_as_needed(path: str) -> bool:
    """Returns whether a path is a cache that nobody would miss. `node_modules` is not: somebody has to install it."""
    return re.search(f"/(?:{_MADE_AS_NEEDED})/", f"/{path}/") is not None


async def uncommitted(
    git: Git, tree: str, untracked: str = "all", ignore_submodules: str = "none"
) -> list[tuple[str, str]]:
    """Returns the state and the path of each change.

    A state is two letters, as in `git status --short`: the first is for the index, and the second for the file.
    """
    options = (f"--untracked-files={untracked}", f"--ignore-submodules={ignore_submodules}")
    answer = await git.run(tree, "status", "--porcelain", "-z", "--no-renames", *options, access="read")
    return [(entry[:2], entry[3:].rstrip("/")) for entry in answer.fields]


def is_conflict(state: str) -> bool:
    """Returns whether a state from `uncommitted` is that of an unmerged file."""
    return "U" in state or state in ("AA", "DD")


def has_conflict_markers(file: Path) -> bool:
    try:
        if file.is_symlink():
            return False
        content = file.read_bytes()
    except OSError:
        return False
    return re.search(CONFLICT_MARKER.encode(), content, re.MULTILINE) is not None


class Status(NamedTuple):
    """What a snapshot needs to know from `git status`."""

    commit: str | None
    branch: str | None
    committed: dict[str, str | None]
    """This has each path that differs from the commit, with its content in the commit. Caches are left out."""
    deleted: frozenset[str]
    conflicts: tuple[str, ...]
    id_length: int
    """The repository's object ids have this many digits."""


class StatusReader:
    """Reads one tree's status again and again, as quickly as it can.

    git reads each file whose time is not the one in the index, as after `cp -r` of a checkout, and would then write
    the new times there. That would take the user's index.lock, so in a slow tree git writes them to a copy instead.
    """

    def __init__(self, git: Git, repository: str, scratch: Path) -> None:
        """The copy of the index goes into the folder `scratch`."""
        self._git = git
        self._repository = repository
        self._scratch = scratch
        self._parse_entry = cache(_parse_entry)
        self._last_output = b""
        self._last_status: Status | None = None
        self._seconds_lost = 0.0
        self._usual_seconds = _QUICK_SECONDS
        self._git_with_copy: Git | None = None
        self._copied_signature: tuple[int, ...] | None = None

    async def read(self) -> Status:
        git = self._git
        if self._git_with_copy and self._copied_signature == self._index_signature():
            git = self._git_with_copy
        is_too_slow = self._seconds_lost > _TOLERATED_SECONDS
        if is_too_slow:
            with suppress(OSError, GitError):
                git = await self._refresh_copy()

        began = _seconds_waited()
        answer = await git.run(self._repository, "status", *_OPTIONS, access="read")
        seconds = _seconds_waited() - began
        if is_too_slow:
            self._usual_seconds = max(seconds, _QUICK_SECONDS)
        if seconds > 2 * self._usual_seconds:
            self._seconds_lost += seconds - self._usual_seconds
        else:
            self._seconds_lost = 0.0

        if self._last_status is None or self._last_output != answer.data:
            self._last_status = await self._parse(answer.fields)
            self._last_output = answer.data
        return self._last_status

    async def _parse(self, lines: list[str]) -> Status:
        committed: dict[str, str | None] = {}
        deleted: set[str] = set()
        for line in lines:
            entry = self._parse_entry(line)
            if entry is None:
                continue
            path, content, is_deleted, is_a_cache = entry
            if is_a_cache and content is None and path not in committed:
                continue
            # A file that is taken out of the index but stays on disk is listed a second time, as untracked.
            committed.setdefault(path, content)
            if is_deleted:
                deleted.add(path)
            else:
                deleted.discard(path)

        commit = lines[0].removeprefix("# branch.oid ")
        branch = lines[1].removeprefix("# branch.head ")
        has_commit = commit != "(initial)"
        any_id = commit if has_commit else await self._git.empty_tree(self._repository)
        return Status(
            commit=commit if has_commit else None,
            branch=None if branch == "(detached)" else branch,
            committed=committed,
            deleted=frozenset(deleted),
            conflicts=tuple(_columns(line)[-1] for line in lines if line.startswith("u ")),
            id_length=len(any_id),
        )

    @property
    def _index(self) -> Path:
        return layout_of(self._repository).own / "index"

    def _index_signature(self) -> tuple[int, ...] | None:
        """Returns a value that changes whenever the user's index is written."""
        try:
            info = os.stat(self._index)
        except OSError:
            return None
        return info.st_ino, info.st_size, info.st_ctime_ns

    async def _refresh_copy(self) -> Git:
        """Copies the index and has git update the files' times in the copy. Returns a git that uses the copy."""
        self._git_with_copy = None
        signature = self._index_signature()
        self._scratch.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        # The copy keeps the index's time, by which git tells the entries that it cannot trust.
        draft = self._scratch.with_suffix(".copy")
        shutil.copy2(self._index, draft)
        copy = draft.rename(self._scratch / "refreshed")  # A sandbox may have left a link under that name.
        git = replace(self._git, index=copy)
        options = ("-q", "--no-split-index", "--unmerged", "--ignore-submodules", "--refresh")
        await git.run(self._repository, "update-index", *options, access="read", may_exit=(0, 1))
        self._git_with_copy = git
        self._copied_signature = signature
        return git


def _seconds_waited() -> float:
    """Reads a clock that stands still while sandrun itself is busy, so that git is not blamed for that time."""
    return time.monotonic() - time.process_time()


def _columns(entry: str) -> list[str]:
    return entry.split(" ", _COLUMNS_BEFORE_PATH.get(entry[0], -1))


def _parse_entry(entry: str) -> tuple[str, str | None, bool, bool] | None:
    """Returns the path, its committed content, whether it is deleted and whether it is a cache; None for a header."""
    match _columns(entry):
        case ["1", _, _, mode, _, mode_on_disk, blob, _, path]:
            content = content_name(mode, blob)
        case ["u", _, _, _, mode, _, mode_on_disk, _, blob, _, path]:
            content = content_name(mode, blob)
        case ["?", path]:
            path = path.rstrip("/")
            content = None
            mode_on_disk = ""
        case _:
            return None
    return path, content, mode_on_disk == "000000", is_cache(path)
