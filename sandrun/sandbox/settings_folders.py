"""Keeps a sandbox from writing settings, which the next attempt would read and act on outside it."""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from sandrun.disk import has_git_data
from sandrun.errors import SandboxError
from sandrun.git.layout import repository_of
from sandrun.sandbox.git_mounts import protected
from sandrun.sandbox.spec import Mount
from sandrun.workflow.settings import NO_PROJECT_MARK, settings_paths


class SettingsFolders:
    """Mounts each folder that may hold settings read-only.

    A missing folder is made empty, to be mounted over. Its lock keeps another run from removing it meanwhile.
    """

    def __init__(self, folders: Iterable[Path]) -> None:
        self._folders = list(dict.fromkeys(folders))
        self._projects = {file.parent.parent for file in settings_paths(self._folders) if file.exists()}
        self._locks: dict[Path, int] = {}

    def mounts(self, declared: Iterable[Mount], worktree: Path | None) -> Iterator[Mount]:
        """Covers the settings in each writable mount. A worktree's copies count too, as a merge would bring them."""
        folders = list(self._folders)
        if worktree:
            folders += self._copies_in(worktree)
        for mount in declared:
            if mount.source and mount.writable:
                yield from self._mounts_below(mount.target, mount.source.resolve(), folders)

    def _copies_in(self, worktree: Path) -> Iterator[Path]:
        for folder in self._folders:
            if repository := repository_of(folder):
                yield worktree / folder.relative_to(repository)

    def _mounts_below(self, target: Path, source: Path, folders: list[Path]) -> Iterator[Mount]:
        paths = []
        for folder in folders:
            if source in folder.parents and folder.parent.is_dir():
                self._make_and_lock(folder)
                paths += [folder, *folder.iterdir()]
        for mount in protected(paths, source):
            yield Mount(target / mount.target.relative_to(source), mount.source, mount.writable)

    def _make_and_lock(self, folder: Path) -> None:
        if folder.is_symlink() or folder.is_file():
            raise SandboxError(f"a sandbox could replace {folder}; make it a real folder", retryable=False)
        while not self._is_locked(folder):  # Another run may remove it just before the lock is taken.
            if folder in self._locks:
                os.close(self._locks.pop(folder))
            folder.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):
                self._locks[folder] = os.open(folder, os.O_RDONLY)
                fcntl.flock(self._locks[folder], fcntl.LOCK_SH)
                # A `.git` that the sandbox makes here must not end the search for the settings above.
                has_settings_above = not self._projects.isdisjoint(folder.parent.parents)
                if has_settings_above and not has_git_data(folder.parent):
                    (folder / NO_PROJECT_MARK).mkdir(exist_ok=True)

    def _is_locked(self, folder: Path) -> bool:
        return folder in self._locks and folder.exists() and os.fstat(self._locks[folder]).st_nlink > 0

    def release(self) -> None:
        """Removes the folders that are empty, and that no other run has locked."""
        for folder, lock in self._locks.items():
            with suppress(OSError):  # It holds settings, or another run needs it.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if (folder / NO_PROJECT_MARK).exists() and not has_git_data(folder.parent):
                    (folder / NO_PROJECT_MARK).rmdir()
                folder.rmdir()
            os.close(lock)
        self._locks.clear()
