"""Says which names, paths and links an archive may hold, and lists a folder by the same rules."""

import os
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

from sandrun.errors import RecordAccessError
from sandrun.git.branches import is_forbidden_by_git

PATH_BYTES = 4096

# macOS passes over these characters in a name, and Windows takes `git~1` for `.git`.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_GIT_FOLDER = re.compile(r"(\.git|git~1)[. ]*", re.IGNORECASE)
_IN_NO_FILE_NAME = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_CONTENT = re.compile(r"(100644|100755|120000|160000):([0-9a-f]{40}|[0-9a-f]{64})")
_PORTABLE_RECORD_FILE = re.compile(r"events\.jsonl|waits|answers/\w+\.json|git/[^/]+\.fork|attempt-\d+/.+", re.DOTALL)


def refuse(why: str) -> NoReturn:
    raise RecordAccessError(f"the archive is refused, as {why}")


def refuse_if(fault: str | None) -> None:
    if fault:
        refuse(fault)


def is_inside(path: str) -> bool:
    """Returns whether a path is relative, and neither climbs out of its folder nor reaches into `.git`."""
    if len(path) > PATH_BYTES or _IN_NO_FILE_NAME.search(path):
        return False
    parts = _INVISIBLE.sub("", path).split("/")
    return not any(part in ("", ".", "..") or _GIT_FOLDER.fullmatch(part) for part in parts)


def link_stays_inside(path: str, target: str) -> bool:
    """Judges a link by its text. `..` may only come first in a target, as after another link it could lead anywhere."""
    if not target or target.startswith("/"):
        return False
    parts = [part for part in target.split("/") if part not in ("", ".")]
    climbs = len(list(takewhile(lambda part: part == "..", parts)))
    return climbs <= path.count("/") and all(is_inside(part) for part in parts[climbs:])


def lies_in(path: str, *folders: str | Path) -> bool:
    """Returns whether an absolute path is in one of the folders, both as it is spelled and once links are followed."""
    return any(_lies_in_one(path, str(folder)) for folder in folders)


def _lies_in_one(path: str, folder: str) -> bool:
    if path == folder:
        return True
    if not (path.startswith(f"{folder}/") and is_inside(path.removeprefix(f"{folder}/"))):
        return False
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def is_branch(name: str) -> bool:
    """Follows git's own rule. That is wider than the one for `worktree.branch`, as a run may begin on any branch."""
    return is_inside(name) and not is_forbidden_by_git(name)


def is_commit(name: str) -> bool:
    return _COMMIT.fullmatch(name) is not None


def is_content(name: str) -> bool:
    """Returns whether a text is a git file mode and an object id, joined by a colon."""
    return _CONTENT.fullmatch(name) is not None


def moves_with_record(path: str) -> bool:
    """Returns whether a file of a run's folder is exported.

    Snapshots, locks and the notes about processes and git steps are not, as they mean nothing on another machine.
    """
    return _PORTABLE_RECORD_FILE.fullmatch(path) is not None


def folders_above(path: str) -> list[str]:
    return [path[: slash.start()] for slash in re.finditer("/", path)]


def walk(top: Path, below: str = "") -> Iterator[str]:
    """Yields the files, links and empty folders in `below`, relative to `top`. It enters no link and no `.git`."""
    if not (top / below).is_dir():
        return
    for entry in sorted(os.scandir(top / below), key=lambda each: each.name):
        path = os.path.join(below, entry.name)
        if entry.is_dir(follow_symlinks=False) and is_inside(path) and os.listdir(entry):
            yield from walk(top, path)
        else:
            yield path
