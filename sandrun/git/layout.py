"""Where a repository and its git data lie, found without starting git."""

import os
from pathlib import Path

from sandrun.disk import has_git_data
from sandrun.light_dataclasses import light_dataclass

_MARKS_OF_OPERATIONS = {
    "rebase-apply/applying": "am",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}


def repository_of(folder: Path) -> str | None:
    path = str(folder)
    while not has_git_data(path):
        if path == (path := os.path.dirname(path)):
            return None
    return path


@light_dataclass
class Layout:
    """Where a tree's git data lies."""

    own: Path
    """Its HEAD and index."""
    common: Path
    """The objects, branches and config that all trees of the repository share."""

    def is_merging(self) -> bool:
        return (self.own / "MERGE_HEAD").exists()

    def is_rebasing(self) -> bool:
        return any(self.own.glob("rebase-*"))

    def operation_in_progress(self) -> str | None:
        """The git command that has stopped halfway, and that `--abort` would take back."""
        return next((name for mark, name in _MARKS_OF_OPERATIONS.items() if os.path.exists(f"{self.own}/{mark}")), None)


def layout_of(tree: str | Path) -> Layout:
    """Raises OSError if the tree's `.git` leads nowhere."""
    own = Path(tree, ".git")
    if not own.is_dir():
        own = follow_pointer(own)
    own = own.resolve(strict=True)
    pointer = own / "commondir"
    return Layout(own, follow_pointer(pointer).resolve() if pointer.exists() else own)


def follow_pointer(file: Path) -> Path:
    """The path that one of git's files `.git`, `gitdir` and `commondir` holds."""
    return file.parent / os.fsdecode(file.read_bytes()).removeprefix("gitdir:").strip()
