"""Watches what happens to git trees. It only reads: no index, object or ref is written."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from sandrun.disk import has_git_data
from sandrun.errors import GitError
from sandrun.events import FileChange, TreeState
from sandrun.git.calls import SUBMODULE_MODE, Git, content_name
from sandrun.git.contents import Contents, Differences
from sandrun.git.status import StatusReader
from sandrun.text import digest

_RECENT_SECONDS = 1


def differing(one: Differences, other: Differences) -> set[str]:
    """The paths that the two have otherwise, or that only one of them has."""
    return {path for path, _ in one.items() ^ other.items()}


class Trees:
    """Takes the state of git trees, and says which files differ between two states. A look is one `git status`."""

    def __init__(self, git: Git, on_disk: Contents, scratch: Path | None = None) -> None:
        self._git, self.on_disk = git, on_disk
        self._status = cache(partial(StatusReader, git, scratch=scratch))
        self._latest: dict[str, TreeState] = {}
        self._looked_at: dict[str, float] = {}
        self._passing_edits: dict[str, dict[str, tuple[int, str | None]]] = defaultdict(dict)
        """By repository and path, when a file last stopped differing in one way, and its committed content.

        The latest come last.
        """
        self._ticks = itertools.count(1)
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._last_difference: tuple[tuple[str | None, str | None], Differences] = (None, None), {}

    def forget(self, repository: str) -> None:
        """It has changed with no look after it, so the next node must not be given the last one's."""
        self._latest.pop(repository, None)

    async def last_state(self, repository: str) -> TreeState:
        """As the last node left it, however long ago."""
        return self._latest.get(repository) or await self.state(repository)

    def recent_state(self, repository: str) -> TreeState | None:
        """The state just after one node is the state before the next, which saves every second look."""
        is_recent = time.monotonic() - self._looked_at.get(repository, 0) < _RECENT_SECONDS
        return self._latest.get(repository) if is_recent else None

    async def state(self, repository: str) -> TreeState:
        """Asks after every dirty file: for a look that decides something."""
        self.on_disk.untouched.forget_all()
        return await self.quick_state(repository)

    async def quick_state(self, repository: str) -> TreeState:
        """Passes over the dirty files that Linux says are untouched.

        A look that begins after this call serves it, so nodes that end together share one.
        """
        asked = next(self._ticks)
        async with self._locks[repository]:
            last = self._latest.get(repository)
            if last is None or last.tick < asked:
                now = self._latest[repository] = await self._look(repository)
                self._looked_at[repository] = time.monotonic()
                if last:
                    edits = self._passing_edits[repository]
                    for path in filter(last.dirty.__contains__, differing(last.dirty, now.dirty)):
                        edits.pop(path, None)
                        edits[path] = now.tick, last.dirty[path][0]
            return self._latest[repository]

    async def _look(self, repository: str) -> TreeState:
        tick = next(self._ticks)
        commit, branch, committed = await self._status(repository).read()
        return TreeState(repository, commit, await self._beside_disk(repository, committed, commit), tick, branch)

    async def changes(self, before: TreeState, after: TreeState) -> tuple[FileChange, ...]:
        """Every file whose content differs, committed or not, and those that a look in between saw otherwise.

        That look was another node's, which has noted the passing content as its own change.
        """
        between = await self.between_commits(before, after)
        changes = []
        newest_first = reversed(self._passing_edits[before.repository].items())
        since = itertools.takewhile(lambda edit: edit[1][0] > before.tick, newest_first)
        passing = {path: committed for path, (tick, committed) in since if tick <= after.tick}
        for path in sorted({*differing(before.dirty, after.dirty), *between, *passing}):
            unmoved = (before.dirty.get(path) or after.dirty.get(path) or (passing.get(path),))[0]
            was_committed, is_committed = between.get(path, (unmoved, unmoved))
            was = before.dirty[path][1] if path in before.dirty else was_committed
            now = after.dirty[path][1] if path in after.dirty else is_committed
            if was != now or path in passing:
                changes.append(FileChange(before.repository, path, was_committed, was, now))
        return tuple(changes)

    async def contents(self, repository: str, paths: Collection[str]) -> dict[str, str | None]:
        """What `paths` hold now, in a repository or in what is left of one."""
        if not has_git_data(repository):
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
        last = self._latest[repository].dirty if repository in self._latest else {}
        committed = {path: last[path][0] if path in last else None for path in paths}
        return {path: now for path, (_, now) in (await self._beside_disk(repository, committed, commit)).items()}

    async def _beside_disk(
        self, repository: str, committed: Mapping[str, str | None], commit: str | None
    ) -> Differences:
        algorithm = "sha256" if commit and len(commit) == 64 else "sha1"
        return await self.on_disk.beside(repository, committed, algorithm, self._content_of_repository)

    async def _content_of_repository(self, folder: str) -> str:
        """A submodule is its commit and what differs from that."""
        with suppress(GitError):
            if has_git_data(folder):
                inner = await self._look(folder)
                state = digest(inner.commit, sorted(inner.dirty.items())) if inner.dirty else inner.commit
                return f"{SUBMODULE_MODE}:{state}"
        return f"{SUBMODULE_MODE}:changed"
