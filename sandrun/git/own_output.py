"""Finds the files that sandrun's own output goes to, directly or through programs such as `tee`."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from glob import glob
from pathlib import Path

Inode = tuple[int, int]


def files_behind(outputs: Iterable[int | Path]) -> set[Inode]:
    """Pipes are followed where the system has /proc."""
    files: set[Inode] = set()
    pipes: list[Inode] = []

    def add(opened: int | str | Path) -> None:
        with suppress(OSError):
            about = os.stat(opened)
            if stat.S_ISREG(about.st_mode):
                files.add((about.st_ino, about.st_dev))
            elif stat.S_ISFIFO(about.st_mode) and (about.st_ino, about.st_dev) not in pipes:
                pipes.append((about.st_ino, about.st_dev))

    for output in outputs:
        add(output)
    readers = _by_standard_input() if pipes else {}
    for pipe in pipes:
        for link in glob(f"{readers[pipe]}/*") if pipe in readers else ():
            with suppress(OSError):
                if os.lstat(link).st_mode & stat.S_IWUSR:  # It is open for writing.
                    add(link)
    return files


def _by_standard_input() -> dict[Inode, str]:
    """The folder of descriptors of each process that we may look at."""
    folders = {}
    with suppress(OSError):
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with suppress(OSError):
                about = os.stat(f"/proc/{pid}/fd/0")
                folders[about.st_ino, about.st_dev] = f"/proc/{pid}/fd"
    return folders
