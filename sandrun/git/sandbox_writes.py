"""Keeps a list of the folders that a sandbox has been able to write, in this run or any other.

A sandbox could have left a link to one of the user's files in such a folder, so no link there is trusted. The list
lies in the folder that holds the records of all runs.
"""

import os
from collections.abc import Iterable
from pathlib import Path

LIST_FILE = "sandbox-writable"


def written_folders(records: Path) -> set[Path]:
    try:
        lines = (records / LIST_FILE).read_bytes().split(b"\n")
    except FileNotFoundError:
        return set()
    return {Path(os.fsdecode(line)) for line in lines if line}


def add_written_folders(records: Path, folders: Iterable[Path]) -> None:
    new = {_without_line_break(folder) for folder in folders} - written_folders(records)
    if new:
        with (records / LIST_FILE).open("ab") as file:
            file.write(b"".join(os.fsencode(f"{folder}\n") for folder in new))


def _without_line_break(folder: Path) -> Path:
    """Returns the folder, or the nearest one above it whose path has no line break and so fits on a line."""
    while "\n" in str(folder):
        folder = folder.parent
    return folder


def may_be_planted(link: Path, worktree: Path) -> bool:
    """Returns whether a sandbox could have made `link`. The list is found in a folder above `worktree`."""
    folders = (folder for records in worktree.parents for folder in written_folders(records))
    return any(link.is_relative_to(folder) for folder in folders)
