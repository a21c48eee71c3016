"""Which names, paths and links an archive may hold. Nothing here looks at the disk."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from sandrun.errors import RecordAccessError

PATH_BYTES = 4096

# macOS passes over these characters in a name, and Windows takes `git~1` for `.git`.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_GIT_FOLDER = re.compile(r"(\.git|git~1)[. ]*", re.IGNORECASE)
_NO_BRANCH = re.compile(r"[\0- ~^:?*\[\\\x7f]|\.\.|@\{|^-|\.$|\.lock(/|$)|(^|/)\.|^(HEAD|@)$")
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_CONTENT = re.compile(r"(100644|100755|120000|160000):([0-9a-f]{40}|[0-9a-f]{64})")
_OF_A_RECORD = re.compile(r"events\.jsonl|waits|answers/\w+\.json|git/[^/]+\.fork|attempt-\d+/.+", re.DOTALL)


def refuse(why: str) -> NoReturn:
    raise RecordAccessError(f"the archive is refused, as {why}")


def is_inside(path: str) -> bool:
    """Whether it is relative, and neither climbs out of its folder nor reaches into `.git`."""
    if len(path) > PATH_BYTES or re.search("[\0\ud800-\udc7f\udd00-\udfff]", path):  # No file has such a name.
        return False
    parts = _INVISIBLE.sub("", path).split("/")
    return not any(part in ("", ".", "..") or _GIT_FOLDER.fullmatch(part) for part in parts)


def link_stays_inside(path: str, target: str) -> bool:
    """`..` may only come first, as after another link it could lead anywhere."""
    parts = [part for part in target.split("/") if part not in ("", ".")]
    climbs = next((index for index, part in enumerate(parts) if part != ".."), len(parts))
    return target[:1] not in ("", "/") and climbs <= path.count("/") and all(map(is_inside, parts[climbs:]))


def is_branch(name: str) -> bool:
    return is_inside(name) and not _NO_BRANCH.search(name)


def is_commit(name: str) -> bool:
    return _COMMIT.fullmatch(name) is not None


def is_content(name: str) -> bool:
    return _CONTENT.fullmatch(name) is not None


def moves_with_record(path: str) -> bool:
    """Not its snapshots, nor locks and notes of processes and git steps, which mean nothing on another machine."""
    return _OF_A_RECORD.fullmatch(path) is not None


def folders_above(path: str) -> list[str]:
    return [path[: slash.start()] for slash in re.finditer("/", path)]


def walk(top: Path, below: str = "") -> Iterator[str]:
    """Files, links and empty folders, from `top`. A `.git` is named, and not entered."""
    for entry in sorted(os.scandir(top / below), key=lambda each: each.name) if (top / below).is_dir() else ():
        path = os.path.join(below, entry.name)
        is_entered = entry.is_dir(follow_symlinks=False) and is_inside(path) and os.listdir(entry)
        yield from walk(top, path) if is_entered else [path]
