"""Reads what a CLI left in its own folder, where a sandbox may have put links, pipes or endless files instead."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sandrun.limits import MIB


@contextmanager
def _opened(root: Path, inside: Path) -> Iterator[int]:
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in inside.parts:
            folder = descriptor
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            os.close(folder)
        yield descriptor
    finally:
        os.close(descriptor)


def names_in(root: Path, folder: Path) -> list[str]:
    with suppress(OSError), _opened(root, folder) as descriptor:
        return os.listdir(descriptor)
    return []


def read_part(root: Path, file: Path, size: int, from_end: bool = False) -> bytes:
    """At most `size` bytes of a regular file, or none. No link below `root` is followed."""
    with suppress(OSError), _opened(root, file) as descriptor:
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return os.pread(descriptor, min(size, status.st_size), max(0, status.st_size - size) if from_end else 0)
    return b""


def read_settings(file: Path) -> bytes:
    """One of the user's own files. People link those from elsewhere, so links are followed."""
    target = Path(os.path.realpath(file))
    return read_part(target.parent, Path(target.name), MIB)


def take_file(file: Path, size: int) -> bytes:
    """Removes it, and returns at most its last `size` bytes."""
    content = read_part(file.parent, Path(file.name), size, from_end=True)
    with suppress(OSError):
        file.unlink()
    return content


def json_lines(content: bytes, *words: bytes) -> Iterator[dict[str, Any]]:
    """The objects on those lines that hold one of `words`. A cut or broken line is passed over."""
    for line in content.split(b"\n"):
        if any(word in line for word in words):
            try:
                parsed = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(parsed, dict):
                yield parsed
