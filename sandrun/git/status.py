"""Asks git which files differ from the commit, without writing to the repository."""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sandrun.disk import PRIVATE_FOLDER
from sandrun.errors import GitError
from sandrun.git.caches import is_cache
from sandrun.git.calls import Git, content_name
from sandrun.git.layout import layout_of

_OPTIONS = ("--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames", "--untracked-files=all")
_SLOW_SECONDS = 0.06


class Status(NamedTuple):
    commit: str | None
    branch: str | None
    committed: dict[str, str | None]
    """For each path that differs, its content in the commit."""
    deleted: frozenset[str]
    conflicts: tuple[str, ...]
    id_length: int
    """Of the repository's object names."""


class StatusReader:
    """For one tree.

    git reads each file whose time is not the one in the index, as after `cp -r` of a checkout, and would then note
    the new times there. That takes the user's index.lock, so a slow tree gets a copy of its index for that.
    """

    def __init__(self, git: Git, repository: str, scratch: Path) -> None:
        """The copy goes under `scratch`."""
        self._git, self._repository, self._scratch = git, repository, scratch
        self._parse = cache(_parse_entry)
        self._last: tuple[bytes, Status] | None = None
        self._copy: tuple[tuple[int, ...] | None, Git] | None = None
        """The signature of the index that was copied, and the git that uses the copy."""
        self._last_seconds, self._usual_seconds = 0.0, _SLOW_SECONDS / 2

    async def read(self) -> Status:
        git = self._copy[1] if self._copy and self._copy[0] == self._index_signature() else self._git
        is_refreshed = self._last_seconds > 2 * self._usual_seconds
        if is_refreshed:
            with suppress(OSError, GitError):
                git = await self._refresh()
        began = time.monotonic()
        answer = await git.run(self._repository, "status", *_OPTIONS, access="read")
        self._last_seconds = time.monotonic() - began
        if is_refreshed:
            self._usual_seconds = max(self._last_seconds, _SLOW_SECONDS / 2)
        if self._last is None or self._last[0] != answer.data:
            self._last = answer.data, await self._status_in(answer.fields)
        return self._last[1]

    async def _status_in(self, lines: list[str]) -> Status:
        commit = lines[0].removeprefix("# branch.oid ")
        branch = lines[1].removeprefix("# branch.head ")
        committed: dict[str, str | None] = {}
        deleted: set[str] = set()
        for path, content, is_deleted in filter(None, map(self._parse, lines)):
            # A file that is taken out of the index but stays on disk is listed a second time, as untracked.
            committed.setdefault(path, content)
            if is_deleted:
                deleted.add(path)
            else:
                deleted.discard(path)
        is_born = commit != "(initial)"
        return Status(
            commit=commit if is_born else None,
            branch=None if branch == "(detached)" else branch,
            committed={path: content for path, content in committed.items() if content or not is_cache(path)},
            deleted=frozenset(deleted),
            conflicts=tuple(line.split(" ", 10)[-1] for line in lines if line.startswith("u ")),
            id_length=len(commit if is_born else await self._git.empty_tree(self._repository)),
        )

    @property
    def _index(self) -> Path:
        return layout_of(self._repository).own / "index"

    def _index_signature(self) -> tuple[int, ...] | None:
        with suppress(OSError):
            about = os.stat(self._index)
            return about.st_ino, about.st_size, about.st_ctime_ns
        return None

    async def _refresh(self) -> Git:
        self._copy, signature = None, self._index_signature()
        self._scratch.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
        # With its time, by which git tells the entries that it cannot trust.
        draft = self._scratch.with_suffix(".copy")
        shutil.copy2(self._index, draft)
        copy = draft.rename(self._scratch / "refreshed")  # A sandbox may have left a link under that name.
        git = replace(self._git, index=copy)
        refresh = ("-q", "--no-split-index", "--unmerged", "--ignore-submodules", "--refresh")
        await git.run(self._repository, "update-index", *refresh, access="read", may_exit=(0, 1))
        self._copy = signature, git
        return git


def _parse_entry(entry: str) -> tuple[str, str | None, bool] | None:
    """A path, its committed content, and whether it is deleted."""
    match entry.split(" ", {"1": 8, "u": 10, "?": 1}.get(entry[0], -1)):
        case ["1", _, _, mode, _, mode_on_disk, blob, _, path]:
            return path, content_name(mode, blob), mode_on_disk == "000000"
        case ["u", _, _, _, mode, _, mode_on_disk, _, blob, _, path]:
            return path, content_name(mode, blob), mode_on_disk == "000000"
        case ["?", path]:
            return path.rstrip("/"), None, False
    return None
