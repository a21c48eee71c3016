"""Where a repository and its git data lie, found without starting git."""

import os
from dataclasses import dataclass
from pathlib import Path


def repository_of(folder: Path) -> str | None:
    path = str(folder)
    while not os.path.exists(f"{path}/.git"):
        if path == (path := os.path.dirname(path)):
            return None
    return path


@dataclass(frozen=True)
class Layout:
    """Where a tree's git data lies."""

    own: Path
    """Its HEAD and index."""
    common: Path
    """The objects, branches and config that all trees of the repository share."""


def layout_of(tree: Path) -> Layout:
    """Raises OSError if the tree's `.git` leads nowhere."""
    own = tree / ".git"
    if not own.is_dir():
        own = tree / os.fsdecode(own.read_bytes()).removeprefix("gitdir:").strip()
    own = own.resolve(strict=True)
    pointer = own / "commondir"
    return Layout(own, (own / os.fsdecode(pointer.read_bytes()).strip()).resolve() if pointer.exists() else own)
