"""Finds a repository and its git data without starting git.

Throughout this package, a "tree" is a working tree: the user's checkout, or a worktree.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from sandrun.disk import has_git_data

# git leaves these files while a command is stopped halfway. `git am` has a `rebase-apply` too, so it comes first.
_COMMAND_BY_MARKER_FILE = {
    "rebase-apply/applying": "am",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}


def repository_of(folder: Path) -> str | None:
    """Returns the top of the tree that holds the folder, or None if it is in no repository."""
    path = str(folder)
    while not has_git_data(path):
        parent = os.path.dirname(path)
        if parent == path:
            return None
        path = parent
    return path


@dataclass(eq=False, repr=False)
class Layout:
    """The two folders that hold a tree's git data. For the main checkout they are the same."""

    own: Path
    """This folder holds the tree's HEAD and index."""
    common: Path
    """This folder holds the objects, branches and config that all trees of the repository share."""

    @property
    def objects(self) -> Path:
        return self.common / "objects"

    def is_merging(self) -> bool:
        return (self.own / "MERGE_HEAD").exists()

    def is_rebasing(self) -> bool:
        """Tells whether a rebase or `git am` has stopped halfway."""
        return any(self.own.glob("rebase-*"))

    def operation_in_progress(self) -> str | None:
        """Returns the git command that has stopped halfway, and that `--abort` would take back."""
        for marker, command in _COMMAND_BY_MARKER_FILE.items():
            if os.access(f"{self.own}/{marker}", os.F_OK):
                return command
        return None


def layout_of(tree: str | Path) -> Layout:
    """Finds the tree's git data. Raises OSError if its `.git` leads nowhere."""
    own = Path(tree, ".git")
    if not own.is_dir():
        own = follow_pointer(own)
    own = own.resolve(strict=True)
    pointer = own / "commondir"
    if pointer.exists():
        return Layout(own, common=follow_pointer(pointer).resolve())
    return Layout(own, common=own)


def follow_pointer(file: Path) -> Path:
    """Returns the path that one of git's files `.git`, `gitdir` and `commondir` holds."""
    return file.parent / os.fsdecode(file.read_bytes()).removeprefix("gitdir:").strip()
