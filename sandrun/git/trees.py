"""Watches what happens to git trees. It only reads: no index, object or ref is written."""

import asyncio
import hashlib
import itertools
import os
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache
from operator import attrgetter
from pathlib import Path

from sandrun.errors import GitError
from sandrun.events import FileChange, TreeState
from sandrun.git.caches import is_cache
from sandrun.git.calls import SUBMODULE_MODE, Git, content_name
from sandrun.git.own_output import files_behind
from sandrun.text import digest

_LARGEST_HASHED_BYTES = 64 * 1024 * 1024
_LARGEST_SEARCHED_BYTES = 64 * 1024
_RECENT_SECONDS = 1
WITH_SECRET = "secret:"
_signature = attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")

Differences = dict[str, tuple[str | None, str | None]]
"""By path, the old and the new content."""


class Trees:
    """Takes the state of git trees, and says which files differ between two states. A look is one `git status`.

    A file's content is named as git would: `MODE:BLOB`. A huge one, or one with a secret, is named by its time.
    """

    def __init__(self, git: Git, own_descriptors: Iterable[int], holds_secret: Callable[[bytes], bool]) -> None:
        """A file that `own_descriptors` lead to, as in `2> run.log`, is sandrun's change and not a node's."""
        self._git, self._holds_secret = git, holds_secret
        self._own_inodes = cache(lambda: files_behind(own_descriptors))
        self.own_files: dict[str, set[str]] = defaultdict(set)
        self.with_secrets: set[str] = set()
        """The files that an earlier attempt found a secret in, which this one may not know."""
        self._hashes: dict[str, tuple[tuple[int, ...], str]] = {}
        self._latest: dict[str, TreeState] = {}
        self._looked_at: dict[str, float] = {}
        self._passing_edits: dict[str, dict[str, tuple[int, str | None]]] = defaultdict(dict)
        """By repository and path, when a file last stopped differing in one way, and its committed content."""
        self._parse_status = cache(_parse_status)
        self._ticks = itertools.count(1)
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._last_difference: tuple[tuple[str | None, str | None], Differences] = (None, None), {}

    def is_own_output(self, about: os.stat_result) -> bool:
        return (about.st_ino, about.st_dev) in self._own_inodes()

    def forget(self, repository: str) -> None:
        """It has changed with no look after it, so the next node must not be given the last one's."""
        self._latest.pop(repository, None)

    async def last_state(self, repository: str) -> TreeState:
        """As the last node left it, however long ago."""
        return self._latest.get(repository) or await self.state(repository)

    async def recent_state(self, repository: str) -> TreeState:
        """The state just after one node is the state before the next, which saves every second look."""
        is_recent = time.monotonic() - self._looked_at.get(repository, 0) < _RECENT_SECONDS
        return await (self.last_state if is_recent else self.state)(repository)

    async def state(self, repository: str) -> TreeState:
        """A look that begins after this call serves it, so nodes that end together share one."""
        asked = next(self._ticks)
        async with self._locks[repository]:
            last = self._latest.get(repository)
            if last is None or last.tick < asked:
                now = self._latest[repository] = await self._look(repository)
                self._looked_at[repository] = time.monotonic()
                for path, (committed, _) in last.dirty.items() - now.dirty.items() if last else ():
                    self._passing_edits[repository][path] = now.tick, committed
            return self._latest[repository]

    async def _look(self, repository: str) -> TreeState:
        tick = next(self._ticks)
        options = ("--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames", "--untracked-files=all")
        entries = (await self._git.run(repository, "status", *options, access="read")).fields
        # Reversed, as a path that is both deleted from the index and untracked is listed as untracked last.
        committed = dict(filter(None, map(self._parse_status, reversed(entries))))
        oid = entries[0].removeprefix("# branch.oid ")
        commit = None if oid == "(initial)" else oid
        on_disk = await self._read_files(repository, committed, commit)
        dirty = {path: (committed[path], now) for path, now in on_disk.items()}
        branch = entries[1].removeprefix("# branch.head ")
        return TreeState(repository, commit, dirty, tick, None if branch == "(detached)" else branch)

    async def changes(self, before: TreeState, after: TreeState) -> tuple[FileChange, ...]:
        """Every file whose content differs, committed or not, and those that a look in between saw otherwise.

        That look was another node's, which has noted the passing content as its own change.
        """
        between = await self.between_commits(before, after)
        changes = []
        edits = self._passing_edits[before.repository].items()
        passing = {path: committed for path, (tick, committed) in edits if before.tick < tick <= after.tick}
        differing = {path for path, _ in before.dirty.items() ^ after.dirty.items()}
        for path in sorted({*differing, *between, *passing}):
            unmoved = (before.dirty.get(path) or after.dirty.get(path) or (passing.get(path),))[0]
            was_committed, is_committed = between.get(path, (unmoved, unmoved))
            was = before.dirty[path][1] if path in before.dirty else was_committed
            now = after.dirty[path][1] if path in after.dirty else is_committed
            if was != now or path in passing:
                changes.append(FileChange(before.repository, path, was_committed, was, now))
        return tuple(changes)

    async def contents(self, repository: str, paths: Collection[str]) -> dict[str, str | None]:
        """What `paths` hold now, in a repository or in what is left of one."""
        if not os.path.exists(os.path.join(repository, ".git")):
            return await self._read_files(repository, paths, None)
        state = await self.state(repository)
        committed = await self._files_of(repository, state.commit)
        clean = {path: committed[path] for path in paths if path in committed and path not in state.dirty}
        return {**clean, **await self._read_files(repository, set(paths) - set(clean), state.commit)}

    async def contents_in(self, repository: str, commit: str | None, paths: Collection[str]) -> dict[str, str | None]:
        committed = await self._files_of(repository, commit)
        return {path: committed.get(path) for path in paths}

    async def between_commits(self, before: TreeState, after: TreeState) -> Differences:
        if before.commit == after.commit:
            return {}
        if (commits := (before.commit, after.commit)) != self._last_difference[0]:
            self._last_difference = commits, await self._compare_commits(before, after)
        return self._last_difference[1]

    async def _compare_commits(self, before: TreeState, after: TreeState) -> Differences:
        if not (before.commit and after.commit):
            old, new = [await self._files_of(state.repository, state.commit) for state in (before, after)]
            return {path: (old.get(path), new.get(path)) for path in {*old, *new}}
        changes = await self._git.differences(before.repository, before.commit, after.commit, as_status=True)
        return {each.path: (each.old, each.new) for each in changes}

    async def _files_of(self, repository: str, commit: str | None) -> dict[str, str | None]:
        if commit is None:
            return {}
        entries = (await self._git.run(repository, "ls-tree", "-r", "-z", commit, access="read")).fields
        listed = ((about.split(" "), path) for about, _, path in (entry.partition("\t") for entry in entries))
        return {path: content_name(mode, blob) for (mode, _, blob), path in listed}

    async def _read_files(self, repository: str, paths: Iterable[str], commit: str | None) -> dict[str, str | None]:
        algorithm = "sha256" if commit and len(commit) == 64 else "sha1"
        found: dict[str, str | None] = {}
        for path in paths:  # This runs for each dirty file after each node, so it is kept lean.
            try:
                about = os.lstat(file := f"{repository}/{path}")
                if (known := self._hashes.get(file)) and known[0] == _signature(about):
                    found[path] = known[1]
                elif self.is_own_output(about):
                    self.own_files[repository].add(path)
                else:
                    found[path] = await self._content_on_disk(file, about, algorithm)
            except OSError:
                found[path] = None
        return found

    async def _content_on_disk(self, file: str, about: os.stat_result, algorithm: str) -> str:
        await asyncio.sleep(0)  # A tree may hold many new files, and the other nodes' clocks are running.
        if stat.S_ISDIR(about.st_mode):
            return await self._content_of_repository(file)
        if stat.S_ISLNK(about.st_mode):
            mode, data = "120000", os.fsencode(os.readlink(file))
        elif stat.S_ISREG(about.st_mode) and about.st_size <= _LARGEST_HASHED_BYTES:
            mode, data = "100755" if about.st_mode & stat.S_IXUSR else "100644", Path(file).read_bytes()
        else:
            return f"100644:{about.st_size}-{about.st_mtime_ns}"
        if file in self.with_secrets or (len(data) <= _LARGEST_SEARCHED_BYTES and self._holds_secret(data)):
            return f"{WITH_SECRET}{about.st_mtime_ns}"  # Its hash would let anyone test a guess.
        content = f"{mode}:{hashlib.new(algorithm, b'blob %d' % len(data) + bytes(1) + data).hexdigest()}"
        # A file that has only just been written can change again within its timestamp.
        if about.st_ctime < time.time() - 0.1:
            self._hashes[file] = _signature(about), content
        return content

    async def _content_of_repository(self, folder: str) -> str:
        """A submodule is its commit and what differs from that."""
        with suppress(GitError):
            if os.path.lexists(f"{folder}/.git"):
                inner = await self._look(folder)
                state = digest(inner.commit, sorted(inner.dirty.items())) if inner.dirty else inner.commit
                return f"{SUBMODULE_MODE}:{state}"
        return f"{SUBMODULE_MODE}:changed"


def _parse_status(entry: str) -> tuple[str, str | None] | None:
    """A path and its committed content."""
    match entry.split(" ", {"1": 8, "u": 10, "?": 1}.get(entry[0], -1)):
        case ["1", _, _, mode, _, _, blob, _, path] | ["u", _, _, _, mode, _, _, _, blob, _, path]:
            return path, content_name(mode, blob)
        case ["?", path] if not (is_cache(path) or path.endswith(".swp")):  # An editor's, while the file is open.
            return path.rstrip("/"), None
    return None
