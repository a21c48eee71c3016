"""Lists a folder without following a link."""

import os
from collections.abc import Iterator
from pathlib import Path

from sandrun.maintenance.archive.paths import is_inside


def walk(top: Path, below: str = "") -> Iterator[str]:
    """Files, links and empty folders, from `top`. A `.git` is named, and not entered."""
    for entry in sorted(os.scandir(top / below), key=lambda each: each.name) if (top / below).is_dir() else ():
        path = os.path.join(below, entry.name)
        is_entered = entry.is_dir(follow_symlinks=False) and is_inside(path) and os.listdir(entry)
        yield from walk(top, path) if is_entered else [path]
