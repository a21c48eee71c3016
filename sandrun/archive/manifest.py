"""What an archive may hold: the rules for its names, paths and links, and `manifest.json`.

The manifest says which run an archive holds, where that run lay, and what state its git trees were in.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import astuple
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, NoReturn

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from sandrun.errors import RecordAccessError
from sandrun.git.branches import is_forbidden_by_git
from sandrun.records.side_files import Origin

PATH_BYTES = 4096

# macOS passes over these characters in a name, and Windows takes `git~1` for `.git`.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")
_GIT_FOLDER = re.compile(r"(\.git|git~1)[. ]*", re.IGNORECASE)
_IN_NO_FILE_NAME = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_CONTENT = re.compile(r"(100644|100755|120000|160000):([0-9a-f]{40}|[0-9a-f]{64})")
_PORTABLE_RECORD_FILE = re.compile(r"events\.jsonl|waits|answers/\w+\.json|git/[^/]+\.fork|attempt-\d+/.+", re.DOTALL)

FORMAT = 2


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
    """Returns whether a link at `path` to `target` stays in its tree and out of `.git`, judged by the text alone.

    `..` may only come first in a target, as after another link it could lead anywhere.
    """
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
    """Returns whether git allows this branch name.

    That is wider than the rule for `worktree.branch`, as a run may begin on any branch.
    """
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


def _satisfying(is_valid: Callable[[Any], bool]) -> AfterValidator:
    def check(value: object) -> object:
        if not is_valid(value):
            raise ValueError
        return value

    return AfterValidator(check)


Inside = Annotated[str, _satisfying(is_inside)]
Absolute = Annotated[str, _satisfying(lambda path: path.startswith("/"))]
Branch = Annotated[str, _satisfying(is_branch)]
Commit = Annotated[str, _satisfying(is_commit)]
Content = Annotated[str, _satisfying(is_content)]


class Tree(BaseModel):
    """The checkout or a worktree. Its uncommitted files lie under `trees/N`, where N is its index in the manifest."""

    worktree: Inside | None
    """The name of its folder among the run's worktrees, or None for the checkout."""
    branch: Branch | None
    commit: Commit | None
    deleted: list[Inside] = []
    staged: list[Inside] = []
    unindexed: list[Inside] = []
    """The files whose removal is staged."""
    private: list[Inside] = []
    """The files that were left out on purpose. They are listed so that a resume does not take that for a change."""
    ignored: list[Inside] = []
    """The paths that the run wrote and git ignores, such as installed packages. They stay behind too."""


class ListedSnapshot(BaseModel):
    """A snapshot of a tree, as the list of the files that differ from its commit."""

    worktree: Inside | None
    """The name of its tree, as in `Tree`."""
    id: Commit
    """The id that the record has for the snapshot."""
    commit: Commit | None
    files: dict[Inside, Content | None]
    """The content of each file, or None for one that is deleted."""
    unread: list[Inside] = []
    """The files that the snapshot knows only by size and time, and that were still untouched at the export."""


class Manifest(BaseModel):
    format: int = FORMAT
    run_id: Annotated[str, Field(pattern=r"^[0-9a-f]{1,64}$")]
    root: Absolute
    """The top of the checkout, or the run's directory if that is in none."""
    home: Absolute
    origin: Annotated[Origin, _satisfying(lambda origin: all(path.startswith("/") for path in astuple(origin)))]
    is_in_git: bool
    anchors: list[Commit] = []
    """Commits that identify the repository. Any clone that can take the run has at least one of them."""
    branches: dict[Branch, Commit] = {}
    taken_over: list[Absolute] = []
    """The worktrees that lie in the folders of other runs. An import puts them among the run's own."""
    trees: list[Tree] = []
    snapshots: list[ListedSnapshot] = []
    not_masked: list[str] = []

    @property
    def commits(self) -> set[str]:
        """The commits that an import needs."""
        of_trees = {tree.commit for tree in self.trees if tree.commit}
        of_snapshots = {snapshot.commit for snapshot in self.snapshots if snapshot.commit}
        return {*self.branches.values(), *of_trees, *of_snapshots}

    def encode(self) -> bytes:
        return json.dumps(self.model_dump(), indent=1).encode()


def parse_manifest(data: bytes) -> Manifest:
    """Returns the manifest, or raises RecordAccessError."""
    try:
        fields = json.loads(data)
        if fields["format"] > FORMAT:
            refuse("a later sandrun wrote it; upgrade to import it")
        return Manifest.model_validate(fields)
    except ValidationError as error:
        key = ".".join(str(step) for step in error.errors()[0]["loc"])
        refuse(f"its manifest has a wrong {ascii(key)[:200]}")
    except (ValueError, KeyError, TypeError, RecursionError):
        refuse("its manifest is damaged")
