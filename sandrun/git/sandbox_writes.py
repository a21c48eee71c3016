"""The folders that a sandbox has been able to write, in this run or any other. No link in them is trusted."""

import os
from collections.abc import Iterable
from pathlib import Path

LIST_FILE = "sandbox-writable"


def written_folders(records: Path) -> set[Path]:
    try:
        return {Path(os.fsdecode(line)) for line in (records / LIST_FILE).read_bytes().split(b"\n") if line}
    except FileNotFoundError:
        return set()


def note_written(records: Path, folders: Iterable[Path]) -> None:
    # A line cannot hold a name with a line break, so the folder above that name stands for it.
    lines = {next(each for each in (folder, *folder.parents) if "\n" not in str(each)) for folder in folders}
    if new := lines - written_folders(records):
        with (records / LIST_FILE).open("ab") as file:
            file.write(b"".join(os.fsencode(f"{folder}\n") for folder in new))


def may_be_planted(link: Path, worktree: Path) -> bool:
    """Whether a sandbox could have made `link`. The records are the folder that holds `worktree`."""
    return any(link.is_relative_to(folder) for records in worktree.parents for folder in written_folders(records))
