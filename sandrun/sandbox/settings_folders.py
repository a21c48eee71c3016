"""Keeps a sandbox from writing settings, which the next attempt would obey outside it."""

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
from sandrun.workflow.settings_files import NO_PROJECT_MARK, settings_paths


class SettingsFolders:
    """A missing folder is made empty, to be mounted over. Its lock keeps another run from removing it meanwhile."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._folders = list(dict.fromkeys(folders))
        self._projects = {file.parent.parent for file in settings_paths(self._folders) if file.exists()}
        self._locks: dict[Path, int] = {}

    def mounts(self, declared: Iterable[Mount], worktree: Path | None) -> Iterator[Mount]:
        """A worktree's copies count too, as a merge would bring them home."""
        folders = [*self._folders, *(self._copies_in(worktree) if worktree else ())]
        for mount in declared:
            if mount.source and mount.writable:
                root = mount.source.resolve()
                inside = [self._held(each) for each in folders if root in each.parents and each.parent.is_dir()]
                for each in protected([*inside, *(file for folder in inside for file in folder.iterdir())], root):
                    yield Mount(mount.target / each.target.relative_to(root), each.source, each.writable)

    def _copies_in(self, worktree: Path) -> Iterator[Path]:
        for folder in self._folders:
            if repository := repository_of(folder):
                yield worktree / folder.relative_to(repository)

    def _held(self, folder: Path) -> Path:
        if folder.is_symlink() or folder.is_file():
            raise SandboxError(f"a sandbox could replace {folder}; make it a real folder", retryable=False)
        while not (folder in self._locks and folder.exists() and os.fstat(self._locks[folder]).st_nlink):
            if folder in self._locks:
                os.close(self._locks.pop(folder))
            folder.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):
                self._locks[folder] = os.open(folder, os.O_RDONLY)
                fcntl.flock(self._locks[folder], fcntl.LOCK_SH)
                # A `.git` that the sandbox makes here must not end the search for the settings above.
                if not (self._projects.isdisjoint(folder.parent.parents) or has_git_data(folder.parent)):
                    (folder / NO_PROJECT_MARK).mkdir(exist_ok=True)
        return folder

    def release(self) -> None:
        for folder, lock in self._locks.items():
            with suppress(OSError):  # It holds settings, or another run needs it.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if (folder / NO_PROJECT_MARK).exists() and not has_git_data(folder.parent):
                    (folder / NO_PROJECT_MARK).rmdir()
                folder.rmdir()
            os.close(lock)
        self._locks.clear()
