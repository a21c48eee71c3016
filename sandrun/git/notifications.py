"""Has Linux say which files are written to, so that a look at a tree need not ask after each dirty file again.

inotify does not report a write from another machine, through a new hard link elsewhere, or to a file that is still
mapped. So a look that decides a verdict or a resume does not rely on it: see `Trees.state`.
"""

import os
import sys
from collections import defaultdict
from contextlib import suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_REPEATS_BEFORE_START = 5000
"""Starting and closing inotify takes as long as asking after this many files."""
_MOST_FOLDERS = 2000
"""The user's editor and the nodes' own programs draw on the same allowance."""


class UntouchedFiles(Generic[T]):
    """Remembers something about each file, until that file is written to, moved or deleted."""

    def __init__(self) -> None:
        self.by_tree: dict[str, dict[str, T]] = defaultdict(dict)
        self._repeats = 0
        self._inotify: Any = None
        self._folders: dict[int, tuple[str, str]] = {}
        """By watch descriptor, a tree and a folder in it."""
        self._is_watched: dict[tuple[str, str], bool] = {}

    def watch(self, tree: str, path: str) -> bool:
        """Whether changes to that file are reported from now on. Only then may what is read next be remembered."""
        self._repeats += 1
        if self._repeats == _REPEATS_BEFORE_START and sys.platform == "linux":
            from inotify_simple import INotify

            with suppress(OSError):  # The user's allowance may be used up.
                self._inotify = INotify()
        return self._inotify is not None and self._watch_folder(tree, path.rpartition("/")[0])

    def _watch_folder(self, tree: str, folder: str) -> bool:
        """With the folders above it, as moving any of them takes its files away."""
        if (place := (tree, folder)) not in self._is_watched:
            is_reachable = not folder or self._watch_folder(tree, os.path.dirname(folder))
            self._is_watched[place] = is_reachable and len(self._folders) < _MOST_FOLDERS and self._add(place)
        return self._is_watched[place]

    def _add(self, place: tuple[str, str]) -> bool:
        from inotify_simple import flags

        of_files = flags.MODIFY | flags.ATTRIB | flags.CLOSE_WRITE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
        wanted = of_files | flags.MOVE_SELF | flags.DELETE_SELF | flags.ONLYDIR | flags.DONT_FOLLOW
        with suppress(OSError):
            # A folder that is already known by another path has its events told under that one.
            return self._folders.setdefault(self._inotify.add_watch(os.path.join(*place), wanted), place) == place
        return False

    def forget_touched(self) -> None:
        if self._inotify is None:
            return
        from inotify_simple import flags

        for event in self._inotify.read(timeout=0):
            if event.mask & flags.Q_OVERFLOW:
                self._start_afresh()
            elif place := self._folders.get(event.wd):
                tree, path = place[0], os.path.join(place[1], event.name)
                self.by_tree[tree].pop(path, None)
                # A folder tells of its own deletion only once no process is in it, but its parent does at once.
                if not event.name or (tree, path) in self._is_watched:
                    self._start_afresh()

    def _start_afresh(self) -> None:
        for descriptor in self._folders:
            with suppress(OSError):  # A deleted folder has lost its watch already.
                self._inotify.rm_watch(descriptor)
        self._folders, self._is_watched = {}, {}
        self.forget_all()

    def forget_all(self) -> None:
        for files in self.by_tree.values():
            files.clear()
